"""A calibration that was made on a CPU, with the miner or the reference on a GPU."""

import copy

import pytest
import torch

from scripts.benchmarks.models.miners import Record, served
from spellproof.audit import reference as passes
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import calibrate
from spellproof.audit.reference import Reference
from spellproof.audit.screen_fit import LEAST_RESPONSES
from spellproof.audit.verdict import Outcome
from spellproof.soak.cheats.weights import int4, quantised
from tests.audit.test_calibration import jobs, tiny_reference
from tests.miner.tiny import TINY_RELEASE, engine_for, prompt
from tests.models.built import ARCHITECTURES, save

PLACES = [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")]


@pytest.fixture(scope="module")
def calibration():
    return calibrate(tiny_reference(), jobs(LEAST_RESPONSES))


def auditor_on(device, calibration):
    on_cpu = tiny_reference()
    return Auditor(Reference(on_cpu.model.to(device), on_cpu.release, "bfloat16"), calibration)


def replies_on(device, model):
    return served(engine_for(model.to(device)), jobs(12, start=100), TINY_RELEASE)


def test_the_reference_reads_the_known_good_transcripts_as_a_cpu_did(calibration):
    assert auditor_on("cuda", calibration).self_test()


@pytest.mark.parametrize(("miner", "reference"), PLACES)
def test_honest_work_passes_and_most_of_it_in_one_pass(miner, reference, calibration):
    auditor = auditor_on(reference, calibration)
    honest = replies_on(miner, tiny_reference().model)
    assert {auditor.audit(each, probe=True).outcome for each in honest} == {Outcome.PASS}
    assert sum(map(bool, auditor.screen(honest))) > len(honest) / 2


@pytest.mark.parametrize(("miner", "reference"), PLACES)
def test_four_bit_weights_are_convicted(miner, reference, calibration):
    auditor = auditor_on(reference, calibration)
    false = replies_on(miner, quantised(tiny_reference().model, int4))
    assert not any(auditor.screen(false))
    assert auditor.audit(false[0], probe=False).outcome is Outcome.SUSPECT
    assert Record.of(auditor, false, to_strike=True).tokens_to_convict


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_loaded_reference_is_as_exact_as_on_a_cpu(architecture, tmp_path, monkeypatch):
    checkpoint, ids = save(ARCHITECTURES[architecture](), tmp_path), prompt(60)
    on_gpu = Reference.load(checkpoint.folder, checkpoint.release(), "bfloat16")
    on_cpu = Reference(copy.deepcopy(on_gpu.model).cpu(), on_gpu.release, "bfloat16")
    expected = torch.cat([*on_cpu.exact(ids, 20)])
    for whole_matrix_ids in (passes.WHOLE_MATRIX_IDS, 0):
        monkeypatch.setattr(passes, "WHOLE_MATRIX_IDS", whole_matrix_ids)
        exact = torch.cat([*on_gpu.exact(ids, 20)])
        assert exact.is_cuda
        assert (exact.cpu() - expected).abs().max() < 1e-3
