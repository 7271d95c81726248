"""The training loop: the steps of a run, and what falls due between them."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

import torch

from pretrain.common.errors import CommandError
from pretrain.common.rng import Stream, hash_keys
from pretrain.engine.checkpointing import CheckpointSaver
from pretrain.engine.cluster.agreement import Stop, StopCheck, Stopped
from pretrain.engine.data.loader import MicroBatch, Prefetcher, load_steps
from pretrain.engine.metrics.logger import MetricsLogger
from pretrain.engine.run.folder import Run
from pretrain.engine.run.status import STOP_FILE, State, write_status
from pretrain.engine.zero.step import StepResult, ZeroEngine

log = logging.getLogger(__name__)


class Trainer:
    """Takes a run's steps, and validates, logs, saves and stops between them. Every rank runs one.

    On a GPU the host stays one step ahead: it launches a step, and only then reads the outcome of the one
    before. It waits for the latest step only to validate or to save.
    """

    def __init__(
        self,
        run: Run,
        engine: ZeroEngine,
        saver: CheckpointSaver,
        metrics: MetricsLogger,
        stop_check: StopCheck,
    ) -> None:
        self.run, self.engine, self.saver = run, engine, saver
        self.metrics, self.stop_check = metrics, stop_check
        self.task, self.ranks, self.config = engine.task, engine.ranks, run.recipe.train
        self.length = self.config.length(len(self.task.batches))
        self.progress = replace(run.progress, attention_kernel=engine.fast.kernel_was_faster)
        self._in_flight: deque[tuple[int, StepResult]] = deque()
        """The steps that were launched, and whose outcome has not been read."""

    def train(self, after_step: Callable[[], None]) -> None:
        """Train to the run's end, and save its last step. Raises `Stopped` if asked to stop before that."""
        self._write_status("running")
        if self.run.branch_point:  # the other run may soon delete it
            self._save()

        with closing(self._prefetcher()) as steps:
            for micro_batches in steps:
                ballot = self.stop_check.vote(saves=self.saver.wants_to_save(), fails=bool(steps.failure))
                self._launch_step(micro_batches)
                decision = self.stop_check.count(ballot)
                after_step()

                self._read_outcomes(wait=False)
                if self._validation_is_due():
                    self._validate()
                is_finished = self.progress.is_finished(self.length.steps, self.config.patience)
                if is_finished or decision.saves or self.saver.is_due(self.progress):
                    self._save()
                self.metrics.log()

                if is_finished:
                    break
                if decision.fails:
                    self._raise_read_error(steps.failure)
                if decision.stop:
                    self._stop(decision.stop)

        self.saver.wait()
        if best := self.progress.best:
            log.info(f"the best validation {self.task.maximised} was {best.value:.4f}, at step {best.step}")

    def _prefetcher(self) -> Prefetcher:
        config, start = self.config, self.progress.position
        samples = range(start, start + (self.length.steps - self.progress.step) * config.batch_size)
        steps = load_steps(
            self.engine.fast.batches,
            samples,
            config.batch_size,
            config.micro_batch_size,
            self.ranks,
            config.workers,
            self.task.group_size,
        )
        return Prefetcher(steps, on_wait=self.metrics.speed.add_wait)

    def _launch_step(self, micro_batches: list[MicroBatch]) -> None:
        progress, config = self.progress, self.config
        progress.step += 1
        progress.position += config.batch_size
        seed = hash_keys(config.seed, Stream.DROPOUT, progress.step, self.ranks.rank).item()
        # Not torch.manual_seed, which formats the call stack for each kind of device that is not there.
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        result = self.engine.step(micro_batches, self.task.schedule(progress.step))
        self._in_flight.append((progress.step, result))

    def _read_outcomes(self, *, wait: bool) -> None:
        """Count the steps in flight as updates or as skipped, and hand them to the logger.

        Without `wait`, leave the step that the device is still at. The one before it ended before the vote
        did, so to read that one costs no wait.
        """
        progress = self.progress
        left = 0 if wait or not self._in_flight[-1][1].is_async else 1
        while len(self._in_flight) > left:
            step, result = self._in_flight.popleft()
            self.metrics.add(step, result)
            if not result.skipped:
                progress.updates, progress.skipped_in_a_row = progress.updates + 1, 0
            elif not result.finding_loss_scale or self.ranks.any(not result.has_finite_loss):
                progress.skipped_in_a_row += 1
            if progress.skipped_in_a_row >= self.config.max_skipped_steps:
                self._raise_diverged(step, progress.skipped_in_a_row)
            if step == self.length.steps and not progress.updates:
                self._raise_diverged(step, step)

    def _validation_is_due(self) -> bool:
        step, every = self.progress.step, self.config.validate_every
        is_due = step % every == 0 if every else self.length.ends_epoch(step)
        return bool(self.task.validate) and (is_due or step == self.length.steps)

    def _validate(self) -> None:
        assert self.task.validate
        self._read_outcomes(wait=True)
        self.engine.model.eval()
        try:
            values = self.task.validate(self.engine.model, self.ranks)
        except CommandError as error:  # on every rank, so the steps before it can still be saved
            self._save()
            self.saver.wait()
            message = f"{error}; that was in validation, and step {self.progress.step} is saved"
            raise type(error)(message) from error
        self.engine.model.train()
        self.metrics.flush(values)
        if self.task.maximised:
            self.progress.record_validation(values[self.task.maximised])

    def _save(self) -> None:
        self._read_outcomes(wait=True)
        self.metrics.sync()  # first, as a checkpoint's steps are never logged again
        self.saver.save(self.progress)

    def _stop(self, stop: Stop) -> NoReturn:
        self._write_status(stop.state)
        if stop.state == "stopped":
            self.ranks.on_main(lambda: (self.run.folder / STOP_FILE).unlink(missing_ok=True))
        raise Stopped(stop, self.progress.step)

    def _raise_read_error(self, own_error: CommandError | None) -> NoReturn:
        """Raise, on every rank, the error of the first rank that could not read its next batch."""
        self.saver.wait()
        raise next(filter(None, self.ranks.gather(own_error)))

    def _raise_diverged(self, step: int, skipped: int) -> NoReturn:
        self.metrics.flush()
        self._write_status("diverged")
        raise CommandError(
            f"step {step}: the loss or the gradient was not finite in {skipped} steps in a row;"
            " go on from a checkpoint with --branch_from, and --skip_steps or a lower learning rate"
        )

    def _write_status(self, state: State) -> None:
        self.saver.wait()
        self.ranks.on_main(lambda: write_status(self.run.folder, state, self.saver.published_step))
