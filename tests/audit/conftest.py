import random

import pytest

from scripts.benchmarks.detection.pools import Lab
from spellproof.audit.calibration import shipped_calibration


@pytest.fixture(scope="package")
def lab(checkpoint, release, tmp_path_factory) -> Lab:
    return Lab(checkpoint, release, shipped_calibration(release), tmp_path_factory.mktemp("pools"))


@pytest.fixture(scope="package")
def auditor(lab):
    return lab.auditor


@pytest.fixture(autouse=True)
def seeded_dither(monkeypatch):
    monkeypatch.setattr("spellproof.audit.reference.randbits", random.Random(0).getrandbits)
