"""What callers have lately paid for, so that audits and probes go where the money is."""

import random
from collections import deque
from typing import NamedTuple

# Enough jobs to show a kind that is one in a hundred. Older ones are forgotten, so that nobody can
# buy a lasting supply of long, paid probes with one request on a quiet day.
_JOBS = 1000
_SECONDS = 3600.0

# A probe's length is this near a real prompt's, so that it never copies one.
_JITTER = 0.1


class _Paid(NamedTuple):
    at: float
    prompt_tokens: int
    earned: int


class Demand:
    def __init__(self) -> None:
        self._jobs: deque[_Paid] = deque()
        self._earned = 0

    def note(self, prompt_tokens: int, earned: int, now: float) -> None:
        self._jobs.append(_Paid(now, prompt_tokens, earned))
        self._earned += earned
        self._forget(now)

    def worth(self, earned: int) -> float:
        """How many average jobs earn as much as this one."""
        return earned * len(self._jobs) / self._earned if self._earned else 1.0

    def prompt_tokens(self, rng: random.Random, now: float) -> int:
        """The length of a prompt, each as likely as its share of the pay. Zero if there is none."""
        self._forget(now)
        if not self._earned:
            return 0
        [job] = rng.choices(self._jobs, [job.earned for job in self._jobs])
        return round(job.prompt_tokens * rng.uniform(1 - _JITTER, 1 + _JITTER))

    def _forget(self, now: float) -> None:
        jobs = self._jobs
        while jobs and (len(jobs) > _JOBS or now - jobs[0].at > _SECONDS):
            self._earned -= jobs.popleft().earned
