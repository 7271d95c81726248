"""Runs of one kind, side by side: which curves share a chart, and what the tables hold."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrain.engine.config import dotted
from pretrain.report.charts import Chart, Series, chart, shown
from pretrain.report.runs import RunRecord

_VALIDATION = "validation_"
_SPEED = {
    "samples_per_second": "Samples per second",
    "mfu": "Share of peak FLOP/s (MFU)",
    "data_wait": "Time waiting for data",
    "peak_memory_gib": "Peak memory, GiB",
}
_GROUPS = {  # a figure belongs to the first whose pattern it fits
    "Loss": r"(.*_)?loss",
    "Accuracy": r"(.*_)?(accuracy|map)",
    "Speed": "|".join(_SPEED),
    "Optimisation and data": r"(?!epoch_|seconds_left|tflops_per_rank).*",
}
_TITLES = {"loss": "Total", "accuracy": "Overall", "map": "Mean average precision", **_SPEED}
_STATES = {"running": "running, or killed"}
_NO_VALUE = "\N{EN DASH}"

Rows = dict[str, list[str]]
"""A cell for each run, under each heading."""


class Section(NamedTuple):
    kind: str
    runs: list[RunRecord]
    summary: Rows
    charts: dict[str, list[Chart]]
    differing_settings: Rows
    common_settings: Rows


def sections_of(runs: Sequence[RunRecord]) -> list[Section]:
    kinds = dict.fromkeys(run.kind for run in runs)
    return [_section([run for run in runs if run.kind == kind]) for kind in kinds]


def _section(runs: list[RunRecord]) -> Section:
    settings = [{key: _setting(value) for key, value in dotted(run.settings)} for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own if key not in ("out", "format_version"))
    rows = {key: [own.get(key, _NO_VALUE) for own in settings] for key in keys}
    differing = {key: cells for key, cells in rows.items() if len(set(cells)) > 1}
    common = {key: cells[:1] for key, cells in rows.items() if key not in differing}
    return Section(runs[0].kind, runs, _summary(runs), _charts(runs), differing, common)


def _setting(value: object) -> str:
    """A list's own lists are not spelt out: YAML's aliases can nest without end."""
    parts = value if isinstance(value, list) else [value]
    words = ["..." if isinstance(part, list | dict) else str(part) for part in parts if part is not None]
    return ", ".join(words) or _NO_VALUE


def _summary(runs: Sequence[RunRecord]) -> Rows:
    def latest(run: RunRecord, name: str) -> str:
        if name not in run.curves:
            return _NO_VALUE
        return shown(_series(run, name).points[-1, 1], is_share=_is_share(name))

    def speed(run: RunRecord) -> str:
        curve = run.curves.get("samples_per_second")
        return shown(float(np.median(curve.points()[:, 1]))) if curve else _NO_VALUE

    headlines = {
        "loss": "Latest loss",
        "validation_loss": "Latest validation loss",
        "validation_matching_accuracy": "Latest validation matching accuracy",
        "validation_accuracy": "Latest validation accuracy",
        "validation_map": "Latest validation mAP",
    }
    return {
        "State": [_STATES.get(run.state, run.state) for run in runs],
        "Steps logged": [f"{run.last_step:,}" for run in runs],
        **{
            heading: [latest(run, name) for run in runs]
            for name, heading in headlines.items()
            if any(name in run.curves for run in runs)
        },
        "Samples per second, median": list(map(speed, runs)),
    }


def _charts(runs: Sequence[RunRecord]) -> dict[str, list[Chart]]:
    """A figure's validation shares its chart."""
    last_step = max(run.last_step for run in runs)
    groups: dict[str, list[Chart]] = {group: [] for group in _GROUPS}
    for figure in dict.fromkeys(name.removeprefix(_VALIDATION) for run in runs for name in run.curves):
        if group := next((group for group, names in _GROUPS.items() if re.fullmatch(names, figure)), None):
            names = (figure, _VALIDATION + figure)
            series = [_series(run, name) for name in names for run in runs if name in run.curves]
            title = _TITLES.get(figure) or re.sub("_(loss|accuracy)$", "", figure).replace("_", " ")
            groups[group].append(
                chart(title, series, last_step, is_share=_is_share(figure), is_loss=group == "Loss")
            )
    return {group: charts for group, charts in groups.items() if charts}


def _is_share(name: str) -> bool:
    return name in ("mfu", "data_wait") or bool(re.fullmatch(_GROUPS["Accuracy"], name))


def _series(run: RunRecord, name: str) -> Series:
    is_validation = name.startswith(_VALIDATION)
    points = run.curves[name].points(smooth=not is_validation and name != "learning_rate")
    if run.kind == "VQA" and is_validation and _is_share(name):
        points[:, 1] /= 100  # VQA's scores alone are logged in percent
    return Series(run.number, is_validation, points)
