"""How a recipe is laid out on the ranks at hand."""

import math
from dataclasses import dataclass
from typing import Self

from pretrain.common.environment import Launch
from pretrain.engine.config import Precision, TrainConfig

MOST_DEFAULT_WORKERS = 12


def accumulation_steps(batch_size: int, micro_batch_size: int, rank_count: int) -> int:
    return math.ceil(batch_size / (micro_batch_size * rank_count))


def worker_count(wanted: int | None, on_gpu: bool) -> int:
    if wanted is not None:
        return wanted
    spare_cores = Launch.from_environment().cores() - 1
    return min(max(1, spare_cores), MOST_DEFAULT_WORKERS) if on_gpu else 0


@dataclass(frozen=True)
class ParallelConfig:
    stage: int
    precision: Precision
    accumulation: int
    offload: bool
    overlap: bool
    """Gradients are exchanged while the backward pass goes on."""

    @classmethod
    def of(cls, config: TrainConfig, rank_count: int, on_gpu: bool, best_precision: Precision) -> Self:
        nothing_to_gain = rank_count == 1 and not on_gpu and not config.offload_optimizer
        stage = (0 if nothing_to_gain else 1) if config.zero_stage == "auto" else config.zero_stage
        accumulation = accumulation_steps(config.batch_size, config.micro_batch_size, rank_count)
        return cls(
            stage=stage,
            precision=best_precision if config.precision == "auto" else config.precision,
            accumulation=accumulation,
            offload=config.offload_optimizer,
            # Stage 1 would then never exchange a gradient that only the earlier micro-batches had.
            overlap=rank_count > 1 and not (stage == 1 and accumulation > 1),
        )
