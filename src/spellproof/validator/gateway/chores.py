"""The gateway's slow rounds: settle epochs, delete old content, tell each miner its standing."""

import asyncio
import logging
import random
import time
from collections import Counter

from sqlalchemy import Connection

from spellproof.audit.verdict import Outcome
from spellproof.host.complaint import Complaint
from spellproof.host.program import return_free_memory
from spellproof.protocol.messages import Miss, Report
from spellproof.validator.explain import explain
from spellproof.validator.gateway.network import Network
from spellproof.validator.policy.standing import Missed, Standing
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store import epochs, settlement
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.log import Seat, latest_entries
from spellproof.validator.store.members import note_sightings
from spellproof.validator.store.work import purge

log = logging.getLogger(__name__)

ROUND_SECONDS = 2.0
# Pay is summed over the open epoch's work, which is too much to do every round.
PAY_SECONDS = 30.0
MISSES_REPORTED = 10
DETAIL_CHARACTERS = 200


class Chores:
    def __init__(self, settings: ValidatorSettings, network: Network, database: Database) -> None:
        self._settings = settings
        self._network = network
        self._database = database
        self._pay: tuple[Counter[Seat], Counter[Seat]] = Counter(), Counter()
        self._pay_due = 0.0
        self._told: dict[object, object] = {}  # by link

    async def run(self) -> None:
        complaint = Complaint(log, "cannot settle pay or delete old content")
        while True:
            try:
                await self._round()
                complaint.drop()
            except StoreError as error:
                complaint.make(error.cause)
            await asyncio.sleep(min(ROUND_SECONDS, self._settings.epoch_seconds))

    async def _round(self) -> None:
        now, write = time.time(), self._network.recorder.write
        await write(note_sightings, self._network.fleet.sightings(now))
        await self._settle(now)
        while await write(purge, now):
            pass
        if time.monotonic() >= self._pay_due:
            self._pay = await asyncio.to_thread(self._database.read, self._read_pay)
            self._pay_due = time.monotonic() + PAY_SECONDS
            await asyncio.to_thread(return_free_memory)
        await self._tell_miners(now)

    async def _settle(self, now: float) -> None:
        read, write = self._database.read, self._network.recorder.write
        age = self._settings.epoch_seconds
        if census := await asyncio.to_thread(read, settlement.take_census, now, older_than=age):
            await write(settlement.close_epoch, census, time.time(), random.SystemRandom())
        while draft := await asyncio.to_thread(read, settlement.draft_ledger):
            if not await write(settlement.settle_epoch, draft, time.time()):
                return
            log.info("epoch %d is settled", draft.epoch)
            self._pay_due = 0.0

    def _read_pay(self, db: Connection) -> tuple[Counter[Seat], Counter[Seat]]:
        unsettled: Counter[Seat] = Counter()
        for line in epochs.unsettled_lines(db):
            # Withheld pay shows only once it is settled, or it would reveal each flag.
            unsettled[Seat(line.miner, line.release)] += line.tally._replace(withheld=0).paid
        return Counter(epochs.settled_pay(db)), unsettled

    async def _tell_miners(self, now: float) -> None:
        settled, unsettled = self._pay
        told, self._told = self._told, {}
        for link in list(self._network.fleet.links):
            seat, standing = Seat(link.entry.address, link.release), link.standing
            news = explain(standing, now), standing.incident_at, settled[seat], unsettled[seat]
            if told.get(link) != news:
                report = await asyncio.to_thread(
                    self._database.read, self._report, seat, standing, now
                )
                if not link.report(report):
                    continue
            self._told[link] = news

    def _report(self, db: Connection, seat: Seat, standing: Standing, now: float) -> Report:
        entries = latest_entries(db, *seat, Outcome.SOFT_MISS, limit=MISSES_REPORTED)
        settled, unsettled = self._pay
        return Report(
            standing=standing.status(now),
            explanation=explain(standing, now),
            misses=[
                Miss(event.at, event.reason, event.detail[:DETAIL_CHARACTERS])
                for event in (entry.event for entry in entries)
                if isinstance(event, Missed)
            ],
            settled_pay=settled[seat],
            unsettled_pay=unsettled[seat],
        )
