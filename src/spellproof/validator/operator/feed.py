"""The ordered log, with all that a reader outside the validator needs to understand each entry."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct
from sqlalchemy import Connection, func, select

from spellproof.audit.verdict import Outcome
from spellproof.protocol.job import Job
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.validator.operator.tokens import Around, around
from spellproof.validator.policy.standing import Event, Judged, Missed, Status
from spellproof.validator.store import log
from spellproof.validator.store.members import read_sightings
from spellproof.validator.store.schema import events, work
from spellproof.validator.store.work import read_work

# A soft miss brings its whole prompt, so this keeps a page of the feed to a few megabytes.
PAGE_ENTRIES = 200

# The reason given for the one soft miss that the audit finds, and not the link.
MALFORMED_TRANSCRIPT = "malformed_transcript"

Vocabularies = Mapping[str, Vocabulary]  # by release id


class SoftMiss(Struct, frozen=True, kw_only=True):
    reason: str
    detail: str
    job: Job | None = None  # none, like the next, once the transcript is deleted
    around: Around | None = None


class FeedEntry(Struct, frozen=True, kw_only=True):
    number: int
    miner: str
    name: str
    release: str
    reply: str | None  # none for a probe, and for the operator's own act
    event: Event
    became: Status | None
    miss: SoftMiss | None


class Feed(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    latest: int  # the number of the log's last entry, which may lie beyond this page
    entries: list[FeedEntry]


def read_feed(db: Connection, vocabularies: Vocabularies, after: int | None) -> Feed:
    """Without `after` there are no entries, and `latest` says where to start following."""
    entries = [] if after is None else log.entries_after(db, after, PAGE_ENTRIES)
    latest = db.scalar(select(func.max(events.c.number))) or 0
    return Feed(latest=latest, entries=in_full(db, vocabularies, entries))


def in_full(
    db: Connection, vocabularies: Vocabularies, entries: Sequence[log.Entry]
) -> list[FeedEntry]:
    names = {each.address: each.name for each in read_sightings(db)}
    theirs = work.c.number.in_([each.work for each in entries if each.work])
    replies = {
        row[0]: row[1] for row in db.execute(select(work.c.number, work.c.reply).where(theirs))
    }
    missed = work.c.number.in_([each.work for each in entries if miss_cause(each.event)])
    contents = {each.number: each.content for each in read_work(db, missed)}

    def miss(entry: log.Entry) -> SoftMiss | None:
        if not (cause := miss_cause(entry.event)):
            return None
        reason, detail = cause
        if not (content := contents.get(entry.work or 0)):
            return SoftMiss(reason=reason, detail=detail)
        where = around(content.token_ids, content.misspelled, vocabularies.get(entry.release))
        return SoftMiss(reason=reason, detail=detail, job=content.job, around=where)

    return [
        FeedEntry(
            number=each.number,
            miner=each.miner,
            name=names.get(each.miner, each.miner[:8]),
            release=each.release,
            reply=replies.get(each.work),
            event=each.event,
            became=each.became,
            miss=miss(each),
        )
        for each in entries
    ]


def miss_cause(event: Event) -> tuple[str, str] | None:
    """The reason and the detail, if the event is a soft miss."""
    if isinstance(event, Missed):
        return event.reason.value, event.detail
    if isinstance(event, Judged) and event.verdict.outcome is Outcome.SOFT_MISS and event.clean:
        return MALFORMED_TRANSCRIPT, event.verdict.note
    return None
