"""A metrics.jsonl of any length, as curves of a few hundred points."""

import json
import logging
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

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


class Curve:
    """Each point is the mean of equally many values. Neighbours merge whenever there are too many."""

    def __init__(self) -> None:
        self.span = 1
        """The values in a point."""
        self._sums: list[list[float]] = []  # count, steps, values

    def add(self, step: float, value: float) -> None:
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
    """The curve of each figure, and the last step. The run may be writing meanwhile."""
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
