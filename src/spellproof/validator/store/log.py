"""The ordered log of each miner's events, and the standing that it folds to."""

from functools import lru_cache
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, func, insert, select, update

from spellproof.audit.verdict import Outcome
from spellproof.validator.policy.standing import Event, Judged, Missed, Standing, Status
from spellproof.validator.store.schema import events, standings

LIFTED = "lifted"  # the one kind of event that is no outcome

_events: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


class Seat(NamedTuple):
    """What has a standing."""

    miner: str
    release: str


class Entry(NamedTuple):
    number: int
    miner: str
    release: str
    work: int | None
    event: Event
    became: Status | None


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def append(
    db: Connection, miner: str, release: str, event: Event, work: int | None = None
) -> tuple[Standing, Standing]:
    """Log an event. Returns the standing before and after it."""
    this = (standings.c.miner == miner) & (standings.c.release == release)
    stored = db.scalar(select(standings.c.standing).where(this))
    before = _standing(stored) if stored else Standing()
    after = before.after(event)
    values = {"standing": as_json(after), "forfeits_until": after.forfeits_until}
    if stored:
        db.execute(update(standings).where(this).values(values))
    else:
        db.execute(insert(standings).values(miner=miner, release=release, **values))
    status = after.status(event.at)
    db.execute(
        insert(events).values(
            miner=miner,
            release=release,
            work=work,
            kind=_kind(event),
            event=as_json(event),
            became=status if status != before.status(event.at) else None,
        )
    )
    return before, after


def read_standing(db: Connection, miner: str, release: str) -> Standing:
    this = (standings.c.miner == miner) & (standings.c.release == release)
    stored = db.scalar(select(standings.c.standing).where(this))
    return _standing(stored) if stored else Standing()


def read_standings(db: Connection) -> dict[Seat, Standing]:
    """A miner that has no events yet is absent, and stands as `Standing()`."""
    rows = db.execute(select(standings))
    return {Seat(row.miner, row.release): _standing(row.standing) for row in rows}


_LAST_NUMBER = select(func.max(events.c.number))


def last_number(db: Connection) -> int:
    """No standing changes unless this does."""
    return db.scalar(_LAST_NUMBER) or 0


def entries_after(db: Connection, number: int, limit: int = 10_000) -> list[Entry]:
    """The log of all miners, oldest first, for a reader that follows it."""
    return _entries(db, events.c.number > number, events.c.number.asc(), limit)


def latest_entries(
    db: Connection,
    miner: str,
    release: str,
    kind: str | None = None,
    *,
    limit: int,
    through: int | None = None,
) -> list[Entry]:
    """Newest first."""
    condition = (events.c.miner == miner) & (events.c.release == release)
    if kind:
        condition &= events.c.kind == kind
    if through:
        condition &= events.c.number <= through
    return _entries(db, condition, events.c.number.desc(), limit)


def last_strike(db: Connection, miner: str, release: str) -> Entry | None:
    flags = (events.c.miner == miner) & (events.c.release == release)
    flags &= events.c.kind == Outcome.SUSPECT
    strikes = flags & (events.c.became == Status.QUARANTINED)
    return next(iter(_entries(db, strikes, events.c.number.desc(), 1)), None)


def _entries(
    db: Connection, condition: ColumnElement[bool], order: ColumnElement[int], limit: int
) -> list[Entry]:
    return [
        Entry(
            row.number,
            row.miner,
            row.release,
            row.work,
            _events.decode(row.event),
            row.became and Status(row.became),
        )
        for row in db.execute(select(events).where(condition).order_by(order).limit(limit))
    ]


def _kind(event: Event) -> str:
    if isinstance(event, Judged):
        return event.verdict.outcome
    return Outcome.SOFT_MISS if isinstance(event, Missed) else LIFTED


@lru_cache(maxsize=4096)  # gateways read every standing several times a second, mostly unchanged
def _standing(stored: str) -> Standing:
    return msgspec.json.decode(stored, type=Standing)
