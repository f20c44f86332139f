"""The runner for models whose only memory is attention: one pass a step, over a shared cache."""

import logging
from array import array
from collections import defaultdict
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor

from spellproof.miner.runtime import compiled
from spellproof.miner.runtime.attention import Batch, Decoder, KVCache, Span
from spellproof.miner.runtime.cells import START, Cells
from spellproof.miner.runtime.graphs import Graphs
from spellproof.miner.runtime.runner import Chunk, Sequence
from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import Sampling

log = logging.getLogger(__name__)

# Of the memory that is free once the model has loaded. A GPU's remainder is for activations; a
# host's is also for other programs.
_SHARE_OF_FREE = {"cuda": 0.8, "cpu": 0.25}
# Host memory is taken as cells are first written. Prefixes that no job holds stop claiming more at
# this size, so that a miner's footprint follows its load and not its uptime.
_HOST_PREFIX_BYTES = 256 * 2**20


class PagedRunner:
    takes_chunks = True

    def __init__(
        self,
        decoder: Decoder,
        like: Tensor,
        *,
        slots: int,
        context_length: int,
        cache_bytes: int | None,
        graphs: Graphs | None = None,
    ) -> None:
        """The model computes on the device of `like`, and in its precision."""
        self._decoder = decoder
        self._device = device = like.device
        self._graphs = graphs
        self._in_place = compiled.takes(like)
        cell_bytes = self._measure_cell()
        count = min(slots * context_length, (cache_bytes or _spare_bytes(device)) // cell_bytes)
        if count < 2:
            raise SetupError(f"the KV cache has no room: one token takes {cell_bytes} bytes")
        keep = min(count, _HOST_PREFIX_BYTES // cell_bytes) if device.type == "cpu" else count
        self.context_length = min(context_length, count)
        self.cache = KVCache(count)
        self._cells = Cells(count, keep=keep)
        self._held: defaultdict[Sequence, array[int]] = defaultdict(partial(array, "q"))

    @property
    def room(self) -> int:
        return self._cells.room

    def reuse(self, sequence: Sequence) -> None:
        held = self._held[sequence]
        while sequence.pending > 1:  # the last id is always run, for its logits
            cell = self._cells.find(held[-1] if held else START, sequence.ids[sequence.cached])
            if cell is None:
                return
            held.append(cell)
            sequence.cached += 1

    def forward(self, chunks: list[Chunk]) -> Tensor:
        spans = []
        for chunk in chunks:
            held = self._held[chunk.sequence]
            held.extend(self._cells.take() for _ in range(chunk.size))
            spans.append(Span(chunk, np.array(held)))
        logits = self._step(spans)
        for sequence, start, end in chunks:
            held = self._held[sequence]
            for at in range(start, end):
                before = held[at - 1] if at else START
                held[at] = self._cells.publish(held[at], before, sequence.ids[at])
            sequence.cached = end
        return logits

    def release(self, sequence: Sequence) -> None:
        for cell in reversed(self._held.pop(sequence, ())):
            self._cells.let_go(cell)

    def _step(self, spans: list[Span]) -> Tensor:
        if self._graphs:
            try:
                logits = self._graphs.run(spans, self.cache)
                return self._run(spans, self.cache) if logits is None else logits
            except torch.OutOfMemoryError:
                log.warning("out of memory, so decoding goes on without CUDA graphs")
                self._graphs = None
        return self._run(spans, self.cache)

    def _run(self, spans: list[Span], cache: KVCache) -> Tensor:
        if self._in_place:
            compiled.match_threads()
        return self._decoder(Batch.of(spans, cache, self._device, in_place=self._in_place))

    def _measure_cell(self) -> int:
        """Run one token, which also shows at start-up that the model runs at all."""
        job = Job(id="", prompt_ids=[0], sampling=Sampling(max_tokens=1))
        span = Span(Chunk(Sequence(job, frozenset()), 0, 1), np.zeros(1, np.int64))
        self._run([span], cache := KVCache(1))
        return sum(layer.nbytes for layer in cache.layers.values())


def _spare_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE["cuda"])
    return int(psutil.virtual_memory().available * _SHARE_OF_FREE["cpu"])
