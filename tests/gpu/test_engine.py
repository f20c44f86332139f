import pytest
import torch

from spellproof.protocol.draw import Rule
from tests.miner.test_devices import JOBS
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
from tests.protocol.test_draw import mixed_rows, random_logits


def test_it_draws_as_a_cpu_does():
    rows = mixed_rows(0)
    logits = random_logits(len(rows), 50_000)
    on_gpu = logits.cuda()
    assert Rule(rows, on_gpu).draw(on_gpu).tolist() == Rule(rows, logits).draw(logits).tolist()


async def test_it_decodes_from_graphs(monkeypatch, caplog):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    await collect_all(engine_for(tiny_model().cuda()), JOBS)
    assert (len(replays), caplog.records) == (11, [])


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *((kind, {}) for kind in ("llama", "qwen3", "gpt2", "gemma2")),
        ("mistral", {"sliding_window": 6}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
async def test_it_gives_the_logprobs_and_draws_of_the_stock_model_on_a_cpu(kind, config, caplog):
    replies = await collect_all(engine_for(tiny_model(kind, **config).cuda()), JOBS)
    for asked, tokens in zip(JOBS, replies, strict=True):
        assert_honest(tiny_model(kind, **config), asked, tokens)
    assert not [each for each in caplog.records if each.name.endswith("graphs")]


async def test_bfloat16_is_no_noisier_than_the_stock_model_on_a_cpu():
    asked = job(prompt(30), max_tokens=64)
    (tokens,) = await collect_all(engine_for(tiny_model(dtype=torch.bfloat16).cuda()), [asked])
    assert noise_ratio(tiny_model(dtype=torch.bfloat16), asked, tokens) < HONEST_RATIO


def test_attention_is_never_left_to_cudnn():
    engine_for(tiny_model().cuda())
    assert not torch.backends.cuda.cudnn_sdp_enabled()
