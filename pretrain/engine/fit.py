"""One attempt at a run: check it, take its folder, restore its state, train, and export the model."""

import logging
from collections.abc import Collection
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path

from pretrain.common.errors import CommandError, InputError
from pretrain.engine.checkpointing import (
    CheckpointSaver,
    check_branch_fits,
    load_branch_weights,
    restore_optimizer,
)
from pretrain.engine.cluster.agreement import StopCheck, Stopped, check_same_folder, check_same_view
from pretrain.engine.cluster.signals import catching_signals
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.metrics.logger import MetricsLogger
from pretrain.engine.metrics.speed import traced
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.checkpoints import out_of_patience, read_state
from pretrain.engine.run.folder import MODEL_FOLDER, Run
from pretrain.engine.run.lease import Lease, owned
from pretrain.engine.run.mirror import Mirror
from pretrain.engine.run.results import export_run, mark_finished
from pretrain.engine.run.status import write_status
from pretrain.engine.task import Task
from pretrain.engine.trainer import Trainer
from pretrain.engine.zero.layers import repeated_layers
from pretrain.engine.zero.setup import joined_ranks
from pretrain.engine.zero.step import ZeroEngine

log = logging.getLogger(__name__)


def launch(task: Task, run: Run, *, profile: bool) -> int:
    """Join the other ranks, train, and print where the model is. Returns the exit status."""
    with joined_ranks(run.recipe.train.timeout_seconds) as ranks:
        try:
            model = train(task, run, ranks, profile=profile)
        except Stopped as stopped:
            log.info("%s; the same command resumes", stopped)
            return stopped.exit_status
        if ranks.is_main:
            print(model)
    return 0


def train(task: Task, run: Run, ranks: Ranks, *, profile: bool = False) -> Path:
    """Take `run` from its checkpoint, or from the start, to its last step. Returns the exported model."""
    config = run.recipe.train
    note_progress()
    check_same_view(_what_was_read(task, run), ranks)
    check_task_fits(task, run)
    last_step = config.last_step(len(task.batches))

    with catching_signals() as signals, ExitStack() as ownership:
        lease = ranks.on_main(lambda: ownership.enter_context(owned(run.folder)))
        check_same_folder(lease, config.timeout_seconds, ranks)
        ranks.on_main(run.check_unchanged)
        mirror = ownership.enter_context(closing(Mirror(run.recipe)))
        if run.first_step <= last_step and not out_of_patience(run.progress.best, config.patience):
            _take_steps(task, run, lease, mirror, signals, ranks, profile=profile and ranks.is_main)
        else:
            log.info("%s has already taken its %d steps", run.folder, run.progress.step)
            ranks.on_main(run.tidy)
            ranks.on_main(mirror.start)
        ranks.on_main(lambda: export_run(run))
        _upload(mirror, ranks, with_model=True)
        ranks.on_main(lambda: mark_finished(run.folder))
    return run.folder / MODEL_FOLDER


def check_task_fits(task: Task, run: Run) -> None:
    """Refuse a task whose data, model or length do not fit the recipe, or the checkpoint to start from."""
    run.check_data(task.fingerprints)
    config = run.recipe.train
    step, last_step = run.progress.step, config.last_step(len(task.batches))
    if not list(repeated_layers(task.module)):
        if config.activation_checkpointing:
            raise InputError("train.activation_checkpointing: this model has no repeated layers")
        if config.compile == "always":
            raise InputError("train.compile: this model has no repeated layers")
    if run.branch_point:
        check_branch_fits(run.branch_point, task, run.recipe)
        if step >= last_step:
            raise InputError(
                f"{run.branch_point}: is at step {step}, which leaves none of the {last_step} steps"
            )
    if step > last_step:
        raise InputError(f"{run.folder}: is already at step {step}, past the {last_step} asked for")


def _what_was_read(task: Task, run: Run) -> dict[str, object]:
    """What this rank has read for itself, and all ranks must have read alike."""
    return {
        **{f"the content of {key}": fingerprint for key, fingerprint in task.fingerprints.items()},
        **{f"the model of {key}": origin.sha256 for key, origin in run.origins.items()},
        f"the newest whole checkpoint in {run.folder}": run.checkpoint and read_state(run.checkpoint).sha256,
        **{f"the setting {key}": value for key, value in run.fixed_settings().items()},
        "the train section of the recipe": run.settings["train"],
    }


def _take_steps(
    task: Task,
    run: Run,
    lease: Lease,
    mirror: Mirror,
    signals: Collection[int],
    ranks: Ranks,
    *,
    profile: bool,
) -> None:
    """Build the engine from the checkpoint, if there is one, and run the training loop."""
    recipe = run.recipe
    load_branch_weights(run, task)
    engine = ZeroEngine(
        task, recipe.train, recipe.optimizer.clip_norm, ranks, recipe.deepspeed, run.progress.attention_kernel
    )
    restore_optimizer(run, engine)
    task.module.register_forward_pre_hook(note_progress)
    ranks.on_main(run.tidy)
    ranks.on_main(mirror.start)
    _log_plan(engine, run)

    with CheckpointSaver(run, engine, lease, mirror) as saver, MetricsLogger(run, engine, lease) as metrics:
        ranks.on_main(lambda: write_status(run.folder, "running", saver.published_step))
        if run.branch_point:  # the other run may soon delete it
            saver.save(run.progress)
        stop_check = StopCheck(run.folder, recipe.train.time_limit_minutes, signals, ranks)
        trainer = Trainer(run, engine, saver, metrics, stop_check)
        steps = trainer.last_step - run.progress.step
        with traced(run.folder, steps) if profile else nullcontext(lambda: None) as after_step:
            try:
                trainer.train(after_step)
            except Stopped:  # perhaps for a spot machine's end, which takes the folder with it
                with suppress(CommandError):  # the mirror has warned of it
                    _upload(mirror, ranks)
                raise


def _upload(mirror: Mirror, ranks: Ranks, *, with_model: bool = False) -> None:
    """Bring the mirror up to date. The ranks wait in short turns, as one long collective would time out."""
    ranks.on_main(lambda: mirror.update(with_model=with_model))
    while not ranks.on_main(lambda: mirror.wait(seconds=1)):
        note_progress()


def _log_plan(engine: ZeroEngine, run: Run) -> None:
    ranks, config, samples = engine.ranks, run.recipe.train, len(engine.task.batches)
    steps = config.last_step(samples)
    log.info(
        f"{engine.parameter_count:,} parameters in {engine.precision} on {ranks.count} x {ranks.device.type},"
        f" ZeRO stage {engine.stage}{', compiled' * engine.compiled};"
        f" {steps:,} steps of {config.batch_size} samples"
        f" ({steps * config.batch_size / samples:.1f} epochs), accumulation {engine.accumulation}"
    )
    if (group := engine.task.group_size) > 1 and config.batch_size < group * ranks.count:
        log.warning(
            f"only {config.batch_size // group} of the {ranks.count} ranks have work, as a step is cut only"
            f" between groups of {group}; --train.batch_size {group * ranks.count} would use them all"
        )
    if engine.fast.on or ranks.device.type == "cuda":
        log.info("fast paths: %s", ", ".join(engine.fast.on) or "none")
