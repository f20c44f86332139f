"""Gives each job a slot, at once or after a short wait."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.protocol.job import Job
from spellproof.validator.gateway.link import Link
from spellproof.validator.policy.routing import Candidate, Prefixes, can_serve, choose
from spellproof.validator.settings import ValidatorSettings

RETRY_AFTER_SECONDS = 1


class Claimant(Protocol):
    def accepts(self, link: Link) -> bool: ...

    def start(self, link: Link, job: Job) -> None: ...

    def refuse(self, error: CallerError | ValidatorFault) -> None: ...


@dataclass(eq=False)
class Claim:
    job: Job
    release: str
    claimant: Claimant
    # Work that has already been admitted goes first, and waits as long as some miner could take it.
    admitted: bool
    marks: Sequence[int] = ()  # of the prompt's prefixes
    waited: float = 0.0

    def fits(self, link: Link) -> bool:
        wanted = link.open and link.release == self.release and self.claimant.accepts(link)
        return wanted and can_serve(link.grant, self.job)


class Dispatcher:
    def __init__(
        self, links: Callable[[], list[Link]], settings: ValidatorSettings, rng: random.Random
    ) -> None:
        self._links = links
        self._settings = settings
        self._rng = rng
        self._prefixes = Prefixes()
        self._admitted: deque[Claim] = deque()
        self._new: deque[Claim] = deque()

    @property
    def waiting(self) -> int:
        return len(self._admitted) + len(self._new)

    def place(self, claim: Claim) -> None:
        """Start the claim now, or queue it, or refuse it. A slot is taken in the same breath as it
        is found, so no burst can race past a grant."""
        if links := [link for link in self._links() if link.free_slots > 0 and claim.fits(link)]:
            candidates = [
                Candidate(
                    each.entry.address, each.free_slots, each.speed.value, each.standing.reliability
                )
                for each in links
            ]
            has_prefix = self._prefixes.holder(claim.marks)
            self._start(claim, links[choose(candidates, has_prefix, self._rng)])
        elif claim.admitted:
            self._admitted.append(claim)
        elif len(self._new) < self._settings.queue_size:
            self._new.append(claim)
        else:
            claim.claimant.refuse(self._refusal(claim))

    def withdraw(self, claim: Claim) -> None:
        queue = self._admitted if claim.admitted else self._new
        if claim in queue:
            queue.remove(claim)

    def offer(self, link: Link) -> None:
        """`link` may have room now."""
        for queue in (self._admitted, self._new):
            while link.free_slots > 0 and (claim := next((c for c in queue if c.fits(link)), None)):
                queue.remove(claim)
                self._start(claim, link)

    def tick(self, seconds: float) -> None:
        expired = []
        for claim in self._admitted:
            claim.waited = 0 if any(map(claim.fits, self._links())) else claim.waited + seconds
            if claim.waited > self._settings.failover_seconds:
                expired.append(claim)
        for claim in self._new:
            claim.waited += seconds
            if claim.waited > self._settings.queue_seconds:
                expired.append(claim)
        for claim in expired:
            self.withdraw(claim)
            claim.claimant.refuse(self._refusal(claim))

    def _start(self, claim: Claim, link: Link) -> None:
        self._prefixes.remember(claim.marks, link.entry.address)
        claim.claimant.start(link, claim.job)

    def _refusal(self, claim: Claim) -> CallerError | ValidatorFault:
        if claim.admitted:
            return ValidatorFault("no miner could continue the reply", code="miners_unavailable")
        if slots := sum(link.grant.slots for link in self._links() if claim.fits(link)):
            return CallerError(
                f"the network is at its limit of {slots} concurrent requests",
                status=429,
                code="rate_limit_exceeded",
                retry_after=RETRY_AFTER_SECONDS,
            )
        ours = [link for link in self._links() if link.release == claim.release and link.ready]
        if ours and not (claim.job.sampling.greedy or any(link.grant.seeded for link in ours)):
            message = "the miners that are ready serve temperature 0 only"
            return ValidatorFault(message, code="miners_unavailable")
        if ours and claim.job.sampling.grammar and not any(link.grant.constrains for link in ours):
            message = "the miners that are ready cannot follow a schema or force a tool call"
            return ValidatorFault(message, code="miners_unavailable")
        return ValidatorFault("no miner is ready for this request", code="miners_unavailable")
