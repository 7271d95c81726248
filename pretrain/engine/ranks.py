"""This process among the ranks of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from pretrain.common.devices import own_device
from pretrain.common.errors import CommandError

T = TypeVar("T")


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
