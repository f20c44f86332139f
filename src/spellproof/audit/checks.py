"""From readings to findings: was it this model, was it this sampler, and did it stop honestly?"""

import math
from collections.abc import Collection, Iterator

import numpy as np

from spellproof.audit.calibration import Calibration
from spellproof.audit.fingerprint import Ratios
from spellproof.audit.form import RESTATED_ERROR
from spellproof.audit.limits import STRETCH_DEVIATIONS, Limits
from spellproof.audit.noise import MEASURES, Measure, Noise
from spellproof.audit.readings import Floats, Mask, Readings
from spellproof.audit.verdict import Check, Finding
from spellproof.protocol.evidence import TOP

# A finding names this many positions at most.
_SHOWN = 16

# An honest near-tie flips with the logistic chance of this slope, per standard deviation of one
# logit. A normal difference of two logits gives 1.2; this allows for a third more noise.
_FLIP_SLOPE = 0.9
# The cheats that the flip test bets on: within so many deviations, flip with this chance.
_SWAPS = [(width, chance) for width in (3.0, 5.0, 8.0) for chance in (0.5, 0.9)]

_SUBJECTS = {"shape": "the logprobs", "level": "the uncentred logprobs"}


class Assessment:
    """One transcript under one set of limits."""

    def __init__(
        self, readings: Readings, calibration: Calibration, limits: Limits, stops: Collection[int]
    ) -> None:
        self._readings, self._claims = readings, readings.claims
        self._calibration, self._limits, self._stops = calibration, limits, stops
        self._control = readings.control if limits.controlled else None
        self._noise = Noise.of(
            readings, calibration.typical_sway, pooled=limits.pooled, controlled=limits.controlled
        )
        self._scale = calibration.loudness * self._noise.aftershock
        self.tokens = int(self._noise.measured.sum())
        self.steady = bool(self._noise.steady.all())  # no position was excused
        self.ratio: float | None = None
        drift = None
        if self.tokens:
            shape = self._noise.ratios(self._claims.distance, "shape")
            self.ratio = math.exp(shape.summary()[0])
            drift = next(filter(None, map(self._drift, MEASURES)), None)
        found = (drift, *self._false_logprobs(), *self._false_draws(), self._flips())
        self.findings: tuple[Finding, ...] = tuple(filter(None, found))

    def _drift(self, measure: Measure) -> Finding | None:
        """The whole reply, or a stretch of it, lies too many noise floors from the reference."""
        whole = self._noise.ratios(self._claims.distance, measure)
        control = self._noise.ratios(self._control.distance, measure) if self._control else None
        spans = [whole, *whole.stretches()]
        controls = [control, *control.stretches()] if control else [None] * len(spans)
        for span, control in zip(spans, controls, strict=True):
            deviations = self._limits.deviations + (0 if span is whole else STRETCH_DEVIATIONS)
            mean, positions = span.summary()
            limit = self._limit(measure, positions, deviations, control)
            limit += math.log(self._noise.aftershock[span.positions[-1]])
            if mean > limit:
                return Finding(
                    check=Check.FINGERPRINT,
                    message=(
                        f"at positions {span.positions[0]} to {span.positions[-1]}, "
                        f"{_SUBJECTS[measure]} are {math.exp(mean):.2f} times as far from the "
                        f"reference as rounding puts them; an honest engine stays under "
                        f"{math.exp(limit):.2f}"
                    ),
                    positions=tuple(span.positions[np.argsort(-span.logs)[:_SHOWN]].tolist()),
                )
        return None

    def _limit(
        self, measure: Measure, positions: int, deviations: float, control: Ratios | None
    ) -> float:
        """The widest over the calibration's sources, moved up to wherever the control stands."""
        centre = control.summary()[0] if control else -math.inf
        return max(
            band.limit(positions, deviations, self._limits.least_between)
            + max(0.0, centre - band.mean)
            for band in self._calibration.bands(measure, self._limits)
        )

    def _false_logprobs(self) -> Iterator[Finding]:
        claims = self._claims
        allowed = self._limits.logprob_units * self._scale * self._noise.unit
        for excess, fault in (
            (claims.worst_logprob, "a logprob differs from the reference's"),
            (claims.omitted, f"the top {TOP} leave out a token that beats one of them"),
        ):
            if at := self._beyond(excess, allowed):
                message = (
                    f"at position {at[0]}, {fault} by {excess[at[0]]:.2f}; rounding explains "
                    f"{allowed[at[0]]:.2f}{_others(at)}"
                )
                yield Finding(check=Check.FINGERPRINT, message=message, positions=at[:_SHOWN])

    def _false_draws(self) -> Iterator[Finding]:
        """Each token is judged alone, so that one forced token is never averaged away."""
        claims, noise = self._claims, self._noise
        units = self._limits.draw_units * self._scale
        stops = list(self._stops)
        ends = np.isin(claims.chosen, stops) != np.isin(claims.winner, stops)
        replays = (
            (claims.margin, units * (noise.unit + noise.offset), "the reference's logits"),
            (claims.own_margin, RESTATED_ERROR + units * noise.offset, "the miner's own logprobs"),
        )
        for check, where in ((Check.SAMPLER, ~ends), (Check.STOPPING, ends)):
            for margin, allowed, source in replays:
                if at := self._beyond(margin, allowed, where):
                    yield self._false_draw(check, at, margin[at[0]], allowed[at[0]], source)
                    break

    def _false_draw(
        self, check: Check, at: tuple[int, ...], margin: float, allowed: float, source: str
    ) -> Finding:
        chosen, winner = (int(ids[at[0]]) for ids in (self._claims.chosen, self._claims.winner))
        act = f"chose token {chosen}"
        if check is Check.STOPPING:
            act = "ended its turn" if chosen in self._stops else f"ran on with token {chosen}"
        expected = None if winner == chosen else winner
        instead = "" if expected is None else f" where the model draws token {winner}"
        message = (
            f"at position {at[0]}, the miner {act}{instead}; on {source} that loses by "
            f"{margin:.3g} logits, and rounding explains {allowed:.3g}{_others(at)}"
        )
        return Finding(check=check, message=message, positions=at[:_SHOWN], expected=expected)

    def _flips(self) -> Finding | None:
        """Near-ties go against the reference more often than rounding would send them."""
        claims, noise = self._claims, self._noise
        if self._readings.offset_weight > 0.5:  # so strong a penalty magnifies some errors
            return None
        # A loop meets one tie again and again, and rounds it alike, so each pair counts once.
        pairs = np.sort([claims.winner, claims.runner_up], axis=0)
        at = np.unique(pairs, axis=1, return_index=True)[1]
        at = at[noise.steady[at]]
        deviation = (self._scale * (noise.usual + noise.offset))[at]
        lead, flipped = claims.lead[at] / deviation.clip(min=1e-9), claims.flipped[at]
        honest = 1 / (1 + np.exp(_FLIP_SLOPE * lead.clip(max=50)))
        log_odds = []
        for width, chance in _SWAPS:
            odds = np.where(flipped, chance / honest, (1 - chance) / (1 - honest))
            log_odds.append(np.log(odds[lead < width]).sum())
        if np.logaddexp.reduce(log_odds) < math.log(self._limits.flip_odds * len(_SWAPS)):
            return None
        flips = at[flipped][np.argsort(-lead[flipped])]
        message = (
            f"{len(flips)} near-ties went against the reference, the clearest at position "
            f"{flips[0]}; rounding explains about {honest.sum():.1f}"
        )
        return Finding(
            check=Check.SAMPLER,
            message=message,
            positions=tuple(flips[:_SHOWN].tolist()),
            expected=int(claims.winner[flips[0]]),
        )

    def _beyond(
        self, excess: Floats, allowed: Floats, where: Mask | None = None
    ) -> tuple[int, ...]:
        """The steady positions at which `excess` is more than is allowed, the worst first."""
        beyond = self._noise.steady & (excess > allowed)
        at = np.flatnonzero(beyond if where is None else beyond & where)
        return tuple(at[np.argsort(allowed[at] - excess[at])].tolist())


def _others(positions: tuple[int, ...]) -> str:
    return f" ({len(positions)} positions in all)" if len(positions) > 1 else ""
