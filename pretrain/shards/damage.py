"""What a run does about an image that fails its checksum: it stops, or skips it if the recipe allows."""

import logging
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.files import visible_entries
from pretrain.common.rng import Stream, below
from pretrain.shards.order import Indices

log = logging.getLogger(__name__)

Sample = TypeVar("Sample")

DAMAGED_FOLDER = "damaged"
DAMAGE_TALLY = "replaced_samples"

# Near enough to lie in shards that are open anyway, and far enough to be seldom in the same batch.
_STAND_IN_REACH = 2**15
_STAND_IN_ATTEMPTS = 100


class Damage(NamedTuple):
    key: str
    """The same for all damage to one image, wherever its shard is kept."""
    message: str


def bad_checksum(tar: object, image_id: str, tar_header: bytes, offset: int) -> str:
    """`tar_header` is that of a member of the sample, as the only place that has its webdataset key."""
    key = tar_header[: tarfile.LENGTH_NAME].partition(b".")[0].strip(b"\0").decode("ascii", "replace")
    return f"{tar}: image {image_id} is damaged: bad checksum at byte {offset}, under the key {key!r}"


@dataclass
class SkipAllowance:
    """A file per skipped image in `folder` makes one count for all ranks, workers and attempts of a run."""

    limit: int
    folder: Path
    _skipped: set[str] = field(default_factory=set)

    def spend(self, damage: Damage) -> None:
        if damage.key in self._skipped:
            return
        # A dry run must not be the first to write there, or the real one would find the folder taken.
        if visible_entries(self.folder.parent):
            self.folder.mkdir(exist_ok=True)
            (self.folder / f"{damage.key}.txt").write_text(f"{damage.message}\n", encoding="utf-8")
        count = len({damage.key, *self._skipped, *(path.stem for path in self.folder.glob("*.txt"))})
        if count > self.limit:
            raise InputError(
                f"{damage.message}; that makes {count} damaged images, listed in {self.folder},"
                f" and data.max_damaged_images is {self.limit}"
            )
        self._skipped.add(damage.key)
        log.error("skipping %s", damage.message)  # the level at which every rank is heard


def with_stand_ins(
    read: Callable[[Indices], Sequence[Sample | None]], positions: Indices, seed: int
) -> tuple[list[Sample], int]:
    """The sample at each position, and how many of them are replacements.

    `read` gives None for a damaged sample. One from a little further along the stream takes its place, so
    every other position keeps its sample, and the stream stays a function of the seed and the position.
    """
    samples = list(read(positions))
    damaged = pending = [place for place, sample in enumerate(samples) if sample is None]
    for attempt in range(_STAND_IN_ATTEMPTS):
        if not pending:
            return [sample for sample in samples if sample is not None], len(damaged)
        own = positions[np.array(pending)]
        others = own + 1 + below(_STAND_IN_REACH, seed, Stream.STAND_IN, own, attempt)
        for place, sample in zip(pending, read(others), strict=True):
            samples[place] = sample
        pending = [place for place in pending if samples[place] is None]
    raise InputError(
        "the shards hold hardly an image that is not damaged; see `vil-pretrain inspect --verify`"
    )
