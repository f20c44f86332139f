"""Epochs: open while work is added, closed while their sample is judged, then settled."""

import random
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, case, exists, func, insert, select, update

from spellproof.validator.policy.pay import Tally, weights
from spellproof.validator.policy.scrutiny import EPOCH_SAMPLE, Urgency, top_up
from spellproof.validator.store import queue
from spellproof.validator.store.log import Seat
from spellproof.validator.store.schema import audits, epochs, ledger, standings, work

_OPEN = select(epochs).where(epochs.c.closed_at.is_(None))


class Line(NamedTuple):
    """One line of the ledger."""

    epoch: int
    miner: str
    release: str
    tally: Tally
    paid: int
    weight: float

    def columns(self) -> dict[str, object]:
        who: dict[str, object] = {"epoch": self.epoch, "miner": self.miner, "release": self.release}
        return who | self.tally._asdict() | {"paid": self.paid, "weight": self.weight}


def open_epoch(db: Connection, now: float) -> int:
    if row := db.execute(_OPEN).first():
        return int(row.number)
    number = int(db.scalar(select(func.max(epochs.c.number))) or 0) + 1
    db.execute(insert(epochs).values(number=number, opened_at=now))
    return number


def close_epoch(db: Connection, now: float, *, older_than: float, rng: random.Random) -> None:
    """Close the open epoch if it is due, and fill up the sample of each miner that served little.
    Only callers' jobs count towards it, as a miner might tell probes apart."""
    epoch = db.execute(_OPEN).first()
    if epoch is None or now - epoch.opened_at < older_than:
        return
    db.execute(update(epochs).where(epochs.c.number == epoch.number).values(closed_at=now))
    served = (work.c.epoch == epoch.number) & work.c.reply.is_not(None) & work.c.miss.is_(None)
    sampled = func.sum(case((work.c.sampled, 1), else_=0))
    short = select(work.c.miner, work.c.release, sampled).where(served)
    short = short.group_by(work.c.miner, work.c.release).having(sampled < EPOCH_SAMPLE)
    for miner, release, count in db.execute(short).all():
        theirs = served & (work.c.miner == miner) & (work.c.release == release)
        rest = db.execute(select(work.c.number, work.c.earned).where(theirs, queue.auditable()))
        earnings = {row.number: row.earned for row in rest}
        queue.enqueue(db, top_up(earnings, EPOCH_SAMPLE - count, rng), Urgency.ROUTINE)


def settle_epochs(db: Connection, now: float) -> list[int]:
    """Write the ledger of each closed epoch whose sample is judged, oldest first."""
    closed = select(epochs.c.number).where(
        epochs.c.closed_at.is_not(None), epochs.c.settled_at.is_(None)
    )
    settled = []
    for epoch in db.scalars(closed.order_by(epochs.c.number)).all():
        waiting = exists().where(audits.c.work == work.c.number, work.c.epoch == epoch)
        if db.scalar(select(waiting)):
            break
        if lines := _lines(db, epoch):
            db.execute(insert(ledger), [line.columns() for line in lines])
        db.execute(update(epochs).where(epochs.c.number == epoch).values(settled_at=now))
        settled.append(epoch)
    return settled


def settled_lines(db: Connection, epoch: int | None = None) -> list[Line]:
    query = select(ledger).order_by(ledger.c.epoch, ledger.c.miner, ledger.c.release)
    return [
        Line(
            row.epoch,
            row.miner,
            row.release,
            Tally(row.jobs, row.misses, row.earned, row.withheld, row.forfeited),
            row.paid,
            row.weight,
        )
        for row in db.execute(query if epoch is None else query.where(ledger.c.epoch == epoch))
    ]


def unsettled_lines(db: Connection) -> list[Line]:
    """The ledger as it would stand if every epoch settled now."""
    unsettled = select(epochs.c.number).where(epochs.c.settled_at.is_(None))
    numbers = db.scalars(unsettled.order_by(epochs.c.number)).all()
    return [line for epoch in numbers for line in _lines(db, epoch)]


def settled_pay(db: Connection) -> dict[Seat, int]:
    seat = ledger.c.miner, ledger.c.release
    totals = db.execute(select(*seat, func.sum(ledger.c.paid)).group_by(*seat))
    return {Seat(miner, release): int(paid) for miner, release, paid in totals}


def _lines(db: Connection, epoch: int) -> list[Line]:
    def earned_if(condition: ColumnElement[bool]) -> ColumnElement[int]:
        return func.sum(case((condition, work.c.earned), else_=0))

    forfeited = work.c.started_at < func.coalesce(standings.c.forfeits_until, 0)
    theirs = (standings.c.miner == work.c.miner) & (standings.c.release == work.c.release)
    totals = (
        select(work.c.miner, work.c.release, func.count(), func.count(work.c.miss))
        .add_columns(func.sum(work.c.earned))
        .add_columns(earned_if(work.c.withheld & ~forfeited), earned_if(forfeited))
        .outerjoin(standings, theirs)
        .where(work.c.epoch == epoch)
        .group_by(work.c.miner, work.c.release)
    )
    tallies = {
        (miner, release): Tally(*map(int, sums)) for miner, release, *sums in db.execute(totals)
    }
    shares = weights({who: tally.paid for who, tally in tallies.items()})
    return [Line(epoch, *who, tally, tally.paid, shares[who]) for who, tally in tallies.items()]
