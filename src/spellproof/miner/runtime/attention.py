"""Attention for a packed batch: the chunks of many sequences end to end, with no padding."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spellproof.miner.runtime import compiled
from spellproof.miner.runtime.compiled import array
from spellproof.miner.runtime.runner import Chunk

# Decoding sequences attend together, padded to the longest. A group ends where padding would pass
# this many tokens for one sequence, which costs about as much as one more call.
_PADDING_TOKENS = 64


class KVCache:
    """Every layer's keys and values, by cell. A layer's shape is learnt on its first write."""

    def __init__(self, cells: int) -> None:
        self.cells = cells
        self.layers: dict[int, Tensor] = {}  # each [cells, 2 * kv_heads, head_dim]

    def write(self, layer: int, cells: Tensor, entries: Tensor) -> Tensor:
        if layer not in self.layers:
            self.layers[layer] = entries.new_empty((self.cells, *entries.shape[1:]))
        return self.layers[layer].index_copy_(0, cells, entries)


class Span(NamedTuple):
    """A chunk, and the cells of its sequence up to the chunk's end."""

    chunk: Chunk
    cells: NDArray[np.int64]


def padded_cells(spans: list[Span], length: int) -> NDArray[np.int64]:
    """[spans, length]. Each is padded with its own first cell: a mask hides no other's NaN."""
    cells = np.empty((len(spans), length), np.int64)
    for row, span in zip(cells, spans, strict=True):
        row[: span.chunk.end], row[span.chunk.end :] = span.cells, span.cells[0]
    return cells


class Padded:
    """Chunks of one size that attend in one call."""

    def __init__(self, cells: Tensor, starts: Tensor, size: int) -> None:
        (self.chunks, self.length), self.size = cells.shape, size
        self._cells, self._starts = cells.flatten(), starts
        self._masks: dict[int | None, Tensor] = {}

    @classmethod
    def of(cls, spans: list[Span], device: torch.device) -> Self:
        """The longest comes first."""
        cells = torch.from_numpy(padded_cells(spans, spans[0].chunk.end)).to(device)
        starts = torch.tensor([span.chunk.start for span in spans], device=device)
        return cls(cells, starts, spans[0].chunk.size)

    def attend(self, queries: Tensor, layer: Tensor, scale: float, window: int | None) -> Tensor:
        """`queries` [tokens, heads, head_dim] to [tokens, heads * head_dim]."""
        _, heads, head_dim = queries.shape
        kv_heads = layer.shape[1] // 2
        entries = layer.index_select(0, self._cells).view(self.chunks, -1, 2, kv_heads, head_dim)
        keys, values = entries.permute(2, 0, 3, 1, 4)  # each [chunks, kv_heads, length, head_dim]
        # The query heads that share a key head become rows, so that no key is copied for them.
        queries = queries.view(self.chunks, self.size, kv_heads, -1, head_dim).transpose(1, 2)
        if window not in self._masks:
            self._masks[window] = self._mask(window, heads // kv_heads, queries.dtype)
        mixed = scaled_dot_product_attention(
            queries.flatten(2, 3), keys, values, self._masks[window], scale=scale
        )
        return (
            torch.unflatten(mixed, 2, (self.size, -1)).transpose(1, 2).reshape(-1, heads * head_dim)
        )

    def _mask(self, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        """What to add to the scores. [chunks, 1, size * sharing, length]"""
        offsets = torch.arange(self.size * sharing, device=self._starts.device) // sharing
        asking = (self._starts[:, None] + offsets)[:, None, :, None]
        seen = torch.arange(self.length, device=asking.device)
        hidden = (seen > asking) | (seen <= asking - window) if window else seen > asking
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)


class _InPlace:
    """Single tokens on a CPU. Nothing is padded, and no key or value is copied."""

    size = 1

    def __init__(self, spans: list[Span]) -> None:
        self.chunks = len(spans)
        self._cells = np.concatenate([span.cells for span in spans])
        self._ends = np.cumsum([0, *(span.chunk.end for span in spans)])

    def attend(self, queries: Tensor, layer: Tensor, scale: float, window: int | None) -> Tensor:
        mixed, seen = queries.contiguous(), window or len(self._cells)
        compiled.attend(array(mixed), array(layer), self._cells, self._ends, scale, seen)
        return mixed.view(self.chunks, -1)


@dataclass(frozen=True)
class Batch:
    """One step's input, and the attention that goes with it."""

    ids: Tensor  # [tokens], like the next
    positions: Tensor
    last: Tensor  # each span's last token, in the order in which they were given
    written: Tensor  # [tokens]: the cell of each
    groups: list[Padded | _InPlace]
    cache: KVCache

    @classmethod
    def of(
        cls, spans: list[Span], cache: KVCache, device: torch.device, *, in_place: bool = False
    ) -> Self:
        """`in_place` is for a model whose tensors the compiled kernels take."""
        chunks = [span.chunk for span in spans]
        order = sorted(range(len(spans)), key=lambda i: (chunks[i].size, -chunks[i].end))
        packed = [spans[index] for index in order]
        ids = [token_id for chunk, _ in packed for token_id in chunk.ids]
        positions = [at for chunk, _ in packed for at in range(chunk.start, chunk.end)]
        written = np.concatenate([cells[chunk.start :] for chunk, cells in packed])
        last = np.empty(len(spans), np.int64)
        last[order] = np.cumsum([chunk.size for chunk, _ in packed]) - 1
        single = [span for span in packed if span.chunk.size == 1] if in_place else []
        groups: list[Padded | _InPlace] = [_InPlace(single)] if single else []
        groups += [Padded.of(group, device) for group in _grouped(packed[len(single) :])]
        put = partial(torch.as_tensor, device=device)
        return cls(put(ids), put(positions), put(last), put(written), groups, cache)

    def attend(
        self, layer: int, queries: Tensor, entries: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Store `entries` [tokens, 2 * kv_heads, head_dim], which are keys and then values, and
        answer `queries` [tokens, heads, head_dim], perhaps in place. [tokens, heads * head_dim]"""
        stored = self.cache.write(layer, self.written, entries)
        if len(self.groups) == 1:
            return self.groups[0].attend(queries, stored, scale, window)
        parts = queries.split([group.chunks * group.size for group in self.groups])
        pairs = zip(self.groups, parts, strict=True)
        return torch.cat([group.attend(part, stored, scale, window) for group, part in pairs])


# The logits after each span of a batch. [spans, vocab]
Decoder = Callable[[Batch], Tensor]


def _grouped(spans: list[Span]) -> Iterator[list[Span]]:
    """Runs of equal size and similar length, from spans sorted by size and then longest first."""
    group = spans[:1]
    for span in spans[1:]:
        longest = group[0].chunk
        slack = max(_PADDING_TOKENS, longest.end // 4)
        if span.chunk.size != longest.size or longest.end - span.chunk.end > slack:
            yield group
            group = []
        group.append(span)
    if group:
        yield group
