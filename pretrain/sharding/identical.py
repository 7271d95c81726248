"""Finding byte-identical images among finished shards, from their indexes alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pretrain.shards.format import IdenticalImages, Shard, index_path

_GROUPS_LISTED, _EXAMPLES_LISTED = 10, 5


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
