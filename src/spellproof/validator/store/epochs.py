"""Epochs: open while work is added, closed while their sample is judged, then settled."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, case, func, insert, select

from spellproof.validator.policy.pay import Tally, weights
from spellproof.validator.store.log import Seat
from spellproof.validator.store.schema import epochs, ledger, standings, work

OPEN = select(epochs).where(epochs.c.closed_at.is_(None))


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
    if row := db.execute(OPEN).first():
        return int(row.number)
    number = int(db.scalar(select(func.max(epochs.c.number))) or 0) + 1
    db.execute(insert(epochs).values(number=number, opened_at=now))
    return number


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
    return [line for epoch in numbers for line in lines_of(epoch, tallies_of(db, epoch))]


def settled_pay(db: Connection) -> dict[Seat, int]:
    seat = ledger.c.miner, ledger.c.release
    totals = db.execute(select(*seat, func.sum(ledger.c.paid)).group_by(*seat))
    return {Seat(miner, release): int(paid) for miner, release, paid in totals}


def tallies_of(db: Connection, epoch: int, *only: ColumnElement[bool]) -> dict[Seat, Tally]:
    def earned_if(condition: ColumnElement[bool]) -> ColumnElement[int]:
        return func.sum(case((condition, work.c.earned), else_=0))

    forfeited = work.c.started_at < func.coalesce(standings.c.forfeits_until, 0)
    theirs = (standings.c.miner == work.c.miner) & (standings.c.release == work.c.release)
    totals = (
        select(work.c.miner, work.c.release, func.count(), func.count(work.c.miss))
        .add_columns(func.sum(work.c.earned))
        .add_columns(earned_if(work.c.withheld & ~forfeited), earned_if(forfeited))
        .outerjoin(standings, theirs)
        .where(work.c.epoch == epoch, *only)
        .group_by(work.c.miner, work.c.release)
    )
    rows = db.execute(totals)
    return {Seat(miner, release): Tally(*map(int, sums)) for miner, release, *sums in rows}


def lines_of(epoch: int, tallies: dict[Seat, Tally]) -> list[Line]:
    shares = weights({who: tally.paid for who, tally in tallies.items()})
    return [Line(epoch, *who, tally, tally.paid, shares[who]) for who, tally in tallies.items()]
