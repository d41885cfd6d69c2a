"""Where a chart's lines and ticks lie, in the units of its SVG."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from .comparison import shown

LEFT, RIGHT, TOP, BOTTOM = 54, 424, 10, 206
_MOST_POINTS = 185  # of a line: one for every two units. Each is then the mean of several steps.
_MOST_DOTS = 40
_HUGE = 1e150  # Beyond it, a value counts as not finite, so that no difference overflows.

Curve = Mapping[float, float]


class Line(NamedTuple):
    side: int
    path: str
    band: str  # from the least to the greatest of the values that a point is the mean of
    dots: list[tuple[float, float, str]]


class Chart(NamedTuple):
    name: str
    is_logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


class _Axis(NamedTuple):
    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    def __call__(self, value: float) -> float:
        low, high, value = map(math.log if self.is_logarithmic else float, (self.low, self.high, value))
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)


def charts(sides: Sequence[Mapping[str, Curve]]) -> list[Chart]:
    """One for each metric that has a value: the losses, other held-out figures, then the rest."""
    names = dict.fromkeys(name for curves in sides for name in curves)
    ranked = sorted(names, key=lambda name: (name != "loss", name != "eval_loss", not name.startswith("eval_")))
    each = {name: [dict(sorted(curves.get(name, {}).items())) for curves in sides] for name in ranked}
    return [chart for name, curves in each.items() if (chart := _chart(name, curves))]


def _chart(name: str, curves: Sequence[Curve]) -> Chart | None:
    if not (points := [point for curve in curves for point in curve.items() if _is_finite(point)]):
        return None
    steps, values = zip(*points, strict=True)
    low, high = min(values), max(values)
    # One spike would otherwise flatten all the rest.
    is_logarithmic = name.endswith(("loss", "norm", "perplexity")) and 1 / _HUGE < low < high / 100
    marks = _decades(low, high) if is_logarithmic else _ticks(low, high)
    x = _Axis(min(0, *steps), max(1, *steps), LEFT, RIGHT)
    y = _Axis(marks[0], marks[-1], BOTTOM, TOP, is_logarithmic)
    whole = [step for step in _ticks(x.low, x.high) if x.low <= step <= x.high and step == int(step)]
    small = 1e-2 if max(map(abs, marks)) < 1e-2 else 1e-3  # Learning rates are all written one way.
    x_ticks, y_ticks = [(x(step), _label(step)) for step in whole], [(y(mark), _label(mark, small)) for mark in marks]
    return Chart(name, is_logarithmic, x_ticks, y_ticks, [_line(n, one, x, y) for n, one in enumerate(curves) if one])


def _line(side: int, curve: Curve, x: _Axis, y: _Axis) -> Line:
    path, band, crowded = "", "", len(curve) > _MOST_POINTS
    for stretch in _stretches(curve):
        bins = itertools.groupby(stretch, lambda point: min(x(point[0]), RIGHT - 1) // 2 if crowded else point[0])
        parts = [tuple(zip(*points, strict=True)) for _, points in bins]
        means, highs, lows = (
            [f"{x(fmean(steps))},{y(pick(values))}" for steps, values in parts] for pick in (fmean, max, min)
        )
        path += f"M{' '.join(means)}h0"  # A lone point shows as the line's round end.
        band += f"M{' '.join(highs + lows[::-1])}z" * crowded
    few = filter(_is_finite, curve.items()) if len(curve) <= _MOST_DOTS else ()
    return Line(side, path, band, [(x(step), y(value), f"{shown(value)} at step {shown(step)}") for step, value in few])


def _stretches(curve: Curve) -> Iterator[Iterator[tuple[float, float]]]:
    """A value that is not finite leaves a gap."""
    return (points for finite, points in itertools.groupby(curve.items(), _is_finite) if finite)


def _is_finite(point: tuple[float, float]) -> bool:
    return all(abs(part) < _HUGE for part in point)


def _ticks(low: float, high: float) -> list[float]:
    """Three to seven round numbers, which enclose both."""
    if high - low <= max(1e-4 * abs(high), 1 / _HUGE):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 100 / _HUGE else (0, 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _decades(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + stride, stride)]


def _label(value: float, small: float = 1) -> str:
    for suffix, unit in (("M", 1e6), ("k", 1e3)):
        if unit <= abs(value) < 1e3 * unit:
            return f"{value / unit:.6g}{suffix}"
    if value and not small <= abs(value) < 1e3:
        digits, power = f"{value:.5e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:.6g}"
