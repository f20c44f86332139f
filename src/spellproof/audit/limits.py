"""How far a transcript may go before it is flagged. The calibration gives these their scale."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    pooled: bool  # judge against all the rounded passes, or only the first
    controlled: bool  # widen the limits by whatever the control did
    deviations: float  # of the mean log ratio, in the honest band
    draw_units: float  # by which a chosen token may lose, in `Noise.unit`
    logprob_units: float  # by which any one logprob may be off
    flip_odds: float  # the likelihood ratio at which near-ties went the wrong way too often


# A long reply has many stretches, so each must pass a limit this many deviations further out.
STRETCH_DEVIATIONS = 2.0

# Clears about 99 honest transcripts in 100 after two passes. The rest are scored again.
SCREEN = Limits(False, False, deviations=2.3, draw_units=6, logprob_units=10, flip_odds=1e2)

# For prompts that the validator chose. The test for a strike allows 1 honest flag in 100, and these
# aim at under 1 in 1,000. The units are twice the worst that calibration traffic reached.
TRUSTED = Limits(True, False, deviations=3.3, draw_units=6, logprob_units=10, flip_odds=1e4)

# For prompts that a caller chose, perhaps as the worst of a billion tried on a copy of the miner's
# engine. Seven deviations and odds of 10^12 are each about one chance in 10^12.
HOSTILE = Limits(True, True, deviations=7.0, draw_units=10, logprob_units=16, flip_odds=1e12)
