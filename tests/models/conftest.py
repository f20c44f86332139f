import random

import pytest


@pytest.fixture(autouse=True)
def seeded_dither(monkeypatch):
    monkeypatch.setattr("spellproof.audit.reference.randbits", random.Random(0).getrandbits)
