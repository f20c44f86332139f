import os

import pytest
from hypothesis import settings

from scripts.benchmarks._postgres import Postgres, programs
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Tests that start processes are the longest and take the most memory. At the front, they fall
    to one worker, and the others take the rest of its share."""
    items.sort(key=lambda item: item.get_closest_marker("network") is None)


@pytest.fixture(scope="session")
def checkpoint() -> Checkpoint:
    return Checkpoint.fetch(DEFAULT_MODEL, weights=True)


@pytest.fixture(scope="session")
def release(checkpoint) -> Release:
    return checkpoint.release()


@pytest.fixture(scope="session")
def vocabulary(checkpoint, release) -> Vocabulary:
    return checkpoint.vocabulary(release)


@pytest.fixture(scope="session")
def postgres():
    if programs() is None:
        if os.environ.get("CI"):
            pytest.fail("PostgreSQL is not installed, and CI must test it")
        pytest.skip("PostgreSQL is not installed, so its tests did not run")
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request) -> str | None:
    """Runs a test on both databases."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return None
