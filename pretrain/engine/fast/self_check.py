"""The test that a fast path must pass before the first step: on a real batch, the plain path's result."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pretrain.common.errors import first_line
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.config import Precision
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.data.transfer import map_parts
from pretrain.engine.fast.passes import Pass, PassResult
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Batch
from pretrain.engine.totals import COUNT, LOSS

log = logging.getLogger(__name__)

SWITCHES = ("padded_heads", "attention_kernel")
"""Boolean attributes by which any part of a model offers a fast path. They start as False.

Such a part may also have a method `probe(device, dtype)`: named results of that path on inputs of its own.
"""

# Of a loss or a probe, and of a parameter's gradient, as a share of its size. In 16 bits another order of
# summation flips a few ReLUs, which moves a gradient most. The circle loss magnifies rounding 32 times.
_TOLERANCES = {"fp32": (1e-3, 1e-2), "fp16": (2e-2, 0.1), "bf16": (0.1, 0.25)}
_FP16_LOSS_SCALE = 256


class Mismatch(Exception):
    """A fast path gave another result than the plain one."""


class _FailedElsewhere(Exception):
    pass


def parts_with(module: nn.Module, switch: str) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(getattr(part, switch, None), bool)]


@contextmanager
def switched(module: nn.Module, values: Mapping[str, bool]) -> Iterator[None]:
    before = [(part, name, getattr(part, name)) for name in values for part in parts_with(module, name)]
    for part, name, _ in before:
        setattr(part, name, values[name])
    try:
        yield
    finally:
        for part, name, value in before:
            setattr(part, name, value)


class SelfCheck:
    """Runs a task's pass in the ways that are to be compared, and keeps the ranks' verdicts the same."""

    def __init__(self, one_pass: Pass, precision: Precision, ranks: Ranks) -> None:
        self._pass, self._precision, self._ranks = one_pass, precision, ranks
        self._module = one_pass.task.module
        self.passed: set[str] = set()

    @contextmanager
    def trial(self, key: str) -> Iterator[None]:
        """Adds `key` to `passed` if the block raises on no rank. Otherwise every rank warns, and goes on."""
        note_progress()
        try:
            yield
            self.agree()
            self.passed.add(key)
        except Exception as error:  # CUDA, Triton and Inductor each have their own
            if not isinstance(error, _FailedElsewhere):
                self._ranks.any(True)  # the others are at their next `agree`
            cause = first_line(error)
            log.warning("train.%s failed its self-check, so the run goes on without it: %s", key, cause)

    def agree(self) -> None:
        """Ends the trial if it has failed on any rank. It must precede every collective in a trial."""
        note_progress()
        if self._ranks.any(False):
            raise _FailedElsewhere("it failed on another rank")

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """And uncompiled, or every layer would be compiled once more just for this."""
        self._module.eval()
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._module.train()

    def on_device(self, batch: Batch) -> Batch:
        return map_parts(batch, Tensor, lambda tensor: tensor.to(self._ranks.device))

    def scales(self, batch: Batch) -> Tensor:
        """As if `batch` were a whole step. A loss whose targets the pass itself decides is left out."""
        weights, counts = self._pass.task.weights, batch.counts
        scales = [weights.get(name, 0) / counts[name] if counts.get(name) else 0 for name in self._pass.names]
        loss_scale = _FP16_LOSS_SCALE if self._precision == "fp16" else 1
        return loss_scale * torch.tensor(scales, dtype=torch.float32, device=self._ranks.device)

    def result(self, batch: Batch) -> PassResult:
        """Of the model as it is now. `batch` is on the device, here and below."""
        return self._pass(MicroBatch(batch, True), self.scales(batch))

    def plain_result(self, batch: Batch) -> PassResult:
        with self.without_dropout(), switched(self._module, dict.fromkeys(SWITCHES, False)):
            return self.result(batch)

    def compare(self, fast: PassResult, plain: PassResult) -> None:
        """Raises `Mismatch`, also for a value that is not finite."""
        loss_tolerance, gradient_tolerance = _TOLERANCES[self._precision]
        losses = plain.sums[:, LOSS]
        # Where the pass itself picks a loss's targets, rounding may pick others.
        errors = (fast.sums[:, LOSS] - losses).abs() * (fast.sums[:, COUNT] == plain.sums[:, COUNT])
        _check("the loss {}", self._pass.names, errors, loss_tolerance * (losses.abs() + 1))
        pairs = zip(fast.gradients, plain.gradients, strict=True)
        errors = torch.stack([(ours.float() - theirs).norm() for ours, theirs in pairs])
        sizes = torch.stack([gradient.float().norm() for gradient in plain.gradients])
        # A gradient that all but cancels out consists of rounding errors, in either path.
        floor = 0.1 * sizes.square().mean().sqrt()
        _check("the gradient of {}", self._pass.parameters, errors, gradient_tolerance * (sizes + floor))

    def compare_probes(self, switch: str, dtype: torch.dtype) -> None:
        for part in parts_with(self._module, switch):
            if not (probe := getattr(part, "probe", None)):
                continue
            with self.without_dropout():
                plain = probe(self._ranks.device, dtype)
                with switched(part, {switch: True}):
                    fast = probe(self._ranks.device, dtype)
            errors = [
                (fast[name].float() - plain[name]).norm() / plain[name].float().norm() for name in plain
            ]
            _check("{}", plain, torch.stack(errors), _TOLERANCES[self._precision][0])

    def require_finite(self, result: PassResult) -> None:
        if torch.stack([~gradient.isfinite().all() for gradient in result.gradients]).any():
            raise Mismatch("with dropout, a gradient is not finite")

    def compare_exchanged(self, fast: Tensor, plain: Tensor) -> None:
        limit = _TOLERANCES[self._precision][1] * plain.float().norm()
        _check("the gradient {}", ["after the exchange"], (fast.float() - plain).norm()[None], limit)


def _check(subject: str, names: Iterable[str], errors: Tensor, limits: Tensor | float) -> None:
    for name, differs in zip(names, (~(errors <= limits)).tolist(), strict=True):
        if differs:
            raise Mismatch(f"{subject.format(name)} is not that of the plain path")
