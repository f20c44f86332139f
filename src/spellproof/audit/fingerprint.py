"""The noise-floor ratio: a miner's distance from the exact logprobs, over an honest pass's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import Struct

from spellproof.audit.readings import Floats, Ids, Mask

# Each position's ratio is clipped to this range. From below, so that exact positions cannot pay
# for false ones; from above, so that no lone outlier decides. Honest ones reach about 3.
CLIP = (0.9, 6.0)

# A long reply is also judged in stretches of this many tokens, each half over the last.
STRETCH = 32

# The least spread between responses that is assumed, whatever a calibration saw.
_LEAST_BETWEEN = 0.02


@dataclass(frozen=True)
class Ratios:
    """The clipped log ratios of one response."""

    logs: Floats
    inputs: Ids  # the token that each position read
    positions: Ids

    @classmethod
    def of(cls, distance: Floats, floor: Floats, chosen: Ids, steady: Mask) -> Self:
        at = np.flatnonzero(steady)
        ratios = distance[at] / np.maximum(floor[at], np.finfo(np.float32).tiny)
        return cls(np.log(ratios.clip(*CLIP)), np.append(-1, chosen)[at], at)

    def summary(self) -> tuple[float, int]:
        """The mean, and how many independent positions stand behind it.

        Positions that read the same token round alike, so together they count as one. Otherwise a
        loop would multiply one unlucky rounding into certainty.
        """
        _, group, counts = np.unique(self.inputs, return_inverse=True, return_counts=True)
        return float((self.logs / counts[group]).sum() / len(counts)), len(counts)

    def stretches(self) -> Iterator["Ratios"]:
        last = len(self.logs) - STRETCH
        for start in (*range(0, last, STRETCH // 2), last) if last > 0 else ():
            part = slice(start, start + STRETCH)
            yield Ratios(self.logs[part], self.inputs[part], self.positions[part])


class Band(Struct, frozen=True, kw_only=True):
    """The distribution of an honest engine's clipped log ratios."""

    mean: float
    within: float  # the standard deviation between the positions of a response
    skew: float
    between: float  # and between responses, with the uncertainty of `mean`

    @classmethod
    def fit(cls, responses: Sequence[Ratios]) -> Self:
        logs = np.concatenate([response.logs for response in responses])
        mean, within = float(logs.mean()), float(logs.std())
        skew = float(((logs - mean) ** 3).mean()) / within**3 if within > 1e-6 else 0.0
        means, counts = np.array([response.summary() for response in responses]).T
        unexplained = np.average((means - mean) ** 2 - within**2 / counts, weights=counts**2)
        variance = max(unexplained, _LEAST_BETWEEN**2) + within**2 / counts.sum()
        return cls(mean=mean, within=within, skew=max(skew, 0.0), between=math.sqrt(variance))

    def limit(self, positions: int, deviations: float, least_between: float = 0.0) -> float:
        """The mean log ratio that is as rare as so many standard deviations of a normal. The last
        term is Cornish and Fisher's correction for skew, which matters in short replies."""
        spread = math.sqrt(max(self.between, least_between) ** 2 + self.within**2 / positions)
        skew = self.skew * (deviations**2 - 1) / 6 * self.within / positions
        return self.mean + deviations * spread + skew
