"""The sequential test that turns verdicts into a strike. The gateway runs it, so no torch here."""

import math
from dataclasses import dataclass
from typing import Self

from spellproof.audit.verdict import Outcome, Verdict

HONEST_FLAG_RATE = 0.01
CHEATING_RATES = (0.1, 0.5, 1.0)
STRIKE_AT = 1e6


@dataclass(frozen=True)
class Suspicion:
    """The evidence against one miner since its last strike."""

    odds: tuple[float, ...] = (1.0,) * len(CHEATING_RATES)

    def after(self, verdict: Verdict, *, probe: bool) -> Self:
        """`probe` says that the validator chose the prompt, and no caller did."""
        if verdict.outcome not in (Outcome.PASS, Outcome.SUSPECT):
            return self
        flagged = verdict.outcome is Outcome.SUSPECT
        factors = (
            rate / HONEST_FLAG_RATE if flagged else (1 - rate) / (1 - HONEST_FLAG_RATE)
            for rate in CHEATING_RATES
        )
        return type(self)(tuple(max(1.0, a * b) for a, b in zip(self.odds, factors, strict=True)))

    @property
    def progress(self) -> float:
        """How far the evidence has come, from 0 (none) to 1 (a strike)."""
        return min(1.0, math.log(sum(self.odds) / len(self.odds)) / math.log(STRIKE_AT))

    @property
    def raised(self) -> bool:
        """Whether all of the miner's work should be audited."""
        return self.progress > 0

    @property
    def convicted(self) -> bool:
        return self.progress >= 1
