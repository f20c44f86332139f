"""Standings and events in words."""

import time

from spellproof.audit.verdict import Verdict
from spellproof.validator.policy.standing import (
    MISS_SCORE_FOR_PROBATION,
    Event,
    Judged,
    Lifted,
    Missed,
    Standing,
    Status,
)


def timestamp(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def explain(standing: Standing, now: float) -> str:
    """What the miner is told too. It leaves out flags and the audit rate, which would tell a cheat
    when to behave."""
    status = standing.status(now)
    if status is Status.QUARANTINED:
        until = timestamp(standing.quarantined_until)
        return f"Strike {standing.strikes}: unsettled pay is forfeited, and no work until {until}."
    words = "Serves callers."
    if status is Status.PROBATION:
        words = f"Serves only probes until {standing.owed_tokens} more audited tokens pass."
    if standing.miss_score >= 0.1:
        words += (
            f" Soft misses score {standing.miss_score:.1f} and leave it {standing.reliability:.0%}"
            f" of its traffic; {MISS_SCORE_FOR_PROBATION:g} means probation."
        )
    return words


def describe(event: Event) -> str:
    match event:
        case Missed():
            return f"soft miss ({event.reason}): {event.detail}"
        case Lifted():
            return "pardoned by the operator" if event.pardon else "lifted by the operator"
        case Judged():
            source = "probe" if event.probe else "caller's job"
            return f"{source}: {describe_verdict(event.verdict)}"


def describe_verdict(verdict: Verdict) -> str:
    ratio = "" if verdict.ratio is None else f", {verdict.ratio:.2f} noise floors"
    remarks = [f"{finding.check}: {finding.message}" for finding in verdict.findings]
    head = f"{verdict.outcome}, {verdict.tokens} tokens{ratio}"
    return "; ".join(filter(None, [head, *remarks, verdict.note]))
