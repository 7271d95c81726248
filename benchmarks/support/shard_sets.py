"""Shard sets from samples in memory, for benchmarks and tests."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import sgparse
from pretrain.common.files import locked, write_json
from pretrain.corpora.records import Record
from pretrain.regions.types import ExtractorInfo, Regions, Vector
from pretrain.shards.format import MANIFEST_FILE, Manifest, Shard, version_for
from pretrain.shards.writer import (
    COUNTED,
    IMAGES_PER_SHARD,
    StoredGraph,
    StoredSample,
    check_empty,
    shard_name,
    write_shard,
)


class Sample(NamedTuple):
    record: Record
    regions: Regions
    graphs: list[sgparse.Graph]
    caption_vectors: Vector | None = None

    def stored(self) -> StoredSample:
        graphs = list(map(StoredGraph.of, self.graphs))
        if self.caption_vectors is not None:
            graphs = list(map(StoredGraph.with_vector, graphs, self.caption_vectors))
        return StoredSample(self.record, self.regions, graphs, self.record.digest)


def write_shards(
    folder: Path,
    samples: Iterable[Sample],
    *,
    corpus: str,
    extractor: ExtractorInfo,
    skipped: Mapping[str, int],
    images_per_shard: int = IMAGES_PER_SHARD,
) -> Manifest:
    """A whole shard set from samples at hand, in their order. Users' files go through `ShardingJob`."""
    with locked(folder):
        check_empty(folder)
        counts = Counter(dict.fromkeys(COUNTED, 0))
        shards: list[Shard] = []
        remaining = (Sample(*sample).stored() for sample in samples)
        for first in remaining:
            members = chain([first], islice(remaining, images_per_shard - 1))
            shards.append(write_shard(folder, shard_name(len(shards)), members, counts["images"], counts))
        manifest = Manifest(
            version_for(extractor),
            corpus,
            extractor,
            sgparse.PARSER_VERSION,
            dict(counts),
            dict(skipped),
            shards,
        )
        write_json(folder / MANIFEST_FILE, asdict(manifest))
    return manifest
