"""The sequential test that turns verdicts into a strike. The gateway runs it, so no torch here.

It is a mixture of CUSUM tests, kept once for probes and once for caller traffic. docs/audit.md
shows that an honest miner is struck at most once in `STRIKE_AT` audited responses.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from spellproof.audit.verdict import Outcome, Verdict

# The test's assumptions: the most often that an honest response is flagged, whatever went before.
HONEST_FLAG_RATE = 0.01
HONEST_FLAGRANT_RATE = 0.001

STRIKE_AT = 1e6

# How many prompts are remembered. A caller who could frame a miner on more distinct prompts than
# this would have no need of repeats.
_REMEMBERED = 32

# Once a short probe has failed to confirm a flag, probes are of full length until this many pass.
_FULL_PROBES = 8


class Hypothesis(NamedTuple):
    """That a share `rate` of the miner's responses is flagged, or is flagrant."""

    rate: float
    flagrant: bool

    def likelihood_ratio(self, verdict: Verdict) -> float:
        honest = HONEST_FLAGRANT_RATE if self.flagrant else HONEST_FLAG_RATE
        if verdict.outcome is Outcome.SUSPECT and (verdict.flagrant or not self.flagrant):
            return self.rate / honest
        return (1 - self.rate) / (1 - honest)


# Any rate from a few percent up is near one of these. None is 1, which one pass would refute.
HYPOTHESES = (
    *(Hypothesis(rate, flagrant=False) for rate in (0.1, 0.4, 0.9)),
    *(Hypothesis(rate, flagrant=True) for rate in (0.02, 0.1, 0.4, 0.9)),
)


@dataclass(frozen=True)
class Evidence:
    """What one source of prompts has shown."""

    # For each hypothesis, against honesty. They never fall below 1: a clean past earns no credit.
    odds: tuple[float, ...] = (1.0,) * len(HYPOTHESES)
    flagged: tuple[str, ...] = ()  # the keys of the latest prompts that were flagged

    def after(self, verdict: Verdict) -> Self:
        """A prompt's flags count once. Its passes all count, or else repeating it until it was
        flagged would cost a caller nothing."""
        flagged = self.flagged
        if verdict.outcome is not Outcome.SUSPECT and not self.excess:
            return self
        if verdict.outcome is Outcome.SUSPECT and verdict.prompt_key:
            if verdict.prompt_key in flagged:
                return self
            flagged = (*flagged, verdict.prompt_key)[-_REMEMBERED:]
        odds = tuple(
            min(max(1.0, before * hypothesis.likelihood_ratio(verdict)), STRIKE_AT**2)
            for before, hypothesis in zip(self.odds, HYPOTHESES, strict=True)
        )
        return type(self)(odds, flagged if max(odds) > 1 else ())

    @property
    def excess(self) -> float:
        """How far the mean odds stand above their start."""
        return sum(self.odds) / len(self.odds) - 1


@dataclass(frozen=True)
class Suspicion:
    """The evidence against one miner since its last strike.

    Probes and caller traffic are kept apart, so that passing the one never excuses the other.
    """

    probes: Evidence = Evidence()
    callers: Evidence = Evidence()
    unconfirmed: bool = False  # a flag or a doubt has come since the last probe that passed
    full_probes: int = 0

    def after(self, verdict: Verdict, *, probe: bool) -> Self:
        """`probe` says that the validator chose the prompt, and no caller did."""
        if verdict.outcome not in (Outcome.PASS, Outcome.SUSPECT):
            return self
        alarming = verdict.outcome is Outcome.SUSPECT or verdict.doubtful
        if not probe:
            callers = self.callers.after(verdict)
            return replace(self, callers=callers, unconfirmed=self.unconfirmed or alarming)
        full = self.full_probes
        if not alarming:
            full = _FULL_PROBES if self.unconfirmed else max(0, full - 1)
        probes = self.probes.after(verdict)
        return replace(self, probes=probes, unconfirmed=alarming, full_probes=full)

    @property
    def subtle(self) -> bool:
        """Whether follow-up probes should be of full length. A short one is too little to show a
        slight cheat, and a miner may spare it."""
        return self.full_probes > 0

    @property
    def progress(self) -> float:
        """How far the evidence has come, from 0 (none) to 1 (a strike)."""
        excess = self.probes.excess + self.callers.excess
        return min(1.0, math.log1p(excess) / math.log1p(STRIKE_AT))

    @property
    def raised(self) -> bool:
        """Whether all of the miner's work should be audited."""
        return self.progress > 0

    @property
    def convicted(self) -> bool:
        return self.progress >= 1
