"""The API keys in use, kept in memory and in step with the store."""

import asyncio
import contextlib
import time

from sqlalchemy import Connection

from spellproof.protocol.faults import CallerError
from spellproof.validator.gateway.recorder import Recorder
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.holds import HOLD_SECONDS, Hold, renew_holds, take_hold
from spellproof.validator.store.keys import Key, digest, find_key, list_keys
from spellproof.validator.store.records import Freed

# A key that has not been used for this long is read from the store again when it is.
IDLE_SECONDS = 60.0
# How soon a key that is in use stops working once it is revoked.
REFRESH_SECONDS = 0.8


class Accounts:
    def __init__(self, database: Database, recorder: Recorder, gateway: str) -> None:
        self._database = database
        self._recorder = recorder
        self._gateway = gateway
        self._ids: dict[str, int] = {}  # by the digest of the secret
        self._keys: dict[int, Key] = {}
        self._used_at: dict[int, float] = {}
        self._held: set[str] = set()
        database.write(renew_holds, gateway, [], time.time())

    async def authenticate(self, secret: str) -> int:
        hashed, now = digest(secret), time.time()
        key = self._keys.get(self._ids.get(hashed, 0))
        key = key or await asyncio.to_thread(self._database.read, find_key, secret)
        if key is None:
            raise _unauthorised("incorrect API key")
        self._ids[hashed], self._keys[key.id], self._used_at[key.id] = key.id, key, now
        if key.revoked_at is not None:
            raise _unauthorised("this API key was revoked")
        if key.limits.expires_at is not None and now >= key.limits.expires_at:
            raise _unauthorised("this API key has expired")
        return key.id

    async def hold(self, key: int, reply: str, most: int) -> None:
        """Count a request against its key's limits. A key that has none costs no transaction."""
        known = self._keys.get(key)
        if known is None or known.limits.are_counted:
            self._held.add(reply)
            hold = Hold(reply, key, most, self._gateway)
            try:
                await self._recorder.write(lambda db: take_hold(db, hold, time.time()))
            except CallerError:
                self._held.remove(reply)
                raise

    def free(self, reply: str) -> list[Freed]:
        """What to record with the reply's usage, so that the hold ends as the charge is made."""
        return [Freed(reply)] if reply in self._held else []

    def forget(self, reply: str) -> None:
        self._held.discard(reply)

    async def follow_keys(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            idle_before = time.time() - IDLE_SECONDS
            self._keys = {i: key for i, key in self._keys.items() if self._used_at[i] > idle_before}
            if self._keys:
                with contextlib.suppress(StoreError):  # reading standings reports it
                    fresh = await asyncio.to_thread(self._database.read, list_keys, [*self._keys])
                    self._keys |= {key.id: key for key in fresh}

    async def renew_holds(self) -> None:
        def renew(db: Connection) -> None:
            renew_holds(db, self._gateway, tuple(self._held), time.time())

        while True:
            await asyncio.sleep(HOLD_SECONDS / 3)
            if self._held:
                with contextlib.suppress(StoreError):
                    await self._recorder.write(renew)


def _unauthorised(message: str) -> CallerError:
    return CallerError(message, status=401, code="invalid_api_key")
