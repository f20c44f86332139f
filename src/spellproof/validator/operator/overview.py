"""How the network stands now. No query here grows with the number of requests served."""

import statistics
from collections import Counter
from typing import Literal

from msgspec import Struct
from sqlalchemy import Connection, select

from spellproof.audit.verdict import Outcome
from spellproof.validator.explain import explain
from spellproof.validator.operator.feed import miss_cause
from spellproof.validator.policy.standing import Judged, Standing, Status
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
    suspicion: float | None  # from 0 (no evidence) to 1 (a strike); none in quarantine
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
    name: str
    dtype: str
    backlog: int
    void_note: str | None
    miners: list[MinerView]


class Overview(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    at: float
    releases: list[ReleaseView]


def read_overview(db: Connection, now: float) -> Overview:
    standings = log.read_standings(db)
    sightings = {each.address: each for each in read_sightings(db)}
    names = db.execute(select(releases.c.id, releases.c.name).order_by(releases.c.name)).all()
    pinned, views = read_releases(db), []
    for release, name in names:
        addresses = {seat.miner for seat in standings if seat.release == release}
        # A miner that has never linked belongs to no release yet, so it is shown with each.
        addresses |= {
            each.address for each in sightings.values() if each.release in (release, None)
        }
        miners = [
            view_of(db, seat, standings.get(seat), sightings.get(seat.miner), now)
            for seat in (log.Seat(address, release) for address in addresses)
        ]
        backlog = queue.backlog(db, release)
        views.append(
            ReleaseView(
                id=release,
                name=name,
                dtype=pinned[release].dtype,
                backlog=backlog.jobs,
                void_note=backlog.void_note,
                miners=sorted(miners, key=lambda each: (each.name, each.address)),
            )
        )
    return Overview(at=now, releases=views)


def view_of(
    db: Connection, seat: log.Seat, standing: Standing | None, sighting: Sighting | None, now: float
) -> MinerView:
    (address, release), standing = seat, standing or Standing()
    link = sighting.link if sighting and now - sighting.seen_at < _STALE_SECONDS else None
    elsewhere = sighting is not None and sighting.release not in (release, None)
    judged = latest_of(db, address, release, Outcome.PASS, Outcome.SUSPECT, limit=RECENT_VERDICTS)
    verdicts = [each.event.verdict for each in judged if isinstance(each.event, Judged)]
    ratios = [each.ratio for each in verdicts if each.ratio is not None]
    missed = latest_of(db, address, release, Outcome.SOFT_MISS, limit=RECENT_MISSES)
    causes = (miss_cause(each.event) for each in missed if now - each.event.at < RECENT_SECONDS)
    reasons = Counter(cause[0] for cause in causes if cause)
    status = standing.status(now)
    return MinerView(
        address=address,
        name=sighting.name if sighting else address[:8],
        status=status,
        explanation=explain(standing, now),
        link="runs another release" if elsewhere else link,
        speed=sighting.speed if sighting and not elsewhere else None,
        strikes=standing.strikes,
        suspicion=None if status is Status.QUARANTINED else standing.suspicion.progress,
        ratio=statistics.median(ratios) if ratios else None,
        soft_misses=dict(reasons.most_common()),
    )


def latest_of(db: Connection, miner: str, release: str, *kinds: str, limit: int) -> list[log.Entry]:
    """Newest first. Each kind is asked for apart, as only then does the index give the order."""
    found = [e for kind in kinds for e in log.latest_entries(db, miner, release, kind, limit=limit)]
    return sorted(found, key=lambda each: -each.number)[:limit]
