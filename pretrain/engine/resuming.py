"""Putting a checkpoint back into training: the run's own, or the one that it branches from."""

import json
import logging
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from pretrain.common.errors import InputError
from pretrain.common.files import read_yaml
from pretrain.common.tensors import WEIGHTS_FILE, load_tensors
from pretrain.engine.config import RunRecipe, dotted
from pretrain.engine.run.checkpoints import RECIPE_FILE, optimizer_file, read_state
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.engine.zero.step import ZeroEngine

log = logging.getLogger(__name__)


def load_branch_weights(run: Run, task: Task) -> None:
    """A branch builds its module from its own recipe, so that a new dropout, say, takes effect."""
    if run.branch_point:
        weights = load_tensors(run.branch_point / WEIGHTS_FILE)
        with torch.no_grad():
            for name, parameter in task.module.named_parameters():
                parameter.copy_(weights[name])


def check_branch_fits(checkpoint: Path, task: Task, recipe: RunRecipe) -> None:
    for key, theirs, ours in _differences(checkpoint, task):
        if not any(fnmatchcase(key, pattern) for pattern in task.adjustable):
            raise InputError(
                f"{checkpoint}: has {key} = {theirs!s:.60}, not {ours!s:.60}, and a branch cannot change that"
            )
    # Epochs are counted as steps times the batch size, so another size would move them all.
    theirs, ours = read_yaml(checkpoint / RECIPE_FILE)["train"]["batch_size"], recipe.train.batch_size
    in_epochs = not recipe.train.steps or recipe.optimizer.decay_epochs or recipe.optimizer.warmup_epochs
    if in_epochs and theirs != ours:
        raise InputError(
            f"{checkpoint}: has train.batch_size = {theirs}, not {ours}; a branch can change that only if"
            " its length and its schedule are in steps, not in epochs"
        )


def _differences(checkpoint: Path, task: Task) -> Iterator[tuple[str, object, object]]:
    if (theirs := read_state(checkpoint).optimizer) != type(task.optimizer).__name__:
        yield "optimizer.name", theirs, type(task.optimizer).__name__
    with tempfile.TemporaryDirectory() as folder:
        task.describe(Path(folder))
        for path in sorted(Path(folder).iterdir()):
            before, now = _described(checkpoint / path.name), _described(path)
            for key in dict.fromkeys([*before, *now]):
                if before.get(key) != now.get(key):
                    yield key, before.get(key), now.get(key)


def _described(path: Path) -> dict[str, object]:
    if not path.exists():
        return {}
    content = json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()
    return dict(dotted(content)) if isinstance(content, dict) else {path.name: content}


def restore_optimizer(run: Run, engine: ZeroEngine) -> None:
    """The weights are not loaded here: DeepSpeed must find them in the module."""
    checkpoint = run.checkpoint or run.branch_point
    if not checkpoint:
        return
    saved, state = read_state(checkpoint), engine.state
    state.create_optimizer_state(saved.optimizer_keys, saved.optimizer_counters)
    for key in saved.optimizer_keys:
        state.set_optimizer_state(key, load_tensors(checkpoint / optimizer_file(key)))
    if saved.loss_scale:
        state.loss_scale = saved.loss_scale
    log.info("%s from %s", "resuming" if run.checkpoint else "branching", checkpoint)
    if saved.precision != engine.precision:
        log.warning("it was trained in %s, and goes on in %s", saved.precision, engine.precision)
