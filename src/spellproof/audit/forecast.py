"""Forecasts the noise floor from one pass, which saves measuring it with two.

Rounding errors grow with the residual stream, and the last norm scales them with it. So a linear
fit to the lengths of the layers' outputs explains most of why one prompt is noisier than another.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from spellproof.audit.readings import Floats

# Per unit of variance. Neighbouring layers say nearly the same, and the fit barely depends on it.
_RIDGE = 0.01
# A forecast stays within these quantiles of those in the calibration, whatever the prompt.
_RANGE = (0.005, 0.995)


def traits(norms: Floats, top_logits: Floats, length: int) -> Floats:
    """What a forecast reads at the last rows of `length` ids. A miner's report is no part of it.

    From [rows, layers] and [rows, TOP], to [rows, traits].
    """
    step = np.floor(np.log2(np.abs(top_logits).clip(min=1))).mean(1)  # of their rounding
    positions = np.arange(length - len(norms), length) + 1
    logits = top_logits[:, 0], top_logits.mean(1), top_logits.std(1)
    return np.column_stack([np.log1p(norms), np.log(positions), step, *logits])


class Forecast(Struct, frozen=True, kw_only=True):
    """Of the logarithm of one measure of the floor."""

    weights: list[float]
    intercept: float
    least: float
    most: float

    @classmethod
    def fit(cls, traits: Sequence[Floats], floors: Sequence[Floats]) -> Self:
        inputs, logs = np.concatenate(traits), np.log(np.concatenate(floors))
        centre, scale = inputs.mean(0), inputs.std(0).clip(min=1e-6)
        unit = (inputs - centre) / scale
        covariance = unit.T @ unit / len(unit) + _RIDGE * np.eye(len(centre))
        weights = np.linalg.solve(covariance, unit.T @ logs / len(unit)) / scale
        intercept = float(logs.mean() - centre @ weights)
        least, most = np.quantile(inputs @ weights + intercept, _RANGE).tolist()
        return cls(weights=weights.tolist(), intercept=intercept, least=least, most=most)

    def floor(self, traits: Floats) -> Floats:
        floor: Floats = np.exp((traits @ self.weights + self.intercept).clip(self.least, self.most))
        return floor
