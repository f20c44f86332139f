"""The sampling rule, which is vLLM's: engines apply it, and the audit replays it.

The token is the argmax of `logit / T + g` over the tokens that truncation keeps, where `g` is
Gumbel noise hashed from the seed, the position and the token id. The noise has no state, so any
machine can replay any position.

Every function takes consecutive positions of one stream: one row in an engine, many in an audit.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from spellproof.protocol.sampling import Sampling

# No noise is below -3.13, and a hash of `_LUCKY` or more gives none above 4.85. So a token that
# trails the best score by `_FAR` can win only with a lower hash, as one token in 128 has.
_LUCKY = 2**25
_FAR = 8.0

_Bits = TypeVar("_Bits", int, Tensor)


def draw(logits: Tensor, sampling: Sampling, ids: Sequence[int], prompt_length: int) -> Tensor:
    """The token at each row of `logits` [rows, vocab].

    `ids` holds the prompt and then the output. The last row is the model's answer to all of `ids`,
    the row before it to all but the last, and so on.
    """
    scores = score(logits, sampling, ids, prompt_length)
    if sampling.greedy:
        return scores.argmax(-1)
    positions = torch.arange(len(ids) - len(logits), len(ids), device=logits.device)
    token_ids = torch.arange(logits.shape[-1], dtype=torch.int32, device=logits.device)
    hashed, lowest = murmur3(sampling.seed, positions, token_ids), cutoff(scores, sampling)
    if scores.is_cpu:  # a GPU would lose more by the sync than it saves
        far = scores < scores.amax(-1, keepdim=True) - _FAR
        can_win = (~far | (hashed & -_LUCKY).logical_not()).nonzero()[:, 1].unique()
        token_ids, scores, hashed = token_ids[can_win], scores[:, can_win], hashed[:, can_win]
    dropped = scores < lowest[:, None]
    return token_ids[(scores + _noise(hashed)).masked_fill_(dropped, -math.inf).argmax(-1)].long()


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
    return _noise(murmur3(seed, positions, token_ids))


def _noise(hashed: Tensor) -> Tensor:
    # Of u and 1 - u, the one below a half is exact enough in float32 to take a logarithm of.
    upper = hashed < 0
    near = (torch.where(upper, ~hashed, hashed).float() + 0.5) / 2**32
    return torch.where(upper, near.log(), (-near).log1p_()).neg_().log_().neg_()


def murmur3(seed: int, positions: Tensor, token_ids: Tensor) -> Tensor:
    """MurmurHash3 x86-32 of (int64 seed, uint32 position, uint32 token id), as int32 bits."""
    # Python mixes the few numbers that a row shares much faster than torch does.
    seeded = _mix(_mix(0, _int32(seed)), _int32(seed >> 32))
    rows = [_mix(seeded, position) for position in positions.tolist()]
    state = _mix(positions.new_tensor(rows, dtype=torch.int32)[:, None], token_ids.int())
    state ^= 16  # the length in bytes
    state = (state ^ _shift(state, 16)) * _int32(0x85EBCA6B)
    state = (state ^ _shift(state, 13)) * _int32(0xC2B2AE35)
    return state ^ _shift(state, 16)


def _mix(state: _Bits, block: _Bits) -> _Bits:
    mixed = _rotate(_int32(block * _int32(0xCC9E2D51)), 15) * _int32(0x1B873593)
    return _int32(_rotate(_int32(state ^ mixed), 13) * 5 + _int32(0xE6546B64))


def _int32(value: _Bits) -> _Bits:
    """An int32 tensor wraps by itself."""
    return (value + 2**31) % 2**32 - 2**31 if isinstance(value, int) else value


def _shift(bits: _Bits, by: int) -> _Bits:
    """A right shift that fills with zeros, which torch lacks for signed integers."""
    return (bits >> by) & ((1 << (32 - by)) - 1)


def _rotate(bits: _Bits, by: int) -> _Bits:
    return (bits << by) | _shift(bits, 32 - by)
