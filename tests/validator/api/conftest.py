import pytest

from spellproof.validator.api.app import ServedModel
from spellproof.validator.text.prompt import Prompter
from tests.validator.api.fake import running


@pytest.fixture(scope="session")
def model(checkpoint, release, vocabulary) -> ServedModel:
    return ServedModel("org/smol", release, vocabulary, Prompter.load(checkpoint, release))


@pytest.fixture
async def api(model):
    async with running(model) as api:
        yield api
