"""Under torchrun or deepspeed, each process writes a part of the shards. They need never talk."""

import os
from typing import NamedTuple, Self

from pretrain.sharding.workspace import Part


class Launch(NamedTuple):
    rank: int = 0
    processes: int = 1
    on_this_machine: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        # Some clusters set RANK and WORLD_SIZE for every job, but only a launcher sets LOCAL_RANK.
        if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
            return cls()
        local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(local))

    def share_of(self, part: Part) -> Part:
        return Part((part.number - 1) * self.processes + self.rank + 1, part.total * self.processes)
