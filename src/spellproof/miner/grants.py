"""Who may ask for how much, and which jobs a grant covers."""

from collections import Counter
from collections.abc import Sequence

from spellproof.protocol.job import Job
from spellproof.protocol.messages import Grant

# A job may cross a lowered grant on the wire, so the old one holds this much longer. A link that
# lags by more has missed its heartbeat.
GRACE_SECONDS = 60.0


def share(slots: int, validators: Sequence[str]) -> list[int]:
    """The slots of each link, given the validator on each.

    Validators get equal parts, so one gains nothing by opening more links. Every link gets at
    least one slot if there is any, since none would announce a drain.
    """
    links = Counter(validators)
    parts = {
        validator: iter(_split(part, links[validator]))
        for validator, part in zip(links, _split(slots, len(links)), strict=True)
    }
    return [max(min(1, slots), next(parts[validator])) for validator in validators]


def _split(whole: int, ways: int) -> list[int]:
    return [(whole + ways - 1 - index) // ways for index in range(ways)]


class Allowance:
    """The slots that a validator may rightly believe it has."""

    def __init__(self) -> None:
        self.granted = 0
        self._replaced: dict[int, float] = {}  # when each earlier number of slots lapses

    def grant(self, slots: int, now: float) -> None:
        self._replaced[self.granted] = now + GRACE_SECONDS
        self.granted = slots

    def slots(self, now: float) -> int:
        return max([self.granted, *(old for old, end in self._replaced.items() if now < end)])


def objection(job: Job, capacity: Grant, vocab_size: int) -> str | None:
    """Why the engine cannot take this job, if it cannot."""
    sampling = job.sampling
    if job.span > capacity.context_length:
        return f"the job needs a context of {job.span}, and the limit is {capacity.context_length}"
    if job.room < 1:
        return "the resumed ids leave no room under max_tokens"
    ids = (*job.prompt_ids, *job.resumed_ids, *sampling.logit_bias, *sampling.stop_token_ids)
    if (highest := max(ids)) >= vocab_size:
        return f"id {highest} is outside the vocabulary of {vocab_size}"
    if not (capacity.seeded or sampling.greedy):
        return "this engine takes greedy jobs only"
    if sampling.grammar and not capacity.constrains:
        return "this engine takes no grammar"
    if job.resumed_ids and sampling.counts_output and not capacity.resumes:
        return "this engine cannot resume a job that has penalties or a grammar"
    return None
