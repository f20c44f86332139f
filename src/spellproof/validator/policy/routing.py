"""Which miner gets a job."""

import random
import statistics
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spellproof.protocol.job import Job
from spellproof.protocol.messages import Grant

# Slots are a miner's own claim, so free slots beyond these attract no more traffic. A large miner
# still gets more, because it stays free and fast while smaller ones fill.
FREE_SLOTS_COUNTED = 32
# A conversation stays where its prefix is cached unless another miner weighs this much more.
AFFINITY_ADVANTAGE = 2.0

# Prefill is at least this many times faster per token than decoding, even on a CPU.
PREFILL_SPEEDUP = 10
# Speed is an average over about this many of the latest tokens.
SPEED_MEMORY_TOKENS = 2000

PREFIX_BLOCK = 64
PREFIXES_REMEMBERED = 50_000


class Candidate(NamedTuple):
    address: str
    free_slots: int
    speed: float | None  # tokens per second and stream, once measured
    reliability: float


def can_serve(grant: Grant, job: Job) -> bool:
    return (
        grant.slots > 0
        and job.span <= grant.context_length
        and (grant.seeded or job.sampling.greedy)
        and (grant.resumes or not (job.resumed_ids and job.sampling.counts_output))
        and (grant.constrains or not job.sampling.grammar)
    )


def choose(candidates: Sequence[Candidate], has_prefix: str | None, rng: random.Random) -> int:
    """The index of a candidate. It is drawn by weight, so equal miners get equal shares, a slow
    one is still measured now and then, and nobody can tell who will get a job."""
    if len(candidates) == 1:
        return 0
    typical = statistics.median([each.speed for each in candidates if each.speed] or [1.0])
    weights = [
        min(each.free_slots, FREE_SLOTS_COUNTED) * (each.speed or typical) * each.reliability
        for each in candidates
    ]
    for index, each in enumerate(candidates):
        if each.address == has_prefix and weights[index] * AFFINITY_ADVANTAGE >= max(weights):
            return index
    return rng.choices(range(len(candidates)), weights)[0]


@dataclass
class Speed:
    """Measured as tokens arrive at the link, so a slow caller does not show in it."""

    tokens: float = 0.0
    seconds: float = 0.0

    @property
    def value(self) -> float | None:
        return self.tokens / self.seconds if self.seconds else None

    def observe(self, *, prompt: int, tokens: int, waiting: float, decoding: float) -> None:
        """The wait for the first token counts only where the prompt's length does not explain it.
        So a long prompt costs nothing, and holding tokens back to send in a burst gains nothing."""
        if tokens < 2:
            return
        explained = decoding / (tokens - 1) * (1 + prompt / PREFILL_SPEEDUP)
        kept = SPEED_MEMORY_TOKENS / (SPEED_MEMORY_TOKENS + tokens)
        self.tokens = self.tokens * kept + tokens - 1
        self.seconds = self.seconds * kept + decoding + max(0.0, waiting - explained)


class Prefixes:
    """Which miner last saw the start of a prompt, for each API key apart."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, str] = OrderedDict()

    def holder(self, marks: Sequence[int]) -> str | None:
        return next((self._holders[m] for m in reversed(marks) if m in self._holders), None)

    def remember(self, marks: Sequence[int], address: str) -> None:
        if marks:
            self._holders[marks[-1]] = address
            self._holders.move_to_end(marks[-1])
        if len(self._holders) > PREFIXES_REMEMBERED:
            self._holders.popitem(last=False)


def prefix_marks(key: int, prompt_ids: list[int]) -> Iterator[int]:
    """A hash of the prompt up to the end of each whole block."""
    mark = key
    for end in range(PREFIX_BLOCK, len(prompt_ids) + 1, PREFIX_BLOCK):
        mark = hash((mark, *prompt_ids[end - PREFIX_BLOCK : end]))
        yield mark
