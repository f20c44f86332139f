"""All that follows from a verdict or a lift, in one transaction."""

from sqlalchemy import ColumnElement, Connection, delete, select, update

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.validator.policy.scrutiny import LOOK_BACK_JOBS, Urgency, looks_back
from spellproof.validator.policy.standing import Judged, Lifted, Standing
from spellproof.validator.store import log, queue
from spellproof.validator.store.schema import audits, contents, epochs, events, work
from spellproof.validator.store.work import StoredWork

# A flagged transcript may yet become the evidence of a strike.
SUSPECT_RETENTION_SECONDS = 30 * 86400.0


def judge(
    db: Connection, job: StoredWork, verdict: Verdict, now: float
) -> tuple[Standing, Standing] | None:
    """Returns the standing before and after, unless the verdict is void or another came first."""
    if verdict.outcome is Outcome.VOID:
        queue.retry_later(db, job.number, verdict.note, now)
        return None
    if not db.execute(delete(audits).where(audits.c.work == job.number)).rowcount:
        return None
    event = Judged(
        at=now,
        started_at=job.started_at,
        verdict=verdict,
        probe=job.reply is None,
        clean=job.miss is None,
    )
    before, after = log.append(db, job.miner, job.release, event, job.number)
    flagged = verdict.outcome is Outcome.SUSPECT
    result = {"verdict": log.as_json(verdict), "withheld": flagged and after.withholds}
    db.execute(update(work).where(work.c.number == job.number).values(result))
    if flagged:
        kept = update(contents).where(contents.c.work == job.number)
        db.execute(kept.values(keep_until=now + SUSPECT_RETENTION_SECONDS))
    if after.strikes > before.strikes:
        _keep_evidence(db, job)
        _drop_queued(db, job)
    if looks_back(before, after):
        _look_back(db, job)
    return before, after


def lift(db: Connection, miner: str, release: str, event: Lifted) -> None:
    log.append(db, miner, release, event)
    if event.pardon:
        db.execute(update(work).where(_unsettled(miner, release)).values(withheld=False))


def _keep_evidence(db: Connection, job: StoredWork) -> None:
    flagged = select(events.c.work).where(
        events.c.miner == job.miner,
        events.c.release == job.release,
        events.c.kind == Outcome.SUSPECT,
    )
    db.execute(update(contents).where(contents.c.work.in_(flagged)).values(keep_until=None))


def _drop_queued(db: Connection, job: StoredWork) -> None:
    """After a strike they can change neither standing nor pay, so only a caller may want them."""
    theirs = select(work.c.number).where(_unsettled(job.miner, job.release))
    idle = audits.c.work.in_(theirs) & (audits.c.urgency != Urgency.CALLER_WAITS)
    db.execute(
        update(work)
        .where(work.c.number.in_(select(audits.c.work).where(idle)))
        .values(sampled=False)
    )
    db.execute(delete(audits).where(idle))


def _look_back(db: Connection, job: StoredWork) -> None:
    passed_over = select(work.c.number).where(_unsettled(job.miner, job.release), queue.auditable())
    latest = db.scalars(passed_over.order_by(work.c.number.desc()).limit(LOOK_BACK_JOBS)).all()
    queue.enqueue(db, latest, Urgency.WATCHED)


def _unsettled(miner: str, release: str) -> ColumnElement[bool]:
    unsettled = select(epochs.c.number).where(epochs.c.settled_at.is_(None))
    return work.c.epoch.in_(unsettled) & (work.c.miner == miner) & (work.c.release == release)
