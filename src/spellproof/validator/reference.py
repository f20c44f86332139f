"""Loads the auditor for a release, with the calibration that belongs to it."""

import logging

import torch

from spellproof.audit.auditor import Auditor
from spellproof.audit.calibration import (
    Calibration,
    read_calibration,
    shipped_calibration,
    write_calibration,
)
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import private_folder
from spellproof.protocol.release import Release
from spellproof.validator.commands.release import describe_calibration, make_calibration
from spellproof.validator.settings import ValidatorSettings

log = logging.getLogger(__name__)


def load_auditor(settings: ValidatorSettings, checkpoint: Checkpoint, release: Release) -> Auditor:
    if settings.audit_threads:
        torch.set_num_threads(settings.audit_threads)
    return Auditor.load(checkpoint.folder, release, _calibration(settings, checkpoint, release))


def _calibration(
    settings: ValidatorSettings, checkpoint: Checkpoint, release: Release
) -> Calibration:
    """The one that is named, or beside the release, or shipped. Failing those, a quick one is made
    once and kept in the state folder."""
    if settings.calibration:
        return read_calibration(settings.calibration)
    if settings.release and (beside := settings.release.with_name("calibration.json")).exists():
        return read_calibration(beside)
    if shipped := shipped_calibration(release):
        return shipped
    kept = private_folder(settings.state) / f"calibration-{release.id[:16]}.json"
    if not kept.exists():
        log.warning("this release has no calibration; making a quick one for this hardware")
        write_calibration(kept, made := make_calibration(checkpoint, release))
        for line in describe_calibration(made):
            log.warning("%s", line)
    return read_calibration(kept)
