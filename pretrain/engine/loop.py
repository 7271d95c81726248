"""The training loop."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path

import torch

from pretrain.draws import Purpose, hash_keys
from pretrain.engine.best import Best, after_validation, out_of_patience
from pretrain.engine.checkpoints import (
    chosen_checkpoint,
    export_model,
    newest_checkpoint,
    read_state,
    restore_optimizer,
    save_checkpoint,
    verify_checkpoint,
)
from pretrain.engine.epochs import Epochs
from pretrain.engine.launcher import joined_ranks
from pretrain.engine.loader import load_steps
from pretrain.engine.metrics import Metrics
from pretrain.engine.ranks import Ranks
from pretrain.engine.run import MODEL_FOLDER, Run
from pretrain.engine.task import Task
from pretrain.engine.zero import ZeroEngine
from pretrain.errors import CommandError, InputError
from pretrain.files import locked

log = logging.getLogger(__name__)


def launch(task: Task, run: Run) -> None:
    """Join the other ranks, train, and print where the model is."""
    with joined_ranks() as ranks:
        model = train(task, run, ranks)
        if ranks.is_main:
            print(model)


def train(task: Task, run: Run, ranks: Ranks) -> Path:
    """Take `run` from its checkpoint, or from the start, to its last step. Returns the exported model."""
    config = run.recipe.train
    last_step = config.steps or math.ceil((config.epochs or 0) * len(task.batches) / config.batch_size)
    if run.first_step > last_step + 1:
        raise InputError(
            f"{run.folder}: is already at step {run.first_step - 1}, past the {last_step} asked for"
        )
    if len(set(ranks.gather((run.first_step, *task.fingerprints.values())))) > 1:
        raise InputError(
            f"{run.folder}: the ranks see different checkpoints or data; they need one file system"
        )

    with ExitStack() as ownership:
        ranks.on_main(lambda: _claim(run, task, ownership))
        best = read_state(run.checkpoint).best if run.checkpoint else None
        if run.first_step <= last_step and not out_of_patience(best, config.patience):
            engine = ZeroEngine(task, config, run.recipe.optimizer.clip_norm, ranks)
            if run.checkpoint:
                restore_optimizer(run.checkpoint, engine.state)
                log.info("resuming from %s", run.checkpoint)
            ranks.on_main(run.save_recipe)
            _log_plan(engine, run, last_step)
            with Metrics(run, task, last_step, ranks) as metrics:
                _take_steps(engine, run, last_step, best, metrics)
        else:
            log.info("%s has already taken its %d steps", run.folder, run.first_step - 1)
        ranks.on_main(lambda: export_model(chosen_checkpoint(run.folder), run.folder / MODEL_FOLDER))
    return run.folder / MODEL_FOLDER


def _take_steps(engine: ZeroEngine, run: Run, last_step: int, best: Best | None, metrics: Metrics) -> None:
    task, ranks, config = engine.task, engine.ranks, run.recipe.train
    epochs = Epochs(len(task.batches), config.batch_size)
    samples = range((run.first_step - 1) * config.batch_size, last_step * config.batch_size)
    loader = load_steps(
        task.batches, samples, config.batch_size, config.micro_batch_size, ranks, config.workers
    )
    skipped_in_a_row = 0

    for step, micro_batches in enumerate(loader, run.first_step):
        torch.manual_seed(hash_keys(config.seed, Purpose.DROPOUT, step, ranks.rank).item())
        result = engine.step(micro_batches, task.schedule(step))
        metrics.add(step, result)

        skipped_in_a_row = skipped_in_a_row + 1 if result.skipped else 0
        # While fp16 can still lower its loss scale, an overflow is part of finding it.
        hopeless = skipped_in_a_row >= config.max_skipped_steps and (engine.state.loss_scale or 1) <= 1
        if hopeless or skipped_in_a_row == last_step:
            metrics.flush()
            raise CommandError(
                f"step {step}: the gradient was not finite in {skipped_in_a_row} steps in a row"
            )

        due = step % config.validate_every == 0 if config.validate_every else epochs.ends_at(step)
        validation = _validate(engine) if task.validate and (due or step == last_step) else None
        if validation and task.maximised:
            best = after_validation(best, step, validation[task.maximised])
        ends = step == last_step or out_of_patience(best, config.patience)
        saves = ends or step % config.checkpoint_every == 0 or (best and best.step == step)
        if validation or saves or step % config.log_every == 0:
            metrics.flush(validation)
        if saves:
            metrics.sync()
            save_checkpoint(run.folder, step, best, task, engine.state, ranks, config.keep_checkpoints)
        if ends:
            break
    if best:
        log.info("the best validation %s was %.4f, at step %d", task.maximised, best.value, best.step)


def _claim(run: Run, task: Task, ownership: ExitStack) -> None:
    ownership.enter_context(locked(run.folder))
    if newest_checkpoint(run.folder) != run.checkpoint:
        raise InputError(f"{run.folder}: another job wrote a checkpoint while this one was starting")
    if run.checkpoint:
        verify_checkpoint(run.checkpoint, task.fingerprints)


def _validate(engine: ZeroEngine) -> dict[str, float]:
    assert engine.task.validate
    engine.model.eval()
    values = engine.task.validate(engine.model, engine.ranks)
    engine.model.train()
    return values


def _log_plan(engine: ZeroEngine, run: Run, last_step: int) -> None:
    ranks, batch_size = engine.ranks, run.recipe.train.batch_size
    log.info(
        f"{engine.parameter_count:,} parameters in {engine.precision} on {ranks.count} x {ranks.device.type},"
        f" ZeRO stage {engine.stage}; {last_step:,} steps of {batch_size} samples"
        f" ({last_step * batch_size / len(engine.task.batches):.1f} epochs),"
        f" accumulation {engine.accumulation}"
    )
