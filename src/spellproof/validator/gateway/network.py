"""Wires the links, the queue, the probes and the store together, and keeps their clock."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from spellproof.host.complaint import Complaint
from spellproof.host.registry import Registry
from spellproof.protocol.identity import Identity
from spellproof.validator.gateway.books import Books
from spellproof.validator.gateway.dispatch import Dispatcher
from spellproof.validator.gateway.fleet import Fleet
from spellproof.validator.gateway.metrics import Metrics
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.gateway.prober import Prober
from spellproof.validator.gateway.recorder import Recorder
from spellproof.validator.gateway.stream import Stream, Terms
from spellproof.validator.policy.scrutiny import is_screened
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.log import last_number, read_standings
from spellproof.validator.store.queue import Backlog, backlog

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# How soon a verdict, or an operator's command, takes effect: while some miner is on trial, and
# while all are in good standing.
POLL_SECONDS = 0.2
CALM_POLL_SECONDS = 0.5


class Network:
    def __init__(
        self,
        settings: ValidatorSettings,
        identity: Identity,
        offerings: Sequence[Offering],
        registry: Registry,
        database: Database,
    ) -> None:
        rng = random.SystemRandom()  # miners must not be able to predict an audit or a probe
        limits = settings.stall_seconds, settings.slowest_output, settings.slowest_prefill
        self.offerings = {each.release.id: each for each in offerings}
        terms = {
            release: Terms(identity.address, each.release, each.model.vocabulary.spellings, *limits)
            for release, each in self.offerings.items()
        }
        self.draining = False
        self.dispatcher = Dispatcher(lambda: self.fleet.links, settings, rng)
        self.fleet: Fleet = Fleet(identity, terms, registry, self.dispatcher.offer)
        self.metrics = Metrics(self.fleet, self.dispatcher, self.offerings)
        self.recorder = Recorder(database, settings.retention_seconds, self.metrics.count)
        self.metrics.store_failing.set_function(lambda: self.recorder.failure is not None)
        self.books = Books(self.offerings, self.fleet.standing, rng)
        self._prober = Prober(self.dispatcher, self._keep_probe, rng)
        self._standings, self._read_to = database.read(read_standings), 0
        self.fleet.update(self._standings)

    async def keep_time(self, on_tick: Callable[[float], None]) -> None:
        """Time-outs count only the ticks that happen. So when the validator itself stalls, or its
        machine sleeps, that time counts against no miner."""
        while True:
            before = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            seconds = min(time.monotonic() - before, 2 * TICK_SECONDS)
            for link in self.fleet.links:
                link.tick(seconds)
            self.dispatcher.tick(seconds)
            on_tick(seconds)

    async def follow_verdicts(self) -> None:
        def read(db: Connection) -> dict[str, Backlog]:
            if (number := last_number(db)) != self._read_to:
                self._standings, self._read_to = read_standings(db), number
            return {release: backlog(db, release) for release in self.offerings}

        complaint = Complaint(log, "cannot read standings")
        while True:
            try:
                backlogs = await self.recorder.in_turn(lambda store: store.read(read))
            except StoreError as error:
                complaint.make(error.cause)
                await asyncio.sleep(POLL_SECONDS)
                continue
            complaint.drop()
            for release, offering in self.offerings.items():
                offering.backlog = backlogs[release]
            self.fleet.update(self._standings)
            links = self.fleet.links
            is_calm = links and all(is_screened(link.standing) for link in links)
            pause = CALM_POLL_SECONDS if is_calm else POLL_SECONDS
            if not (self.draining or self.recorder.failure):
                for link in links:
                    self._prober.tick(pause, link, self.offerings[link.release])
            await asyncio.sleep(pause)

    def _keep_probe(self, stream: Stream, paid: bool) -> asyncio.Future[StoreError | None]:
        return self.recorder.add([self.books.probe(stream, paid=paid)])
