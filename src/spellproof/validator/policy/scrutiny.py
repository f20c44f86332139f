"""How much of a miner's work is audited, and when it is sent probes."""

import heapq
import random
from collections.abc import Mapping
from enum import IntEnum

from spellproof.validator.policy.standing import WATCH_JOBS, Standing

DEFAULT_AUDIT_RATE = 0.05
# The rate is a half after this many passes, and reaches 5% after about 2,000 jobs.
PASSES_TO_HALVE = 10

# With more jobs than this waiting, the audit is behind. Routine sampling then thins in proportion,
# down to a fifth, and routine probes stop. No queued job is dropped, and pay waits for them all.
BACKLOG_LIMIT = 200
THINNEST_SAMPLE = 0.2

# A flag that opens a watch also queues this many of the miner's latest unsettled jobs.
LOOK_BACK_JOBS = WATCH_JOBS
# However little a miner served in an epoch, this many of its jobs are audited before it is paid.
EPOCH_SAMPLE = 20

# Enough probes under way to pass probation or reach a strike in one or two rounds.
PROBES_AT_ONCE = 4
LONGEST_PROBE_PAUSE_SECONDS = 60.0


class Urgency(IntEnum):
    """The order of the audit queue."""

    CALLER_WAITS = 0
    PROBE = 1
    WATCHED = 2
    ROUTINE = 3


def is_watched(standing: Standing) -> bool:
    return bool(standing.owed_tokens or standing.watch or standing.suspicion.raised)


def is_screened(standing: Standing) -> bool:
    """Whether one pass may clear its routine jobs. A doubt suspends that only until its probes
    pass, as honest miners meet one every few hundred jobs, and a caller can bring one on."""
    return not (is_watched(standing) or standing.follow_ups)


def looks_back(before: Standing, after: Standing) -> bool:
    return bool(after.watch and not before.watch and after.strikes == before.strikes)


def audit_rate(standing: Standing, *, proven_rate: float, backlog: int, worth: float = 1) -> float:
    """The chance that a clean caller job is audited. Probes and soft misses always are.

    A job that earns as much as `worth` average ones has the chances of them all.
    """
    if is_watched(standing) or proven_rate >= 1:
        return 1.0
    rate = max(proven_rate, PASSES_TO_HALVE / (PASSES_TO_HALVE + standing.passes))
    if backlog > BACKLOG_LIMIT:
        rate *= max(THINNEST_SAMPLE, BACKLOG_LIMIT / backlog)
    return min(1.0, rate * max(1.0, worth))


def top_up(earnings: Mapping[int, int], count: int, rng: random.Random) -> list[int]:
    """Draws `count` of the jobs, each in proportion to what it earned. Unpaid ones come last."""
    waits = {job: (not pay, rng.expovariate(max(pay, 1))) for job, pay in earnings.items()}
    return heapq.nsmallest(count, waits, key=waits.__getitem__)


def probes_wanted(standing: Standing, now: float) -> int:
    """How many probes should be under way or awaiting a verdict, beyond the routine ones."""
    # A miner that fails every probe at once would otherwise be sent them without pause.
    pause = min(standing.miss_score**2, LONGEST_PROBE_PAUSE_SECONDS)
    if now < standing.quarantined_until or 0 <= now - standing.incident_at < pause:
        return 0
    if standing.owed_tokens:
        return PROBES_AT_ONCE
    return max(min(standing.follow_ups, PROBES_AT_ONCE), standing.miss_score >= 1)
