"""Tiny random models over a vocabulary of bytes, and what their stock forward pass says."""

import asyncio
import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from spellproof.miner.torch_engine import TorchEngine
from spellproof.protocol import evidence
from spellproof.protocol.draw import draw
from tests.miner.validator import RELEASE, VOCABULARY

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TINY_RELEASE = RELEASE.model_copy(update={"context_length": 1024, "end_of_turn_ids": ()})
# Stock decoding in bfloat16 gives noise ratios up to 1.10, and 8-bit weights from 1.43.
HONEST_RATIO = 1.2


def tiny_model(kind="llama", dtype=torch.float32, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | config))
    for weight in model.eval().requires_grad_(False).parameters():
        weight += 0.15 * torch.randn_like(weight)  # so that biases, norms and context all matter
    return model.to(dtype)


def engine_for(model, **limits) -> TorchEngine:
    return TorchEngine(copy.deepcopy(model), TINY_RELEASE, VOCABULARY, **limits)


def prompt(length: int, seed: int = 0) -> list[int]:
    return torch.randint(1, 256, [length], generator=torch.Generator().manual_seed(seed)).tolist()


async def collect(engine, job):
    return [token async for token in engine.generate(job)]


async def collect_all(engine, jobs):
    return await asyncio.gather(*(collect(engine, job) for job in jobs))


def stock_logits(model, job, tokens):
    """The logits before each token, from one pass. [tokens, vocab]"""
    ids = [*job.prompt_ids, *job.resumed_ids, *(token.id for token in tokens[:-1])]
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -len(tokens) :].float()


def evidence_errors(model, job, tokens):
    """How far each position's reported logprobs are from the stock model's. [tokens]"""
    logprobs = stock_logits(model, job, tokens).log_softmax(-1)
    rows = evidence.unpack(b"".join(token.evidence for token in tokens))
    ids = torch.tensor(
        [[t.id, *top] for t, top in zip(tokens, rows["top_ids"].tolist(), strict=True)]
    )
    top = torch.tensor(rows["top_logprobs"].tolist())
    reported = torch.cat([torch.tensor(rows["logprob"].tolist())[:, None], top], 1)
    misranked = (top - logprobs.topk(evidence.TOP).values).abs().amax(-1)
    return (reported - logprobs.gather(-1, ids)).abs().amax(-1).maximum(misranked)


def noise_ratio(model, job, tokens) -> float:
    """The evidence's error over that of the 16-bit `model` itself, both against float32."""
    rows = evidence.unpack(b"".join(token.evidence for token in tokens))
    ids, reported = (torch.tensor(rows[name].tolist()) for name in ("top_ids", "top_logprobs"))
    coarse = stock_logits(model, job, tokens).gather(-1, ids)
    exact = stock_logits(copy.deepcopy(model).float(), job, tokens).gather(-1, ids)
    return float(((reported - exact).std(-1) / (coarse - exact).std(-1)).log().mean().exp())


def stock_draws(model, job, tokens) -> list[int]:
    ids = [*job.prompt_ids, *job.resumed_ids, *(token.id for token in tokens[:-1])]
    return draw(stock_logits(model, job, tokens), job.sampling, ids, len(job.prompt_ids)).tolist()


def assert_honest(model, job, tokens) -> None:
    assert len(tokens) == job.room
    assert evidence_errors(model, job, tokens).max() < 1e-3
    assert [token.id for token in tokens] == stock_draws(model, job, tokens)
    assert all(token.spelling == bytes([token.id]) for token in tokens)
