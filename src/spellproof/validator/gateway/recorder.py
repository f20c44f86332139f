"""The gateway's side of the store: one thread, and one commit for all that is waiting."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from msgspec.structs import replace
from sqlalchemy import Connection

from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.records import Ending, Record, Usage
from spellproof.validator.store.work import record, record_again

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
# How long the end of a reply waits for a store that is down. A database restarts in less.
PATIENCE_SECONDS = 15.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Entry(NamedTuple):
    records: list[Record]
    added_at: float
    committed: asyncio.Future[StoreError | None]


class Recorder:
    def __init__(
        self,
        database: Database,
        retention_seconds: float,
        on_commit: Callable[[Sequence[Record]], None],
    ) -> None:
        self.failure: StoreError | None = None  # set while the store cannot be written
        self._database = database
        self._retention_seconds = retention_seconds
        self._on_commit = on_commit
        self._thread = ThreadPoolExecutor(1, "store")
        self._entries: list[_Entry] = []
        self._wanted = asyncio.Event()

    def add(self, records: Sequence[Record]) -> asyncio.Future[StoreError | None]:
        """The future ends when the records are committed, or with the error once patience runs
        out. They are still tried after that, so no miner's work is lost, but a caller who was told
        of the failure is not charged."""
        committed = asyncio.get_running_loop().create_future()
        self._entries.append(_Entry(list(records), time.monotonic(), committed))
        self._wanted.set()
        return committed

    async def in_turn(self, use: Callable[[Database], _T]) -> _T:
        """Use the store between commits. A read sees every commit that has been reported."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, use, self._database)

    async def write(
        self, change: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """A gateway writes only from this thread. Any other would have to race the commits for
        SQLite's lock, and could lose every time."""
        return await self.in_turn(lambda database: database.write(change, *args, **kwargs))

    async def run(self) -> None:
        try:
            while await self._wanted.wait():
                self._wanted.clear()
                try:
                    await self._commit(len(self._entries))
                except StoreError as error:
                    self._fail(error)
                    await asyncio.sleep(RETRY_SECONDS)
                    self._wanted.set()
        finally:
            self._thread.shutdown(wait=False)

    async def _commit(self, count: int) -> None:
        records = [each for entry in self._entries[:count] for each in entry.records]
        write, now = record_again if self.failure else record, time.time()
        keep_until = now + self._retention_seconds
        await self.write(write, records, now, keep_until)
        if self.failure:
            log.warning("the store can be written again")
            self.failure = None
        done, self._entries = self._entries[:count], self._entries[count:]
        for entry in done:
            if not entry.committed.done():
                entry.committed.set_result(None)
        self._on_commit(records)

    def _fail(self, error: StoreError) -> None:
        if not self.failure:
            log.critical("taking no requests until the store can be written: %s", error.cause)
        self.failure = error
        for records, added_at, committed in self._entries:
            if not committed.done() and time.monotonic() - added_at > PATIENCE_SECONDS:
                records[:] = map(_free_of_charge, records)
                committed.set_result(error)


def _free_of_charge(each: Record) -> Record:
    return replace(each, cost=0, ending=Ending.FAILED) if isinstance(each, Usage) else each
