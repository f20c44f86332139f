"""Which settled epochs have reached the chain as weights.

A posting covers every epoch that was waiting when it began. It is recorded before it is sent, and
at most one is open, so no epoch is sent twice and none is lost.
"""

from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from spellproof.validator.store.schema import epochs, ledger, postings


class Posting(NamedTuple):
    first_epoch: int
    last_epoch: int
    block: int  # the last final block before it began
    set_at: float | None = None


class Outbox(NamedTuple):
    open: Posting | None
    waiting: range  # settled epochs that are not known to be set, with those of `open`


def read_outbox(db: Connection) -> Outbox:
    is_open = postings.c.set_at.is_(None)
    row = db.execute(select(postings).where(is_open)).first()
    done = db.scalar(select(func.max(postings.c.last_epoch)).where(~is_open)) or 0
    settled = db.scalar(select(func.max(epochs.c.number)).where(epochs.c.settled_at.is_not(None)))
    return Outbox(Posting(*row) if row else None, range(done + 1, (settled or 0) + 1))


def read_postings(db: Connection) -> list[Posting]:
    return [Posting(*row) for row in db.execute(select(postings).order_by(postings.c.last_epoch))]


def begin(db: Connection, seen: Outbox, block: int) -> Posting | None:
    """None if another gateway has acted since `seen`, as `block` may then predate its weights."""
    if read_outbox(db) != seen:
        return None
    posting = Posting(seen.waiting[0], seen.waiting[-1], block)
    db.execute(insert(postings).values(posting._asdict()))
    return posting


def finish(db: Connection, posting: Posting, now: float) -> None:
    db.execute(update(postings).where(_still_open(posting)).values(set_at=now))


def abandon(db: Connection, posting: Posting) -> None:
    """Its epochs wait for the next posting."""
    db.execute(delete(postings).where(_still_open(posting)))


def pay_in(db: Connection, posting: Posting) -> dict[str, int]:
    """By miner, summed over its epochs and over releases."""
    covered = ledger.c.epoch.between(posting.first_epoch, posting.last_epoch)
    totals = select(ledger.c.miner, func.sum(ledger.c.paid)).where(covered).group_by(ledger.c.miner)
    return {miner: int(paid) for miner, paid in db.execute(totals)}


def _still_open(posting: Posting) -> ColumnElement[bool]:
    same = (postings.c.last_epoch == posting.last_epoch) & (postings.c.block == posting.block)
    return same & postings.c.set_at.is_(None)
