"""How heavy the tail of an honest miner's noise is, and how near it comes to the limits."""

from collections.abc import Sequence

import numpy as np

from spellproof.audit.calibration import Calibration
from spellproof.audit.limits import TRUSTED
from spellproof.audit.noise import Noise
from spellproof.audit.readings import Readings


def describe_tail(readings: Sequence[Readings], calibration: Calibration) -> str:
    """Of pooled readings."""
    errors, logprobs, draws = [], [], []
    for each in readings:
        noise, claims = Noise.of(each, calibration.typical_sway, pooled=True), each.claims
        unit = (calibration.loudness * noise.aftershock * noise.unit)[noise.steady]
        errors += [*claims.distance.shape]
        logprobs += [*claims.worst_logprob[noise.steady] / unit]
        draws += [*claims.margin[noise.steady] / unit]
    median, high, worst = np.quantile(errors, [0.5, 0.99, 1])
    return (
        f"over {len(errors)} positions, the 99th percentile of the error is {high / median:.1f} "
        f"medians and the worst {worst / median:.1f}; the worst logprob is off by "
        f"{max(logprobs):.1f} units of {TRUSTED.logprob_units} allowed, and the worst draw by "
        f"{max(draws):.1f} of {TRUSTED.draw_units}"
    )
