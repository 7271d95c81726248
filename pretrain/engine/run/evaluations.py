"""What `evaluate` found for a run's models, kept in the run's folder for the report and the model card."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pretrain.common.errors import CommandError
from pretrain.common.files import read_versioned_json, sha256_of, write_json
from pretrain.common.model_card import with_short_places
from pretrain.common.tensors import WEIGHTS_FILE
from pretrain.engine.config import dotted
from pretrain.engine.run.checkpoints import CHECKPOINTS_FOLDER
from pretrain.engine.run.folder import CONFIG_FILE, METRICS_FILE

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EVALUATIONS_FOLDER = "evaluations"

_WITHOUT_EFFECT = ("model", "json", "batch_size", "workers", "allow_other_extractor")


@dataclass
class Evaluation:
    """The stored figures of one `evaluate`."""

    format_version: int
    weights_sha256: str
    flags: str
    """The flags that decide the figures. Evaluations with equal flags can be compared."""
    figures: dict[str, int | float]


def run_of(model: Path) -> Path | None:
    """The run that holds `model`, as its export or as a checkpoint."""
    parent = model.resolve().parent
    run = parent.parent if parent.name == CHECKPOINTS_FOLDER else parent
    return run if (run / CONFIG_FILE).is_file() and (run / METRICS_FILE).is_file() else None


def record_evaluation(model: Path, options: Mapping[str, Any], figures: dict[str, Any]) -> None:
    """Keep the figures of a command with these `options`, if `model` belongs to a run."""
    if not (run := run_of(model)):
        return
    given = {key: value for key, value in options.items() if value and key not in _WITHOUT_EFFECT}
    given = {key: value for key, value in given.items() if (key, value) != ("precision", "fp32")}
    flags = with_short_places(" ".join(f"--{key} {_spelt(value)}" for key, value in given.items()))
    numbers = {key: value for key, value in dotted(figures) if type(value) in (int, float)}
    evaluation = Evaluation(FORMAT_VERSION, sha256_of(model / WEIGHTS_FILE), flags, numbers)
    name = hashlib.sha256(ascii((evaluation.weights_sha256, flags)).encode()).hexdigest()[:16]
    try:
        (run / EVALUATIONS_FOLDER).mkdir(exist_ok=True)
        write_json(run / EVALUATIONS_FOLDER / f"{name}.json", asdict(evaluation))
    except (OSError, CommandError) as error:
        log.warning("%s; the report will not have these figures", error)


def read_evaluations(model: Path) -> dict[str, dict[str, float]]:
    """The figures of these very weights, by the flags that gave them."""
    run = run_of(model)
    if not run or not (paths := sorted(run.glob(f"{EVALUATIONS_FOLDER}/[!.]*.json"))):
        return {}
    weights = sha256_of(model / WEIGHTS_FILE)
    found = (read_versioned_json(path, Evaluation, FORMAT_VERSION) for path in paths)
    return {with_short_places(each.flags): each.figures for each in found if each.weights_sha256 == weights}


def _spelt(value: object) -> str:
    parts = value if isinstance(value, list) else [value]
    return " ".join(str(part.resolve() if isinstance(part, Path) else part) for part in parts)
