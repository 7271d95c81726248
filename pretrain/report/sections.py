"""Runs of one kind, side by side: which curves share a chart, and what the tables hold."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pretrain.engine.run.evaluations import read_evaluations
from pretrain.report.charts import Chart, Series, chart, shown
from pretrain.report.comparison import NO_VALUE, Group, cells, seed_groups, settings_of, weight_groups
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
    "Other validation figures": f"{_VALIDATION}.*",
    "Speed": "|".join(_SPEED),
    "Optimisation and data": r"(?!epoch_|seconds_left|tflops_per_rank).*",
}
_TITLES = {"loss": "Total", "accuracy": "Overall", "map": "Mean average precision", **_SPEED}
_STATES = {"running": "running, or killed"}

Rows = dict[str, list[str]]
"""Under each heading, a cell for each run. Figures have another for each group of seeds."""


class Section(NamedTuple):
    kind: str
    runs: list[RunRecord]
    seed_groups: list[Group]
    weights_differ: bool
    summary: Rows
    evaluations: dict[str, Rows]
    """By the flags of `evaluate`."""
    charts: dict[str, list[Chart]]
    differing_settings: Rows
    common_settings: Rows


def sections_of(runs: Sequence[RunRecord]) -> list[Section]:
    kinds = dict.fromkeys(run.kind for run in runs)
    return [_section([run for run in runs if run.kind == kind]) for kind in kinds]


def _section(runs: list[RunRecord]) -> Section:
    settings = list(map(settings_of, runs))
    rows = {key: [own.get(key, NO_VALUE) for own in settings] for each in settings for key in each}
    differing = {key: row for key, row in rows.items() if len(set(row)) > 1}
    seeds, weights = seed_groups(runs), weight_groups(runs)
    return Section(
        kind=runs[0].kind,
        runs=runs,
        seed_groups=seeds,
        weights_differ=len(weights) > 1,
        summary=_summary(runs, seeds, with_totals=len(weights) < 2),
        evaluations=_evaluations(runs, seeds),
        charts=_charts(runs, weights),
        differing_settings=differing,
        common_settings={key: row[:1] for key, row in rows.items() if key not in differing},
    )


def _summary(runs: Sequence[RunRecord], seeds: list[Group], *, with_totals: bool) -> Rows:
    rows = {
        "State": [_STATES.get(run.state, run.state) for run in runs],
        "Steps logged": [f"{run.last_step:,}" for run in runs],
    }
    names = [name for run in runs for name in run.curves if name.startswith(_VALIDATION)]
    totals = ["loss", f"{_VALIDATION}loss"] * with_totals
    for name in dict.fromkeys([*totals, *(name for name in names if not name.endswith("_loss"))]):
        if latest := {run.number: _series(run, name).points[-1, 1] for run in runs if name in run.curves}:
            heading = f"Latest {re.sub('_map$', '_mAP', name).replace('_', ' ')}"
            rows[heading] = cells(latest, runs, seeds, partial(shown, is_share=_is_share(name)))
    curves = {run.number: run.curves.get("samples_per_second") for run in runs}
    speeds = {number: float(np.median(curve.points()[:, 1])) for number, curve in curves.items() if curve}
    return rows | {"Samples per second, median": cells(speeds, runs, seeds, shown)}


def _evaluations(runs: Sequence[RunRecord], seeds: list[Group]) -> dict[str, Rows]:
    found: dict[str, dict[str, dict[int, float]]] = {}
    for run in runs:
        for flags, figures in (read_evaluations(model) if (model := run.newest_model()) else {}).items():
            for name, value in figures.items():
                found.setdefault(flags, {}).setdefault(name, {})[run.number] = value
    return {
        flags: {name: cells(values, runs, seeds, _figure) for name, values in figures.items()}
        for flags, figures in sorted(found.items())
    }


def _figure(value: float) -> str:
    return f"{round(value, 4):,.10g}"


def _charts(runs: Sequence[RunRecord], weights: list[Group]) -> dict[str, list[Chart]]:
    """A figure's validation shares its chart. Total losses share one only where their weights are equal."""
    last_step, logged = max(run.last_step for run in runs), [name for run in runs for name in run.curves]
    groups: dict[str, list[Chart]] = {group: [] for group in _GROUPS}
    for figure in dict.fromkeys(name.removeprefix(_VALIDATION) for name in logged):
        names = [name for name in (figure, _VALIDATION + figure) if name in logged]
        group = next((group for group, pattern in _GROUPS.items() if re.fullmatch(pattern, names[0])), None)
        if not group:
            continue
        title = _TITLES.get(figure) or re.sub("_(loss|accuracy)$", "", figure).replace("_", " ")
        apart = figure == "loss" and len(weights) > 1
        for together in weights if apart else [runs]:
            series = [_series(run, name) for name in names for run in together if name in run.curves]
            own_title = f"{title} of {', '.join(run.name for run in together)}" if apart else title
            groups[group].append(
                chart(own_title, series, last_step, is_share=_is_share(figure), is_loss=group == "Loss")
            )
    return {group: charts for group, charts in groups.items() if charts}


def _is_share(name: str) -> bool:
    return name in ("mfu", "data_wait") or bool(re.fullmatch(_GROUPS["Accuracy"], name))


def _series(run: RunRecord, name: str) -> Series:
    is_validation = name.startswith(_VALIDATION)
    points = run.curves[name].points(smooth=not is_validation and name != "learning_rate")
    if is_validation and _is_share(name) and (run.kind == "VQA" or points[:, 1].max() > 1):
        points[:, 1] /= 100  # some tasks log their benchmark's score, which is in percent
    return Series(run.number, is_validation, points)
