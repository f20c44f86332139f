"""The sampling rule, which is vLLM's: engines apply it, and the audit replays it.

The token is the argmax of `logit / T + g` over the tokens that truncation keeps, where `g` is
Gumbel noise hashed from the seed, the position and the token id. The noise has no state, so any
machine can replay any position.

A `Rule` takes many rows at once: one of each stream in an engine, many of one stream in an audit.
Off the CPU it reads nothing back from the device, and no shape depends on a logit.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from spellproof.protocol.sampling import Sampling

# The noise of the highest hash is -3.13. The rest is room for rounding.
_LEAST_NOISE = -3.2

# A CPU ranks this many tokens for top-p, which is enough at most positions, and then more.
_FIRST_RANKED = 128

_Words = NDArray[np.uint32]
_Bits = TypeVar("_Bits", Tensor, int)


class Row(NamedTuple):
    """The model's answer to the first `seen` of `ids`, which hold a prompt and then output."""

    sampling: Sampling
    ids: Sequence[int]
    prompt_length: int
    seen: int


class Rule:
    """The rule for logits of the shape [rows, vocab] and the device of `like`."""

    def __init__(self, rows: Sequence[Row], like: Tensor) -> None:
        self._rows, self._vocab_size, self._device = rows, like.shape[1], like.device
        self._samplings = [row.sampling for row in rows]

    @classmethod
    def along(
        cls, logits: Tensor, sampling: Sampling, ids: Sequence[int], prompt_length: int
    ) -> Self:
        """For consecutive positions of one stream. The last row is the model's answer to all of
        `ids`, the row before it to all but the last, and so on."""
        seen = range(len(ids) - len(logits) + 1, len(ids) + 1)
        return cls([Row(sampling, ids, prompt_length, each) for each in seen], logits)

    def draw(self, logits: Tensor) -> Tensor:
        """The token at each row. [rows]"""
        scores = self.score(logits)
        if all(sampling.greedy for sampling in self._samplings):
            return scores.argmax(-1)
        totals, token_ids = self.race(scores, self.cutoff(scores))
        return token_ids.gather(1, totals.argmax(1, keepdim=True))[:, 0]

    def score(self, logits: Tensor) -> Tensor:
        """`logits` in float32, after the bias, the penalties and the temperature."""
        temperatures = self._column(each.temperature or 1 for each in self._samplings)
        biases, repeats, fines = (
            self._entries(map(kind, self._rows)) for kind in (_biases, _repeats, _fines)
        )
        if not (biases or repeats or fines):
            return logits.float().contiguous() / temperatures
        scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        flat = scores.view(-1)
        if biases:
            flat.index_add_(0, *biases)
        if repeats:
            at, penalty = repeats
            before = flat[at]
            flat[at] = torch.where(before > 0, before / penalty, before * penalty)
        if fines:
            flat.index_add_(0, *fines, alpha=-1)
        return scores.div_(temperatures)

    def cutoff(self, scores: Tensor) -> Tensor:
        """The lowest score that min-p, then top-k, then top-p keep in each row. [rows, 1]

        Tokens that tie with the last one kept are kept too.
        """
        lowest = scores.new_full((len(scores), 1), -math.inf)
        drawn = {row: each for row, each in enumerate(self._samplings) if not each.greedy}
        if gaps := {row: math.log(each.min_p) for row, each in drawn.items() if each.min_p}:
            at = self._tensor([*gaps])
            lowest[at] = scores.amax(1, keepdim=True)[at] + self._column(gaps.values())
        if ks := {row: k for row, each in drawn.items() if 0 < (k := each.top_k) < scores.shape[1]}:
            at, last = self._tensor([*ks]), self._tensor([*ks.values()])[:, None] - 1
            edge = scores.index_select(0, at).topk(max(ks.values())).values.gather(1, last)
            lowest[at] = lowest[at].maximum(edge)
        if ps := {row: each.top_p for row, each in drawn.items() if each.top_p < 1}:
            at = self._tensor([*ps])
            left = scores.index_select(0, at)
            if gaps or ks:
                left.masked_fill_(left < lowest[at], -math.inf)
            ranked = _FIRST_RANKED if scores.is_cpu else self._vocab_size
            edge = _top_p_edge(left, left.softmax(1), self._column(ps.values()), ranked)
            lowest[at] = lowest[at].maximum(edge)
        return lowest

    def hashes(self, token_ids: Tensor | None = None) -> Tensor:
        """What `noise` turns into the noise of `token_ids` [rows, count], or of every token."""
        blocks = self._blocks if token_ids is None else self._blocks[token_ids]
        return _finish(self._states[:, None] ^ blocks)

    def race(self, scores: Tensor, lowest: Tensor, places: int = 1) -> tuple[Tensor, Tensor]:
        """Score plus noise, and the id, of at least those tokens that can take one of the first
        `places`. Each is [rows, contenders]; a token that is not kept totals minus infinity."""
        if scores.is_cpu:  # a GPU would lose more by the sync than it saves
            rows, token_ids = _contenders(scores, self._states, self._blocks, places)
            scores = scores.take(rows * self._vocab_size + token_ids)
            hashes = _finish(self._states.take(rows) ^ self._blocks.take(token_ids))
        else:
            rows, hashes = torch.arange(len(scores), device=self._device)[:, None], self.hashes()
            token_ids = torch.arange(self._vocab_size, device=self._device).expand_as(scores)
        loudness = self._column(not each.greedy for each in self._samplings).take(rows)
        totals = scores.addcmul(noise(hashes), loudness)
        totals.masked_fill_(scores < lowest.take(rows), -math.inf)
        if not scores.is_cpu:
            return totals, token_ids
        counts = rows.bincount().tolist()
        return (
            pad_sequence([*totals.split(counts)], batch_first=True, padding_value=-math.inf),
            pad_sequence([*token_ids.split(counts)], batch_first=True),
        )

    @cached_property
    def _states(self) -> Tensor:
        seeds = [sampling.seed for sampling in self._samplings]
        return self._tensor(_states(seeds, [row.seen - 1 for row in self._rows]))

    @property
    def _blocks(self) -> Tensor:
        return _vocabulary_blocks(self._vocab_size, self._device)

    def _entries(self, by_row: Iterable[tuple[Any, Any] | None]) -> tuple[Tensor, Tensor] | None:
        """Each row's token ids and their values, as places in the flat scores and values."""
        places, values = [], []
        for row, found in enumerate(by_row):
            if found:
                places.append(np.asarray(found[0], np.int64) + row * self._vocab_size)
                values.append(np.asarray(found[1], np.float32))
        if not places:
            return None
        return self._tensor(np.concatenate(places)), self._tensor(np.concatenate(values))

    def _column(self, values: Iterable[float]) -> Tensor:
        return self._tensor(np.fromiter(values, np.float32)[:, None])

    def _tensor(self, values: NDArray[Any] | list[int]) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(self._device, non_blocking=True)


