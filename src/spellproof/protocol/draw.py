"""The sampling rule, which is vLLM's: engines apply it, and the audit replays it.

The token is the argmax of `logit / T + g` over the tokens that truncation keeps, where `g` is
Gumbel noise hashed from the seed, the position and the token id. The noise has no state, so any
machine can replay any position.

Every function takes consecutive positions of one stream: one row in an engine, many in an audit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from spellproof.protocol.sampling import Sampling


def draw(logits: Tensor, sampling: Sampling, ids: Sequence[int], prompt_length: int) -> Tensor:
    """The token at each row of `logits` [rows, vocab].

    `ids` holds the prompt and then the output. The last row is the model's answer to all of `ids`,
    the row before it to all but the last, and so on.
    """
    scores = score(logits, sampling, ids, prompt_length)
    if sampling.greedy:
        return scores.argmax(-1)
    positions = torch.arange(len(ids) - len(logits), len(ids), device=logits.device)
    noise = gumbel(sampling.seed, positions, torch.arange(logits.shape[-1], device=logits.device))
    dropped = scores < cutoff(scores, sampling)[:, None]
    return (scores + noise).masked_fill_(dropped, -math.inf).argmax(-1)


def score(logits: Tensor, sampling: Sampling, ids: Sequence[int], prompt_length: int) -> Tensor:
    """`logits` [rows, vocab] in float32, after the bias, the penalties and the temperature."""
    scores = logits.to(torch.float32, copy=True)
    if sampling.logit_bias:
        scores[:, list(sampling.logit_bias)] += scores.new_tensor([*sampling.logit_bias.values()])
    if (penalty := sampling.repetition_penalty) != 1:
        penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
        scores = torch.where(_counts(scores, ids) > 0, penalised, scores)
    if sampling.counts_output:
        counts = _counts(scores, ids[prompt_length:])
        scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    return scores if sampling.greedy else scores.div_(sampling.temperature)


def _counts(scores: Tensor, ids: Sequence[int]) -> Tensor:
    """How often each token stands in the part of `ids` that each row has seen. [rows, vocab]"""
    tokens = torch.tensor(ids, dtype=torch.int64, device=scores.device)
    # The first row that sees each token; the last row is the first to see the last token.
    rows = torch.arange(len(scores) - len(ids), len(scores), device=scores.device).clamp_(min=0)
    counts = torch.zeros_like(scores)
    return counts.index_put_((rows, tokens), scores.new_ones(()), accumulate=True).cumsum_(0)


def cutoff(scores: Tensor, sampling: Sampling) -> Tensor:
    """The lowest score that min-p, then top-k, then top-p keep in each row. [rows]

    Tokens that tie with the last one kept are kept too.
    """
    lowest = scores.new_full((len(scores),), -math.inf)
    if sampling.min_p > 0:
        lowest = scores.amax(-1) + math.log(sampling.min_p)
    if 0 < sampling.top_k < scores.shape[-1]:
        lowest = lowest.maximum(scores.topk(sampling.top_k).values[:, -1])
    if sampling.top_p < 1:
        shares = scores.masked_fill(scores < lowest[:, None], -math.inf).softmax(-1)
        # Tokens below this share add up to less than top-p drops, so they need no sorting.
        contenders = (shares >= (1 - sampling.top_p) / scores.shape[-1]).sum(-1).max()
        ranked, order = shares.topk(max(int(contenders), 1))
        last = ((ranked.cumsum(-1) < sampling.top_p).sum(-1)).clamp_(max=ranked.shape[-1] - 1)
        lowest = lowest.maximum(scores.gather(-1, order.gather(-1, last[:, None]))[:, 0])
    return lowest


def gumbel(seed: int, positions: Tensor, token_ids: Tensor) -> Tensor:
    """The noise for `token_ids` [tokens] or [rows, tokens] at `positions` [rows]. [rows, tokens]

    A position is the index of the last input token. The noise is -ln(-ln(1 - u)) for
    u = (hash + 0.5) / 2^32.
    """
    hashed = murmur3(seed, positions, token_ids)
    # Of u and 1 - u, the one below a half is exact enough in float32 to take a logarithm of.
    upper = hashed < 0
    near = (torch.where(upper, ~hashed, hashed).float() + 0.5) / 2**32
    return torch.where(upper, near.log(), (-near).log1p_()).neg_().log_().neg_()


def murmur3(seed: int, positions: Tensor, token_ids: Tensor) -> Tensor:
    """MurmurHash3 x86-32 of (int64 seed, uint32 position, uint32 token id), as int32 bits."""
    halves = torch.tensor([_int32(seed), _int32(seed >> 32)], dtype=torch.int32)
    state = positions.new_zeros((), dtype=torch.int32)
    for block in (*halves.to(positions.device), positions.int()[:, None], token_ids.int()):
        mixed = _rotate(block * _int32(0xCC9E2D51), 15) * _int32(0x1B873593)
        state = _rotate(state ^ mixed, 13) * 5 + _int32(0xE6546B64)
    state ^= 16  # the length in bytes
    state = (state ^ _shift(state, 16)) * _int32(0x85EBCA6B)
    state = (state ^ _shift(state, 13)) * _int32(0xC2B2AE35)
    return state ^ _shift(state, 16)


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _shift(bits: Tensor, by: int) -> Tensor:
    """A right shift that fills with zeros, which torch lacks for signed integers."""
    return (bits >> by) & ((1 << (32 - by)) - 1)


def _rotate(bits: Tensor, by: int) -> Tensor:
    return (bits << by) | _shift(bits, 32 - by)
