import copy

import pytest
import torch

from spellproof.audit import precision, reference
from spellproof.audit.reference import Passage, Reference
from tests.miner.tiny import TINY_RELEASE, prompt, tiny_model

IDS = prompt(300)
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma2": {"final_logit_softcapping": 1.5, "sliding_window": 16},
    "mixtral": {"num_local_experts": 2},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_LOGITS", 16 * TINY_RELEASE.vocab_size)


def stock(model, rows):
    return model(torch.tensor([IDS])).logits[0, -rows:].float()


@pytest.mark.parametrize("keeps_copy", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_exact_pass_is_the_stock_model_in_float32_in_bounded_blocks(
    family, keeps_copy, monkeypatch
):
    monkeypatch.setattr(precision, "_KEEP_CAST_WEIGHTS", 2**29 * keeps_copy)
    model = tiny_model(family, torch.bfloat16, **FAMILIES[family])
    expected = stock(copy.deepcopy(model).float(), 50)
    blocks = list(Reference(model, TINY_RELEASE, "bfloat16").exact(IDS, 50))
    assert [len(block) for block in blocks] == [16, 16, 16, 2]
    torch.testing.assert_close(torch.cat(blocks), expected, atol=1e-4, rtol=0)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_large_model_holds_one_layer_in_float32_at_a_time(monkeypatch):
    monkeypatch.setattr(precision, "_KEEP_CAST_WEIGHTS", 0)
    model = tiny_model(dtype=torch.bfloat16)
    layers, seen = model.model.layers, []
    for layer in layers:
        layer.mlp.register_forward_pre_hook(
            lambda *_: seen.append([each.mlp.up_proj.weight.dtype for each in layers])
        )
    next(Reference(model, TINY_RELEASE, "bfloat16").exact(IDS, 1))
    assert seen == [[torch.float32, torch.bfloat16], [torch.bfloat16, torch.float32]]


@pytest.mark.parametrize(
    ("stored", "floor"),
    [(torch.bfloat16, "bfloat16"), (torch.float16, "float16"), (torch.float32, "float16")],
)
def test_every_honest_pass_is_about_as_noisy_as_the_stock_model(stored, floor):
    model = tiny_model(dtype=stored)
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.to(getattr(torch, floor))
    passes = Reference(model, TINY_RELEASE, floor)
    exact = torch.cat(list(passes.exact(IDS, 40)))
    noise = (stock(rounded, 40) - exact).std()
    dithered = [torch.cat(list(passes.rounded(IDS, 40, dither=True))) for _ in range(2)]
    assert not torch.equal(*dithered)
    for logits in (
        *dithered,
        *(torch.cat(list(run(IDS, 40))) for run in (passes.rounded, passes.control)),
    ):
        assert 0.7 < (logits - exact).std() / noise < 1.6


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fine_pass_errs_less_than_a_rounded_one_at_the_top_of_each_passage(
    family, fast, monkeypatch
):
    if not fast:
        monkeypatch.setattr(precision, "has_fast_products", lambda dtype: False)
    model = tiny_model(family, torch.bfloat16, **FAMILIES[family])
    passes = Reference(model, TINY_RELEASE, "bfloat16")
    passages = [Passage(IDS[:70], 40), Passage(IDS[100:], 50)]
    for passage, fine in zip(passages, passes.fine(passages), strict=True):
        exact = torch.cat(list(passes.exact(*passage)))
        top = exact.topk(20).indices
        finely, roundly = (
            (torch.cat(list(blocks)) - exact).gather(1, top).std(1).median()
            for blocks in (fine.logits, passes.rounded(*passage))
        )
        assert 0 < finely < 0.8 * roundly
        assert fine.norms.shape == (passage.rows, 3)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_later_blocks_of_logits_run_no_layer_again():
    model, calls = tiny_model(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    assert len(list(Reference(model, TINY_RELEASE, "float16").exact(IDS, 50))) == 4
    assert len(calls) == 1
