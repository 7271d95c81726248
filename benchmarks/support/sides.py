"""A model under the real engine, as one side of a comparison: packed, or the padded reference."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import torch

from benchmarks.support import corpus
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.data.transfer import DeviceCopy, PackedBatch
from pretrain.engine.optimizer import build_optimizer
from pretrain.engine.ranks import Ranks
from pretrain.engine.zero.step import StepResult, ZeroEngine
from pretrain.objectives.batches import PretrainingBatch
from pretrain.recipes.schema import PretrainingRecipe
from pretrain.shards.reader import Shards
from tests.padded import PaddedModel, pad, padded_losses

MAX_REGIONS = 36


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Time `work`. On one thread of a CPU, time that other programs took does not count."""
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    wait = torch.get_device_module(device).synchronize
    wait()
    start = clock()
    work()
    wait()
    return clock() - start


class Side:
    """One model of a comparison. All start from the same weights, precision, ZeRO stage and optimizer."""

    def __init__(
        self, recipe: PretrainingRecipe, shards: Shards, ranks: Ranks, *, padded: bool = False
    ) -> None:
        task = corpus.random_task(recipe, shards)
        self.model, self.padded, self.device = task.module, padded, ranks.device
        if padded:
            reference = PaddedModel(self.model)
            optimizer = build_optimizer(reference, recipe.optimizer)
            task = replace(
                task, module=reference, losses=padded_losses, optimizer=optimizer, fixed_shapes=False
            )
        self.engine = ZeroEngine(task, recipe.train, recipe.optimizer.clip_norm, ranks)

    def seconds(self, batch: PretrainingBatch) -> float:
        """Time one optimizer step, with the batch already on the device."""
        micro_batches = self._on_device(batch)
        results = []
        seconds = seconds_of(lambda: results.append(self._step(micro_batches)), self.device)
        if results[0].skipped and not results[0].finding_loss_scale:
            raise RuntimeError("a gradient was not finite, so this step did less work than a real one")
        return seconds

    def peak_bytes(self, batch: PretrainingBatch) -> int:
        """The peak memory of a step, above the weights and the optimizer's state."""
        micro_batches = self._on_device(batch)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self._step(micro_batches)
            return torch.cuda.max_memory_allocated() - before
        with torch.profiler.profile(profile_memory=True) as profile:
            self._step(micro_batches)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    def _on_device(self, batch: PretrainingBatch) -> list[MicroBatch]:
        if self.padded:
            batch = pad(batch, corpus.EXTRACTOR.class_count, self.model.config.max_tokens, 1 + MAX_REGIONS)
        return DeviceCopy(PackedBatch.of([MicroBatch(batch, counted=True)]), self.device).receive()

    def _step(self, micro_batches: list[MicroBatch]) -> StepResult:
        return self.engine.step(micro_batches, self.engine.task.schedule(1))
