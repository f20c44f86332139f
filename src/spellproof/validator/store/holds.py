"""A key's limits, held in the store so that they are the same on every gateway."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from spellproof.protocol.faults import CallerError
from spellproof.validator.policy.pay import as_credits
from spellproof.validator.store.schema import holds, keys

# How long the open requests of a gateway that died still count against their keys.
HOLD_SECONDS = 15.0


class Hold(NamedTuple):
    reply: str
    key: int
    most: int  # reserved from the budget, so that no burst overdraws it
    gateway: str


def take_hold(db: Connection, hold: Hold, now: float) -> None:
    """Raises `CallerError` if the request would pass a limit of its key."""
    key = db.execute(select(keys).where(keys.c.id == hold.key)).one()
    live = (holds.c.key == hold.key) & (holds.c.until > now)
    count, reserved = db.execute(select(func.count(), func.sum(holds.c.most)).where(live)).one()
    if key.budget is not None and hold.most > (left := key.budget - key.spent):
        raise CallerError(
            f"this request could cost {as_credits(hold.most)} credits and the key's budget has "
            f"{as_credits(max(left, 0))} left; a lower max_tokens costs less",
            status=429,
            code="insufficient_quota",
        )
    if key.budget is not None and hold.most + (reserved or 0) > key.budget - key.spent:
        raise _limited("the key's open requests hold the rest of its budget", 1)
    if key.concurrency is not None and count >= key.concurrency:
        raise _limited(f"this key is limited to {key.concurrency} concurrent requests", 1)
    if key.per_minute:
        # Each request takes its share of a minute to wear off, and a minute's worth may be owed.
        owed = max(0.0, key.rested_at - now) + 60 / key.per_minute
        if owed > 60 + 1e-3:
            raise _limited(f"this key is limited to {key.per_minute} requests a minute", owed - 60)
        db.execute(update(keys).where(keys.c.id == hold.key).values(rested_at=now + owed))
    db.execute(insert(holds).values(hold._asdict() | {"until": now + HOLD_SECONDS}))


def renew_holds(db: Connection, gateway: str, replies: Collection[str], now: float) -> None:
    """Keep these of the gateway's holds, and drop the rest: those that an earlier run left."""
    ours = holds.c.gateway == gateway
    kept = ours & holds.c.reply.in_(replies)
    db.execute(update(holds).where(kept).values(until=now + HOLD_SECONDS))
    db.execute(delete(holds).where((ours & ~kept) | (holds.c.until <= now)))


def _limited(message: str, wait: float) -> CallerError:
    return CallerError(message, status=429, code="rate_limit_exceeded", retry_after=wait)
