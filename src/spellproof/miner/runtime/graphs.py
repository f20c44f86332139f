"""CUDA graphs for decoding, whose kernels take a GPU less time than Python takes to launch them.

A graph has fixed shapes, so a step is padded up to one of a few, each recorded on its first use.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spellproof.miner.runtime.attention import Batch, Decoder, KVCache, Padded, Span, padded_cells

log = logging.getLogger(__name__)

# Records what a function does. What it returns does that again, on the same memory.
Record = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

_SHORTEST = 256
# Attention copies out each cell of a step, a layer at a time. So many bytes cost less than
# launching that layer does. They also bound the memory that graphs keep for themselves.
_MOST_BYTES = 128 * 2**20
_MOST_ROWS = 128


class _Graph(NamedTuple):
    table: Tensor  # [rows, 3 + length]: each row's id, position and cell, then all its cells
    replay: Callable[[], Tensor]


class Graphs:
    def __init__(self, decoder: Decoder, device: torch.device, record: Record) -> None:
        self._decoder, self._device, self._record = decoder, device, record
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._broken = False

    def run(self, spans: list[Span], cache: KVCache) -> Tensor | None:
        """The logits, which the next step overwrites, or none if no graph serves this step."""
        if self._broken or not cache.layers or any(span.chunk.size > 1 for span in spans):
            return None
        longest = max(_SHORTEST, *(span.chunk.end for span in spans))
        shape = rows, length = _rounded_up(len(spans)), _rounded_up(longest)
        cell_bytes = next(iter(cache.layers.values()))[0].nbytes
        if rows > _MOST_ROWS or rows * length * cell_bytes > _MOST_BYTES:
            return None
        # Spare rows repeat the last one, and so write to its cell what it writes.
        full = spans + spans[-1:] * (rows - len(spans))
        firsts = [(chunk.ids[0], chunk.start, cells[-1]) for chunk, cells in full]
        table = torch.from_numpy(np.hstack([firsts, padded_cells(full, length)]))
        if graph := self._graphs.get(shape):
            graph.table.copy_(table)
            return graph.replay()[: len(spans)]
        return self._add(shape, table.to(self._device), cache)[: len(spans)]

    def _add(self, shape: tuple[int, int], table: Tensor, cache: KVCache) -> Tensor:
        """Takes the step plainly, and keeps a graph of it if that gives the same logits."""

        def step() -> Tensor:
            ids, positions, written = table[:, :3].T.contiguous()
            last = torch.arange(len(table), device=table.device)
            group = Padded(table[:, 3:], positions, size=1)
            return self._decoder(Batch(ids, positions, last, written, [group], cache))

        logits = step()
        try:
            replay = self._record(step)
            torch.testing.assert_close(replay(), logits, equal_nan=True)
        except (RuntimeError, AssertionError):
            log.exception("a CUDA graph failed, so decoding goes on without them")
            self._broken = True
            self._graphs.clear()
            return step()  # a false replay may have spoilt these cells
        self._graphs[shape] = _Graph(table, replay)
        return logits


def recorder(device: torch.device) -> Record | None:
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()  # one runs at a time, so they share their scratch memory

    def record(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = function()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record


def _rounded_up(count: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power
