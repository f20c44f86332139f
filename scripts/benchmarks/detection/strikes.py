"""Plays a miner against the validator's own standing and probing policy."""

import math
import random
from collections.abc import Iterable

from scripts.benchmarks.detection.cheats import Cheater
from scripts.benchmarks.detection.detectors import Detector
from scripts.benchmarks.detection.pools import Scored
from spellproof.audit.sequential import Suspicion
from spellproof.audit.verdict import Verdict
from spellproof.validator.policy.scrutiny import is_screened, probes_wanted
from spellproof.validator.policy.standing import Judged, Standing

GIVE_UP_TOKENS = 20_000


def remembering(detect: Detector) -> Detector:
    """For trials that draw the same responses again and again, while their pools live."""
    known: dict[tuple[int, bool], Verdict] = {}

    def recall(scored: Scored, probe: bool) -> Verdict:
        if (key := (id(scored), probe)) not in known:
            known[key] = detect(scored, probe)
        return known[key]

    return recall


def tokens_to_strike(
    cheater: Cheater, detect: Detector, rng: random.Random, *, screening: bool = True
) -> float:
    """Audited tokens from the first false one, follow-up probes included; infinite if no strike.

    The miner starts out ready and unsuspected, and gets no probe but those that follow a flag.
    With `screening`, its callers' jobs are screened for as long as a validator's would be.
    """
    standing, tokens = Standing(owed_tokens=0), 0
    for _ in range(GIVE_UP_TOKENS):
        probe = probes_wanted(standing, now=0.0) > 0
        probes = cheater.full_probes if standing.suspicion.subtle else cheater.short_probes
        scored = (probes if probe else cheater.callers).serve(rng)
        if tokens or scored.first_false is not None:
            tokens += len(scored.transcript.token_ids) - (0 if tokens else scored.first_false or 0)
        screens = screening and not probe and is_screened(standing)
        verdict = (screens and scored.screened) or detect(scored, probe)
        standing = standing.after(Judged(at=0.0, started_at=0.0, verdict=verdict, probe=probe))
        if standing.strikes:
            return tokens
        if tokens > GIVE_UP_TOKENS:
            break
    return math.inf


def nearest_to_a_strike(verdicts: Iterable[Verdict], *, probe: bool) -> float:
    """The furthest that these verdicts, in order, take the sequential test: 1 is a strike."""
    suspicion, furthest = Suspicion(), 0.0
    for verdict in verdicts:
        suspicion = suspicion.after(verdict, probe=probe)
        furthest = max(furthest, suspicion.progress)
    return furthest
