"""The count of what was read and of what had to be left out."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from pretrain.common.errors import InputError

log = logging.getLogger(__name__)

MAX_DAMAGED_SHARE = 0.05
# A share says little about a handful of files.
ALWAYS_TOLERATED = 3


@dataclass
class Account:
    max_damaged: float = MAX_DAMAGED_SHARE
    read: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    suffixes: set[str] = field(default_factory=set)
    """Of the source's files, to show when no image or caption is found among them."""

    def skip(self, cause: str, message: object) -> None:
        log.warning("skipped %s", message)
        self.skipped[cause] += 1

    def check_damage(self, source: object, cause: str, total: int) -> None:
        damaged = self.skipped[cause]
        if damaged > (self.max_damaged and max(self.max_damaged * total, ALWAYS_TOLERATED)):
            raise InputError(
                f"{source}: {damaged:,} {cause.replace('_', ' ')} among {total:,} are more than"
                f" {100 * self.max_damaged:g}%; mend them, or allow a larger share with --max_damaged"
            )
