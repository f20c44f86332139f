"""How far a transcript may go before it is flagged. The calibration gives these their scale."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Limits:
    deviations: float  # of the mean log ratio, in the honest band
    draw_units: float  # by which a chosen token may lose, in `Noise.unit`
    logprob_units: float  # by which any one logprob may be off
    flip_odds: float  # the likelihood ratio at which near-ties went the wrong way too often
    pooled: bool = True  # judge against all the rounded passes, or only the first
    forecast: bool = False  # the floor is the screen's forecast
    controlled: bool = False  # allow for what the control did, and for chaos in the prompt
    least_between: float = 0.0  # the spread between responses to allow, if the band's is less


# A long reply has many stretches, so each must pass a limit this many deviations further out.
STRETCH_DEVIATIONS = 2.0

# For prompts that the validator chose. The test for a strike allows 1 honest flag in 100, and these
# aim at 1 in 400. The units are twice the worst that 3,000 tokens of ordinary traffic reached.
TRUSTED = Limits(deviations=2.9, draw_units=6, logprob_units=10, flip_odds=200)

# Clears most honest transcripts after two passes. The rest are scored again, for `TRUSTED`.
UNPOOLED = replace(TRUSTED, pooled=False, deviations=2.0, flip_odds=50)

# Clears about nine honest transcripts in ten after one pass. Each limit is well inside `TRUSTED`,
# so that what those would flag is seldom cleared.
SCREEN = Limits(
    deviations=1.5, draw_units=5, logprob_units=8, flip_odds=5, pooled=False, forecast=True
)

# A flag beyond these counts for more. Seven deviations and these odds are each one chance in 10^12.
FLAGRANT = Limits(deviations=7.0, draw_units=10, logprob_units=16, flip_odds=1e12)

# For prompts that a caller chose, perhaps as the worst of very many tried on a copy of the miner's
# engine. One unlucky rounding in a prompt shifts the whole reply, which prompts of random tokens
# bring out: their ratios spread by 0.06, with a long tail.
HOSTILE = replace(FLAGRANT, controlled=True, least_between=0.1)
