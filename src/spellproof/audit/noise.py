"""What the honest passes over a transcript say about each of its positions."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spellproof.audit.fingerprint import Ratios
from spellproof.audit.readings import NEIGHBOURS, Distance, Floats, Floor, Ids, Mask, Readings

Measure = Literal["shape", "level"]
MEASURES: tuple[Measure, ...] = ("shape", "level")

# A position that sways this many times as much as the calibration's median gives no evidence: the
# model is chaotic there. Ordinary text reaches about 5.
UNSTABLE_SWAY = 6.0

# Later positions can raise a position's unit by this factor, but never make it unstable. Otherwise
# a miner could hide a forced token behind the chaos that the token itself sets off.
_HINDSIGHT = 3.0

# Where close choices of expert can move a position by this many times its usual error, its ratio
# says more about luck in routing than about the model. Honest ratios reach about 3 anyway.
_REROUTED_SWAY = 2.5

# Stands in for infinity where that could be multiplied by zero.
_ENDLESS = 1e9


@dataclass(frozen=True)
class Noise:
    floor: Distance  # pooled over the passes
    steady: Mask  # the positions that give evidence
    measured: Mask  # those of them whose ratio counts
    unit: Floats  # in logits: the worst that any pass did at or near the position
    usual: Floats  # in logits: the standard deviation of one honest logit
    offset: Floats  # in logits: the worst that the error common to all logits did to a draw
    # At least 1. An unstable position leaves a different cache in each engine, and may move all
    # that follows, however steady that seems. This is by how much the limits widen for it.
    aftershock: Floats
    chosen: Ids

    @classmethod
    def of(
        cls, readings: Readings, typical_sway: float, *, pooled: bool, controlled: bool = False
    ) -> Self:
        tokens = len(readings.claims.chosen)
        floors = readings.floors if pooled else readings.floors[:1]
        passes = [*floors, readings.control] if controlled and readings.control else floors
        unstable = UNSTABLE_SWAY * typical_sway
        sway = _worst([each.sway for each in passes])
        shock = np.maximum.accumulate(sway)[-tokens:].clip(
            min=readings.prompt_sway if controlled else 0
        )
        near = sliding_window_view(np.pad(sway, NEIGHBOURS), 2 * NEIGHBOURS + 1)[-tokens:]
        so_far = near[:, : NEIGHBOURS + 1].max(1)
        sway = np.minimum(near.max(1), _HINDSIGHT * so_far).clip(min=typical_sway)
        floor = Distance(
            shape=_pooled([each.distance.shape for each in floors]),
            level=_pooled([each.distance.level for each in floors]),
        )
        # One token's error reaches about twice the root mean square over twenty.
        stray = _worst([each.stray for each in passes]) / 2
        offset = _worst([each.offset for each in passes])
        steady = (so_far < unstable) & np.isfinite(floor.level + stray)
        noise = cls(
            floor=floor,
            steady=steady,
            measured=steady if readings.narrow is None else steady & ~readings.narrow,
            unit=np.maximum(sway, stray),
            usual=np.maximum(_pooled([each.sway[-tokens:] for each in passes]), stray),
            offset=readings.offset_weight * np.maximum(offset, sway).clip(max=_ENDLESS),
            aftershock=(shock / unstable).clip(1, _ENDLESS) if pooled else np.ones(tokens),
            chosen=readings.claims.chosen,
        )
        if pooled and readings.rerouted:
            return noise._allowing_for(readings.rerouted, unstable)
        return noise

    def _allowing_for(self, rerouted: Floor, unstable: float) -> Self:
        """That pass shows what a turned choice does to later positions, so it has no aftershock."""
        sway = _worst([rerouted.sway[-len(self.chosen) :]])
        moved = np.maximum(sway, _worst([rerouted.stray]) / 2).clip(max=_ENDLESS)
        steady, shaken = self.steady & (sway < unstable), sway > _REROUTED_SWAY * self.usual
        return replace(
            self,
            steady=steady,
            measured=self.measured & steady & ~shaken,
            unit=np.maximum(self.unit, moved),
            usual=np.where(shaken, moved, self.usual),
        )

    def ratios(self, distance: Distance, measure: Measure) -> Ratios:
        floor = getattr(self.floor, measure)
        return Ratios.of(getattr(distance, measure), floor, self.chosen, self.measured)


def _worst(passes: list[Floats]) -> Floats:
    """A pass that overflowed is infinitely far off."""
    worst: Floats = np.max(passes, axis=0)
    return np.where(np.isnan(worst), np.inf, worst)


def _pooled(passes: list[Floats]) -> Floats:
    pooled: Floats = np.sqrt(np.square(passes).mean(axis=0))
    return pooled
