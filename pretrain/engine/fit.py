"""One attempt at a run: check it, take its folder, restore its state, train, and export the model."""

import logging
import time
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
from pretrain.engine.run.checkpoints import read_state
from pretrain.engine.run.folder import MODEL_FOLDER, Run
from pretrain.engine.run.lease import Lease, owned
from pretrain.engine.run.mirror import Mirror
from pretrain.engine.run.results import export_run, mark_finished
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
    last_step = config.length(len(task.batches)).steps

    with catching_signals() as signals, ExitStack() as ownership:
        lease = ranks.on_main(lambda: ownership.enter_context(owned(run.folder)))
        check_same_folder(lease, config.timeout_seconds, ranks)
        ranks.on_main(run.check_unchanged)
        is_finished = run.progress.is_finished(last_step, config.patience)
        engine = None if is_finished else _build_engine(task, run, ranks)

        ranks.on_main(run.tidy)  # only now, as DeepSpeed may refuse the recipe
        mirror = ownership.enter_context(closing(Mirror(run.recipe)))
        ranks.on_main(mirror.start)
        if engine:
            stop_check = StopCheck(run.folder, config.time_limit_minutes, signals, ranks)
            _take_steps(run, engine, lease, mirror, stop_check, profile=profile and ranks.is_main)
        else:
            log.info("%s has already taken its %d steps", run.folder, run.progress.step)

        ranks.on_main(lambda: export_run(run))
        _upload(mirror, ranks, with_model=True)
        ranks.on_main(lambda: mark_finished(run.folder))
    return run.folder / MODEL_FOLDER


def check_task_fits(task: Task, run: Run) -> None:
    """Refuse a task whose data, model or length do not fit the recipe, or the checkpoint to start from."""
    run.check_data(task.fingerprints)
    config = run.recipe.train
    step, last_step = run.progress.step, config.length(len(task.batches)).steps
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


def _build_engine(task: Task, run: Run, ranks: Ranks) -> ZeroEngine:
    """Put the task under ZeRO, in the state of the checkpoint that the run goes on from, if it has one."""
    recipe, config = run.recipe, run.recipe.train
    load_branch_weights(run, task)
    engine = ZeroEngine(
        task, config, recipe.optimizer.clip_norm, ranks, recipe.deepspeed, run.progress.attention_kernel
    )
    restore_optimizer(run, engine)
    task.module.register_forward_pre_hook(note_progress)

    length = config.length(len(task.batches))
    log.info(
        f"{engine.parameter_count:,} parameters in {engine.precision} on {ranks.count} x {ranks.device.type},"
        f" ZeRO stage {engine.stage}{', compiled' * engine.compiled};"
        f" {length.steps:,} steps of {config.batch_size} samples ({length.epochs:.1f} epochs),"
        f" accumulation {engine.accumulation}"
    )
    if (group := task.group_size) > 1 and config.batch_size < group * ranks.count:
        log.warning(
            f"only {config.batch_size // group} of the {ranks.count} ranks have work, as a step is cut only"
            f" between groups of {group}; --train.batch_size {group * ranks.count} would use them all"
        )
    if engine.fast.on or ranks.device.type == "cuda":
        log.info("fast paths: %s", ", ".join(engine.fast.on) or "none")
    return engine


def _take_steps(
    run: Run, engine: ZeroEngine, lease: Lease, mirror: Mirror, stop_check: StopCheck, *, profile: bool
) -> None:
    with (
        closing(CheckpointSaver(run, engine, lease, mirror)) as saver,
        closing(MetricsLogger(run, engine, lease)) as metrics,
    ):
        trainer = Trainer(run, engine, saver, metrics, stop_check)
        steps = trainer.length.steps - run.progress.step
        with traced(run.folder, steps) if profile else nullcontext(lambda: None) as after_step:
            try:
                trainer.train(after_step)
            except Stopped:  # perhaps for a spot machine's end, which takes the folder with it
                with suppress(CommandError):  # the mirror has warned of it
                    _upload(mirror, engine.ranks)
                raise


def _upload(mirror: Mirror, ranks: Ranks, *, with_model: bool = False) -> None:
    """Bring the mirror up to date. The ranks ask in short turns, as one long collective would time out."""
    ranks.on_main(lambda: mirror.update(with_model=with_model))
    while not ranks.on_main(mirror.is_up_to_date):
        note_progress()
        time.sleep(0.1)
