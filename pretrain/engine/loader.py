"""Each rank's share of each step's samples, built ahead by workers."""

import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from pretrain.engine.ranks import Ranks
from pretrain.engine.task import BatchSource
from pretrain.errors import InputError

_DEFAULT_GPU_WORKERS = 4


class MicroBatch(NamedTuple):
    batch: Any
    counted: bool
    """False for a stand-in where a rank's share is empty: ZeRO needs equally many passes on every rank."""


def accumulation_steps(batch_size: int, micro_batch_size: int, rank_count: int) -> int:
    return math.ceil(batch_size / (micro_batch_size * rank_count))


@dataclass
class _Steps(Dataset[list[MicroBatch] | InputError]):
    source: BatchSource
    samples: range
    batch_size: int
    accumulation: int
    ranks: Ranks

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def __getitem__(self, step: int) -> list[MicroBatch] | InputError:
        positions = np.array(self.samples[step * self.batch_size : (step + 1) * self.batch_size])
        shares = np.array_split(positions, self.accumulation * self.ranks.count)
        try:
            return [
                MicroBatch(self.source[share if len(share) else positions[:1]], counted=len(share) > 0)
                for share in shares[self.ranks.rank :: self.ranks.count]
            ]
        except InputError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def _unchanged(item: Any) -> Any:
    return item


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, tuple):
        return type(value)(*(to_device(part, device) for part in value))
    return value


def load_steps(
    source: BatchSource,
    samples: range,
    batch_size: int,
    micro_batch_size: int,
    ranks: Ranks,
    workers: int | None = None,
) -> Iterator[list[MicroBatch]]:
    """Cut `samples` into global batches, and yield this rank's part of each, on its device."""
    on_gpu = ranks.device.type == "cuda"
    if workers is None:
        workers = min(_DEFAULT_GPU_WORKERS, os.cpu_count() or 1) if on_gpu else 0
    if workers:
        # Each tensor from a worker holds a descriptor, and a step with accumulation has hundreds.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    steps = _Steps(
        source, samples, batch_size, accumulation_steps(batch_size, micro_batch_size, ranks.count), ranks
    )
    for step in DataLoader(
        steps, batch_size=None, collate_fn=_unchanged, num_workers=workers, pin_memory=on_gpu
    ):
        if isinstance(step, InputError):
            raise step
        yield [to_device(micro_batch, ranks.device) for micro_batch in step]
