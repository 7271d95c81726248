"""What a run leaves behind: its exported model with a model card, and the metrics of each `evaluate`."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import read_json, read_versioned_json, read_yaml, sha256_of, write_json
from pretrain.common.model_card import CARD_FILE, with_short_places, write_card
from pretrain.common.tensors import WEIGHTS_FILE
from pretrain.engine.config import dotted
from pretrain.engine.run.checkpoints import (
    CHECKPOINTS_FOLDER,
    RECIPE_FILE,
    checkpoint_of,
    export_model,
    find_checkpoint,
    list_checkpoints,
    read_state,
    step_of,
)
from pretrain.engine.run.folder import CONFIG_FILE, METRICS_FILE, MODEL_FOLDER, Run, read_metrics
from pretrain.engine.run.status import STOP_FILE, read_status, write_status

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EVALUATIONS_FOLDER = "evaluations"

_WITHOUT_EFFECT = ("model", "json", "batch_size", "workers", "allow_other_extractor")


@dataclass
class Evaluation:
    """The stored metrics of one `evaluate`."""

    format_version: int
    weights_sha256: str
    flags: str
    """The flags that decide the metrics. Evaluations with equal flags can be compared."""
    figures: dict[str, int | float]


def run_of(model: Path) -> Path | None:
    """The run that holds `model`, as its export or as a checkpoint."""
    parent = model.resolve().parent
    run = parent.parent if parent.name == CHECKPOINTS_FOLDER else parent
    return run if (run / CONFIG_FILE).is_file() and (run / METRICS_FILE).is_file() else None


def record_evaluation(model: Path, options: Mapping[str, Any], figures: dict[str, Any]) -> None:
    """Keep the metrics of a command with these `options`, if `model` belongs to a run."""
    if not (run := run_of(model)):
        return
    given = {key: value for key, value in options.items() if value and key not in _WITHOUT_EFFECT}
    given = {key: value for key, value in given.items() if (key, value) != ("precision", "fp32")}
    flags = with_short_places(" ".join(f"--{key} {_as_flag_text(value)}" for key, value in given.items()))
    numbers = {key: value for key, value in dotted(figures) if type(value) in (int, float)}
    evaluation = Evaluation(FORMAT_VERSION, sha256_of(model / WEIGHTS_FILE), flags, numbers)
    name = hashlib.sha256(ascii((evaluation.weights_sha256, flags)).encode()).hexdigest()[:16]
    try:
        (run / EVALUATIONS_FOLDER).mkdir(exist_ok=True)
        write_json(run / EVALUATIONS_FOLDER / f"{name}.json", asdict(evaluation))
    except (OSError, CommandError) as error:
        log.warning("%s; the report will not have these figures", error)


def read_evaluations(model: Path) -> dict[str, dict[str, float]]:
    """The metrics of these very weights, by the flags that gave them."""
    run = run_of(model)
    if not run or not (paths := sorted(run.glob(f"{EVALUATIONS_FOLDER}/[!.]*.json"))):
        return {}
    weights = sha256_of(model / WEIGHTS_FILE)
    found = (read_versioned_json(path, Evaluation, FORMAT_VERSION) for path in paths)
    return {with_short_places(each.flags): each.figures for each in found if each.weights_sha256 == weights}


def _as_flag_text(value: object) -> str:
    parts = value if isinstance(value, list) else [value]
    return " ".join(str(part.resolve() if isinstance(part, Path) else part) for part in parts)


def card_sections(checkpoint: Path) -> dict[str, Any]:
    """What a model card says of a checkpoint's run. `write_card` cuts each path to its last name."""
    recipe, state = read_yaml(checkpoint / RECIPE_FILE), read_state(checkpoint)
    recipe["train"].pop("mirror", None)  # a bucket's name is private too
    data = {key: value for key, value in recipe.get("data", {}).items() if value and key != "cache"}
    data["fingerprints"] = {key: own[:16] for key, own in state.fingerprints.items() if own}
    if "shards" in data:
        data["shards"] = list(map(_shard_set, data["shards"]))
    figures = {
        "steps": state.progress.step,
        "samples_seen": state.progress.position,
        **_logged(checkpoint, state.progress.step),
    }
    return {
        "Figures": figures,
        "Evaluations": [{"flags": flags, **own} for flags, own in read_evaluations(checkpoint).items()],
        "Data": data,
        "Recipe": {key: value for key, value in recipe.items() if key not in ("out", "data")},
    }


def _shard_set(place: str) -> dict[str, Any]:
    with suppress(InputError, KeyError):  # they may be remote, or gone
        manifest = read_json(Path(place) / "manifest.json", dict[str, Any])
        return {"name": place, "corpus": manifest["corpus"], **manifest["counts"]}
    return {"name": place}


def _logged(checkpoint: Path, step: int) -> dict[str, Any]:
    """The losses and accuracies of that step's batch, and its validation if it had one."""
    records = read_metrics(run) if (run := run_of(checkpoint)) else []
    if not (record := next((record for record in records if record.get("step") == step), None)):
        return {}
    validation = {key: value for key, value in record.items() if key.startswith("validation_")}
    batch = [key for key in record if key.endswith(("loss", "accuracy")) and key not in validation]
    return validation | {"last_training_batch": {key: record[key] for key in batch}}


def export_run(run: Run) -> None:
    """Export the model. For a run that had finished, only missing files are written."""
    last = list_checkpoints(run.folder)[-1]
    progress, status = read_state(last).progress, read_status(run.folder)
    if progress.skipped_in_a_row:  # the last update may have ruined the weights
        write_status(run.folder, "diverged", progress.step)
        raise CommandError(
            f"{run.folder}: no model was exported, as the loss or the gradient was not finite from step"
            f" {progress.step - progress.skipped_in_a_row + 1} to the last, which is saved; give the run more"
            " steps, or go on from an earlier checkpoint with --branch_from and a lower learning rate"
        )
    best = run.best_if_intact(progress.best)
    chosen = checkpoint_of(run.folder, best.step) if best else find_checkpoint(last, model_only=True)
    had_finished = status and (status.state, status.checkpoint_step) == ("finished", progress.step)
    export_model(chosen, run.folder / MODEL_FOLDER, overwrite=not had_finished)
    if not (had_finished and (run.folder / MODEL_FOLDER / CARD_FILE).exists()):
        write_card(run.folder / MODEL_FOLDER, card_sections(chosen))


def mark_finished(folder: Path) -> None:
    write_status(folder, "finished", step_of(list_checkpoints(folder)[-1]))
    (folder / STOP_FILE).unlink(missing_ok=True)
