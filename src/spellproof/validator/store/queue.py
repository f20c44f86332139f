"""The audit queue. A worker leases a job, so the job of a worker that died comes round again."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, insert, select, update

from spellproof.validator.policy.scrutiny import Urgency
from spellproof.validator.store.schema import audits, contents, work

# A lease that runs out early costs only a repeated audit: the first verdict stands.
LEASE_SECONDS = 15.0
LONGEST_RETRY_SECONDS = 60.0

# A lease of routine jobs fills a few passes of the screen. More would keep an urgent job waiting.
_MOST_JOBS = 32
_MOST_TOKENS = 5000


class Lease(NamedTuple):
    numbers: list[int]
    routine: bool  # drawn at random from a miner in good standing, and not yet tried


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


def next_due(db: Connection, release: str, now: float) -> Lease | None:
    """The most urgent work that nobody else has. Routine work comes several jobs at a time."""
    tokens = work.c.prompt_tokens + work.c.output_tokens
    due = select(audits.c.work, audits.c.urgency, audits.c.attempts, tokens.label("tokens"))
    due = due.join(work).where(work.c.release == release, audits.c.due_at <= now)
    rows = db.execute(due.order_by(audits.c.urgency, audits.c.work).limit(_MOST_JOBS)).all()
    if not rows:
        return None
    # A job that has been tried before was not cleared, or killed its worker, and so goes alone.
    batch = [*takewhile(lambda row: row.urgency == Urgency.ROUTINE and not row.attempts, rows)]
    fitting = bisect_right([*accumulate(row.tokens for row in batch)], _MOST_TOKENS)
    return Lease([row.work for row in rows[: max(1, fitting)]], routine=bool(batch))


def lease(db: Connection, release: str, now: float) -> Lease | None:
    if found := next_due(db, release, now):
        taken = {"due_at": now + LEASE_SECONDS, "attempts": audits.c.attempts + 1}
        db.execute(update(audits).where(audits.c.work.in_(found.numbers)).values(taken))
    return found


def renew(db: Connection, numbers: Sequence[int], now: float) -> None:
    held = audits.c.work.in_(numbers)
    db.execute(update(audits).where(held).values(due_at=now + LEASE_SECONDS))


def hand_back(db: Connection, numbers: Sequence[int]) -> None:
    db.execute(update(audits).where(audits.c.work.in_(numbers)).values(due_at=0))


def retry_later(db: Connection, number: int, note: str, now: float) -> None:
    this = audits.c.work == number
    attempts = db.scalar(select(audits.c.attempts).where(this)) or 0
    pause = min(2.0 ** min(attempts, 16), LONGEST_RETRY_SECONDS)
    db.execute(update(audits).where(this).values(due_at=now + pause, note=note))


_IS_PROBE = (audits.c.urgency == Urgency.PROBE).label("is_probe")
_WAITING = (
    select(
        work.c.miner, _IS_PROBE, func.count().label("jobs"), func.max(audits.c.note).label("note")
    )
    .select_from(audits)
    .join(work)
    .where(work.c.release == bindparam("release"))
    .group_by(work.c.miner, audits.c.urgency)
)


def backlog(db: Connection, release: str) -> Backlog:
    rows = db.execute(_WAITING, {"release": release}).all()
    probes = {row.miner: row.jobs for row in rows if row.is_probe}
    note = max((row.note for row in rows if row.note), default=None)
    return Backlog(sum(row.jobs for row in rows), probes, note)