def draw(logits: Tensor, sampling: Sampling, ids: Sequence[int], prompt_length: int) -> Tensor:
    """`Rule.draw`, along one stream."""
    return Rule.along(logits, sampling, ids, prompt_length).draw(logits)


def score(logits: Tensor, sampling: Sampling, ids: Sequence[int], prompt_length: int) -> Tensor:
    """`Rule.score`, along one stream."""
    return Rule.along(logits, sampling, ids, prompt_length).score(logits)


def _biases(row: Row) -> tuple[list[int], list[float]] | None:
    bias = row.sampling.logit_bias
    return ([*bias], [*bias.values()]) if bias else None


def _repeats(row: Row) -> tuple[Sequence[int], list[float]] | None:
    penalty = row.sampling.repetition_penalty
    return (row.ids[: row.seen], [penalty] * row.seen) if penalty != 1 else None


def _fines(row: Row) -> tuple[NDArray[np.int64], NDArray[np.float32]] | None:
    frequency, presence = row.sampling.frequency_penalty, row.sampling.presence_penalty
    if not (frequency or presence):
        return None
    token_ids, counts = np.unique(row.ids[row.prompt_length : row.seen], return_counts=True)
    return token_ids, frequency * counts.astype(np.float32) + presence


def _top_p_edge(scores: Tensor, shares: Tensor, top_p: Tensor, ranked: int) -> Tensor:
    """The score of the token with which `shares` add up to `top_p`. [rows, 1]"""
    ranked = min(ranked, shares.shape[1])
    best = shares.topk(ranked)
    ahead = (best.values.cumsum(1) < top_p).sum(1, keepdim=True)
    edge = scores.gather(1, best.indices.gather(1, ahead.clamp(max=ranked - 1)))
    if ranked < shares.shape[1] and len(at := (ahead[:, 0] == ranked).nonzero()[:, 0]):
        edge[at] = _top_p_edge(scores[at], shares[at], top_p[at], 8 * ranked)
    return edge


