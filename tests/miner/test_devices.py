"""What the engine does on a GPU: as much as a CPU can show, and the rest where there is one."""

import numpy as np
import pytest
import torch

from spellproof.miner.runtime import attention
from spellproof.miner.runtime.attention import Batch, KVCache, Span
from spellproof.miner.runtime.fused import FusedDecoder
from spellproof.miner.runtime.runner import Chunk, Sequence
from tests.miner.tiny import (
    HONEST_RATIO,
    assert_honest,
    collect_all,
    engine_for,
    noise_ratio,
    prompt,
    tiny_model,
)
from tests.miner.validator import job

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

JOBS = [job(prompt(9 * seed, seed), max_tokens=12, top_p=0.3 * seed) for seed in (1, 2, 3)]


def test_a_pass_reads_nothing_back_from_the_device():
    device = torch.device("meta")  # it has no values that could be read
    sequence = Sequence(job(prompt(30)), frozenset())
    spans = [Span(Chunk(sequence, start, 30), np.arange(30)) for start in (0, 29, 29)]
    logits = FusedDecoder(tiny_model().to(device))(Batch(spans, KVCache(30), device))
    assert logits.shape == (3, 256)


async def test_a_step_of_many_streams_makes_one_transfer_to_the_host(monkeypatch):
    engine, transfers = engine_for(tiny_model()), []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor) or tensor)
    await collect_all(engine, JOBS)
    assert len(transfers) == 12


async def test_decoding_with_fused_attention_gives_the_stock_models_logprobs(monkeypatch):
    monkeypatch.setattr(attention, "_DecodingGroup", attention._Group)
    model = tiny_model("mistral", sliding_window=6)
    for asked, tokens in zip(JOBS, await collect_all(engine_for(model), JOBS), strict=True):
        assert_honest(model, asked, tokens)


@needs_gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma2"])
async def test_a_gpu_gives_the_logprobs_and_draws_of_the_stock_model_on_a_cpu(kind):
    replies = await collect_all(engine_for(tiny_model(kind).cuda()), JOBS)
    for asked, tokens in zip(JOBS, replies, strict=True):
        assert_honest(tiny_model(kind), asked, tokens)


@needs_gpu
async def test_bfloat16_on_a_gpu_is_no_noisier_than_the_stock_model_on_a_cpu():
    asked = job(prompt(30), max_tokens=64)
    (tokens,) = await collect_all(engine_for(tiny_model(dtype=torch.bfloat16).cuda()), [asked])
    assert noise_ratio(tiny_model(dtype=torch.bfloat16), asked, tokens) < HONEST_RATIO
