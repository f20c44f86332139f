from functools import cache

import pytest

from spellproof.validator.api.app import ServedModel
from spellproof.validator.text.prompt import Prompter
from tests.validator.api.dialects import TEMPLATES, under
from tests.validator.api.fake import running


@pytest.fixture(scope="session")
def model(checkpoint, release, vocabulary) -> ServedModel:
    return ServedModel("org/smol", release, vocabulary, Prompter.load(checkpoint, release))


@pytest.fixture
async def api(model):
    async with running(model) as api:
        yield api


@pytest.fixture(scope="session")
def dialects(model):
    """Gives the model under the template of that name."""
    return cache(lambda name: under(model, TEMPLATES[name]))
