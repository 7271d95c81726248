"""Byte-identical images, such as a dead link's placeholder: dropping them, and finding them in shards."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from pretrain.common.errors import InputError
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import ExtractedRegions, Item, Source, digest_of
from pretrain.shards.format import IdenticalImages, Shard, index_path
from sgparse.workers import Workers

_GROUPS_LISTED, _EXAMPLES_LISTED = 10, 5
_ITEMS_AT_ONCE, _ITEMS_PER_BATCH = 2**14, 256


def drop_identical(plan: Plan, source: Source, limit: int, workers: Workers) -> int:
    """Leave out every picture that more than `limit` images share, and count those images."""
    before, remaining = len(plan), (pair for pair in plan.linked_items() if not pair[1].digest)
    while some := dict(islice(remaining, _ITEMS_AT_ONCE)):
        items = list(some.values())
        if source.holds_photographs and items[0].file:
            digests = workers.map(_digests, items, _ITEMS_PER_BATCH)
        else:  # nothing is extracted here: these regions are only read
            digests = (
                each.digest if isinstance(each, ExtractedRegions) else 0
                for each in source.regions(items, workers)
            )
        for number, digest in zip(some, digests, strict=True):
            plan.set_digest(number, digest)
    plan.unlink_identical(limit)
    if not len(plan):
        raise InputError(f"{source}: --max_identical {limit} leaves none of its {before:,} images")
    return before - len(plan)


def _digests(items: Sequence[Item]) -> list[int]:
    digests = [0] * len(items)
    for number, item in enumerate(items):
        with suppress(InputError):  # it is named and counted when its shard is written
            digests[number] = digest_of(item.content())
    return digests


def find_identical(folder: Path, shards: Sequence[Shard]) -> tuple[int, list[IdenticalImages]]:
    """How many images have the bytes of another, and the largest groups of them."""

    def column(shard: Shard, name: str) -> np.ndarray:
        with np.load(index_path(folder, shard.name)) as index:
            return index[name]

    digests = [column(shard, "digests") for shard in shards]
    values, counts = np.unique(np.concatenate(digests), return_counts=True)
    values, counts = values[counts > 1], counts[counts > 1]
    groups = []
    for group in np.argsort(-counts, kind="stable")[:_GROUPS_LISTED]:
        examples: list[str] = []
        for shard, own in zip(shards, digests, strict=True):
            if len(examples) < _EXAMPLES_LISTED and values[group] in own:
                files, ids = (column(shard, name)[own == values[group]] for name in ("files", "ids"))
                examples += np.where(files == "", ids, files).tolist()
        groups.append(IdenticalImages(int(counts[group]), examples[:_EXAMPLES_LISTED]))
    return int(counts.sum()), groups
