"""An engine with no model, for tests and benchmarks. Its evidence would fail any audit."""

import asyncio
import hashlib
import zlib
from array import array
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from spellproof.miner.engine import OnChange
from spellproof.protocol import evidence
from spellproof.protocol.grammar import Grammars, barred
from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import Grant
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

# A job's whole output, from its first position, or a function that gives it.
Script = Sequence[int] | Callable[[Job], Sequence[int]]

_LOGPROBS = [-0.5 - rank for rank in range(evidence.TOP)]


class ScriptedEngine:
    """Writes `script` and then ends its turn. With no script it fills the job's room with tokens
    hashed from the prompt, the seed and the position, so a resumed job continues identically.
    Those tokens follow the job's grammar, and a script does not.

    All streams step together, `pace` times a second, or as fast as they can if it is 0.
    """

    def __init__(
        self,
        release: Release,
        vocabulary: Vocabulary,
        *,
        script: Script | None = None,
        pace: float = 0,
        slots: int = 16,
        context_length: int | None = None,
    ) -> None:
        self.capacity = Grant(slots, context_length or release.context_length)
        self.running = 0  # jobs that have started and are not yet finished or cancelled
        self._release = release
        self._spellings = vocabulary.spellings
        self._grammars = Grammars(vocabulary.tokenizer_json, release)
        self._script = script
        self._pace = pace
        silent = vocabulary.control_ids.union(release.end_of_turn_ids)
        self._words = [i for i, word in enumerate(self._spellings) if word and i not in silent]
        self._token = cache(self._make_token)
        self._next_step: asyncio.Event | None = None

    def token_ids(self, job: Job) -> Iterator[int]:
        """What `generate` sends for `job`, for a test to compare against."""
        stop_ids = job.stop_ids(self._release)
        for _, token_id in zip(range(job.room), self._output(job), strict=False):
            yield token_id
            if token_id in stop_ids:
                return

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        self.running += 1
        try:
            for token_id in self.token_ids(job):
                await (self._step().wait() if self._pace else asyncio.sleep(0))
                yield self._token(token_id)
        finally:
            self.running -= 1

    async def watch(self, on_change: OnChange) -> None:
        pass

    async def close(self) -> None:
        pass

    def _output(self, job: Job) -> Iterator[int]:
        start = len(job.resumed_ids)
        if self._script is not None:
            yield from (self._script(job) if callable(self._script) else self._script)[start:]
            yield from self._release.end_of_turn_ids[:1]
            return
        question = zlib.crc32(array("q", [job.sampling.seed, *job.prompt_ids]))
        grammar = job.sampling.grammar
        cursor = self._grammars.cursor(grammar, job.resumed_ids, strict=False) if grammar else None
        for position in range(start, job.sampling.max_tokens):
            digest = hashlib.blake2s(array("q", [question, position]), digest_size=4).digest()
            words = self._allowed(cursor.mask) if cursor else self._words
            yield (token_id := int(words[int.from_bytes(digest) % len(words)]))
            if cursor:
                cursor.advance(token_id)

    def _allowed(self, mask: bytes) -> NDArray[np.intp]:
        return np.flatnonzero(~barred([mask], len(self._spellings)))

    def _make_token(self, token_id: int) -> Token:
        top_ids = [(token_id + rank) % len(self._spellings) for rank in range(evidence.TOP)]
        row = evidence.pack(_LOGPROBS[:1], [top_ids], [_LOGPROBS])
        return Token(token_id, self._spellings[token_id], row)

    def _step(self) -> asyncio.Event:
        """Set at the next multiple of the period, so that the pace does not drift."""
        if self._next_step is None or self._next_step.is_set():
            loop, self._next_step = asyncio.get_running_loop(), asyncio.Event()
            # A timer may fire a little early, which must not count as two steps.
            due = (int(loop.time() * self._pace + 0.5) + 1) / self._pace
            loop.call_at(due, self._next_step.set)
        return self._next_step
