"""The audit queue. A worker leases a job, so the job of a worker that died comes round again."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, func, insert, select, update

from spellproof.validator.policy.scrutiny import Urgency
from spellproof.validator.store.schema import audits, contents, work

# A lease that runs out early costs only a repeated audit: the first verdict stands.
LEASE_SECONDS = 15.0
LONGEST_RETRY_SECONDS = 60.0


class Backlog(NamedTuple):
    jobs: int
    probes: dict[str, int]  # by miner
    void_note: str | None  # set while some job waits for a retry after a void


def auditable() -> ColumnElement[bool]:
    """Paid work that was passed over, and can still be audited."""
    has_content = exists().where(contents.c.work == work.c.number)
    return ~work.c.sampled & (work.c.output_tokens > 0) & has_content


def enqueue(db: Connection, numbers: Sequence[int], urgency: Urgency) -> None:
    if numbers:
        db.execute(update(work).where(work.c.number.in_(numbers)).values(sampled=True))
        rows = [{"work": each, "urgency": urgency, "due_at": 0, "attempts": 0} for each in numbers]
        db.execute(insert(audits), rows)


def next_due(db: Connection, release: str, now: float) -> int | None:
    due = select(audits.c.work).join(work).where(work.c.release == release, audits.c.due_at <= now)
    number: int | None = db.scalar(due.order_by(audits.c.urgency, audits.c.work).limit(1))
    return number


def lease(db: Connection, release: str, now: float) -> int | None:
    """The number of the most urgent work that nobody else has."""
    number = next_due(db, release, now)
    taken = {"due_at": now + LEASE_SECONDS, "attempts": audits.c.attempts + 1}
    db.execute(update(audits).where(audits.c.work == number).values(taken))
    return number


def renew(db: Connection, number: int, now: float) -> None:
    db.execute(update(audits).where(audits.c.work == number).values(due_at=now + LEASE_SECONDS))


def retry_later(db: Connection, number: int, note: str, now: float) -> None:
    this = audits.c.work == number
    attempts = db.scalar(select(audits.c.attempts).where(this)) or 0
    pause = min(2.0 ** min(attempts, 16), LONGEST_RETRY_SECONDS)
    db.execute(update(audits).where(this).values(due_at=now + pause, note=note))


def backlog(db: Connection, release: str) -> Backlog:
    waiting = audits.join(work)
    ours = work.c.release == release
    totals = select(func.count(), func.max(audits.c.note)).select_from(waiting).where(ours)
    jobs, note = db.execute(totals).one()
    probes = select(work.c.miner, func.count()).select_from(waiting).group_by(work.c.miner)
    by_miner = db.execute(probes.where(ours, audits.c.urgency == Urgency.PROBE))
    return Backlog(jobs, {row.miner: row[1] for row in by_miner}, note)
