"""The floor rounds what a release declares, and the exact pass rounds nothing."""

import copy

import pytest
import torch

from scripts.benchmarks.models.checkpoints import save_quantised
from scripts.benchmarks.models.miners import Record, by_compressed_tensors, probes
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import calibrate
from spellproof.audit.reference import Reference
from spellproof.audit.rounding import Fp8Cache
from spellproof.protocol.release import Quantisation, Release
from tests.miner.tiny import TINY_RELEASE, prompt
from tests.models.built import ARCHITECTURES, save

IDS = prompt(48)


def reference(model, **declared) -> Reference:
    release = Release(**TINY_RELEASE.model_dump() | {"quantisation": Quantisation(**declared)})
    return Reference(copy.deepcopy(model), release, "bfloat16")


def logits(run):
    return torch.cat([*run(IDS, 40)])


@pytest.mark.parametrize("declared", [{"kv_cache": "fp8"}, {"activations": "fp8"}], ids=str)
@pytest.mark.parametrize("architecture", [*ARCHITECTURES][1:])
def test_declared_rounding_reaches_every_honest_pass_and_not_the_exact_one(architecture, declared):
    model = ARCHITECTURES[architecture]().to(torch.bfloat16).eval()
    plain, rounding = reference(model), reference(model, **declared)
    exact = logits(plain.exact)

    def noise(run):
        return (logits(run) - exact).std(1).median()

    assert noise(rounding.rounded) > 1.3 * noise(plain.rounded)
    assert noise(rounding.control) > 1.3 * noise(plain.control)
    torch.testing.assert_close(logits(rounding.exact), exact, atol=1e-4, rtol=0)


def test_an_fp8_cache_is_rounded_both_ways_that_kernels_do():
    values = torch.tensor([1.12, -1.12, 1.0, 1000.0, 0.0019, 0.0])
    queries, keys, _ = Fp8Cache.TRUNCATING.round(values, values, values)
    assert (queries is values, keys.tolist()) == (True, [1.0, -1.0, 1.0, 448.0, 0.0, 0.0])
    for rounded in Fp8Cache.NEAREST.round(values, values, values):
        assert rounded.tolist() == [1.125, -1.125, 1.0, 448.0, 2**-9, 0.0]


def test_the_inputs_of_experts_are_rounded_too():
    model = ARCHITECTURES["mixture of experts"]().to(torch.bfloat16)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    model.set_experts_implementation("grouped_mm")
    plain, rounding = reference(model), reference(model, activations="fp8")
    assert not torch.equal(logits(plain.rounded), logits(rounding.rounded))


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8"])
def test_the_librarys_own_rounding_of_activations_lies_on_the_floor(preset, tmp_path):
    dense = save(ARCHITECTURES["dense"](), tmp_path / "dense")
    checkpoint = save_quantised(dense, tmp_path / "small", preset)
    release = checkpoint.release(context_length=96)
    jobs = probes(checkpoint, release, 12, 24)
    passes = Reference.load(checkpoint.folder, release, "bfloat16")
    auditor = Auditor(passes, calibrate(passes, jobs[:8]))
    record = Record.of(auditor, by_compressed_tensors(checkpoint, jobs[8:], release))
    assert record.passed == 4
    assert all(0.95 < verdict.ratio < 1.4 for verdict in record.verdicts)
