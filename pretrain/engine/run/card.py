"""What a model card says of the run that made the model: its figures, its data and its recipe."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.common.files import parse_json, read_json, read_yaml, reading
from pretrain.engine.run.checkpoints import RECIPE_FILE, read_state
from pretrain.engine.run.evaluations import read_evaluations, run_of
from pretrain.engine.run.folder import METRICS_FILE


def card_sections(checkpoint: Path) -> dict[str, Any]:
    recipe, progress = read_yaml(checkpoint / RECIPE_FILE), read_state(checkpoint).progress
    data = {key: value for key, value in recipe.get("data", {}).items() if value}
    if "shards" in data:
        data["shards"] = list(map(_shard_set, data["shards"]))
    figures = {
        "steps": progress.step,
        "samples_seen": progress.position,
        **_logged(checkpoint, progress.step),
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
        return {"place": place, "corpus": manifest["corpus"], **manifest["counts"]}
    return {"place": place}


def _logged(checkpoint: Path, step: int) -> dict[str, Any]:
    """The losses and accuracies of that step's batch, and its validation if it had one."""
    if not (run := run_of(checkpoint)):
        return {}
    with suppress(InputError), reading(path := run / METRICS_FILE), path.open(errors="replace") as file:
        record = parse_json(
            path, next((line for line in file if line.startswith(f'{{"step": {step},')), "{}")
        )
        batch = {key: value for key, value in record.items() if key.endswith(("loss", "accuracy"))}
        validation = {key: value for key, value in record.items() if key.startswith("validation_")}
        return validation | {
            "last_training_batch": {key: batch[key] for key in batch if key not in validation}
        }
    return {}
