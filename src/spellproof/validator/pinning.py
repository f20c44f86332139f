"""Which release a validator serves."""

from pathlib import Path

from spellproof.host.checkpoint import Checkpoint, read_release
from spellproof.host.files import private_folder, write_private
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.release import Release
from spellproof.validator.settings import ValidatorSettings


def release_file(settings: ValidatorSettings) -> Path:
    return settings.release or settings.state / "release.json"


def pin_release(settings: ValidatorSettings, *, weights: bool) -> tuple[Checkpoint, Release]:
    """Without a release file, the first start pins the model's revision in the state folder, so
    that a change on the hub never changes what is served. A folder is served as it stands."""
    path = release_file(settings)
    if settings.release:
        release = read_release(path)
        return Checkpoint.of(release, settings.model, weights=weights), release
    pinned = read_release(path) if path.exists() else None
    if pinned and pinned.revision and settings.model in (None, pinned.repository):
        return Checkpoint.of(pinned, weights=weights), pinned
    name = settings.model or (pinned.repository if pinned else DEFAULT_MODEL)
    checkpoint = Checkpoint.fetch(name, weights=weights)
    release = checkpoint.release()
    private_folder(settings.state)
    write_private(path, release.model_dump_json(indent=2).encode())
    return checkpoint, release
