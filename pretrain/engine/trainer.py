"""The steps of a run, and what falls due between them."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch

from pretrain.common.errors import CommandError
from pretrain.common.rng import Stream, hash_keys
from pretrain.engine.checkpointing import Saver
from pretrain.engine.cluster.stopping import Stop, StopCheck, Stopped
from pretrain.engine.data.loader import MicroBatch, Prefetcher, load_steps
from pretrain.engine.metrics.epochs import Epochs
from pretrain.engine.metrics.recorder import Metrics
from pretrain.engine.run.checkpoints import after_validation, out_of_patience
from pretrain.engine.run.folder import Run
from pretrain.engine.run.status import STOP_FILE, State, write_status
from pretrain.engine.zero.step import StepResult, ZeroEngine

log = logging.getLogger(__name__)


class Trainer:
    """The training loop: it takes a run's steps, and validates, logs, saves and stops between them."""

    def __init__(self, run: Run, engine: ZeroEngine, saver: Saver, metrics: Metrics, poll: StopCheck) -> None:
        self.engine, self.saver, self.metrics, self.poll = engine, saver, metrics, poll
        self.folder, self.config, self.progress = run.folder, run.recipe.train, replace(run.progress)
        self.task, self.ranks = engine.task, engine.ranks
        self.epochs = Epochs(len(self.task.batches), self.config.batch_size)
        self.last_step = self.config.last_step(self.epochs.samples)
        self.progress.attention_kernel = engine.fast.kernel_was_faster
        self._unsettled: deque[tuple[int, StepResult]] = deque()

    def run(self, after_step: Callable[[], None]) -> None:
        """Returns at the run's end, with its last step saved. Raises `Stopped` if asked to stop before."""
        progress, config = self.progress, self.config
        with closing(self._feed()) as feed:
            for micro_batches in feed:
                count_votes = self.poll.vote(saves=self.saver.wishes_to_save(), fails=bool(feed.failure))
                self._step(micro_batches)
                decision = count_votes()
                after_step()
                self._settle(may_lag=progress.step < self.last_step)
                validation = self._validate_if_due()

                ends = progress.step == self.last_step or out_of_patience(progress.best, config.patience)
                saves = ends or decision.saves or self.saver.is_due(progress)
                if saves or validation or progress.step % config.log_every == 0:
                    self._settle()
                    self.metrics.flush(validation, durably=saves)
                if saves:
                    self.saver.save(progress)
                if ends:
                    break
                if decision.fails:
                    self._fail(feed.failure)
                if decision.stop:
                    self._stop(decision.stop)
        self.saver.wait()
        if best := progress.best:
            log.info(
                "the best validation %s was %.4f, at step %d", self.task.maximised, best.value, best.step
            )

    def _feed(self) -> Prefetcher:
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
        return Prefetcher(steps, on_wait=self.metrics.health.add_wait)

    def _step(self, micro_batches: list[MicroBatch]) -> None:
        progress, config = self.progress, self.config
        progress.step += 1
        progress.position += config.batch_size
        seed = hash_keys(config.seed, Stream.DROPOUT, progress.step, self.ranks.rank).item()
        # Not torch.manual_seed, which formats the call stack for each kind of device that is not there.
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        result = self.engine.step(micro_batches, self.task.schedule(progress.step))
        self._unsettled.append((progress.step, result))

    def _settle(self, *, may_lag: bool = False) -> None:
        """Count the steps taken as updates or as skipped.

        With `may_lag`, not the one that the device is still at. The one before ended before the vote, so the
        host learns its outcome without a further wait, and stays a step ahead.
        """
        progress = self.progress
        left = 1 if may_lag and self._unsettled[-1][1].is_late else 0
        while len(self._unsettled) > left:
            step, result = self._unsettled.popleft()
            self.metrics.add(step, result)
            if not result.skipped:
                progress.updates, progress.skipped_in_a_row = progress.updates + 1, 0
            elif not result.finding_loss_scale or self.ranks.any(not result.has_finite_loss):
                progress.skipped_in_a_row += 1
            if progress.skipped_in_a_row >= self.config.max_skipped_steps:
                self._give_up(step, progress.skipped_in_a_row)
            if step == self.last_step and not progress.updates:
                self._give_up(step, step)

    def _validate_if_due(self) -> dict[str, float] | None:
        step, every = self.progress.step, self.config.validate_every
        due = step % every == 0 if every else self.epochs.ends_at(step)
        if not self.task.validate or not (due or step == self.last_step):
            return None
        self._settle()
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

    def _stop(self, stop: Stop) -> None:
        self._record(stop.state)
        if stop.state == "stopped":
            self.ranks.on_main(lambda: (self.folder / STOP_FILE).unlink(missing_ok=True))
        raise Stopped(stop, self.progress.step)

    def _fail(self, own_failure: CommandError | None) -> None:
        self.saver.wait()
        raise next(filter(None, self.ranks.gather(own_failure)))

    def _give_up(self, step: int, skipped: int) -> None:
        self.metrics.flush()
        self._record("diverged")
        raise CommandError(
            f"step {step}: the loss or the gradient was not finite in {skipped} steps in a row;"
            " go on from a checkpoint with --branch_from, and --skip_steps or a lower learning rate"
        )

    def _record(self, state: State) -> None:
        self.saver.wait()
        self.ranks.on_main(lambda: write_status(self.folder, state, self.saver.published_step))
