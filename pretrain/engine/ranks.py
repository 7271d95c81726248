"""The ranks of a run, and how a recipe's batches, precision and ZeRO stage are laid out on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from pretrain.common.devices import has_bf16, own_device
from pretrain.common.environment import Launch
from pretrain.common.errors import CommandError
from pretrain.engine.config import Precision, TrainConfig

T = TypeVar("T")

MOST_DEFAULT_WORKERS = 12
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Ranks:
    """The processes of a job: which of them this is, its device, and the collectives between them."""

    rank: int
    count: int
    device: torch.device

    @classmethod
    def alone(cls) -> Self:
        return cls(0, 1, own_device())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def progress_bar(self, total: int, unit: str, **settings: Any) -> tqdm:
        """Make a progress bar that shows on the main rank alone, and only on a terminal."""
        return tqdm(total=total, unit=unit, disable=None if self.is_main else True, **settings)

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.sum(torch.tensor(float(flag), device=self.device))) if self.count > 1 else flag

    def gather(self, value: T) -> list[T]:
        """Collect every rank's `value`, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on one rank while the others wait. All get its result, or its error."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = action()
            except (CommandError, OSError) as error:
                outcome[0] = error
        if self.count > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def probe_precision(device: torch.device) -> Precision:
    """The fastest precision that this processor really has."""
    if has_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def micro_batch_sizes(samples: int, micro_batch_size: int, rank_count: int, group_size: int = 1) -> list[int]:
    """Cut a step's samples into micro-batches, as evenly as whole groups allow. The largest comes first.

    The ranks take them in turn. All take equally many, so the last ones may be empty.
    """
    groups = math.ceil(samples / group_size)
    count = rank_count * math.ceil(groups / (micro_batch_size // group_size * rank_count))
    each, extra = divmod(groups, count)
    ends = [min(samples, group_size * (each * number + min(number, extra))) for number in range(count + 1)]
    return [end - start for start, end in pairwise(ends)]


def worker_count(wanted: int | None, on_gpu: bool) -> int:
    if wanted is not None:
        return wanted
    spare_cores = Launch.from_environment().cores() - 1
    return min(max(1, spare_cores), MOST_DEFAULT_WORKERS) if on_gpu else 0


@dataclass(frozen=True)
class ParallelConfig:
    """The ZeRO stage, the precision and the micro-batches that a recipe comes to on some ranks."""

    stage: int
    precision: Precision
    accumulation: int
    micro_batches: Sequence[int]
    """The sizes of those of a step, on all ranks."""
    offload: bool
    overlap: bool
    """Gradients are exchanged while the backward pass goes on."""

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        rank_count: int,
        on_gpu: bool,
        best_precision: Precision,
        group_size: int = 1,
    ) -> Self:
        nothing_to_gain = rank_count == 1 and not on_gpu and not config.offload_optimizer
        stage = (0 if nothing_to_gain else 1) if config.zero_stage == "auto" else config.zero_stage
        micro_batches = micro_batch_sizes(config.batch_size, config.micro_batch_size, rank_count, group_size)
        accumulation = len(micro_batches) // rank_count
        return cls(
            stage=stage,
            precision=best_precision if config.precision == "auto" else config.precision,
            accumulation=accumulation,
            micro_batches=micro_batches,
            offload=config.offload_optimizer,
            # Stage 1 would then never exchange a gradient that only the earlier micro-batches had.
            overlap=rank_count > 1 and not (stage == 1 and accumulation > 1),
        )
