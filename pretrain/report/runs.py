"""What a run's folder holds so far."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.common.files import check_version, read_yaml
from pretrain.common.migrations import RECIPE_VERSION, task_of
from pretrain.engine.run.checkpoints import list_checkpoints
from pretrain.engine.run.folder import CONFIG_FILE, METRICS_FILE, MODEL_FOLDER
from pretrain.engine.run.status import read_status
from pretrain.report.curves import Curve, read_curves

_ACRONYMS = ("vqa", "vcr")


@dataclass
class RunRecord:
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

    def newest_model(self) -> Path | None:
        """A run that was made longer still holds the model of its earlier end."""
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
    """The shortest end of its path that tells it from the others."""
    own, others = folder.resolve().parts, [other.resolve().parts for other in folders if other != folder]
    length = 1
    while any(other[-length:] == own[-length:] for other in others):
        length += 1
    return str(Path(*own[-length:]))
