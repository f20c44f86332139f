"""A miner's standing on one release: a pure fold over the ordered log of its events."""

from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from spellproof.audit.sequential import Suspicion
from spellproof.audit.verdict import Outcome, Verdict
from spellproof.protocol.faults import MissReason

# About what the audit needs to convict 8-bit weights, so a new key gets no caller cheaply.
PROBATION_TOKENS = 256

# A link that drops takes all of its streams at once. That is one incident.
INCIDENT_SECONDS = 2.0
# Each incident adds one to the miss score, and each clean pass keeps this much of it. At an audit
# rate of 5%, a miner with an incident every 100 jobs settles at a score of 2.4.
MISS_KEPT_PER_PASS = 0.9
MISS_SCORE_FOR_PROBATION = 5.0

# After a flag, all work is audited until this many jobs in a row pass. A miner that cheats on 1% of
# its jobs manages that once in 150 tries.
WATCH_JOBS = 500
# As many as the sequential test needs for a strike.
FOLLOW_UP_PROBES = 4
# The audit may flag an honest job now and then, so the first flags of a watch cost no pay.
FORGIVEN_FLAGS = 2

FIRST_QUARANTINE_SECONDS = 6 * 3600.0
QUARANTINE_GROWTH = 4
LONGEST_QUARANTINE_SECONDS = 365 * 86400.0


class Status(StrEnum):
    PROBATION = "probation"
    READY = "ready"
    QUARANTINED = "quarantined"


class Judged(Struct, frozen=True, kw_only=True, tag="judged"):
    at: float
    started_at: float  # of the job
    verdict: Verdict
    probe: bool
    clean: bool = True  # the job was signed, and was no soft miss


class Missed(Struct, frozen=True, kw_only=True, tag="missed"):
    at: float
    reason: MissReason
    detail: str = ""


class Lifted(Struct, frozen=True, kw_only=True, tag="lifted"):
    """The operator ended a quarantine. A pardon also takes back the strike."""

    at: float
    pardon: bool = False


Event = Judged | Missed | Lifted


class Standing(Struct, frozen=True, kw_only=True):
    owed_tokens: int = PROBATION_TOKENS  # of passed probes, before it may serve callers
    passes: int = 0  # since it last began probation
    suspicion: Suspicion = Suspicion()
    watch: int = 0  # passes to go until the audit rate falls again
    flags: int = 0  # in this watch
    follow_ups: int = 0  # probes still wanted since the last flag
    miss_score: float = 0.0
    incident_at: float = -INCIDENT_SECONDS
    strikes: int = 0
    quarantined_until: float = 0.0
    forfeits_until: float = 0.0  # unsettled work that began before this earns nothing

    def status(self, now: float) -> Status:
        if now < self.quarantined_until:
            return Status.QUARANTINED
        return Status.PROBATION if self.owed_tokens else Status.READY

    @property
    def reliability(self) -> float:
        """The share of its usual traffic that recent misses leave it."""
        return 1 / (1 + self.miss_score)

    @property
    def withholds(self) -> bool:
        """Whether the job that was just flagged goes unpaid."""
        return self.flags > FORGIVEN_FLAGS

    def after(self, event: Event) -> Self:
        match event:
            case Judged() if event.started_at < self.quarantined_until:
                return self  # part of an incident that has had its strike
            case Judged(verdict=Verdict(outcome=Outcome.PASS)):
                return self._passed(event)
            case Judged(verdict=Verdict(outcome=Outcome.SUSPECT)):
                return self._flagged(event)
            case Missed() if event.at >= self.quarantined_until:
                return self._missed(event)
            case Lifted():
                return self._lifted(event)
        return self

    def _passed(self, event: Judged) -> Self:
        suspicion = self.suspicion.after(event.verdict, probe=event.probe)
        # A doubt brings a short probe. If that shows nothing, one of full length follows.
        wants_probe = event.verdict.doubtful or (suspicion.subtle and not self.suspicion.subtle)
        follow_ups = max(int(wants_probe), self.follow_ups - event.probe)
        standing = replace(self, suspicion=suspicion, follow_ups=follow_ups)
        if not event.clean:
            return standing
        watch = max(0, self.watch - 1)
        return replace(
            standing,
            owed_tokens=max(0, self.owed_tokens - event.verdict.tokens * event.probe),
            passes=self.passes + 1,
            watch=watch,
            flags=self.flags if watch else 0,
            miss_score=self.miss_score * MISS_KEPT_PER_PASS,
        )

    def _flagged(self, event: Judged) -> Self:
        suspicion = self.suspicion.after(event.verdict, probe=event.probe)
        if suspicion.convicted:
            seconds = FIRST_QUARANTINE_SECONDS * QUARANTINE_GROWTH ** min(self.strikes, 16)
            until = event.at + min(seconds, LONGEST_QUARANTINE_SECONDS)
            return type(self)(
                watch=WATCH_JOBS,
                strikes=self.strikes + 1,
                quarantined_until=until,
                forfeits_until=until,
            )
        return replace(
            self,
            suspicion=suspicion,
            owed_tokens=PROBATION_TOKENS if self.owed_tokens else 0,
            watch=WATCH_JOBS,
            flags=self.flags + 1,
            follow_ups=FOLLOW_UP_PROBES,
        )

    def _missed(self, event: Missed) -> Self:
        if 0 <= event.at - self.incident_at < INCIDENT_SECONDS:
            return self
        score = min(self.miss_score + 1, 2 * MISS_SCORE_FOR_PROBATION)
        standing = replace(self, miss_score=score, incident_at=event.at)
        if self.owed_tokens or score >= MISS_SCORE_FOR_PROBATION:
            return replace(standing, owed_tokens=PROBATION_TOKENS, passes=0)
        return standing

    def _lifted(self, event: Lifted) -> Self:
        return replace(
            self,
            quarantined_until=min(self.quarantined_until, event.at),
            forfeits_until=0.0 if event.pardon else min(self.forfeits_until, event.at),
            strikes=max(0, self.strikes - event.pardon),
        )
