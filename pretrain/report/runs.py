"""The runs of a report: what each folder holds so far, and which runs can be compared."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from pretrain.common.errors import InputError
from pretrain.common.files import check_version, read_versioned_json, read_yaml, write_json
from pretrain.common.migrations import RECIPE_VERSION, task_of
from pretrain.common.model_card import with_short_places
from pretrain.engine.config import dotted
from pretrain.engine.run.checkpoints import list_checkpoints
from pretrain.engine.run.folder import CONFIG_FILE, METRICS_FILE, MODEL_FOLDER
from pretrain.engine.run.results import read_evaluations
from pretrain.engine.run.status import read_status
from pretrain.report.curves import Curve, read_curves

_ACRONYMS = ("vqa", "vcr")

NO_VALUE = "\N{EN DASH}"

_SEED = "train.seed"
_LOSS_WEIGHT = re.compile(r"(?!data\.|optimizer\.)(.*[._])?weights?(\..*)?")

_PHRASES_VERSION = 1
PHRASES_FILE = "phrases.json"

_MOST_PHRASES = 200

Box = tuple[float, float, float, float]


@dataclass
class RunRecord:
    """A run's settings, state and curves, as read from its folder."""

    number: int
    """Its place on the command line, which decides its colour."""
    folder: Path
    name: str
    settings: dict[str, Any]
    state: str
    curves: dict[str, Curve]
    last_step: int

    @property
    def kind(self) -> str:
        """Its task, as a heading."""
        task = task_of(self.settings)
        return task.upper() if task in _ACRONYMS else task.capitalize()

    @cached_property
    def evaluations(self) -> dict[str, dict[str, float]]:
        """What `evaluate` found for its latest weights, by the flags that it was given."""
        return read_evaluations(model) if (model := self.newest_model()) else {}

    def newest_model(self) -> Path | None:
        """The folder of its latest weights. An export is older than the checkpoints of a run made longer."""
        exported = [model for model in [self.folder / MODEL_FOLDER] if model.is_dir()]
        checkpoints = list_checkpoints(self.folder)
        models = checkpoints + exported if self.state == "finished" else exported + checkpoints
        return models[-1] if models else None


Group = list[RunRecord]


def read_runs(folders: list[Path]) -> list[RunRecord]:
    distinct = list({folder.resolve(): folder for folder in folders}.values())
    return [_read_run(number, folder, _name(folder, distinct)) for number, folder in enumerate(distinct)]


def _read_run(number: int, folder: Path, name: str) -> RunRecord:
    config, metrics = folder / CONFIG_FILE, folder / METRICS_FILE
    if not config.is_file():
        hint = f"; did you mean {folder.parent}?" if (folder.parent / CONFIG_FILE).is_file() else ""
        raise InputError(f"{folder}: is not the folder of a run (no {CONFIG_FILE}){hint}")
    settings = read_yaml(config)
    if not isinstance(settings.get("format_version"), int) or "train" not in settings:
        raise InputError(f"{config}: is not the recipe of a run")
    check_version(config, settings["format_version"], RECIPE_VERSION)
    status = read_status(folder)
    curves, last_step = read_curves(metrics) if metrics.exists() else ({}, 0)
    return RunRecord(number, folder, name, settings, status.state if status else "unknown", curves, last_step)


def _name(folder: Path, folders: list[Path]) -> str:
    """The shortest end of its path that tells it from the others."""
    own, others = folder.resolve().parts, [other.resolve().parts for other in folders if other != folder]
    length = 1
    while any(other[-length:] == own[-length:] for other in others):
        length += 1
    return str(Path(*own[-length:]))


def settings_of(run: RunRecord) -> dict[str, str]:
    """The run's recipe as text, by dotted key."""
    shown = {key: value for key, value in dotted(run.settings) if key not in ("out", "format_version")}
    return {key: with_short_places(_spelt(value)) for key, value in shown.items()}


def seed_groups(runs: Sequence[RunRecord]) -> list[Group]:
    """Runs that differ only in their seed, and have all finished or come equally far."""

    def likeness(run: RunRecord) -> Hashable:
        return run.state == "finished" or -run.last_step, frozenset((settings_of(run) | {_SEED: ""}).items())

    return [
        group for group in _grouped(runs, likeness) if len({settings_of(run).get(_SEED) for run in group}) > 1
    ]


def weight_groups(runs: Sequence[RunRecord]) -> list[Group]:
    """Runs whose total loss is the same weighted sum. Those that have logged nothing are in none."""

    def weights(run: RunRecord) -> Hashable:
        # A switch, such as attreg.enabled, adds or changes a term.
        return frozenset(
            (key, value if isinstance(value, int | float) else _spelt(value))
            for key, value in dotted(run.settings)
            if value and (_LOSS_WEIGHT.fullmatch(key) or key.endswith(".enabled"))
        )

    return _grouped([run for run in runs if "loss" in run.curves], weights)


def cells(
    values: Mapping[int, float],
    runs: Sequence[RunRecord],
    groups: Sequence[Group],
    shown: Callable[[float], str],
) -> list[str]:
    """Format a table's row: each run's value, by its number, then each group's mean and range."""

    def spread(group: Group) -> str:
        own = [values[run.number] for run in group if run.number in values]
        if len(own) < len(group):
            return NO_VALUE
        return f"{shown(statistics.fmean(own))} ({shown(min(own))} to {shown(max(own))})"

    own = (shown(values[run.number]) if run.number in values else NO_VALUE for run in runs)
    return [*own, *map(spread, groups)]


def _grouped(runs: Sequence[RunRecord], key: Callable[[RunRecord], Hashable]) -> list[Group]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _spelt(value: object) -> str:
    """A setting as text. Nested lists are left out, as YAML's aliases can nest without end."""
    parts = value if isinstance(value, list) else [value]
    words = ["..." if isinstance(part, list | dict) else str(part) for part in parts if part is not None]
    return ", ".join(words) or NO_VALUE


@dataclass
class Phrase:
    """A phrase with its true and its chosen box, which grounding leaves in its run's folder."""

    image: str
    """The name of its file, or else its id."""
    image_size: tuple[PositiveFloat, PositiveFloat]
    text: str
    true_box: Box
    """x1, y1, x2, y2 in the image's pixels."""
    chosen_box: Box


@dataclass
class _StoredPhrases:
    format_version: int
    phrases: list[Phrase]


def write_phrases(run: Path, phrases: Iterable[Phrase]) -> None:
    """Keep the first few, in place of any earlier ones."""
    write_json(
        run / PHRASES_FILE, asdict(_StoredPhrases(_PHRASES_VERSION, list(islice(phrases, _MOST_PHRASES))))
    )


def read_phrases(run: Path, count: int) -> Sequence[Phrase]:
    """The first phrase of each of the first `count` images."""
    if not (path := run / PHRASES_FILE).exists():
        return []
    firsts: dict[str, Phrase] = {}
    for phrase in read_versioned_json(path, _StoredPhrases, _PHRASES_VERSION).phrases:
        firsts.setdefault(phrase.image, phrase)
    return list(firsts.values())[:count]
