"""Finds what an engine is held to: a release's calibration and its reference vectors."""

import fcntl
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spellproof.audit.calibrate import calibrate, load_reference
from spellproof.audit.calibration import (
    Calibration,
    read_calibration,
    shipped_calibration,
    write_calibration,
)
from spellproof.audit.reference import Reference
from spellproof.audit.trial_jobs import trial_jobs
from spellproof.audit.vectors import Vectors, read_vectors, record_vectors, shipped_vectors
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import private_folder
from spellproof.miner.published import CALIBRATION, VECTORS
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release

log = logging.getLogger(__name__)


@dataclass
class Standard:
    """Each part is the validator's if it lies in `published`, or else the one that ships, or else
    is made once with the model itself and kept in `state`."""

    checkpoint: Checkpoint
    release: Release
    published: Path | None
    state: Path

    @cached_property
    def calibration(self) -> Calibration:
        if path := self._published(CALIBRATION):
            calibration = read_calibration(path)
            calibration.require(self.release)
            return calibration
        if shipped := shipped_calibration(self.release):
            return shipped
        log.warning("the validator's %s is missing, so the limits are this machine's", CALIBRATION)
        return read_calibration(self._kept(CALIBRATION, self._calibrate))

    @cached_property
    def vectors(self) -> Vectors:
        path = self._published(VECTORS) or shipped_vectors(self.release)
        return read_vectors(path or self._kept(VECTORS, self._record), self.release)

    def _calibrate(self, path: Path, jobs: list[Job]) -> None:
        write_calibration(path, calibrate(self._reference, jobs))

    def _record(self, path: Path, jobs: list[Job]) -> None:
        record_vectors(path, self._reference, jobs)

    @cached_property
    def _reference(self) -> Reference:
        with_weights = Checkpoint.of(self.release, self.checkpoint.name, weights=True)
        return load_reference(with_weights.folder, self.release)

    def _published(self, file: str) -> Path | None:
        return (
            self.published / file if self.published and (self.published / file).exists() else None
        )

    def _kept(self, file: str, make: Callable[[Path, list[Job]], None]) -> Path:
        path = private_folder(self.state) / f"{self.release.id[:16]}-{file}"
        with (self.state / "check.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a daemon checks all its servers at once
            if not path.exists():
                log.warning("loading the model to make %s, which takes a while", path)
                make(path, trial_jobs(self.checkpoint.folder, self.release))
        return path
