"""One miner on one release: its strikes with their evidence, its soft misses, its latest events."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import Connection, select

from spellproof.audit.verdict import Outcome
from spellproof.protocol.sampling import Sampling
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.validator.operator.feed import FeedEntry, Vocabularies, in_full
from spellproof.validator.operator.overview import MinerView, latest_of, view_of
from spellproof.validator.operator.tokens import Span, spans
from spellproof.validator.policy.standing import Judged, Status
from spellproof.validator.store import log
from spellproof.validator.store.members import read_sightings
from spellproof.validator.store.schema import events, releases
from spellproof.validator.store.work import work_numbered

# These keep a page readable. `strikes export` writes whole transcripts.
EVENTS_SHOWN = 30
FLAGS_SHOWN = 12
PROMPT_TOKENS_SHOWN = 200
REPLY_TOKENS_SHOWN = 600


class Excerpt(NamedTuple):
    sampling: Sampling
    prompt_tokens: int
    prompt: list[Span]  # its end
    skipped: int  # tokens of the reply before `reply`
    reply: list[Span]
    remaining: int


class Flag(NamedTuple):
    event: Judged
    expected: list[str | None]  # for each finding, what the model draws at its worst position
    excerpt: Excerpt | None  # none once the transcript is deleted


class Strike(NamedTuple):
    at: float
    flags: list[Flag]


class Dossier(NamedTuple):
    model: str
    release: str
    miner: MinerView
    strikes: list[Strike]  # newest first, like the rest
    misses: list[FeedEntry]
    events: list[log.Entry]


def read_dossier(
    db: Connection, vocabularies: Vocabularies, release: str, miner: str, now: float
) -> Dossier | None:
    name = db.scalar(select(releases.c.name).where(releases.c.id == release))
    standing = log.read_standings(db).get(seat := log.Seat(miner, release))
    sighting = next((each for each in read_sightings(db) if each.address == miner), None)
    if not (name and (standing or sighting)):
        return None
    missed = latest_of(db, miner, release, Outcome.SOFT_MISS, limit=EVENTS_SHOWN)
    return Dossier(
        name,
        release,
        view_of(db, seat, standing, sighting, now),
        _strikes(db, miner, release, vocabularies.get(release)),
        [each for each in in_full(db, vocabularies, missed) if each.miss],
        latest_of(db, miner, release, *Outcome, log.LIFTED, limit=EVENTS_SHOWN),
    )


def _strikes(
    db: Connection, miner: str, release: str, vocabulary: Vocabulary | None
) -> list[Strike]:
    convictions = select(events.c.number).where(
        events.c.miner == miner,
        events.c.release == release,
        events.c.kind == Outcome.SUSPECT,
        events.c.became == Status.QUARANTINED,
    )
    strikes: list[Strike] = []
    for previous, number in pairwise([0, *db.scalars(convictions.order_by(events.c.number))]):
        entries = log.latest_entries(
            db, miner, release, Outcome.SUSPECT, limit=FLAGS_SHOWN, through=number
        )
        # Work from before the last strike may be judged after it, and counts towards no other.
        since = strikes[-1].at if strikes else 0.0
        flags = [
            _flag(db, each.event, each.work, vocabulary)
            for each in entries
            if each.number > previous
            and isinstance(each.event, Judged)
            and each.event.started_at >= since
        ]
        strikes.append(Strike(entries[0].event.at, flags))
    return strikes[::-1]


def _flag(db: Connection, event: Judged, work: int | None, vocabulary: Vocabulary | None) -> Flag:
    findings = event.verdict.findings
    expected = [
        None if each.expected is None else spans([each.expected], vocabulary)[0].text
        for each in findings
    ]
    content = work_numbered(db, work).content if work else None
    if content is None:
        return Flag(event, expected, None)
    ids, prompt = content.token_ids, content.job.prompt_ids + content.job.resumed_ids
    worst = next((each.positions[0] for each in findings if each.positions), 0)
    start = max(0, min(worst - REPLY_TOKENS_SHOWN // 2, len(ids) - REPLY_TOKENS_SHOWN))
    shown = ids[start : start + REPLY_TOKENS_SHOWN]
    marks = defaultdict(set)
    for finding in findings:
        for position in finding.positions:
            marks[position - start].add(finding.check.value)
    excerpt = Excerpt(
        content.job.sampling,
        len(prompt),
        spans(prompt[-PROMPT_TOKENS_SHOWN:], vocabulary),
        start,
        spans(shown, vocabulary, marks),
        len(ids) - start - len(shown),
    )
    return Flag(event, expected, excerpt)
