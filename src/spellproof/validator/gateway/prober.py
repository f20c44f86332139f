"""Sends miners the validator's own jobs: on probation, after a flag, and now and then."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.protocol.job import Job, Token
from spellproof.validator.gateway.dispatch import Claim, Dispatcher
from spellproof.validator.gateway.link import Link
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.gateway.relay import new_job_id
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.policy.scrutiny import BACKLOG_LIMIT, probes_wanted

# A miner that declares less room than this cannot be probed, and so stays on probation.
SHORTEST_CONTEXT = 256
# Ordinary probes are about as long as callers' prompts that are shorter than this.
LONG_PROMPT = 200


# Records a probe's stream, paid or not. The future ends once the store shows it.
Keep = Callable[[Stream, bool], asyncio.Future[Any]]


class Prober:
    def __init__(self, dispatcher: Dispatcher, keep: Keep, rng: random.Random) -> None:
        self._dispatcher = dispatcher
        self._keep = keep
        self._rng = rng
        self._under_way: Counter[str] = Counter()

    def tick(self, seconds: float, link: Link, offering: Offering) -> None:
        address, backlog = link.entry.address, offering.backlog
        shortest = min(SHORTEST_CONTEXT, offering.release.context_length)
        if not (link.open and link.grant.slots and link.grant.context_length >= shortest):
            return
        unjudged = self._under_way[address] + backlog.probes.get(address, 0)
        # A deviation that a short probe did not confirm may need a longer one to show.
        short = bool(link.standing.owed_tokens) or not link.standing.suspicion.subtle
        for _ in range(probes_wanted(link.standing, time.time()) - unjudged):
            # A miner can bring these on by itself, so paying for them would let it mint work.
            self._send(link, offering, short=short, paid=False)
        idle = link.ready and not unjudged and backlog.jobs <= BACKLOG_LIMIT
        if idle and self._rng.random() < seconds / offering.settings.probe_seconds:
            self._send(link, offering, short=False, paid=True)

    def _send(self, link: Link, offering: Offering, *, short: bool, paid: bool) -> None:
        room = min(link.grant.context_length, offering.release.context_length)
        length = 0 if short else offering.demand.prompt_tokens(self._rng, time.time())
        prompt_ids, sampling = offering.probes.make(
            short=short,
            context_length=room,
            seeded=link.grant.seeded,
            constrains=link.grant.constrains,
            prompt_tokens=length if length >= LONG_PROMPT else None,
        )
        address = link.entry.address
        self._under_way[address] += 1
        probe = _Probe(link, paid, self._keep, lambda: self._under_way.subtract([address]))
        job = Job(id=new_job_id(), prompt_ids=prompt_ids, sampling=sampling)
        self._dispatcher.place(Claim(job, link.release, probe, admitted=True))


class _Probe:
    """A job for one link only, whose tokens go to no caller."""

    def __init__(self, link: Link, paid: bool, keep: Keep, done: Callable[[], None]) -> None:
        self._link = link
        self._paid = paid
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
        self._keep(stream, self._paid).add_done_callback(lambda _: self._done())
