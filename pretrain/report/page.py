"""The report's HTML page: a section for each kind of run, with its tables and its charts.

The template escapes every value, and the page's policy allows no script and no request.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

import jinja2
import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, make_folder, reading, writing
from pretrain.report.curves import HEIGHT, WIDTH, Chart, Series, Style, chart, shown
from pretrain.report.examples import Gallery
from pretrain.report.headlines import headlines_of
from pretrain.report.runs import NO_VALUE, Comparison, RunRecord

_GENERATOR = "vil-pretrain report"
_HEAD_BYTES = 256

MAIN_CHARTS = "Curves"
"""The group of charts that is not folded away."""

_VALIDATION, _ENCODER = "validation_", "validation_encoder_"
_SHARES = r"mfu|data_wait|(.*_)?(accuracy|map|retrieval_r1|q_a|qa_r|q_ar)"
_SPEED = {
    "samples_per_second": "Samples per second",
    "mfu": "Share of peak FLOP/s (MFU)",
    "data_wait": "Time waiting for data",
    "peak_memory_gib": "Peak memory, GiB",
}
_GROUPS = {  # a figure belongs to the first whose pattern it fits
    MAIN_CHARTS: r"loss|matching_accuracy|validation_(accuracy|map|.*_r1|q_a|qa_r|q_ar)",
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
    "q_a": "Right answer, Q→A",
    "qa_r": "Right rationale, QA→R",
    "q_ar": "Both, Q→AR",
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
    kinds = dict.fromkeys(run.kind for run in runs)
    page = templates.get_template("page.html").render(
        generator=_GENERATOR,
        written=datetime.now().astimezone(),
        runs=runs,
        sections=[Section([run for run in runs if run.kind == kind]) for kind in kinds],
        gallery=gallery,
    )
    make_folder(path.parent)
    with writing(path), atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")  # a file's name need not be UTF-8


class Section(Comparison):
    """The tables and the charts of one task's runs, side by side."""

    def __init__(self, runs: list[RunRecord]) -> None:
        super().__init__(runs)
        self.kind, self.weights_differ = runs[0].kind, len(self.loss_groups) > 1
        self.has_baselines = any(name.startswith(_ENCODER) for run in runs for name in run.curves)
        self.headlines, self.charts = headlines_of(self), self._charts()
        self.summary, self.evaluations = self._summary(), self._evaluations()
        settings = [run.shown_settings for run in runs]
        rows = {key: [own.get(key, NO_VALUE) for own in settings] for each in settings for key in each}
        self.differing_settings = {key: row for key, row in rows.items() if len(set(row)) > 1}
        self.common_settings = {key: row[:1] for key, row in rows.items() if len(set(row)) == 1}

    def _summary(self) -> Rows:
        runs = self.runs
        rows = {
            "State": [_STATES.get(run.state, run.state) for run in runs],
            "Steps logged": [f"{run.last_step:,}" for run in runs],
        }
        totals = [] if self.weights_differ else ["loss", f"{_VALIDATION}loss"]
        validated = [name for run in runs for name in run.curves if name.startswith(_VALIDATION)]
        for name in totals + [name for name in validated if not name.endswith(("_loss", "_chance"))]:
            if latest := {run.number: _series(run, name).points[-1, 1] for run in runs if name in run.curves}:
                heading = f"Latest {re.sub('_map$', '_mAP', name).replace('_', ' ')}"
                rows[heading] = self.cells(latest, partial(shown, is_share=_is_share(name)))
        curves = {run.number: run.curves.get("samples_per_second") for run in runs}
        speeds = {number: float(np.median(curve.points()[:, 1])) for number, curve in curves.items() if curve}
        return rows | {"Samples per second, median": self.cells(speeds, shown)}

    def _evaluations(self) -> dict[str, Rows]:
        """Tabulate every figure of `evaluate`, by its flags."""
        found: dict[str, dict[str, dict[int, float]]] = {}
        for run in self.runs:
            for flags, figures in run.evaluations.items():
                for name, value in figures.items():
                    found.setdefault(flags, {}).setdefault(name, {})[run.number] = value
        return {
            flags: {name: self.cells(values, _figure) for name, values in figures.items()}
            for flags, figures in sorted(found.items())
        }

    def _charts(self) -> dict[str, list[Chart]]:
        """Chart each metric with its validation and its baseline. Only like totals share a chart."""
        last_step = max(run.last_step for run in self.runs)
        logged = [name for run in self.runs for name in run.curves]
        groups: dict[str, list[Chart]] = {group: [] for group in _GROUPS}
        for figure in dict.fromkeys(name.removeprefix(_ENCODER).removeprefix(_VALIDATION) for name in logged):
            names = [name for name in (figure, _VALIDATION + figure, _ENCODER + figure) if name in logged]
            group = next((group for group in _GROUPS if re.fullmatch(_GROUPS[group], names[0])), None)
            if not group or figure.endswith("_chance"):
                continue
            title = _TITLES.get(figure) or re.sub("_(loss|accuracy)$", "", figure).replace("_", " ")
            draw = partial(chart, is_share=_is_share(figure), is_loss=figure.endswith("loss"))
            apart = figure == "loss" and self.weights_differ
            for runs in self.loss_groups if apart else [self.runs]:
                series = [_series(run, name) for name in names for run in runs if name in run.curves]
                own_title = f"{title} of {', '.join(run.name for run in runs)}" if apart else title
                groups[group].append(draw(own_title, series, last_step))
        return {group: charts for group, charts in groups.items() if charts}


def _figure(value: float) -> str:
    return f"{round(value, 4):,.10g}"


def _is_share(name: str) -> bool:
    return bool(re.fullmatch(_SHARES, name))


def _series(run: RunRecord, name: str) -> Series:
    is_validation = name.startswith(_VALIDATION)
    points = run.curves[name].points(smooth=not is_validation and name != "learning_rate")
    if is_validation and _is_share(name) and run.is_percent(points[:, 1].max()):
        points[:, 1] /= 100  # some tasks log their benchmark's score, which is in percent
    style: Style = "baseline" if name.startswith(_ENCODER) else "validation" if is_validation else "training"
    return Series(run.number, style, points)
