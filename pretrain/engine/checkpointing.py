"""Writing checkpoints in the background, deleting old ones, and restoring one into training."""

import json
import logging
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import atomic_write, read_yaml
from pretrain.common.hub import TRAINING_IMAGES_FILE
from pretrain.common.model_card import without_paths
from pretrain.common.tensors import WEIGHTS_FILE, load_tensors, save_tensors
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.config import dotted
from pretrain.engine.run import checkpoints
from pretrain.engine.run.checkpoints import RECIPE_FILE, Progress, TrainingState, optimizer_file, read_state
from pretrain.engine.run.folder import Run
from pretrain.engine.run.lease import Lease
from pretrain.engine.run.mirror import Mirror
from pretrain.engine.run.status import write_status
from pretrain.engine.spec import TaskRecipe
from pretrain.engine.task import Task
from pretrain.engine.zero.step import ZeroEngine

log = logging.getLogger(__name__)


def load_branch_weights(run: Run, task: Task) -> None:
    """Copy a branch point's weights into the module, which a branch builds from its own recipe."""
    if run.branch_point:
        weights = load_tensors(run.branch_point / WEIGHTS_FILE)
        with torch.no_grad():
            for name, parameter in task.module.named_parameters():
                parameter.copy_(weights[name])


def check_branch_fits(checkpoint: Path, task: Task, recipe: TaskRecipe) -> None:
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
    for name, content in _config_files(task).items():
        if name == TRAINING_IMAGES_FILE:  # a branch may train on other data
            continue
        path = checkpoint / name
        before, now = _described(name, path.read_bytes()) if path.exists() else {}, _described(name, content)
        for key in dict.fromkeys([*before, *now]):
            if without_paths(before.get(key)) != without_paths(now.get(key)):
                yield key, before.get(key), now.get(key)


def _config_files(task: Task) -> dict[str, bytes]:
    """The files of the task's model but for its weights, by name."""
    with tempfile.TemporaryDirectory() as folder:
        task.save_config(Path(folder))
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def _described(name: str, content: bytes) -> dict[str, object]:
    value = json.loads(content) if name.endswith(".json") else content
    return dict(dotted(value)) if isinstance(value, dict) else {name: value}


def restore_optimizer(run: Run, engine: ZeroEngine) -> None:
    """Load the optimizer's state and the loss scale. The weights are in the module already."""
    checkpoint = run.checkpoint or run.branch_point
    if not checkpoint:
        return
    saved, state = read_state(checkpoint), engine.state
    state.create_optimizer_state(saved.optimizer_keys, saved.optimizer_counters)
    for key in saved.optimizer_keys:
        state.scatter(load_tensors(checkpoint / optimizer_file(key)), key)
    if saved.loss_scale:
        state.loss_scale = saved.loss_scale
    log.info("%s from %s", "resuming" if run.checkpoint else "branching", checkpoint)
    if saved.precision != engine.precision:
        log.warning("it was trained in %s, and goes on in %s", saved.precision, engine.precision)


class CheckpointSaver:
    """Writes a run's checkpoints in a background thread, and deletes old ones.

    Training pauses only to copy the state into the main rank's memory. All ranks make the same calls.
    """

    def __init__(self, run: Run, engine: ZeroEngine, lease: Lease, mirror: Mirror) -> None:
        self._run, self._engine, self._lease, self._mirror = run, engine, lease, mirror
        self._config, self._ranks = run.recipe.train, engine.ranks
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._last_time = time.monotonic()
        self.published_step = run.progress.step if run.checkpoint else None
        # Read now, as a task need not be safe to call from a thread.
        self._small_files = _config_files(engine.task) | {RECIPE_FILE: run.recipe_file()}

    def close(self) -> None:
        self._writer.shutdown()

    def is_due(self, progress: Progress) -> bool:
        is_best = progress.best is not None and progress.best.step == progress.step
        return is_best or progress.step % self._config.checkpoint_every == 0 or self._is_milestone(progress)

    def wants_to_save(self) -> bool:
        """This rank's vote: whether a save is overdue, or would raise an error that ends the attempt."""
        if self._mirror.is_ahead or (self._writing and self._writing.done() and self._writing.exception()):
            return True
        overdue = time.monotonic() - self._last_time >= 60 * self._config.checkpoint_minutes
        return self._ranks.is_main and overdue

    def save(self, progress: Progress) -> None:
        self.wait()
        task, state = self._engine.task, self._engine.state
        keys, counters = state.optimizer_keys()
        tensors = {WEIGHTS_FILE: state.gather()} | {optimizer_file(key): state.gather(key) for key in keys}
        summary = TrainingState(
            format_version=checkpoints.FORMAT_VERSION,
            progress=replace(progress),
            milestone=self._is_milestone(progress),
            fingerprints=task.fingerprints,
            origins=self._run.origins,
            precision=self._engine.precision,
            loss_scale=state.loss_scale,
            optimizer=type(task.optimizer).__name__,
            optimizer_keys=keys,
            optimizer_counters=counters,
            sha256={},
        )
        if self._ranks.is_main:
            self._writing = self._writer.submit(self._write, summary, tensors)
        self._last_time = time.monotonic()

    def wait(self) -> None:
        """Wait until the last checkpoint is published. Its failure is raised on every rank."""
        note_progress()
        self._ranks.on_main(lambda: self._writing.result() if self._writing else None)
        note_progress()

    def _is_milestone(self, progress: Progress) -> bool:
        return self._config.milestone_every is not None and progress.step % self._config.milestone_every == 0

    def _write(self, summary: TrainingState, tensors: dict[str, dict[str, Tensor]]) -> None:
        folder, step = self._run.folder, summary.progress.step
        checkpoint = checkpoints.checkpoint_of(folder, step)
        self._lease.check()
        try:
            with atomic_write(checkpoint) as temporary:
                temporary.mkdir(parents=True)
                for name, content in self._small_files.items():
                    (temporary / name).write_bytes(content)
                for name in list(tensors):
                    save_tensors(temporary / name, tensors.pop(name))
                checkpoints.write_state(temporary, summary)
                self._lease.check()
        except (CommandError, OSError) as error:
            cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
            earlier = "the start" if self.published_step is None else f"step {self.published_step}"
            raise CommandError(
                f"{checkpoint}: could not be saved: {cause}; the same command resumes from {earlier}"
            ) from error
        self.published_step = step
        write_status(folder, "running", step)
        log.info("saved %s", checkpoint)
        if not summary.progress.skipped_in_a_row:  # or a diverged run would push out its last sound state
            checkpoints.prune(folder, self._config.keep_checkpoints, self._mirror.in_use)
        self._mirror.update()
