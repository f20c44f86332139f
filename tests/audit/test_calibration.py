import dataclasses

import msgspec
import numpy as np
import pytest
import torch

from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import Recording, calibrate
from spellproof.audit.calibration import read_calibration, shipped_calibration, write_calibration
from spellproof.audit.decode import decode
from spellproof.audit.fingerprint import Band, Ratios
from spellproof.audit.reference import Reference
from spellproof.audit.verdict import Outcome
from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling
from spellproof.validator.commands.release import describe_calibration
from tests.audit.forge import logits_of, reporting
from tests.miner.tiny import TINY_RELEASE, prompt, tiny_model


def jobs(count, start=0):
    return [
        Job(id="", prompt_ids=prompt(8 + n % 5, n), sampling=Sampling(max_tokens=32, seed=n))
        for n in range(start, start + count)
    ]


def tiny_reference(dtype="bfloat16", floor="bfloat16", *, logit_offset=0.0):
    model = tiny_model()
    model.lm_head.bias = torch.nn.Parameter(torch.full([256], logit_offset), requires_grad=False)
    release = Release(**TINY_RELEASE.model_dump() | {"dtype": dtype})
    return Reference(model.to(getattr(torch, dtype)), release, floor)


@pytest.fixture(scope="module")
def reference():
    return tiny_reference()


@pytest.fixture(scope="module")
def calibration(reference):
    return calibrate(reference, jobs(12))


def told_apart(calibration):
    return {cheat.name: cheat.told_apart for cheat in calibration.cheats}


def test_a_stored_calibration_passes_its_self_test_and_honest_work(
    reference, calibration, tmp_path
):
    write_calibration(tmp_path / "calibration.json", calibration)
    auditor = Auditor(reference, read_calibration(tmp_path / "calibration.json"))
    assert auditor.self_test()
    verdicts = [auditor.audit(each, probe=True) for each in decode(reference, jobs(8, start=50))]
    assert {verdict.outcome for verdict in verdicts} == {Outcome.PASS}


def test_it_says_so_when_large_logits_drown_a_cheat():
    """As GPT-2's do in bfloat16."""
    coarse = calibrate(tiny_reference(logit_offset=-100.0), jobs(8))
    assert not told_apart(coarse)["int8 weights"]
    assert "int8 weights: CANNOT be told apart" in "\n".join(describe_calibration(coarse))


def test_a_float32_release_takes_its_floor_from_a_16_bit_type():
    calibration = calibrate(tiny_reference("float32", "float16"), jobs(8))
    assert calibration.floor_dtype == "float16"
    assert all(told_apart(calibration).values())


def test_a_recording_from_noisier_hardware_widens_the_limits_and_is_named(reference, calibration):
    noise = torch.Generator().manual_seed(0)

    def noisier(transcript):
        logits = logits_of(reference.exact, transcript)
        logits += 1.7 * calibration.typical_sway * torch.randn(logits.shape, generator=noise)
        unseeded = msgspec.structs.replace(transcript.sampling, seed=-1)
        return reporting(msgspec.structs.replace(transcript, sampling=unseeded), logits)

    *recorded, held_out = map(noisier, decode(reference, jobs(9, start=50)))
    assert Auditor(reference, calibration).audit(held_out, probe=True).outcome is Outcome.SUSPECT
    wider = calibrate(reference, jobs(8), [Recording("an engine", "a card", recorded)])
    assert Auditor(reference, wider).audit(held_out, probe=True).outcome is Outcome.PASS
    assert "an engine, on a card" in "\n".join(describe_calibration(wider))
    with pytest.raises(SetupError, match="an engine gave 32 usable tokens"):
        calibrate(reference, jobs(8), [Recording("an engine", "a card", recorded[:1])])


def test_a_calibration_for_another_release_is_refused(calibration):
    with pytest.raises(SetupError, match="the calibration is for release"):
        Auditor(tiny_reference("float16", "float16"), calibration)


def test_a_calibration_of_a_later_format_is_refused(calibration, tmp_path):
    path = tmp_path / "calibration.json"
    path.write_bytes(msgspec.json.encode(calibration).replace(b'"format":1', b'"format":2', 1))
    with pytest.raises(SetupError, match=r"is not a calibration.*format"):
        read_calibration(path)


def test_the_default_model_ships_with_a_calibration_that_tells_every_cheat(release):
    assert all(told_apart(shipped_calibration(release)).values())
    assert shipped_calibration(TINY_RELEASE) is None


def test_a_loop_counts_as_one_position():
    loop = Ratios(np.full(100, np.log(1.5)), np.full(100, 7), np.arange(100))
    band = Band(mean=0.02, within=0.15, skew=1.2, between=0.02)
    mean, positions = loop.summary()
    assert mean < band.limit(positions, 3)
    mean, positions = dataclasses.replace(loop, inputs=np.arange(100)).summary()
    assert mean > band.limit(positions, 7)
