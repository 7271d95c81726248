"""The runs of a report: what each folder holds so far, and which runs can be compared."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveFloat, TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import check_version, read_versioned_json, read_yaml, validating, write_json
from pretrain.common.migrations import RECIPE_VERSION, task_of
from pretrain.common.model_card import with_short_places
from pretrain.engine.config import dotted
from pretrain.engine.run.checkpoints import list_checkpoints
from pretrain.engine.run.folder import CONFIG_FILE, METRICS_FILE, MODEL_FOLDER
from pretrain.engine.run.results import read_evaluations
from pretrain.engine.run.status import read_status
from pretrain.report.curves import Curve, read_curves

T = TypeVar("T")

NO_VALUE = "\N{EN DASH}"
PHRASES_FILE = "phrases.json"

_ACRONYMS = ("vqa", "vcr")
_SEED = "train.seed"
# The keys that decide the total loss: each term's weight, its form, and switches such as attreg.enabled.
_LOSS_KEY = re.compile(r"(?!data\.|optimizer\.)(.*[._])?(weights?(\..*)?|loss|contrastive|enabled)")
_PHRASES_VERSION = 1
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
    def shown_settings(self) -> dict[str, str]:
        """Its recipe as text, by dotted key."""
        shown = {key: value for key, value in dotted(self.settings) if key not in ("out", "format_version")}
        return {key: with_short_places(_spelt(value)) for key, value in shown.items()}

    def section(self, key: str, shape: type[T]) -> T:
        with validating(self.folder / CONFIG_FILE):
            return TypeAdapter(shape).validate_python(self.settings.get(key))

    def is_percent(self, highest: float) -> bool:
        """Whether its accuracies, of which this is the highest, are percent and not fractions."""
        return self.kind in ("VQA", "Grounding", "VCR") or highest > 1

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
    """Name a run by the shortest end of its path that tells it from the others."""
    own, others = folder.resolve().parts, [other.resolve().parts for other in folders if other != folder]
    length = 1
    while any(other[-length:] == own[-length:] for other in others):
        length += 1
    return str(Path(*own[-length:]))


class Comparison:
    """The runs of one task, with the groups among them that can be averaged or share a total loss."""

    def __init__(self, runs: list[RunRecord]) -> None:
        self.runs = runs
        self.seed_groups = [
            group
            for group in _grouped(runs, _all_but_seed)
            if len({run.shown_settings.get(_SEED) for run in group}) > 1
        ]
        """Runs that differ only in their seed, and have all finished or come equally far."""
        self.loss_groups = _grouped([run for run in runs if "loss" in run.curves], _loss_settings)
        """Runs whose total loss is the same weighted sum."""

    def cells(self, values: Mapping[int, float], shown: Callable[[float], str]) -> list[str]:
        """Format a table's row: each run's value, by its number, then each seed group's mean and range."""
        cells = [shown(values[run.number]) if run.number in values else NO_VALUE for run in self.runs]
        for group in self.seed_groups:
            own = [values[run.number] for run in group if run.number in values]
            if len(own) < len(group):
                cells.append(NO_VALUE)
            else:
                cells.append(f"{shown(statistics.fmean(own))} ({shown(min(own))} to {shown(max(own))})")
        return cells


def _all_but_seed(run: RunRecord) -> Hashable:
    return run.state == "finished" or -run.last_step, frozenset((run.shown_settings | {_SEED: ""}).items())


def _loss_settings(run: RunRecord) -> Hashable:
    return frozenset(
        (key, value if isinstance(value, int | float) else _spelt(value))
        for key, value in dotted(run.settings)
        if value and _LOSS_KEY.fullmatch(key)
    )


def _grouped(runs: Sequence[RunRecord], key: Callable[[RunRecord], Hashable]) -> list[list[RunRecord]]:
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
    """Store the first few phrases, in place of any earlier ones."""
    stored = _StoredPhrases(_PHRASES_VERSION, list(islice(phrases, _MOST_PHRASES)))
    write_json(run / PHRASES_FILE, asdict(stored))


def read_phrases(run: Path, count: int) -> Sequence[Phrase]:
    """The first phrase of each of the first `count` images."""
    if not (path := run / PHRASES_FILE).exists():
        return []
    firsts: dict[str, Phrase] = {}
    for phrase in read_versioned_json(path, _StoredPhrases, _PHRASES_VERSION).phrases:
        firsts.setdefault(phrase.image, phrase)
    return list(firsts.values())[:count]
