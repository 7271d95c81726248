"""Curves laid out on axes, ready for the page to draw as SVG."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 290, 150
"""Of the plotting area."""

_TICKS = 5
_WIDEST_LINEAR_RATIO = 8


class Series(NamedTuple):
    run: int
    is_validation: bool
    points: NDArray[np.float64]  # [points, 2]: steps and values


class Line(NamedTuple):
    run: int
    is_validation: bool
    places: list[tuple[float, float]]
    latest: str


class Chart(NamedTuple):
    title: str
    is_logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def chart(title: str, series: Sequence[Series], last_step: int, *, is_share: bool, is_loss: bool) -> Chart:
    """A loss that falls far gets a logarithmic axis, or its start would flatten all the rest."""
    values = np.concatenate([each.points[:, 1] for each in series])
    low, high = float(values.min()), float(values.max())
    is_logarithmic = is_loss and 1e-30 < low < high / _WIDEST_LINEAR_RATIO
    if is_logarithmic:
        ticks = _logarithmic_ticks(low, high)
    else:
        ticks = _round_ticks(low if is_loss or is_share else min(0, low), high)
    scaled = np.log if is_logarithmic else np.asarray
    bottom, top = scaled([ticks[0], ticks[-1]])
    last_step = max(last_step, 1)

    def heights(values: Sequence[float] | NDArray[np.float64]) -> list[float]:
        return (HEIGHT * (top - scaled(values)) / (top - bottom)).round(1).tolist()

    def line(each: Series) -> Line:
        steps, values = each.points.T
        places = zip((WIDTH * steps / last_step).round(1).tolist(), heights(values), strict=True)
        return Line(each.run, each.is_validation, list(places), shown(values[-1], is_share=is_share))

    step_ticks = [step for step in _round_ticks(0, last_step) if step <= last_step and step == int(step)]
    labels = [f"{100 * tick:.4g}%" if is_share else _short(tick) for tick in ticks]
    return Chart(
        title,
        is_logarithmic,
        [(round(WIDTH * step / last_step, 1), _short(step)) for step in step_ticks],
        list(zip(heights(ticks), labels, strict=True))[:: math.ceil(len(ticks) / (2 * _TICKS))],
        list(map(line, series)),
    )


def shown(value: float, *, is_share: bool = False) -> str:
    if is_share:
        return f"{value:.1%}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _round_ticks(low: float, high: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`."""
    if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):
        low, high = min(0, low), max(0, high) if abs(high) > 1e-30 else 1
    least = (high - low) / _TICKS
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least * (1 - 1e-9))
    first, last = math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6)
    return [gap * number for number in range(first, last + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    factors = (1, 2, 5) if high < 300 * low else (1,)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    return ticks[bisect_right(ticks, low) - 1 : bisect_left(ticks, high) + 1]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.5g}"
