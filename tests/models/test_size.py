"""Models that do not fit one device, and transcripts whose attention matrix would not."""

import copy
import gc
import tempfile

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scripts.benchmarks.models.miners import served
from spellproof.audit import attention
from spellproof.audit import reference as passes
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import calibrate
from spellproof.audit.needs import needs
from spellproof.audit.quantise import to_fp8
from spellproof.audit.reference import Reference
from spellproof.host import weights
from spellproof.host.footprint import Footprint
from spellproof.miner.torch_engine import TorchEngine
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling
from tests.miner.tiny import TINY_RELEASE, prompt, tiny_model
from tests.miner.validator import VOCABULARY
from tests.models.built import ARCHITECTURES, WINDOW, save

IDS = prompt(150)
LONG = Release(**TINY_RELEASE.model_dump() | {"context_length": 32768})
ATTENTIONS = {
    "window": lambda: tiny_model("gemma3_text", **WINDOW),
    "capped scores": lambda: tiny_model("gemma2", **WINDOW, attn_logit_softcapping=2.0),
    "sinks": lambda: tiny_model("gpt_oss", **WINDOW, num_local_experts=4),
    "hybrid": ARCHITECTURES["linear attention"],
    "wrapper": ARCHITECTURES["multimodal wrapper"],
}


def logits(run, **options):
    return torch.cat([*run(IDS, 100, **options)])


def job(length, seed):
    return Job(id="", prompt_ids=prompt(length, seed), sampling=Sampling(max_tokens=32, seed=seed))


class Largest(TorchDispatchMode):
    """Notes the largest tensor that any operation makes."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_in_blocks_is_the_stock_attention(kind, monkeypatch):
    reference = Reference(ATTENTIONS[kind]().eval(), TINY_RELEASE, "bfloat16")
    whole = logits(reference.exact)
    monkeypatch.setattr(passes, "WHOLE_MATRIX_IDS", 10)
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 0)
    torch.testing.assert_close(logits(reference.exact), whole, atol=1e-4, rtol=0)


def test_length_changes_no_bit_of_a_dense_models_passes(monkeypatch):
    reference = Reference(tiny_model(dtype=torch.bfloat16), TINY_RELEASE, "bfloat16")
    before = logits(reference.exact), logits(reference.rounded)
    monkeypatch.setattr(passes, "WHOLE_MATRIX_IDS", 10)
    assert all(map(torch.equal, before, (logits(reference.exact), logits(reference.rounded))))


def test_a_32000_token_transcript_is_audited_with_no_whole_mask_or_matrix():
    windows = WINDOW | {"layer_types": ["sliding_attention"] * 2}
    model = tiny_model("mistral", torch.bfloat16, **windows, max_position_embeddings=32768)
    reference = Reference(model, LONG, "bfloat16")
    auditor = Auditor(reference, calibrate(reference, [job(24, seed) for seed in range(8)]))
    engine = TorchEngine(copy.deepcopy(model), LONG, VOCABULARY, slots=1)
    [transcript] = served(engine, [job(31968, 0)], LONG)
    with Largest() as largest:
        verdict = auditor.audit(transcript, probe=True)
    assert (verdict.outcome, verdict.tokens) == ("pass", 32)
    assert largest.bytes <= 32000 * Footprint.of(model).activations < 32000**2 / 8


@pytest.mark.parametrize("architecture", ["dense", "mixture of experts"])
def test_a_model_that_overflows_to_disk_gives_the_same_passes(architecture, tmp_path, monkeypatch):
    checkpoint = save(ARCHITECTURES[architecture](), tmp_path / "model")
    release = checkpoint.release()
    monkeypatch.setattr(weights, "best_device", lambda: torch.device("cpu"))
    whole = Reference.load(checkpoint.folder, release, "bfloat16")
    room = int(Footprint.of(whole.model).weights * 1.7)  # half of it is kept for working
    monkeypatch.setattr(weights, "usable_memory", lambda: {"cpu": room})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spread = Reference.load(checkpoint.folder, release, "bfloat16")
    assert set(spread.model.hf_device_map.values()) == {"cpu", "disk"}
    cheat = {"alter": to_fp8}
    for name, options in (("exact", {}), ("rounded", cheat), ("rounded", {}), ("control", {})):
        ours, theirs = (logits(getattr(each, name), **options) for each in (spread, whole))
        assert torch.equal(ours, theirs), name
    assert any(weight.is_meta for weight in spread.model.parameters())
    del spread
    gc.collect()
    assert not list(tmp_path.glob("spellproof-*"))


def test_needs_grow_with_length_and_count_only_the_experts_that_run():
    model = ARCHITECTURES["mixture of experts"]().to(torch.bfloat16)
    found = needs(Reference(model, LONG, "bfloat16"))
    assert [need.tokens for need in found] == [1024, 8192, 32768]
    assert 0 < found[0].seconds < found[1].seconds / 8
    assert found[0].memory < found[1].memory < found[2].memory
    experts = sum(each.numel() for name, each in model.named_parameters() if "experts" in name)
    layers = sum(each.numel() for each in model.model.layers.parameters())
    assert Footprint.of(model).active_weights == layers - experts * 6 // 8
