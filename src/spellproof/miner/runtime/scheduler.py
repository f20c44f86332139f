"""Continuous batching: each step decodes every running sequence and prefills a bounded amount."""

import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from spellproof.miner.engine import EngineError
from spellproof.miner.runtime.runner import Chunk, Runner, Sequence
from spellproof.protocol.job import Token

log = logging.getLogger(__name__)

Sampler = Callable[[Tensor, list[Sequence]], list[Token]]


class Outcome(NamedTuple):
    sequence: Sequence
    result: Token | EngineError
    final: bool


class Scheduler:
    def __init__(self, runner: Runner, sample: Sampler, *, slots: int, prefill: int) -> None:
        self.waiting: deque[Sequence] = deque()  # another thread may append
        self.running: list[Sequence] = []  # oldest first
        self._runner = runner
        self._sample = sample
        self._slots = slots
        self._prefill = prefill

    def step(self) -> list[Outcome]:
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self._retire(sequence)
        self._admit()
        chunks = self._plan()
        while sum(chunk.size for chunk in chunks) > self._runner.room:
            self._preempt()
            chunks = self._plan()
        outcomes = self._run(chunks) if chunks else []
        for outcome in outcomes:
            if outcome.final:
                self._retire(outcome.sequence)
        return outcomes

    def _admit(self) -> None:
        # What the running sequences still need, and a token more, so as not to preempt at once.
        room = self._runner.room - sum(sequence.pending + 1 for sequence in self.running)
        while self.waiting:
            if self.waiting[0].cancelled:
                self.waiting.popleft()
                continue
            room -= len(self.waiting[0].ids)
            if self.running and (room < 0 or len(self.running) >= self._slots):
                return
            self.running.append(self.waiting.popleft())

    def _plan(self) -> list[Chunk]:
        """Half the prefill goes to the oldest prompt and the rest to the shortest, so that a long
        prompt neither starves nor keeps short ones waiting."""
        for sequence in self.running:
            if sequence.pending > 1:
                self._runner.reuse(sequence)
        counts = {sequence: 1 for sequence in self.running if sequence.pending == 1}
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        if prompts and not self._runner.takes_chunks:
            counts[prompts[0]] = prompts[0].pending
        elif prompts:
            counts[prompts[0]] = min(prompts[0].pending, self._prefill // 2)
            budget = self._prefill - counts[prompts[0]]
            for sequence in sorted(prompts, key=lambda sequence: sequence.pending):
                if extra := min(budget, sequence.pending - counts.get(sequence, 0)):
                    counts[sequence] = counts.get(sequence, 0) + extra
                    budget -= extra
        return [Chunk(each, each.cached, each.cached + count) for each, count in counts.items()]

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        try:
            logits = self._runner.forward(chunks)
            rows = [row for row, chunk in enumerate(chunks) if not chunk.sequence.pending]
            ready = [chunks[row].sequence for row in rows]
            if len(ready) < len(chunks):
                logits = logits[rows]
            tokens = self._sample(logits, ready) if ready else []
        except Exception as error:  # such as a GPU out of memory: the next step may well work
            log.exception("a step of %d sequences failed", len(chunks))
            failure = f"the model's step failed with {type(error).__name__}"
            return [Outcome(chunk.sequence, EngineError(failure), True) for chunk in chunks]
        return [
            Outcome(sequence, token, sequence.append(token.id))
            for sequence, token in zip(ready, tokens, strict=True)
        ]

    def _preempt(self) -> None:
        """Send the youngest sequence back to wait. It will run its ids again."""
        self.waiting.appendleft(youngest := self.running[-1])
        self._retire(youngest)

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._runner.release(sequence)
        sequence.cached = 0