def _contenders(
    scores: Tensor, states: Tensor, blocks: Tensor, places: int
) -> tuple[Tensor, Tensor]:
    """Their rows and token ids, in order. numpy searches six times as fast as torch."""
    values, vocab_size = scores.numpy(), scores.shape[1]
    stretches = np.arange(0, vocab_size, max(1, vocab_size // 64))
    # So many tokens, each the best of a stretch, score at least this.
    bar = np.sort(np.maximum.reduceat(values, stretches, axis=1))[:, -places]
    contends = np.empty(values.shape, np.bool_)
    _mark_contenders(values, bar + _LEAST_NOISE, states.numpy(), blocks.numpy(), contends)
    rows, token_ids = np.divmod(np.flatnonzero(contends), vocab_size)
    return torch.from_numpy(rows), torch.from_numpy(token_ids)


@numba.njit(nogil=True)
def _mark_contenders(scores: Any, least: Any, states: Any, blocks: Any, contends: Any) -> None:
    """Marks the tokens whose total may reach `least`. A token's noise is under -ln(u), and the
    bits of a float32, read as a number, are a lower bound on its logarithm that costs nothing."""
    for row in range(len(scores)):
        bar, state = least[row], states[row]
        for token_id in range(len(blocks)):
            hashed = np.float32(np.uint32(_finish(state ^ blocks[token_id]))) + np.float32(0.5)
            halvings = np.float32(np.int32(((127 + 32) << 23) - np.float32(hashed).view(np.int32)))
            most = scores[row, token_id] + halvings * np.float32(math.log(2) / 2**23)
            contends[row, token_id] = not most < bar


def noise(hashes: Tensor) -> Tensor:
    """-ln(-ln(1 - u)), for u = (hash + 0.5) / 2^32."""
    # Of u and 1 - u, the one below a half is exact enough in float32 to take a logarithm of.
    near = (hashes ^ (hashes >> 31)).float().add_(0.5).mul_(2**-32)
    return torch.where(hashes < 0, near.log(), (-near).log1p_()).neg_().log_().neg_()


# The hash is MurmurHash3 x86-32 of (int64 seed, uint32 position, uint32 token id), as int32 bits,
# where a position is the index of the last input token. Its last round rotates the XOR of the state
# and the token's block. Each is rotated beforehand, so that less is done for every pair of them.


def _states(seeds: list[int], positions: list[int]) -> NDArray[np.int32]:
    low, high = np.array(seeds, "<i8").view("<u4").reshape(-1, 2).T
    state = np.zeros_like(low)
    for word in (low, high, np.array(positions, np.uint32)):
        state = _rotate(state ^ _block(word), 13) * 5 + 0xE6546B64
    return _rotate(state, 13).view(np.int32)


@lru_cache(maxsize=4)
def _vocabulary_blocks(vocab_size: int, device: torch.device) -> Tensor:
    blocks = _rotate(_block(np.arange(vocab_size, dtype=np.uint32)), 13)
    return torch.from_numpy(blocks.view(np.int32)).to(device)


@register_jitable
def _finish(bits: _Bits) -> _Bits:
    """In place on a tensor, and compiled for one number. Only the low 32 bits count."""
    bits *= 5
    bits += 0xE6546B64 - 2**32
    bits ^= 16  # bytes in all
    bits ^= (bits >> 16) & 0xFFFF  # torch lacks a right shift that fills with zeros
    bits *= 0x85EBCA6B - 2**32
    bits ^= (bits >> 13) & 0x7FFFF
    bits *= 0xC2B2AE35 - 2**32
    bits ^= (bits >> 16) & 0xFFFF
    return bits


def _block(word: _Words) -> _Words:
    return _rotate(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)


def _rotate(word: _Words, by: int) -> _Words:
    return (word << np.uint32(by)) | (word >> np.uint32(32 - by))
