"""A calibration: a validator's measurement of honest noise for one release. No torch here."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct

from spellproof.audit.fingerprint import Band
from spellproof.audit.forecast import Forecast
from spellproof.audit.limits import Limits
from spellproof.audit.noise import MEASURES, Measure, Noise
from spellproof.audit.readings import Readings
from spellproof.host.files import read_text, write_private
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript

_SHIPPED = Path(__file__).with_name("calibrations")

# A cheat is told apart if this share of its responses is flagged, which brings a strike within
# about ten of them.
_TOLD_APART = 0.5


class Bands(Struct, frozen=True, kw_only=True):
    shape: Band
    level: Band

    @classmethod
    def fit(cls, responses: Sequence[Readings], typical_sway: float, *, pooled: bool) -> Self:
        noises = ((Noise.of(each, typical_sway, pooled=pooled), each.claims) for each in responses)
        usable = [(noise, claims.distance) for noise, claims in noises if noise.measured.any()]
        shape, level = (
            Band.fit([noise.ratios(distance, measure) for noise, distance in usable])
            for measure in MEASURES
        )
        return cls(shape=shape, level=level)


class Source(Struct, frozen=True, kw_only=True):
    """One honest engine on one kind of hardware."""

    engine: str
    hardware: str
    responses: int
    tokens: int
    single: Bands  # against one rounded pass
    pooled: Bands


class Screen(Struct, frozen=True, kw_only=True):
    shape: Forecast
    level: Forecast
    longest: int = 0  # of the calibration's jobs. Beyond that a forecast would be a guess.
    bands: tuple[Bands, ...] = ()  # of honest engines, against the fine pass and these forecasts
    cleared: float = 0.0  # the share of the calibration's honest responses


class SimulatedCheat(Struct, frozen=True, kw_only=True):
    name: str
    ratio: float  # the median over responses
    responses: int
    flagged: int

    @property
    def told_apart(self) -> bool:
        return self.flagged >= _TOLD_APART * self.responses


class KnownGood(Struct, frozen=True, kw_only=True):
    """An honest transcript, and what a sound reference reads from it."""

    transcript: Transcript
    distance: list[float]  # [tokens], from the exact pass
    sway: float  # the median, in the rounded pass


class Calibration(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    release: str  # its id
    floor_dtype: Literal["bfloat16", "float16"]
    declared: str = ""  # in words: what else the floor rounds
    typical_sway: Annotated[float, Meta(gt=0)]  # the median error of a rounded pass, in logits
    sources: Annotated[tuple[Source, ...], Meta(min_length=1)]
    cheats: tuple[SimulatedCheat, ...]
    known_good: Annotated[tuple[KnownGood, ...], Meta(min_length=1)]
    screen: Screen | None = None  # without one, every audit is in full

    def bands(self, measure: Measure, limits: Limits) -> list[Band]:
        bands = [source.pooled if limits.pooled else source.single for source in self.sources]
        if limits.forecast and self.screen:
            bands = [*self.screen.bands]
        return [getattr(each, measure) for each in bands]

    @property
    def loudness(self) -> float:
        """How much noisier than the floor the noisiest source is, and at least 1."""
        return math.exp(max(0.0, *(source.pooled.shape.mean for source in self.sources)))

    def require(self, release: Release) -> None:
        if self.release != release.id:
            raise SetupError(
                f"the calibration is for release {self.release}, and this is {release.id}; "
                "make one with `spellproof-validator calibrate`"
            )


def read_calibration(path: Path) -> Calibration:
    try:
        return msgspec.json.decode(read_text(path), type=Calibration)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not a calibration: {error}") from None


def write_calibration(path: Path, calibration: Calibration) -> None:
    write_private(path, msgspec.json.encode(calibration) + b"\n")


def shipped_calibration(release: Release) -> Calibration | None:
    shipped = map(read_calibration, sorted(_SHIPPED.glob("*.json")))
    return next((each for each in shipped if each.release == release.id), None)
