"""Sends miners the validator's own jobs: on probation, after a flag, and now and then."""

import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.protocol.job import Job, Token
from spellproof.protocol.sampling import Sampling
from spellproof.validator.gateway.dispatch import Claim, Dispatcher
from spellproof.validator.gateway.link import Link
from spellproof.validator.gateway.relay import new_job_id
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.policy.scrutiny import BACKLOG_LIMIT, short_probes_wanted
from spellproof.validator.store.queue import Backlog

# A miner that declares less room than this cannot be probed, and so stays on probation.
SHORTEST_CONTEXT = 256


class ProbeSource(Protocol):
    def make(
        self, *, short: bool, context_length: int, seeded: bool
    ) -> tuple[list[int], Sampling]: ...


# Records a probe's stream, and calls back once the store shows it.
Keep = Callable[[Stream, Callable[[], None]], None]


class Prober:
    def __init__(
        self,
        source: ProbeSource,
        dispatcher: Dispatcher,
        keep: Keep,
        *,
        context_length: int,
        mean_seconds: float,
        rng: random.Random,
    ) -> None:
        self._source = source
        self._dispatcher = dispatcher
        self._keep = keep
        self._context_length = context_length
        self._mean_seconds = mean_seconds
        self._rng = rng
        self._under_way: Counter[str] = Counter()

    def tick(self, seconds: float, links: list[Link], backlog: Backlog) -> None:
        now = time.time()
        for link in links:
            address, grant = link.entry.address, link.grant
            too_short = grant.context_length < min(SHORTEST_CONTEXT, self._context_length)
            if too_short or not (link.open and grant.slots):
                continue
            unjudged = self._under_way[address] + backlog.probes.get(address, 0)
            for _ in range(short_probes_wanted(link.standing, now) - unjudged):
                self._send(link, short=True)
            idle = link.ready and not unjudged and backlog.jobs <= BACKLOG_LIMIT
            if idle and self._rng.random() < seconds / self._mean_seconds:
                self._send(link, short=False)

    def _send(self, link: Link, *, short: bool) -> None:
        room = min(link.grant.context_length, self._context_length)
        prompt_ids, sampling = self._source.make(
            short=short, context_length=room, seeded=link.grant.seeded
        )
        address = link.entry.address
        self._under_way[address] += 1
        probe = _Probe(link, self._keep, lambda: self._under_way.subtract([address]))
        job = Job(id=new_job_id(), prompt_ids=prompt_ids, sampling=sampling)
        self._dispatcher.place(Claim(job, probe, admitted=True))


class _Probe:
    """A job for one link only, whose tokens go to no caller."""

    def __init__(self, link: Link, keep: Keep, done: Callable[[], None]) -> None:
        self._link = link
        self._keep = keep
        self._done = done

    def accepts(self, link: Link) -> bool:
        return link is self._link

    def start(self, link: Link, job: Job) -> None:
        link.start(job, self)

    def refuse(self, error: CallerError | ValidatorFault) -> None:
        self._done()

    def on_token(self, stream: Stream, token: Token) -> None:
        pass

    def on_settled(self, stream: Stream) -> None:
        self._keep(stream, self._done)
