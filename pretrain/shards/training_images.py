"""The record of the images that a model was trained on, by which `evaluate` tells which it has seen."""

import logging
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, check_version, reading
from pretrain.common.hub import TRAINING_IMAGES_FILE
from pretrain.shards.resolver import ImageResolver, Keys, matching_keys

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_KEY_MASK = np.uint64(2**48 - 1)  # among 4 million images, under one stranger in a million is taken for seen
_PARTS, _BUCKETS_PER_PART = 32, 2**11


@dataclass(frozen=True)
class TrainingImages:
    """The images that a model was trained on, as the resolver's keys cut to 48 bits: 4 bytes each, no names.

    The keys are sorted. Of the top 16 bits, only the count of the keys with each value is kept.
    """

    counts: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(2**16, np.uint32))
    low_bits: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    is_complete: bool = False
    """False if the model was also trained on unknown images, as imported and older ones were."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (path := folder / TRAINING_IMAGES_FILE).exists():
            return cls()
        try:
            with reading(path), np.load(path) as arrays:
                check_version(path, arrays["format_version"].item(), FORMAT_VERSION)
                record = cls(low_bits=arrays["low_bits"], is_complete=arrays["is_complete"].item())
                record.counts[arrays["buckets"]] = arrays["counts"]
        except InputError:
            raise
        except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path}: is damaged: {error}") from error
        if record.counts.sum() != record.low_bits.size:
            raise InputError(f"{path}: is damaged: its counts do not add up")
        return record

    def save(self, folder: Path) -> None:
        buckets = np.flatnonzero(self.counts).astype(np.uint16)
        with atomic_write(folder / TRAINING_IMAGES_FILE) as temporary, temporary.open("wb") as file:
            np.savez(
                file,
                format_version=FORMAT_VERSION,
                is_complete=self.is_complete,
                buckets=buckets,
                counts=self.counts[buckets],
                low_bits=self.low_bits,
            )

    def with_images(self, resolver: ImageResolver, images: ArrayLike) -> Self:
        """Return this record with these images added. It works in parts, to spare memory."""
        chosen, counts = resolver.mask_of(images), np.zeros_like(self.counts)
        low_bits = np.empty(len(self.low_bits) + sum(len(block.keys) for block in resolver.keys), np.uint32)
        for part in range(_PARTS):
            pieces = [self._keys_in(part)]
            for block in resolver.keys:
                places = np.flatnonzero(_part_of(block.keys) == part)
                pieces.append(block.keys[places[chosen[block.first :][block.rows[places]]]] & _KEY_MASK)
            keys = np.sort(np.concatenate(pieces))
            keys = keys[np.diff(keys, prepend=np.uint64(2**63)) != 0]
            low_bits[counts.sum() :][: len(keys)] = keys
            counts += np.bincount((keys >> 32).view(np.int64), minlength=len(counts)).astype(np.uint32)
        return replace(self, counts=counts, low_bits=low_bits[: counts.sum()])

    def overlap(self, resolver: ImageResolver, images: ArrayLike) -> dict[str, int | None]:
        """Count how many of `images` the model was trained on, and warn if there is any."""
        distinct = np.unique(images)
        keys, owners = resolver.keys_of(distinct)
        is_known = np.zeros((keys := matching_keys(keys)).shape, bool)
        for part in range(_PARTS):
            if len(known := self._keys_in(part)):
                sought = keys[own := _part_of(keys) == part] & _KEY_MASK
                is_known[own] = known.take(known.searchsorted(sought), mode="clip") == sought
        seen, total = len(np.unique(owners[is_known.any(0)])), len(distinct)
        if seen:
            log.warning(
                f"{'' if self.is_complete else 'at least '}{seen:,} of these {total:,} images were among the"
                " model's training images, so the figures may be higher than on new ones"
            )
        is_exact = self.is_complete or seen == total
        metrics = {"images_evaluated": total, "images_seen_in_training": seen if is_exact else None}
        return metrics if is_exact or not seen else metrics | {"images_seen_at_least": seen}

    def _keys_in(self, part: int) -> Keys:
        buckets = np.arange(part * _BUCKETS_PER_PART, (part + 1) * _BUCKETS_PER_PART, dtype=np.uint64)
        high_bits = np.repeat(buckets << 32, self.counts[buckets])
        return high_bits | self.low_bits[self.counts[: buckets[0]].sum() :][: len(high_bits)]


def _part_of(keys: Keys) -> Keys:
    return (keys & _KEY_MASK) // np.uint64(2**48 // _PARTS)
