"""How a recipe is laid out on the ranks at hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch

from pretrain.common.devices import has_bf16
from pretrain.common.environment import Launch
from pretrain.engine.config import Precision, TrainConfig

MOST_DEFAULT_WORKERS = 12
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
