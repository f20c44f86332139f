"""API keys. Only a key's hash is stored."""

import hashlib
import secrets
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, insert, select, update

from spellproof.validator.store.schema import keys

_ALL = select(keys).order_by(keys.c.id)
_SOME = _ALL.where(keys.c.id.in_(bindparam("ids", expanding=True)))


class Limits(NamedTuple):
    expires_at: float | None = None
    per_minute: int | None = None
    concurrency: int | None = None
    budget: int | None = None

    @property
    def are_counted(self) -> bool:
        return (self.per_minute, self.concurrency, self.budget) != (None, None, None)


class Key(NamedTuple):
    id: int
    name: str
    created_at: float
    revoked_at: float | None
    spent: int
    limits: Limits


def new_secret() -> str:
    return f"sp-{secrets.token_urlsafe(32)}"


def digest(secret: str) -> str:
    """A generated secret has 256 random bits, so a quick hash protects it as well as a slow one."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()


def add_key(db: Connection, name: str, secret: str, limits: Limits, now: float) -> int:
    row = {"name": name, "digest": digest(secret), "created_at": now, "spent": 0, "rested_at": 0}
    added = db.execute(insert(keys).values(row | limits._asdict()).returning(keys.c.id))
    return int(added.scalar_one())


def revoke_key(db: Connection, key: int, now: float) -> None:
    live = (keys.c.id == key) & keys.c.revoked_at.is_(None)
    db.execute(update(keys).where(live).values(revoked_at=now))


def find_key(db: Connection, secret: str) -> Key | None:
    return next(iter(_keys(db.execute(_ALL.where(keys.c.digest == digest(secret))))), None)


def list_keys(db: Connection, ids: Collection[int] | None = None) -> list[Key]:
    return _keys(db.execute(_ALL) if ids is None else db.execute(_SOME, {"ids": [*ids]}))


def _keys(rows: Iterable[Any]) -> list[Key]:
    return [
        Key(
            row.id,
            row.name,
            row.created_at,
            row.revoked_at,
            row.spent,
            Limits(row.expires_at, row.per_minute, row.concurrency, row.budget),
        )
        for row in rows
    ]
