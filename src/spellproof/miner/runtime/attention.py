"""Attention for a packed batch: the chunks of many sequences end to end, with no padding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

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


class _Group:
    """Chunks of one size that attend in one call."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self.chunks, self.size, self.length = len(spans), spans[0].chunk.size, spans[0].chunk.end
        cells = np.empty((self.chunks, self.length), np.int64)
        for row, span in zip(cells, spans, strict=True):
            # Pad with the sequence's own first cell: a mask does not hide another's NaN.
            row[: span.chunk.end], row[span.chunk.end :] = span.cells, span.cells[0]
        self.cells = torch.from_numpy(cells).flatten().to(device)
        self._starts = torch.tensor([span.chunk.start for span in spans], device=device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, queries: Tensor, layer: Tensor, scale: float, window: int | None) -> Tensor:
        """`queries` [tokens, heads, head_dim] to [tokens, heads * head_dim]."""
        _, heads, head_dim = queries.shape
        kv_heads = layer.shape[1] // 2
        entries = layer.index_select(0, self.cells).view(self.chunks, -1, 2, kv_heads, head_dim)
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


class _DecodingGroup(_Group):
    """Single tokens on a CPU, whose fused kernel takes twice as long over so few queries. Values
    are summed where they lie in the cache, and only keys are copied out."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        super().__init__(spans, device)
        self._plans: dict[tuple[int, int, int | None], tuple[Tensor, Tensor, Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, layer: Tensor, scale: float, window: int | None) -> Tensor:
        _, heads, head_dim = queries.shape
        shape = heads, layer.shape[1] // 2, window
        if shape not in self._plans:
            self._plans[shape] = self._plan(*shape)
        key_rows, value_rows, starts, mask = self._plans[shape]
        table, pairs = layer.view(-1, head_dim), mask.shape[0]
        keys = table.index_select(0, key_rows).float().view(pairs, -1, head_dim)
        scores = mask.baddbmm(queries.float().reshape(pairs, -1, head_dim), keys.mT, alpha=scale)
        shares = scores.softmax(-1).to(table.dtype).view(-1)
        mixed = torch.embedding_bag(table, value_rows, starts, per_sample_weights=shares)[0]
        return mixed.view(self.chunks, -1)

    def _plan(
        self, heads: int, kv_heads: int, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """With a layer as a table of single heads: the rows of each key head's keys, the rows of
        each query head's values and where those start, and a mask for each key head."""
        firsts = self.cells.view(self.chunks, 1, -1) * (2 * kv_heads)
        key_rows = firsts + torch.arange(kv_heads)[:, None]
        value_rows = (key_rows + kv_heads).repeat_interleave(heads // kv_heads, 1).flatten()
        mask = self._mask(window, 1, torch.float32)[:, 0].repeat_interleave(kv_heads, 0)
        return key_rows.flatten(), value_rows, torch.arange(0, len(value_rows), self.length), mask


class Batch:
    """One step's input, and the attention that goes with it."""

    def __init__(self, spans: list[Span], cache: KVCache, device: torch.device) -> None:
        chunks = [span.chunk for span in spans]
        order = sorted(range(len(spans)), key=lambda i: (chunks[i].size, -chunks[i].end))
        packed = [spans[index] for index in order]
        ids = [token_id for chunk, _ in packed for token_id in chunk.ids]
        positions = [at for chunk, _ in packed for at in range(chunk.start, chunk.end)]
        written = np.concatenate([cells[chunk.start :] for chunk, cells in packed])
        last = np.empty(len(spans), np.int64)
        last[order] = np.cumsum([chunk.size for chunk, _ in packed]) - 1
        self.ids = torch.tensor(ids, device=device)  # [tokens]
        self.positions = torch.tensor(positions, device=device)  # [tokens]
        self.last = torch.from_numpy(last).to(device)  # each span's last token, in the given order
        self._written = torch.from_numpy(written).to(device)
        on_cpu = device.type == "cpu"
        self._groups = [
            (_DecodingGroup if on_cpu and group[0].chunk.size == 1 else _Group)(group, device)
            for group in _grouped(packed)
        ]
        self._sizes = [group.chunks * group.size for group in self._groups]
        self._cache = cache

    def attend(
        self, layer: int, queries: Tensor, entries: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Store `entries` [tokens, 2 * kv_heads, head_dim], which are keys and then values, and
        answer `queries` [tokens, heads, head_dim]. [tokens, heads * head_dim]"""
        stored = self._cache.write(layer, self._written, entries)
        if len(self._groups) == 1:
            return self._groups[0].attend(queries, stored, scale, window)
        parts = zip(self._groups, queries.split(self._sizes), strict=True)
        return torch.cat([group.attend(part, stored, scale, window) for group, part in parts])


def _grouped(spans: list[Span]) -> Iterator[list[Span]]:
    """Runs of equal size and similar length, from spans sorted by size and then longest first."""
    group = [spans[0]]
    for span in spans[1:]:
        longest = group[0].chunk
        slack = max(_PADDING_TOKENS, longest.end // 4)
        if span.chunk.size != longest.size or longest.end - span.chunk.end > slack:
            yield group
            group = []
        group.append(span)
    yield group
