"""Epochs in a stream of steps, and the tallies that are summed over each."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Epochs:
    """A step belongs to the epoch of its first sample. Both count from 1."""

    samples: int
    batch_size: int

    def of(self, step: int) -> int:
        return 1 + (step - 1) * self.batch_size // self.samples

    def ends_at(self, step: int) -> bool:
        return self.of(step + 1) > self.of(step)


class EpochTallies:
    def __init__(self, names: Sequence[str], epochs: Epochs, metrics_file: Path) -> None:
        """`metrics_file` holds the steps taken so far, so an epoch's sums outlast a resume."""
        self._names, self._epochs = names, epochs
        self._sums: Counter[str] = Counter()
        if names:
            with metrics_file.open(encoding="utf-8") as file:
                for line in file:
                    self._count(json.loads(line))

    def add(self, record: dict[str, Any]) -> None:
        """Count a step. The record of an epoch's last step gains `epoch_NAME` for each tally."""
        if sums := self._count(record):
            record |= {f"epoch_{name}": total for name, total in sums.items()}
            shown = ", ".join(f"{name.replace('_', ' ')} {total:,}" for name, total in sums.items())
            log.info("epoch %d  %s", self._epochs.of(record["step"]), shown)

    def _count(self, record: dict[str, Any]) -> Counter[str] | None:
        self._sums.update({name: record.get(name, 0) for name in self._names})
        if not self._epochs.ends_at(record["step"]):
            return None
        sums, self._sums = self._sums, Counter()
        return sums
