"""How the network stands now. No query here grows with the number of requests served."""

import statistics
from collections import Counter
from typing import Literal

from msgspec import Struct
from sqlalchemy import Connection, select

from spellproof.audit.verdict import Outcome
from spellproof.validator.explain import explain
from spellproof.validator.policy.standing import Judged, Missed, Standing, Status
from spellproof.validator.store import log, queue
from spellproof.validator.store.members import Sighting, read_releases, read_sightings
from spellproof.validator.store.schema import releases

# A miner's ratio is the median of this many of its latest verdicts.
RECENT_VERDICTS = 20
# Soft misses are counted over this long, and up to this many.
RECENT_SECONDS = 86400.0
RECENT_MISSES = 100
# A gateway notes every miner of its registry every two seconds.
_STALE_SECONDS = 10


class MinerView(Struct, frozen=True, kw_only=True):
    address: str
    name: str
    status: Status
    explanation: str
    link: str | None  # none if no gateway has noted it lately
    speed: float | None  # tokens per second and stream
    strikes: int
    suspicion: float  # from 0 (no evidence) to 1 (a strike)
    ratio: float | None
    soft_misses: dict[str, int]  # the recent ones, by reason

    @property
    def linked(self) -> bool:
        return bool(self.link and self.link.startswith("up"))

    @property
    def serving(self) -> bool:
        return self.linked and self.status is Status.READY


class ReleaseView(Struct, frozen=True, kw_only=True):
    id: str
    repository: str
    dtype: str
    backlog: int
    void_note: str | None
    miners: list[MinerView]


class Overview(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    at: float
    releases: list[ReleaseView]  # the one served last comes first


def read_overview(db: Connection, now: float) -> Overview:
    known, views = read_releases(db), []
    sightings = {each.address: each for each in read_sightings(db)}
    order = db.scalars(select(releases.c.id).order_by(releases.c.served_at.desc())).all()
    standings = {release: log.read_standings(db, release) for release in order}
    newcomers = set(sightings).difference(*standings.values())
    for release in order:
        # A miner with no events yet belongs to no release, so it is shown with the newest.
        addresses = standings[release].keys() | (newcomers if release == order[0] else set())
        miners = [
            view_of(db, each, release, standings[release].get(each), sightings.get(each), now)
            for each in addresses
        ]
        backlog = queue.backlog(db, release)
        views.append(
            ReleaseView(
                id=release,
                repository=known[release].repository,
                dtype=known[release].dtype,
                backlog=backlog.jobs,
                void_note=backlog.void_note,
                miners=sorted(miners, key=lambda each: (each.name, each.address)),
            )
        )
    return Overview(at=now, releases=views)


def view_of(
    db: Connection,
    address: str,
    release: str,
    standing: Standing | None,
    sighting: Sighting | None,
    now: float,
) -> MinerView:
    standing = standing or Standing()
    judged = latest_of(db, address, release, Outcome.PASS, Outcome.SUSPECT, limit=RECENT_VERDICTS)
    verdicts = [each.event.verdict for each in judged if isinstance(each.event, Judged)]
    ratios = [each.ratio for each in verdicts if each.ratio is not None]
    missed = latest_of(db, address, release, Outcome.SOFT_MISS, limit=RECENT_MISSES)
    reasons = Counter(
        each.event.reason.value
        for each in missed
        if isinstance(each.event, Missed) and now - each.event.at < RECENT_SECONDS
    )
    return MinerView(
        address=address,
        name=sighting.name if sighting else address[:8],
        status=standing.status(now),
        explanation=explain(standing, now),
        link=sighting.link if sighting and now - sighting.seen_at < _STALE_SECONDS else None,
        speed=sighting.speed if sighting else None,
        strikes=standing.strikes,
        suspicion=standing.suspicion.progress,
        ratio=statistics.median(ratios) if ratios else None,
        soft_misses=dict(reasons.most_common()),
    )


def latest_of(db: Connection, miner: str, release: str, *kinds: str, limit: int) -> list[log.Entry]:
    """Newest first. Each kind is asked for apart, as only then does the index give the order."""
    found = [e for kind in kinds for e in log.latest_entries(db, miner, release, kind, limit=limit)]
    return sorted(found, key=lambda each: -each.number)[:limit]
