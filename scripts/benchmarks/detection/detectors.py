"""Our audit and two peers, each as a function from a response to its verdict.

The peers feed the same sequential test. Their limits are the quantiles of the honest runs at which
they flag as often as that test allows, so all three have the same bound on false strikes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from scripts.benchmarks.detection.pools import Scored
from spellproof.audit.readings import Floats
from spellproof.audit.sequential import HONEST_FLAG_RATE, HONEST_FLAGRANT_RATE
from spellproof.audit.verdict import Outcome, Verdict

Detector = Callable[[Scored, bool], Verdict]  # the flag says that the response is to a probe

# Margins are clipped at this quantile of honest tokens, so that one outlier cannot decide.
_CLIP_QUANTILE = 0.999


def spellproof(scored: Scored, probe: bool) -> Verdict:
    """A response that is drawn twice stands for two, so it loses its prompt's key."""
    return replace(scored.as_probe if probe else scored.as_caller, prompt_key="")


def detectors(honest: Sequence[Scored]) -> dict[str, Detector]:
    margins = np.concatenate([scored.readings.claims.margin for scored in honest])
    clip = np.quantile(margins, _CLIP_QUANTILE)
    return {
        "Spellproof": spellproof,
        # By how much the chosen token loses once the noise is replayed.
        "Token-DiFR margin": _peer(lambda s: s.readings.claims.margin.clip(max=clip), honest),
        # The error in the reported logprobs, held to one width whatever the prompt.
        "Fixed logprob band": _peer(lambda s: s.readings.claims.distance.level, honest),
    }


def _peer(per_token: Callable[[Scored], Floats], honest: Sequence[Scored]) -> Detector:
    tokens = [per_token(scored) for scored in honest]
    centre, within = np.concatenate(tokens).mean(), np.concatenate(tokens).var()
    unexplained = [(each.mean() - centre) ** 2 - within / len(each) for each in tokens]
    between = max(0.0, np.average(unexplained, weights=[len(each) for each in tokens]))

    def deviations(scored: Scored) -> float:
        values = per_token(scored)
        return float(values.mean() - centre) / math.sqrt(between + within / len(values))

    quantiles = [1 - HONEST_FLAG_RATE, 1 - HONEST_FLAGRANT_RATE]
    flag, flagrant = np.quantile([deviations(each) for each in honest], quantiles, method="higher")

    def detect(scored: Scored, probe: bool) -> Verdict:
        far = deviations(scored)
        outcome = Outcome.SUSPECT if far > flag else Outcome.PASS
        return Verdict(outcome=outcome, flagrant=bool(far > flagrant))

    return detect
