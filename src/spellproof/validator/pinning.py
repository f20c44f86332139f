"""Which release a validator serves, and by which calibration it is audited."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from spellproof.audit.calibration import Calibration, read_calibration, shipped_calibration
from spellproof.host.checkpoint import Checkpoint, read_release
from spellproof.host.files import private_folder, write_private
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.release import Release
from spellproof.validator.settings import ValidatorSettings


class Pinned(NamedTuple):
    checkpoint: Checkpoint
    release: Release
    file: Path


def pin_release(settings: ValidatorSettings, *, weights: bool) -> Pinned:
    """Without a release file, the first start pins the model's revision in the state folder, so
    that a change on the hub never changes what is served. A folder is served as it stands."""
    name = settings.model or DEFAULT_MODEL
    kept = f"{Path(name).name}-{hashlib.sha256(name.encode()).hexdigest()[:8]}.json"
    file = settings.release or settings.state / "releases" / kept
    if settings.release or (file.exists() and not Path(name).expanduser().is_dir()):
        release = read_release(file)
        return Pinned(Checkpoint.of(release, settings.model, weights=weights), release, file)
    checkpoint = Checkpoint.fetch(name, weights=weights)
    release = checkpoint.release()
    private_folder(settings.state)
    private_folder(file.parent)
    write_private(file, release.model_dump_json(indent=2).encode())
    return Pinned(checkpoint, release, file)


def find_calibration(settings: ValidatorSettings, release: Release) -> Calibration | None:
    """The one that is named, or beside the release, or shipped, or that a worker made here."""
    if settings.calibration:
        return read_calibration(settings.calibration)
    if settings.release and (beside := settings.release.with_name("calibration.json")).exists():
        return read_calibration(beside)
    made = made_calibration_file(settings, release)
    return shipped_calibration(release) or (read_calibration(made) if made.exists() else None)


def made_calibration_file(settings: ValidatorSettings, release: Release) -> Path:
    return settings.state / f"calibration-{release.id[:16]}.json"
