"""Checkpoints: a loadable model plus the optimizer's state, independent of the ranks and the ZeRO stage."""

import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.engine.best import Best
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Task
from pretrain.errors import InputError
from pretrain.files import published, read_versioned_json, remove, sha256_of, write_json
from pretrain.tensor_files import WEIGHTS_FILE, load_tensors, save_tensors

if TYPE_CHECKING:
    from pretrain.engine.zero_state import ZeroState

FORMAT_VERSION = 1
STATE_FILE = "state.json"


@dataclass
class TrainingState:
    """The data position, the learning rate and every random draw follow from `step`."""

    format_version: int
    step: int
    fingerprints: dict[str, str]
    optimizer_keys: list[str]
    optimizer_counters: dict[str, float]
    loss_scale: float | None
    sha256: dict[str, str]
    best: Best | None = None


def _optimizer_file(key: str) -> str:
    return f"optimizer.{key}.safetensors"


def _checkpoint_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def newest_checkpoint(run: Path) -> Path | None:
    return next(reversed(list_checkpoints(run)), None)


def read_state(checkpoint: Path) -> TrainingState:
    return read_versioned_json(checkpoint / STATE_FILE, TrainingState, FORMAT_VERSION)


def chosen_checkpoint(run: Path) -> Path:
    """The one with the best validation, or else the last."""
    last = list_checkpoints(run)[-1]
    best = read_state(last).best
    return _checkpoint_of(run, best.step) if best else last


def verify_checkpoint(checkpoint: Path, fingerprints: Mapping[str, str]) -> None:
    state = read_state(checkpoint)
    for key, fingerprint in fingerprints.items():
        if state.fingerprints.get(key) != fingerprint:
            raise InputError(
                f"{checkpoint}: was trained on other data than {key} holds now; choose another --out"
            )
    for name, checksum in state.sha256.items():
        if sha256_of(checkpoint / name) != checksum:
            raise InputError(
                f"{checkpoint / name}: is damaged; move {checkpoint.name} away to resume before it"
            )


def save_checkpoint(
    run: Path, step: int, best: Best | None, task: Task, state: "ZeroState", ranks: Ranks, keep: int
) -> None:
    keys, counters = state.optimizer_keys()
    with ExitStack() as publication:

        def begin() -> Path:
            (run / "checkpoints").mkdir(exist_ok=True)
            draft = publication.enter_context(published(_checkpoint_of(run, step)))
            draft.mkdir()
            task.describe(draft)
            return draft

        def finish() -> None:
            checksums = {path.name: sha256_of(path) for path in sorted(draft.iterdir())}
            summary = TrainingState(
                FORMAT_VERSION, step, task.fingerprints, keys, counters, state.loss_scale, checksums, best
            )
            write_json(draft / STATE_FILE, asdict(summary))
            publication.close()
            for old in [*list_checkpoints(run)[:-keep], *run.glob("checkpoints/.step-*")]:
                if not (best and old == _checkpoint_of(run, best.step)):
                    remove(old)

        # One file at a time, so that the main rank never holds more than one copy of the model.
        draft = ranks.on_main(begin)
        ranks.on_main(partial(save_tensors, draft / WEIGHTS_FILE, state.weights()))
        for key in keys:
            ranks.on_main(partial(save_tensors, draft / _optimizer_file(key), state.optimizer_state(key)))
        ranks.on_main(finish)


def restore_optimizer(checkpoint: Path, state: "ZeroState") -> None:
    """The weights are not loaded here: the task's module already came from this checkpoint."""
    saved = read_state(checkpoint)
    state.create_optimizer_state(saved.optimizer_keys, saved.optimizer_counters)
    for key in saved.optimizer_keys:
        state.set_optimizer_state(key, load_tensors(checkpoint / _optimizer_file(key)))
    if saved.loss_scale is not None:
        state.loss_scale = saved.loss_scale


def export_model(checkpoint: Path, folder: Path) -> None:
    with published(folder) as draft:
        shutil.copytree(checkpoint, draft, ignore=shutil.ignore_patterns(STATE_FILE, _optimizer_file("*")))
