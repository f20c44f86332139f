"""The gateway's side of the store: one thread, and one commit for all that is waiting."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec.structs import replace

from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.records import Ending, Record, Usage
from spellproof.validator.store.work import record

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5

_T = TypeVar("_T")


class Recorder:
    def __init__(self, database: Database, retention_seconds: float) -> None:
        self.failure: StoreError | None = None  # set while the store cannot be written
        self._database = database
        self._retention_seconds = retention_seconds
        self._thread = ThreadPoolExecutor(1, "store")
        self._records: list[Record] = []
        self._waiters: list[asyncio.Future[StoreError | None]] = []
        self._wanted = asyncio.Event()

    def add(self, records: Sequence[Record]) -> asyncio.Future[StoreError | None]:
        """The future ends when the records are committed, or with the error of the first try.
        After an error they are kept and tried again, so no miner's work is lost, but a caller
        who was told of the failure is not charged."""
        committed = asyncio.get_running_loop().create_future()
        if self.failure:
            self._records += map(_free_of_charge, records)
            committed.set_result(self.failure)
        else:
            self._records += records
            self._waiters.append(committed)
            self._wanted.set()
        return committed

    async def in_turn(self, use: Callable[[Database], _T]) -> _T:
        """Use the store between commits. A read sees every commit that has been reported."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, use, self._database)

    async def run(self) -> None:
        try:
            while True:
                await self._wanted.wait()
                await self._commit()
        finally:
            self._thread.shutdown(wait=False)

    async def _commit(self) -> None:
        self._wanted.clear()
        records, self._records = self._records, []
        waiters, self._waiters = self._waiters, []
        now = time.time()
        try:
            keep_until = now + self._retention_seconds
            await self.in_turn(lambda database: database.write(record, records, now, keep_until))
        except StoreError as error:
            if not self.failure:
                log.critical("taking no requests until the store can be written: %s", error)
            self.failure = error
            self._records = [*map(_free_of_charge, records + self._records)]
            waiters, self._waiters = waiters + self._waiters, []
        else:
            if self.failure:
                log.warning("the store can be written again")
            self.failure = None
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(self.failure)
        if self._records:
            await asyncio.sleep(RETRY_SECONDS if self.failure else 0)
            self._wanted.set()


def _free_of_charge(each: Record) -> Record:
    return replace(each, cost=0, ending=Ending.FAILED) if isinstance(each, Usage) else each
