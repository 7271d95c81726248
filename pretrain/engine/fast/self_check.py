"""The test that a fast path must pass before the first step: to be about as exact as the plain path.

Both run a real batch, and are held to one pass in fp32. How much rounding moves a gradient depends on the
loss and on the weights, so no fixed distance between two 16-bit passes could tell it from a fault.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.common.errors import InputError, first_line
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.data.transfer import map_parts
from pretrain.engine.ranks import DTYPES, ParallelConfig, Ranks
from pretrain.engine.task import Batch
from pretrain.engine.totals import COUNT, LOSS, Autocast, ForwardBackward, PassResult

log = logging.getLogger(__name__)

SWITCHES = ("padded_heads", "attention_kernel", "compiled")
"""Boolean attributes by which any part of a model offers a fast path."""

_TIMES_THE_PLAIN_ERROR = 2
# The errors that are always allowed, of a loss and of a parameter's gradient, as shares of their size.
_LEAST_LIMITS = {"fp32": (1e-3, 0.01), "fp16": (0.01, 0.02), "bf16": (0.01, 0.05)}
# Two collectives add in different orders, and a 16-bit sum over hundreds of ranks is coarse.
_EXCHANGE_LIMITS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.25}
_LEAST_PROBE_LIMIT = 1e-3
_FP16_LOSS_SCALE = 256
_FP32_PARTS = 4  # of the batch, so that the pass in fp32 needs less memory than the run does


class Mismatch(Exception):
    """A fast path gave a wrong result."""


class _FailedElsewhere(Exception):
    """The trial has failed on another rank."""


class Reference(NamedTuple):
    """The right result of a pass, and how far from it each loss and each gradient may lie."""

    result: PassResult
    loss_limits: Tensor
    gradient_limits: Tensor


def parts_with(module: nn.Module, switch: str) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(getattr(part, switch, None), bool)]


def set_switch(module: nn.Module, switch: str, value: bool) -> None:
    for part in parts_with(module, switch):
        setattr(part, switch, value)


@contextmanager
def switched(module: nn.Module, value: bool, switches: Iterable[str] = SWITCHES) -> Iterator[None]:
    """Turn fast paths on or off for the duration of the block."""
    before = [(part, name, getattr(part, name)) for name in switches for part in parts_with(module, name)]
    for part, name, _ in before:
        setattr(part, name, value)
    try:
        yield
    finally:
        for part, name, earlier in before:
            setattr(part, name, earlier)


class SelfCheck:
    """Runs a task's pass in the ways that are to be compared, and gives all ranks the same verdict."""

    def __init__(self, one_pass: ForwardBackward, parallel: ParallelConfig, ranks: Ranks) -> None:
        self._pass, self._precision, self._ranks = one_pass, parallel.precision, ranks
        self._task, self._module = one_pass.task, one_pass.task.module
        self._weight_dtype = DTYPES[parallel.precision] if parallel.stage else None
        self._worst = 0.0
        self.passed: dict[str, float] = {}
        """For each trial that has passed, its worst error as a share of the limit."""

    @contextmanager
    def trial(self, key: str, *, required: bool = False) -> Iterator[None]:
        """Add `key` to `passed` if the block raises on no rank. Otherwise every rank warns, and goes on."""
        note_progress()
        self._worst = 0.0
        try:
            yield
            self.agree()
            self.passed[key] = self._worst
        except Exception as error:  # CUDA, Triton and Inductor each have their own
            # The others are at their next `agree`. A compiler's error only wraps the real one.
            own = first_line(getattr(error, "inner_exception", error))
            cause = own if isinstance(error, _FailedElsewhere) else self._first_failure(own)
            if required:
                raise InputError(f"train.{key} is `always`, but failed its self-check: {cause}") from error
            log.warning("train.%s failed its self-check, so the run goes on without it: %s", key, cause)

    def agree(self) -> None:
        """End the trial if it has failed on any rank. This must precede every collective in a trial."""
        note_progress()
        if cause := self._first_failure(None):
            raise _FailedElsewhere(cause)

    @contextmanager
    def comparable(self) -> Iterator[None]:
        """Make passes differ by rounding alone: turn dropout off, and put the smooth SiLU in ReLU's place.

        If rounding flips one ReLU, a gradient that nearly cancels can move by ten times its usual error.
        """
        self._module.eval()
        for part in self._module.modules():
            if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass for one in evaluation mode
                part.train()
        try:
            with patch.object(F, "relu", F.silu):
                yield
        finally:
            self._module.train()

    def on_device(self, batch: Batch) -> Batch:
        """Move a batch to the device. The first takes the model along, as DeepSpeed would convert it."""
        self._module.to(self._ranks.device, self._weight_dtype)
        return map_parts(batch, Tensor, lambda tensor: tensor.to(self._ranks.device))

    def scales(self, batch: Batch) -> Tensor:
        """The losses' factors if `batch` were a whole step. One whose targets the pass decides gets 0."""
        weights, counts = self._task.weights, batch.counts
        scales = [weights.get(name, 0) / counts[name] if counts.get(name) else 0 for name in self._pass.names]
        loss_scale = _FP16_LOSS_SCALE if self._precision == "fp16" else 1
        return loss_scale * torch.tensor(scales, dtype=torch.float32, device=self._ranks.device)

    def result(self, batch: Batch) -> PassResult:
        """Run the model as it is now, on a batch that is on the device."""
        return self._pass(MicroBatch(batch, True), self.scales(batch))

    def reference(self, positions: NDArray[np.int64]) -> Reference:
        """Run the plain path in fp32 for the right result, and in the run's precision for the limits."""
        batch = self.on_device(self._task.batches[positions])
        with self.comparable(), switched(self._module, False):
            plain = self.result(batch)
            exact = plain if self._precision == "fp32" else self._in_fp32(positions, self.scales(batch))
        loss_errors, gradient_errors = _errors(plain, exact)
        # A parameter whose error is small by chance must not hold the fast path to that.
        gradient_errors = gradient_errors.maximum(gradient_errors.median())
        least_for_losses, least_for_gradients = _LEAST_LIMITS[self._precision]
        return Reference(
            exact,
            (_TIMES_THE_PLAIN_ERROR * loss_errors).clamp(min=least_for_losses),
            (_TIMES_THE_PLAIN_ERROR * gradient_errors).clamp(min=least_for_gradients),
        )

    def compare(self, result: PassResult, reference: Reference) -> None:
        """Raise `Mismatch` if a loss or a gradient lies beyond its limit, or is not finite."""
        loss_errors, gradient_errors = _errors(result, reference.result)
        self._check("the loss {}", self._pass.names, loss_errors / reference.loss_limits)
        self._check("the gradient of {}", self._pass.parameters, gradient_errors / reference.gradient_limits)

    def compare_probes(self) -> None:
        """Check the attention kernel by itself, through the method `probe` of each part that offers it."""
        for part in parts_with(self._module, "attention_kernel"):
            results = cast(Any, part).probe(self._ranks.device, DTYPES[self._precision])
            for name, (fast, plain, exact) in results.items():
                limit = (_TIMES_THE_PLAIN_ERROR * _error(plain, exact)).clamp(min=_LEAST_PROBE_LIMIT)
                self._check("{}", [name], _error(fast, exact)[None] / limit)

    def compare_exchanged(self, fast: Tensor, plain: Tensor) -> None:
        limit = _EXCHANGE_LIMITS[self._precision]
        self._check("the gradient {}", ["after the exchange"], _error(fast, plain)[None] / limit)

    def require_finite(self, result: PassResult) -> None:
        if torch.stack([~gradient.isfinite().all() for gradient in result.gradients]).any():
            raise Mismatch("with dropout, a gradient is not finite")

    def _in_fp32(self, positions: NDArray[np.int64], scales: Tensor) -> PassResult:
        """The plain pass with the same weights in fp32, accumulated over parts of the batch."""
        one_pass = ForwardBackward(self._task, Autocast(self._module, self._ranks.device, None))
        group_size = self._task.group_size
        size = group_size * -(-len(positions) // (_FP32_PARTS * group_size))
        cuts = range(size, len(positions), size)
        parts = [self.on_device(self._task.batches[part]) for part in np.split(positions, cuts)]
        with _weights_in_fp32(self._module):
            sums, gradients = one_pass(MicroBatch(parts[0], True), scales)
            gradients = tuple(gradient.clone() for gradient in gradients)  # autograd's may share memory
            for part in parts[1:]:
                further = one_pass(MicroBatch(part, True), scales)
                sums = sums + further.sums
                torch._foreach_add_(gradients, further.gradients)
        return PassResult(sums, gradients)

    def _check(self, subject: str, names: Iterable[str], shares_of_limits: Tensor) -> None:
        shares = shares_of_limits.nan_to_num(math.inf).tolist()
        worst, name = max(zip(shares, names, strict=True))
        if worst > 1:
            raise Mismatch(f"{subject.format(name)} is wrong, by {worst:.3g} times the limit")
        self._worst = max(self._worst, worst)

    def _first_failure(self, own: str | None) -> str | None:
        """Gather the ranks' causes, since only the main rank's log is shown."""
        for rank, cause in enumerate(self._ranks.gather(own)):
            if cause:
                return f"on rank {rank}, {cause}" if self._ranks.count > 1 else cause
        return None


@contextmanager
def _weights_in_fp32(module: nn.Module) -> Iterator[None]:
    """Hold the weights in fp32 for a block. Afterwards each lies in its own memory again, flat or not."""
    weights = [each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()]
    before = [weight.data for weight in weights]
    try:
        for weight in weights:
            weight.data = weight.data.float()
        yield
    finally:
        for weight, data in zip(weights, before, strict=True):
            weight.data = data


def _error(value: Tensor, right: Tensor) -> Tensor:
    return (value.float() - right).norm() / right.float().norm()


def _errors(result: PassResult, right: PassResult) -> tuple[Tensor, Tensor]:
    """The error of each loss and of each parameter's gradient, as a share of its size."""
    losses = right.sums[:, LOSS]
    # Where the pass itself picks a loss's targets, rounding may pick others.
    same_targets = result.sums[:, COUNT] == right.sums[:, COUNT]
    loss_errors = (result.sums[:, LOSS] - losses).abs() * same_targets / (losses.abs() + 1)
    pairs = zip(result.gradients, right.gradients, strict=True)
    distances = torch.stack([(ours.float() - theirs).norm() for ours, theirs in pairs])
    sizes = torch.stack([gradient.float().norm() for gradient in right.gradients])
    # A gradient that all but cancels out consists of rounding errors, in any path.
    return loss_errors, distances / (sizes + 0.1 * sizes.square().mean().sqrt())
