"""The report's HTML page: a section for each kind of run, with its tables and its charts.

The template escapes every value, and the page's policy allows no script and no request.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, make_folder, reading, writing
from pretrain.report.curves import HEIGHT, WIDTH, Chart, Series, Style, chart, shown
from pretrain.report.gallery import Gallery
from pretrain.report.headlines import Headline, headlines_of
from pretrain.report.runs import NO_VALUE, Group, RunRecord, cells, seed_groups, settings_of, weight_groups

_GENERATOR = "vil-pretrain report"
_HEAD_BYTES = 256

MAIN_CHARTS = "Curves"
"""The group of charts that is not folded away."""

_VALIDATION, _ENCODER = "validation_", "validation_encoder_"
_SHARES = r"mfu|data_wait|(.*_)?(accuracy|map|retrieval_r1)"
_SPEED = {
    "samples_per_second": "Samples per second",
    "mfu": "Share of peak FLOP/s (MFU)",
    "data_wait": "Time waiting for data",
    "peak_memory_gib": "Peak memory, GiB",
}
_GROUPS = {  # a figure belongs to the first whose pattern it fits
    MAIN_CHARTS: r"loss|matching_accuracy|validation_(accuracy|map|.*_r1)",
    "Losses": r"(.*_)?loss",
    "Accuracies": r"(.*_)?(accuracy|map)",
    "Other validation figures": f"{_VALIDATION}.*",
    "Speed": "|".join(_SPEED),
    "Optimisation and data": r"(?!epoch_|seconds_left|tflops_per_rank).*",
}
_TITLES = {
    "loss": "Total loss",
    "accuracy": "Accuracy",
    "map": "Mean average precision",
    "matching_accuracy": "Matching accuracy",
    "image_retrieval_r1": "Image retrieval, R@1",
    "text_retrieval_r1": "Text retrieval, R@1",
    **_SPEED,
}
_STATES = {"running": "running, or killed"}

Rows = dict[str, list[str]]
"""Under each heading, a cell for each run. Figures have another for each group of seeds."""


def check_destination(path: Path) -> None:
    """Refuse a path that holds anything but an earlier report."""
    with reading(path):
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if not head or f'content="{_GENERATOR}"'.encode() in head:
                return
    raise InputError(f"{path}: exists and is not a report; choose another --out")


def write_page(path: Path, runs: Sequence[RunRecord], gallery: Gallery) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pretrain.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(main_charts=MAIN_CHARTS, width=WIDTH, height=HEIGHT)
    page = templates.get_template("page.html").render(
        generator=_GENERATOR,
        written=datetime.now().astimezone(),
        runs=runs,
        sections=sections_of(runs),
        gallery=gallery,
    )
    make_folder(path.parent)
    with writing(path), atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")  # a file's name need not be UTF-8


class Section(NamedTuple):
    """The runs of one task, side by side."""

    kind: str
    runs: list[RunRecord]
    seed_groups: list[Group]
    weights_differ: bool
    headlines: list[Headline]
    summary: Rows
    evaluations: dict[str, Rows]
    """Every figure of `evaluate`, by its flags."""
    charts: dict[str, list[Chart]]
    differing_settings: Rows
    common_settings: Rows

    @property
    def has_baselines(self) -> bool:
        return any(name.startswith(_ENCODER) for run in self.runs for name in run.curves)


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
        headlines=headlines_of(runs, seeds),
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
    for name in dict.fromkeys(
        [*totals, *(name for name in names if not name.endswith(("_loss", "_chance")))]
    ):
        if latest := {run.number: _series(run, name).points[-1, 1] for run in runs if name in run.curves}:
            heading = f"Latest {re.sub('_map$', '_mAP', name).replace('_', ' ')}"
            rows[heading] = cells(latest, runs, seeds, partial(shown, is_share=_is_share(name)))
    curves = {run.number: run.curves.get("samples_per_second") for run in runs}
    speeds = {number: float(np.median(curve.points()[:, 1])) for number, curve in curves.items() if curve}
    return rows | {"Samples per second, median": cells(speeds, runs, seeds, shown)}


def _evaluations(runs: Sequence[RunRecord], seeds: list[Group]) -> dict[str, Rows]:
    found: dict[str, dict[str, dict[int, float]]] = {}
    for run in runs:
        for flags, figures in run.evaluations.items():
            for name, value in figures.items():
                found.setdefault(flags, {}).setdefault(name, {})[run.number] = value
    return {
        flags: {name: cells(values, runs, seeds, _figure) for name, values in figures.items()}
        for flags, figures in sorted(found.items())
    }


def _figure(value: float) -> str:
    return f"{round(value, 4):,.10g}"


def _charts(runs: Sequence[RunRecord], weights: list[Group]) -> dict[str, list[Chart]]:
    """Chart each metric with its validation and its baseline. Total losses need equal weights to share."""
    last_step, logged = max(run.last_step for run in runs), [name for run in runs for name in run.curves]
    groups: dict[str, list[Chart]] = {group: [] for group in _GROUPS}
    for figure in dict.fromkeys(name.removeprefix(_ENCODER).removeprefix(_VALIDATION) for name in logged):
        names = [name for name in (figure, _VALIDATION + figure, _ENCODER + figure) if name in logged]
        group = next((group for group, pattern in _GROUPS.items() if re.fullmatch(pattern, names[0])), None)
        if not group or figure.endswith("_chance"):
            continue
        title = _TITLES.get(figure) or re.sub("_(loss|accuracy)$", "", figure).replace("_", " ")
        apart = figure == "loss" and len(weights) > 1
        for together in weights if apart else [runs]:
            series = [_series(run, name) for name in names for run in together if name in run.curves]
            own_title = f"{title} of {', '.join(run.name for run in together)}" if apart else title
            groups[group].append(
                chart(
                    own_title, series, last_step, is_share=_is_share(figure), is_loss=figure.endswith("loss")
                )
            )
    return {group: charts for group, charts in groups.items() if charts}


def _is_share(name: str) -> bool:
    return bool(re.fullmatch(_SHARES, name))


def _series(run: RunRecord, name: str) -> Series:
    is_validation = name.startswith(_VALIDATION)
    points = run.curves[name].points(smooth=not is_validation and name != "learning_rate")
    if is_validation and _is_share(name) and (run.kind == "VQA" or points[:, 1].max() > 1):
        points[:, 1] /= 100  # some tasks log their benchmark's score, which is in percent
    style: Style = "baseline" if name.startswith(_ENCODER) else "validation" if is_validation else "training"
    return Series(run.number, style, points)
