"""These tests run on a GPU where there is one, and on a pretended one elsewhere."""

import contextlib
import random

import pytest
import torch

from tests.gpu.pretence import pretending


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr("spellproof.audit.reference.randbits", random.Random(0).getrandbits)
    with contextlib.nullcontext() if torch.cuda.is_available() else pretending(monkeypatch):
        yield
