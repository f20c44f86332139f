import pytest
from hypothesis import settings

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint() -> Checkpoint:
    return Checkpoint.fetch(DEFAULT_MODEL, weights=True)


@pytest.fixture(scope="session")
def release(checkpoint) -> Release:
    return checkpoint.release()


@pytest.fixture(scope="session")
def vocabulary(checkpoint, release) -> Vocabulary:
    return checkpoint.vocabulary(release)
