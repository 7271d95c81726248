"""A checkpoint on disk: a loadable model plus the optimizer's state, whatever the ranks and the stage."""

import functools
import hashlib
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, read_versioned_json, reading, remove, write_json, writing
from pretrain.engine.config import Precision

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHECKPOINTS_FOLDER = "checkpoints"
STATE_FILE = "state.json"
RECIPE_FILE = "recipe.yaml"


@dataclass(frozen=True)
class BestModel:
    """The step with the highest validation metric so far."""

    step: int
    value: float
    validations_since: int = 0


@dataclass
class Progress:
    """How far a run is. The next step's learning rate, samples and random draws follow from this."""

    step: int = 0
    position: int = 0
    """In the stream of samples."""
    updates: int = 0
    """The steps that were not skipped."""
    skipped_in_a_row: int = 0
    best: BestModel | None = None
    attention_kernel: bool | None = None
    """Whether it was faster, once timed. A resume keeps to that, as the kernel draws other dropout masks."""

    def record_validation(self, value: float) -> None:
        if math.isfinite(value) and (self.best is None or value > self.best.value):
            self.best = BestModel(self.step, value)
        elif self.best:
            self.best = replace(self.best, validations_since=self.best.validations_since + 1)

    def is_finished(self, last_step: int, patience: int | None) -> bool:
        out_of_patience = bool(self.best and patience and self.best.validations_since >= patience)
        return self.step >= last_step or out_of_patience


@dataclass
class LossScale:
    """The state of fp16's dynamic loss scaling."""

    scale: float
    steps_since_overflow: int
    hysteresis: int | None


@dataclass
class StartModel:
    """A model that the run started from."""

    path: str
    sha256: str


@dataclass
class TrainingState:
    """The content of a checkpoint's `state.json`."""

    format_version: int
    progress: Progress
    milestone: bool
    fingerprints: dict[str, str]
    origins: dict[str, StartModel]
    precision: Precision
    loss_scale: LossScale | None
    optimizer: str
    optimizer_keys: list[str]
    optimizer_counters: dict[str, float]
    sha256: dict[str, str]


def optimizer_file(key: str) -> str:
    return f"optimizer.{key}.safetensors"


