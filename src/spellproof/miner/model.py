"""Which release a miner runs, and where its files are."""

from spellproof.host.checkpoint import Checkpoint, read_release
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release


def find_model(settings: MinerSettings, *, weights: bool) -> tuple[Checkpoint, Release]:
    if settings.release is None:
        checkpoint = Checkpoint.fetch(settings.model or DEFAULT_MODEL, weights=weights)
        return checkpoint, checkpoint.release(settings.dtype)
    release = read_release(settings.release)
    if settings.dtype not in (None, release.dtype):
        raise SetupError(f"dtype is {settings.dtype}, and the release pins {release.dtype}")
    return Checkpoint.of(release, settings.model, weights=weights), release
