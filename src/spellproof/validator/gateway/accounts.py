"""The API keys in use, kept in memory and in step with the store."""

import asyncio
import contextlib
import time

from spellproof.protocol.faults import CallerError
from spellproof.validator.gateway.account import Account
from spellproof.validator.gateway.network import POLL_SECONDS
from spellproof.validator.gateway.recorder import Recorder
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.keys import Key, digest, find_key, list_keys

# By then a key's rate limit has refilled, so forgetting it changes nothing.
IDLE_SECONDS = 120.0


class Accounts:
    def __init__(self, database: Database, recorder: Recorder) -> None:
        self._database = database
        self._recorder = recorder
        self._ids: dict[str, int] = {}  # by the digest of the secret
        self._accounts: dict[int, Account] = {}

    async def authenticate(self, secret: str) -> int:
        hashed = digest(secret)
        if hashed not in self._ids:
            key = await asyncio.to_thread(self._database.read, find_key, secret)
            if key is None:
                raise CallerError("incorrect API key", status=401, code="invalid_api_key")
            self._ids[hashed] = self._open(key).key.id
        account = await self.of(self._ids[hashed])
        account.check(time.time())
        return account.key.id

    async def of(self, key: int) -> Account:
        if account := self._accounts.get(key):
            return account
        return self._open(*await asyncio.to_thread(self._database.read, list_keys, [key]))

    async def follow_store(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            idle_before = time.time() - IDLE_SECONDS
            self._accounts = {
                key: account
                for key, account in self._accounts.items()
                if account.open or account.used_at > idle_before
            }
            if self._accounts:
                with contextlib.suppress(StoreError):  # reading standings reports it
                    await self._refresh(list(self._accounts))

    async def _refresh(self, ids: list[int]) -> None:
        for key in await self._recorder.in_turn(lambda database: database.read(list_keys, ids)):
            self._accounts[key.id].key = key

    def _open(self, key: Key) -> Account:
        return self._accounts.setdefault(key.id, Account(key, time.time()))