def checkpoint_of(run: Path, step: int) -> Path:
    return run / CHECKPOINTS_FOLDER / f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """A run's published checkpoints, oldest first."""
    folders = [path for path in run.glob(f"{CHECKPOINTS_FOLDER}/*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=step_of)


def read_state(checkpoint: Path) -> TrainingState:
    return read_versioned_json(checkpoint / STATE_FILE, TrainingState, FORMAT_VERSION)


def read_states(run: Path) -> dict[int, TrainingState]:
    """The state of each checkpoint that has a readable one, by step."""
    states = {}
    for checkpoint in list_checkpoints(run):
        with suppress(InputError):
            states[step_of(checkpoint)] = read_state(checkpoint)
    return states


def steps_to_keep(states: Mapping[int, TrainingState], recent_count: int) -> list[int]:
    """The steps of the milestones, of the recent checkpoints, and of the best model as of each of those."""
    recent = sorted(states)[-recent_count:]
    if recent and states[recent[-1]].progress.skipped_in_a_row:  # a diverged run keeps its last sound state
        sound = [step for step in sorted(states) if not states[step].progress.skipped_in_a_row]
        recent += sound[-recent_count:]
    bests = [best.step for step in recent if (best := states[step].progress.best)]
    return [step for step in sorted(states) if states[step].milestone or step in (*recent, *bests)]


def prune(run: Path, recent_count: int, in_use: Collection[Path] = ()) -> None:
    """Delete the checkpoints that are not worth keeping. One without a state stays: it may be a milestone."""
    states = read_states(run)
    for step in states.keys() - steps_to_keep(states, recent_count):
        if (checkpoint := checkpoint_of(run, step)) not in in_use:
            ours = {*states[step].sha256, STATE_FILE}
            for path in [path for path in checkpoint.iterdir() if path.name not in ours]:  # a user's files
                os.renames(path, checkpoint.with_name(f"kept-{checkpoint.name}") / path.name)
            # Renamed first, or a kill would leave half a checkpoint under a published name.
            remove(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def move_aside(checkpoint: Path) -> None:
    """Rename a damaged checkpoint. One from an earlier mishap stays too, under a further name."""
    if (aside := checkpoint.with_name(f"damaged-{checkpoint.name}")).exists():
        move_aside(aside)
    checkpoint.rename(aside)


def write_state(temporary: Path, state: TrainingState) -> None:
    """Write the state, with the checksums of the other files and of itself. Call it last of all."""
    content = asdict(state) | {"sha256": {path.name: _checksum(path) for path in sorted(temporary.iterdir())}}
    write_json(temporary / STATE_FILE, content | {"own_sha256": _checksum_of_json(content)})


def damage_in(checkpoint: Path, *, model_only: bool = False) -> str | None:
    """The first file that is not as it was written, and why."""
    path = checkpoint / STATE_FILE
    with reading(checkpoint):
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or content.pop("own_sha256", "") != _checksum_of_json(content):
                return f"{path}: is damaged: bad checksum"
            for name, checksum in read_state(checkpoint).sha256.items():
                path = checkpoint / name
                if (_is_model_file(name) or not model_only) and _checksum(path) != checksum:
                    return f"{path}: is damaged: bad checksum"
        except (PermissionError, InputError):  # no right to read it, or a later release's format
            raise
        except (OSError, ValueError) as error:
            return f"{path}: is damaged: {getattr(error, 'strerror', 'not JSON')}"
    return None


def newest_checkpoint(run: Path, *, may_be_damaged: bool = False) -> tuple[Path | None, dict[Path, str]]:
    """Find the newest whole checkpoint, if the run has any, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(list_checkpoints(run)):
        if (damage := damage_in(checkpoint)) is None:
            return checkpoint, damaged
        damaged[checkpoint] = damage
    if damaged and not may_be_damaged:
        raise InputError(
            f"{run}: every checkpoint is damaged ({'; '.join(damaged.values())});"
            " restore one, or start again with another --out"
        )
    return None, {}


def find_checkpoint(path: Path, *, model_only: bool = False) -> Path:
    """Return a checkpoint that a user has named, or refuse it unless it is whole."""
    if not (path / STATE_FILE).exists():
        others = ", ".join(map(str, list_checkpoints(path) or list_checkpoints(path.parent.parent)))
        raise InputError(f"{path}: is not a checkpoint" + (f"; choose among {others}" if others else ""))
    if damage := damage_in(path, model_only=model_only):
        raise InputError(damage)
    return path


def export_model(checkpoint: Path, folder: Path, *, overwrite: bool = True) -> None:
    """Copy the model's files into `folder`. Whatever else a user keeps there stays."""
    checksums = {name: value for name, value in read_state(checkpoint).sha256.items() if _is_model_file(name)}
    with writing(folder):
        if not folder.is_dir():
            with atomic_write(folder) as temporary:
                temporary.mkdir(parents=True)
                for name in checksums:
                    shutil.copyfile(checkpoint / name, temporary / name)
            return
        for name, checksum in checksums.items():
            if (path := folder / name).exists() and _checksum(path) == checksum:
                continue
            if path.exists() and not overwrite:
                log.warning("%s is left as it is, though it differs from the one in %s", path, checkpoint)
                continue
            with atomic_write(path) as temporary:
                shutil.copyfile(checkpoint / name, temporary)


def _is_model_file(name: str) -> bool:
    return name != RECIPE_FILE and not name.startswith("optimizer.")


def _checksum_of_json(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _checksum(path: Path) -> str:
    stat = path.stat()
    return _checksum_once(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@functools.lru_cache(maxsize=64)
def _checksum_once(path: Path, _version: tuple[int, int, int]) -> str:
    """Hash a file once for each version of it: a start asks several times for the same gigabytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
