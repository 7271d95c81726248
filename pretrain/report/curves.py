"""Reading a metrics.jsonl of any length as curves of a few hundred points, and laying them out as charts."""

import json
import logging
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.files import reading

log = logging.getLogger(__name__)

MOST_POINTS = 200
_SMOOTH_SPAN, _FEWEST_SMOOTH_POINTS = 20, 40
_MOST_CURVES = 500
_LONGEST_LINE = 2**20
_LARGEST_VALUE = 1e39  # past fp32

WIDTH, HEIGHT = 290, 150
"""The size of a chart's plotting area."""

_TICKS = 5
_WIDEST_LINEAR_RATIO = 8

Style = Literal["training", "validation", "baseline"]


class Curve:
    """A metric by step, in bounded memory: neighbouring points merge whenever there are too many."""

    def __init__(self) -> None:
        self.span = 1
        """How many values each point averages."""
        self.latest = math.nan
        self._sums: list[list[float]] = []  # count, steps, values

    def add(self, step: float, value: float) -> None:
        self.latest = value
        if self._sums and (last := self._sums[-1])[0] < self.span:
            last[0] += 1
            last[1] += step
            last[2] += value
            return
        if len(self._sums) == MOST_POINTS:
            self._sums = np.reshape(self._sums, (-1, 2, 3)).sum(1).tolist()
            self.span *= 2
        self._sums.append([1, step, value])

    def points(self, *, smooth: bool = False) -> NDArray[np.float64]:
        """[points, 2]: steps and values. Leftover values join the last point, which would else be noisy."""
        whole = len(self._sums) - (self._sums[-1][0] < self.span)
        merged = max(1, min(_SMOOTH_SPAN // self.span, whole // _FEWEST_SMOOTH_POINTS)) if smooth else 1
        sums = np.add.reduceat(self._sums, range(0, whole - merged + 1, merged))
        return sums[:, 1:] / sums[:, :1]


def read_curves(path: Path) -> tuple[dict[str, Curve], int]:
    """Read the curve of each metric, and the last step. The run may be writing meanwhile."""
    curves, last_step, damaged = defaultdict[str, Curve](Curve), 0, None
    with reading(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise InputError(f"{path}: line {number} is longer than {_LONGEST_LINE:,} characters")
            if (record := _record(line)) is None:
                if line.endswith("\n") and line.strip():  # a last line may just be unfinished
                    damaged = damaged or number
                continue
            last_step = max(last_step, step := record.pop("step"))
            for name, value in record.items():
                if type(value) in (int, float) and abs(value) < _LARGEST_VALUE:
                    curves[name].add(step, value)
            if len(curves) > _MOST_CURVES:
                raise InputError(f"{path}: line {number}: more than the limit of {_MOST_CURVES} figures")
    if damaged:
        log.warning("%s: line %d is not the record of a step; such lines are left out", path, damaged)
    return dict(curves), last_step


def _record(line: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int and 0 <= record["step"] < 2**63:
            return record
    return None


class Series(NamedTuple):
    """One curve of one run."""

    run: int
    style: Style
    points: NDArray[np.float64]  # [points, 2]: steps and values


class Line(NamedTuple):
    """A series in a chart's coordinates, and its last value as text."""

    run: int
    style: Style
    places: list[tuple[float, float]]
    latest: str


class Chart(NamedTuple):
    """All that the template needs to draw a chart as SVG."""

    title: str
    is_logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def chart(title: str, series: Sequence[Series], last_step: int, *, is_share: bool, is_loss: bool) -> Chart:
    """Lay curves out on axes. A loss that falls far gets a logarithmic one, or its start would dominate."""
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
        return Line(each.run, each.style, list(places), shown(values[-1], is_share=is_share))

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
