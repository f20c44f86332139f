"""Closing and settling an epoch.

Each must go through all of the epoch's work, and no reply can end while a writer has its turn. So
a reader does that first, and the writer goes again only through what has changed since.
"""

import random
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, case, exists, func, insert, select, update

from spellproof.audit.verdict import Outcome
from spellproof.validator.policy.pay import Tally
from spellproof.validator.policy.scrutiny import EPOCH_SAMPLE, Urgency, top_up
from spellproof.validator.store import log, queue
from spellproof.validator.store.epochs import OPEN, lines_of, tallies_of
from spellproof.validator.store.log import Seat
from spellproof.validator.store.schema import audits, epochs, events, ledger, work

_SAMPLED = func.count(case((work.c.sampled, 1)))


class Census(NamedTuple):
    epoch: int
    sampled: dict[Seat, int]
    last_work: int


class Draft(NamedTuple):
    epoch: int
    tallies: dict[Seat, Tally]
    last_event: int


def take_census(db: Connection, now: float, *, older_than: float) -> Census | None:
    """Of the open epoch, if it is due to close."""
    epoch = db.execute(OPEN).first()
    if epoch is None or now - epoch.opened_at < older_than:
        return None
    seat = work.c.miner, work.c.release
    counts = db.execute(select(*seat, _SAMPLED).where(_served(epoch.number)).group_by(*seat))
    sampled = {Seat(miner, release): count for miner, release, count in counts}
    return Census(epoch.number, sampled, db.scalar(select(func.max(work.c.number))) or 0)


def close_epoch(db: Connection, census: Census, now: float, rng: random.Random) -> None:
    """Close it, and fill up the sample of each miner that served little."""
    still_open = (epochs.c.number == census.epoch) & epochs.c.closed_at.is_(None)
    if not db.execute(update(epochs).where(still_open).values(closed_at=now)).rowcount:
        return
    since = db.execute(select(work.c.miner, work.c.release).where(work.c.number > census.last_work))
    for seat in sorted({*census.sampled, *map(Seat._make, since)}):
        if census.sampled.get(seat, 0) >= EPOCH_SAMPLE:
            continue
        theirs = _served(census.epoch), work.c.miner == seat.miner, work.c.release == seat.release
        lacking = EPOCH_SAMPLE - (db.scalar(select(_SAMPLED).where(*theirs)) or 0)
        rest = db.execute(select(work.c.number, work.c.earned).where(*theirs, queue.auditable()))
        earnings = {row.number: row.earned for row in rest}
        queue.enqueue(db, top_up(earnings, lacking, rng), Urgency.ROUTINE)


def draft_ledger(db: Connection) -> Draft | None:
    """Of the oldest epoch that is not settled, if it is closed and its sample is judged."""
    epoch = _next_to_settle(db)
    return None if epoch is None else Draft(epoch, tallies_of(db, epoch), log.last_number(db))


def settle_epoch(db: Connection, draft: Draft, now: float) -> bool:
    """Write its ledger, unless another gateway has, or more of its work now awaits an audit."""
    if _next_to_settle(db) != draft.epoch:
        return False
    # Once an epoch is closed, only a flag or a lift changes a miner's pay.
    is_news = events.c.kind.in_([Outcome.SUSPECT, log.LIFTED])
    changed = db.scalars(select(events.c.miner).where(events.c.number > draft.last_event, is_news))
    tallies = draft.tallies | tallies_of(db, draft.epoch, work.c.miner.in_({*changed}))
    if lines := lines_of(draft.epoch, tallies):
        db.execute(insert(ledger), [line.columns() for line in lines])
    db.execute(update(epochs).where(epochs.c.number == draft.epoch).values(settled_at=now))
    return True


def _served(epoch: int) -> ColumnElement[bool]:
    """Only callers' jobs count towards a sample, as a miner might tell probes apart."""
    return (work.c.epoch == epoch) & work.c.reply.is_not(None) & work.c.miss.is_(None)


def _next_to_settle(db: Connection) -> int | None:
    closed = epochs.c.closed_at.is_not(None), epochs.c.settled_at.is_(None)
    epoch = db.scalar(select(func.min(epochs.c.number)).where(*closed))
    # Led by the queue, which is short, and not by the epoch's work.
    epoch_of_job = select(work.c.epoch).where(work.c.number == audits.c.work).scalar_subquery()
    waiting = exists().select_from(audits).where(epoch_of_job == epoch)
    return None if epoch is None or db.scalar(select(waiting)) else int(epoch)
