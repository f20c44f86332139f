"""Fits a release's screen, and keeps it only if it is worth its pass and lets no cheat by."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from spellproof.audit.calibration import Bands, Calibration, Screen
from spellproof.audit.checks import Assessment
from spellproof.audit.forecast import Forecast
from spellproof.audit.limits import SCREEN, TRUSTED
from spellproof.audit.noise import Measure, Noise
from spellproof.audit.readings import Readings
from spellproof.audit.screen import Glance

# With fewer responses, the forecast has not met enough prompts.
LEAST_RESPONSES = 32
# Each response is judged by a forecast that was fitted without its fold.
_FOLDS = 8
# A screen costs about a third of an audit, and so saves little if it clears less than this.
_LEAST_CLEARED = 0.6
# The share of a simulated cheat's responses that a screen may clear, though the audit flags them.
_MOST_MISSED = 0.05


class Sample(NamedTuple):
    """One response, as the audit reads it and as the screen does."""

    readings: Readings
    glance: Glance


def fit_screen(
    calibration: Calibration,
    own: Sequence[Sample],
    recorded: Sequence[Sequence[Sample]],
    cheats: Mapping[str, Sequence[Sample]],
    longest: int,
) -> Screen | None:
    if not all(np.isfinite(each.glance.traits).all() for each in own):
        return None
    sway = calibration.typical_sway
    others = [
        [each for at, each in enumerate(own) if at % _FOLDS != fold] for fold in range(_FOLDS)
    ]
    folds, screen = [_forecasting(part, sway) for part in others], _forecasting(own, sway)
    held_out = [each.glance.with_forecast(folds[at % _FOLDS], sway) for at, each in enumerate(own)]
    sources = [
        held_out,
        *([each.glance.with_forecast(screen, sway) for each in r] for r in recorded),
    ]
    screen = msgspec.structs.replace(
        screen, bands=tuple(Bands.fit(each, sway, pooled=False) for each in sources)
    )
    calibration = msgspec.structs.replace(calibration, screen=screen)

    def clears(readings: Readings) -> bool:
        return not Assessment(readings, calibration, SCREEN, ()).findings

    def misses(sample: Sample) -> bool:
        flagged = Assessment(sample.readings, calibration, TRUSTED, ()).findings
        return bool(flagged) and clears(sample.glance.with_forecast(screen, sway))

    cleared = sum(map(clears, held_out)) / len(held_out)
    missed = max((sum(map(misses, each)) / len(each) for each in cheats.values()), default=0)
    if cleared < _LEAST_CLEARED or missed > _MOST_MISSED:
        return None
    return msgspec.structs.replace(screen, longest=longest, cleared=cleared)


def _forecasting(samples: Sequence[Sample], typical_sway: float) -> Screen:
    noises = [Noise.of(each.readings, typical_sway, pooled=True) for each in samples]

    def fit(measure: Measure) -> Forecast:
        traits, floors = [], []
        for sample, noise in zip(samples, noises, strict=True):
            floor = getattr(noise.floor, measure)
            usable = noise.measured & (floor > 0) & (floor < math.inf)
            traits.append(sample.glance.traits[-len(floor) :][usable])
            floors.append(floor[usable])
        return Forecast.fit(traits, floors)

    return Screen(shape=fit("shape"), level=fit("level"))
