"""Wires the links, the queue, the probes and the store together, and keeps their clock."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from sqlalchemy import Connection

from spellproof.host.registry import Registry
from spellproof.protocol.identity import Identity
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.validator.gateway.books import Books
from spellproof.validator.gateway.dispatch import Dispatcher
from spellproof.validator.gateway.fleet import Fleet
from spellproof.validator.gateway.prober import Prober, ProbeSource
from spellproof.validator.gateway.recorder import Recorder
from spellproof.validator.gateway.stream import Stream, Terms
from spellproof.validator.policy.standing import Standing
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.log import read_standings
from spellproof.validator.store.queue import Backlog, backlog

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# How soon a verdict, or an operator's command, takes effect.
POLL_SECONDS = 0.2


class Network:
    def __init__(
        self,
        settings: ValidatorSettings,
        *,
        identity: Identity,
        release: Release,
        vocabulary: Vocabulary,
        registry: Registry,
        database: Database,
        probes: ProbeSource,
    ) -> None:
        rng = random.SystemRandom()  # miners must not be able to predict an audit or a probe
        terms = Terms(
            identity.address,
            release,
            vocabulary.spellings,
            settings.stall_seconds,
            settings.slowest_output,
            settings.slowest_prefill,
        )
        self.release = release
        self.backlog = Backlog(0, {}, None)
        self.draining = False
        self.recorder = Recorder(database, settings.retention_seconds)
        self.dispatcher = Dispatcher(lambda: self.fleet.links, settings, rng)
        self.fleet: Fleet = Fleet(identity, terms, registry, self.dispatcher.offer)
        self.books = Books(
            release.id, settings.prices, settings.audit_rate, self.fleet.standing, rng
        )
        self._prober = Prober(
            probes,
            self.dispatcher,
            self._keep_probe,
            context_length=release.context_length,
            mean_seconds=settings.probe_seconds,
            rng=rng,
        )
        self.fleet.update(database.read(read_standings, release.id))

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
        def read(db: Connection) -> tuple[dict[str, Standing], Backlog]:
            return read_standings(db, self.release.id), backlog(db, self.release.id)

        while True:
            try:
                standings, self.backlog = await self.recorder.in_turn(lambda db: db.read(read))
            except StoreError as error:
                log.error("cannot read standings: %s", error)
                await asyncio.sleep(10 * POLL_SECONDS)
                continue
            self.books.backlog = self.backlog.jobs
            self.fleet.update(standings)
            if not (self.draining or self.recorder.failure):
                self._prober.tick(POLL_SECONDS, self.fleet.links, self.backlog)
            await asyncio.sleep(POLL_SECONDS)

    def _keep_probe(self, stream: Stream, done: Callable[[], None]) -> None:
        self.recorder.add([self.books.probe(stream)]).add_done_callback(lambda _: done())
