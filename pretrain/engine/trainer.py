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
from pretrain.engine.metrics.logger import Epochs, MetricsLogger
from pretrain.engine.run.checkpoints import after_validation, out_of_patience
from pretrain.engine.run.folder import Run
from pretrain.engine.run.status import STOP_FILE, State, write_status
from pretrain.engine.zero.step import StepResult, ZeroEngine

log = logging.getLogger(__name__)


class Trainer:
    """Takes a run's steps, and validates, logs, saves and stops between them. Every rank runs one.

    On a GPU the host stays one step ahead: it launches a step, and only then reads the outcome of the one
    before. It waits for the latest step only to validate, to save or to end.
    """

    def __init__(
        self,
        run: Run,
        engine: ZeroEngine,
        saver: CheckpointSaver,
        metrics: MetricsLogger,
        stop_check: StopCheck,
    ) -> None:
        self.engine, self.saver, self.metrics, self.stop_check = engine, saver, metrics, stop_check
        self.folder, self.config, self.progress = run.folder, run.recipe.train, replace(run.progress)
        self.task, self.ranks = engine.task, engine.ranks
        self.epochs = Epochs(len(self.task.batches), self.config.batch_size)
        self.last_step = self.config.last_step(self.epochs.samples)
        self.progress.attention_kernel = engine.fast.kernel_was_faster
        self._in_flight: deque[tuple[int, StepResult]] = deque()
        """The steps that were launched, and whose outcome has not been read."""

    def train(self, after_step: Callable[[], None]) -> None:
        """Train to the run's end, and save its last step. Raises `Stopped` if asked to stop before that."""
        progress, config = self.progress, self.config
        with closing(self._prefetcher()) as steps:
            for micro_batches in steps:
                count_votes = self.stop_check.vote(
                    saves=self.saver.wants_to_save(), fails=bool(steps.failure)
                )
                self._launch_step(micro_batches)
                decision = count_votes()
                after_step()
                self.metrics.write()
                self._read_outcomes(wait=progress.step == self.last_step)
                validation = self._validate_if_due()

                ends = progress.step == self.last_step or out_of_patience(progress.best, config.patience)
                saves = ends or decision.saves or self.saver.is_due(progress)
                if saves or validation:
                    self._read_outcomes()
                    self.metrics.flush(validation, durably=saves)
                elif progress.step % config.log_every == 0 and not self._in_flight:
                    self.metrics.reduce()
                if saves:
                    self.saver.save(progress)
                if ends:
                    break
                if decision.fails:
                    self._raise_read_error(steps.failure)
                if decision.stop:
                    self._stop(decision.stop)
        self.saver.wait()
        if best := progress.best:
            log.info(f"the best validation {self.task.maximised} was {best.value:.4f}, at step {best.step}")

    def _prefetcher(self) -> Prefetcher:
        config, start = self.config, self.progress.position
        samples = range(start, start + (self.last_step - self.progress.step) * config.batch_size)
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

    def _read_outcomes(self, *, wait: bool = True) -> None:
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
            if step == self.last_step and not progress.updates:
                self._raise_diverged(step, step)
            if step < progress.step and step % self.config.log_every == 0:  # the loop logs the latest step
                self.metrics.reduce()

    def _validate_if_due(self) -> dict[str, float] | None:
        step, every = self.progress.step, self.config.validate_every
        due = step % every == 0 if every else self.epochs.ends_at(step)
        if not self.task.validate or not (due or step == self.last_step):
            return None
        self._read_outcomes()
        self.engine.model.eval()
        try:
            values = self.task.validate(self.engine.model, self.ranks)
        except CommandError as error:  # on every rank, so the steps before it can still be saved
            self.metrics.flush(durably=True)
            self.saver.save(self.progress)
            self.saver.wait()
            raise type(error)(f"{error}; that was in validation, and step {step} is saved") from error
        self.engine.model.train()
        if self.task.maximised:
            self.progress.best = after_validation(self.progress.best, step, values[self.task.maximised])
        return values

    def _stop(self, stop: Stop) -> NoReturn:
        self._write_status(stop.state)
        if stop.state == "stopped":
            self.ranks.on_main(lambda: (self.folder / STOP_FILE).unlink(missing_ok=True))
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
        self.ranks.on_main(lambda: write_status(self.folder, state, self.saver.published_step))
