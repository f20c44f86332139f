"""The geometry of the report's charts. A template turns it into SVG."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spellproof.soak.live import clock
from spellproof.soak.tally import Series

WIDTH, HEIGHT = 520, 150  # of the area inside the axes
# More dots than this would only cover one another, and make the page heavy.
MOST_DOTS = 400
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)
_TICKS = 7

Point = tuple[float, float]


class TimeAxis(NamedTuple):
    start: float
    end: float
    zero: float
    width: int = WIDTH

    def x(self, at: float) -> float:
        share = (at - self.start) / max(self.end - self.start, 1)
        return round(self.width * min(max(share, 0), 1), 1)

    def xs(self, times: Iterable[float]) -> list[int]:
        """Marks that fall on the same pixel are drawn once."""
        return sorted({round(self.x(at)) for at in times})

    @property
    def ticks(self) -> list[tuple[float, str]]:
        least = (self.end - self.start) / _TICKS
        step = next((each for each in _CLOCK_STEPS if each >= least), math.ceil(least))
        first = math.ceil((self.start - self.zero) / step) * step
        seconds = range(first, int(self.end - self.zero) + 1, step)
        return [(self.x(self.zero + each), clock(each)) for each in seconds]


class Plot(NamedTuple):
    name: str
    runs: list[list[Point]]  # a line breaks between them


class Chart(NamedTuple):
    axis: TimeAxis
    levels: list[tuple[float, str]]
    plots: list[Plot]


def chart(axis: TimeAxis, named: Mapping[str, Sequence[Series]], *, log: bool = False) -> Chart:
    values = [value for runs in named.values() for run in runs for value in run.values]
    levels, y = _logarithmic(values) if log else _linear(max(values, default=0))
    plots = [
        Plot(name, [[(axis.x(at), y(value)) for at, value in _thinned(run)] for run in runs])
        for name, runs in named.items()
        if any(run.values for run in runs)
    ]
    return Chart(axis, [(y(each), f"{each:,g}") for each in levels], plots)


def by_period(
    series: Series, start: float, period: float, reduce: Callable[[NDArray[np.float64]], float]
) -> Series:
    """One value for each period that has any, placed at its middle."""
    values, reduced = np.asarray(series.values), Series()
    periods = (np.asarray(series.times) - start) // period
    for each in np.unique(periods):
        reduced.add(start + (each + 0.5) * period, reduce(values[periods == each]))
    return reduced


def rate(series: Series, start: float, end: float, periods: int) -> Series:
    """The sum per second, which is nought for a period with no value."""
    sums, edges = np.histogram(series.times, periods, (start, end), weights=series.values)
    rates, period = Series(), edges[1] - edges[0]
    for left, total in zip(edges, sums, strict=False):
        rates.add(left + period / 2, total / period)
    return rates


def _thinned(series: Series) -> list[Point]:
    """Of each stretch the highest is kept, as the high ones are what a reader looks for."""
    points = list(zip(series.times, series.values, strict=True))
    step = math.ceil(len(points) / MOST_DOTS) or 1
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    return [max(stretch, key=lambda point: point[1]) for stretch in stretches]


def _linear(highest: float) -> tuple[list[float], Callable[[float], float]]:
    least = (highest or 1) / 4
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= least)
    levels = [step * n for n in range(math.ceil((highest or 1) / step) + 1)]
    return levels, lambda value: round(HEIGHT * (1 - value / levels[-1]), 1)


def _logarithmic(values: Sequence[float]) -> tuple[list[float], Callable[[float], float]]:
    """In powers of two, and always with room on both sides of 1."""
    logs = [math.log2(value) for value in values if 0 < value < math.inf]
    low, high = math.floor(min([-1.0, *logs])), math.ceil(max([1.0, *logs]))
    stride = math.ceil((high - low) / 6)

    def y(value: float) -> float:
        power = min(math.log2(max(value, 2.0**low)), high)
        return round(HEIGHT * (high - power) / (high - low), 1)

    return [2.0**power for power in range(low, high + 1) if power % stride == 0], y
