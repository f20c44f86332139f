"""Work, its content and callers' usage."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, insert, select, update

from spellproof.audit.verdict import Verdict
from spellproof.protocol.faults import MissReason
from spellproof.protocol.receipt import Receipt
from spellproof.validator.store import log
from spellproof.validator.store.epochs import open_epoch
from spellproof.validator.store.records import Content, Ending, Freed, Record, Usage, Work
from spellproof.validator.store.schema import audits, contents, epochs, holds, keys, usage, work

# Small enough that deleting never holds up the gateway's commits for long.
_PURGE_BATCH = 500
# Content is encoded a few jobs at a time, so that a large commit does not double its memory.
_CONTENT_BATCH = 16


class StoredWork(NamedTuple):
    number: int
    job: str
    reply: str | None
    choice: int
    miner: str
    release: str
    started_at: float
    output_tokens: int
    miss: MissReason | None
    receipt: Receipt | None
    sampled: bool
    verdict: Verdict | None
    content: Content | None  # none once deleted


def record(db: Connection, records: Sequence[Record], now: float, keep_until: float) -> None:
    """Write work with its audit job and its soft miss, and usage with its charge."""
    if jobs := [each for each in records if isinstance(each, Work)]:
        _add_work(db, jobs, now, keep_until)
    if replies := [each for each in records if isinstance(each, Usage)]:
        db.execute(insert(usage), [msgspec.structs.asdict(each) for each in replies])
        charges: Counter[int] = Counter()
        for each in replies:
            charges[each.key] += each.cost
        db.execute(_CHARGE, [{"key": key, "cost": cost} for key, cost in charges.items()])
    if freed := [each.reply for each in records if isinstance(each, Freed)]:
        db.execute(delete(holds).where(holds.c.reply.in_(freed)))


def record_again(db: Connection, records: Sequence[Record], now: float, keep_until: float) -> None:
    """A commit whose answer was lost may have happened all the same. Nothing is written twice."""
    missing = []
    for each in records:
        if isinstance(each, Usage) and (stored := find_usage(db, each.reply)):
            if stored.cost != each.cost:  # the caller has since been told that it failed
                refund(db, each.reply)
        elif not (isinstance(each, Work) and read_work(db, work.c.job == each.content.job.id)):
            missing.append(each)
    record(db, missing, now, keep_until)


_CHARGE = (
    update(keys).where(keys.c.id == bindparam("key")).values(spent=keys.c.spent + bindparam("cost"))
)
_ADD_WORK = insert(work).returning(work.c.job, work.c.number)
_ADD_CONTENT = insert(contents)


def _add_work(db: Connection, jobs: list[Work], now: float, keep_until: float) -> None:
    epoch = open_epoch(db, now)
    rows = [
        {
            "job": each.content.job.id,
            "reply": each.reply,
            "choice": each.choice,
            "miner": each.miner,
            "release": each.release,
            "epoch": epoch,
            "started_at": each.started_at,
            "prompt_tokens": each.prompt_tokens,
            "output_tokens": each.output_tokens,
            "earned": each.earned,
            "withheld": False,
            "miss": each.miss and each.miss.reason,
            "receipt": each.receipt and log.as_json(each.receipt),
            "sampled": each.urgency is not None,
        }
        for each in jobs
    ]
    numbers = {row.job: row.number for row in db.execute(_ADD_WORK, rows)}
    queued = []
    for each in jobs:
        number = numbers[each.content.job.id]
        if each.urgency is not None:
            queued.append({"work": number, "urgency": each.urgency, "due_at": 0, "attempts": 0})
        if each.miss:
            log.append(db, each.miner, each.release, each.miss, number)
    for start in range(0, len(jobs), _CONTENT_BATCH):
        kept = [
            {
                "work": numbers[each.content.job.id],
                "keep_until": keep_until,
                "content": msgspec.msgpack.encode(each.content),
            }
            for each in jobs[start : start + _CONTENT_BATCH]
        ]
        db.execute(_ADD_CONTENT, kept)
    if queued:
        db.execute(insert(audits), queued)


def refund(db: Connection, reply: str) -> None:
    """Take back the charge for a reply that the caller was not given."""
    row = db.execute(select(usage).where(usage.c.reply == reply)).one()
    db.execute(_CHARGE, {"key": row.key, "cost": -row.cost})
    db.execute(update(usage).where(usage.c.reply == reply).values(cost=0, ending=Ending.FAILED))


def find_usage(db: Connection, reply: str) -> Usage | None:
    row = db.execute(select(usage).where(usage.c.reply == reply)).first()
    return msgspec.convert(row, Usage, from_attributes=True) if row else None


def work_of_reply(db: Connection, reply: str) -> list[StoredWork]:
    return read_work(db, work.c.reply == reply)


def work_numbered(db: Connection, number: int) -> StoredWork:
    return read_work(db, work.c.number == number)[0]


def verdicts_of_reply(db: Connection, reply: str) -> list[Verdict | None]:
    """One for each job that was queued for audit; none for a job that still waits."""
    stored = db.scalars(select(work.c.verdict).where(work.c.reply == reply, work.c.sampled))
    return [each and msgspec.json.decode(each, type=Verdict) for each in stored]


def read_work(db: Connection, condition: ColumnElement[bool]) -> list[StoredWork]:
    query = select(work, contents.c.content).outerjoin(contents).where(condition)
    return [
        StoredWork(
            row.number,
            row.job,
            row.reply,
            row.choice,
            row.miner,
            row.release,
            row.started_at,
            row.output_tokens,
            row.miss and MissReason(row.miss),
            row.receipt and msgspec.json.decode(row.receipt, type=Receipt),
            row.sampled,
            row.verdict and msgspec.json.decode(row.verdict, type=Verdict),
            row.content and msgspec.msgpack.decode(row.content, type=Content),
        )
        for row in db.execute(query.order_by(work.c.started_at, work.c.number))
    ]


def purge(db: Connection, now: float) -> bool:
    """Delete content that is past its time, unless its epoch is open or its audit is waiting.
    Returns whether there may be more to delete."""
    wanted = exists().where(
        work.c.number == contents.c.work,
        epochs.c.number == work.c.epoch,
        epochs.c.closed_at.is_(None) | exists().where(audits.c.work == work.c.number),
    )
    expired = select(contents.c.work).where(contents.c.keep_until <= now, ~wanted)
    numbers = db.scalars(expired.limit(_PURGE_BATCH)).all()
    db.execute(delete(contents).where(contents.c.work.in_(numbers)))
    return len(numbers) == _PURGE_BATCH


def read_usage(db: Connection, since: float, key: int | None) -> Iterator[Sequence[Any]]:
    """Each reply's time, id, key, key's name, prompt and completion tokens, cost and ending. They
    come oldest first, and are not all held at once."""
    counts = usage.c.prompt_tokens, usage.c.completion_tokens, usage.c.cost, usage.c.ending
    query = select(usage.c.at, usage.c.reply, usage.c.key, keys.c.name, *counts).select_from(usage)
    query = query.join(keys).where(usage.c.at >= since).order_by(usage.c.at)
    if key is not None:
        query = query.where(usage.c.key == key)
    return iter(db.execute(query.execution_options(yield_per=1000)))
