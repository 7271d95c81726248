"""The photographs that best match a sentence. The model reads both at once, so each takes a pass."""

import heapq
import logging
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch

from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.errors import InputError
from pretrain.inference.images import Images, readable_regions
from pretrain.inference.worklist import with_progress
from pretrain.model.pairs import match_odds, measure_batches
from pretrain.model.prompts import checked_text
from pretrain.model.stored import StoredModel

log = logging.getLogger(__name__)


class Hit(NamedTuple):
    name: str
    match: float


def search(
    model: StoredModel, sentence: str, images: Images, ranks: Ranks, *, top: int, batch_size: int
) -> list[Hit]:
    """The best first, on every rank. The ranks share the images."""
    sentence, total, read = checked_text(sentence, "sentence"), images.image_count, 0
    own = range(total * ranks.rank // ranks.count, total * (ranks.rank + 1) // ranks.count)

    def scored() -> Iterator[tuple[float, int]]:
        nonlocal read
        found = with_progress(zip(own, readable_regions(images, own), strict=True), len(own), ranks)
        pairs = ((image, sentence, regions) for image, regions in found if regions)
        for numbers, odds in measure_batches(model.to(ranks.device), match_odds, pairs, batch_size):
            read += len(numbers)
            yield from zip((-odds).tolist(), numbers, strict=True)

    with fast_inference(ranks.device):
        best = sorted(chain(*ranks.gather(heapq.nsmallest(top, scored()))))[:top]
    if not best:
        raise InputError(f"{images}: holds no photograph that can be read")
    if unreadable := total - sum(ranks.gather(read)):
        log.warning(f"{unreadable:,} of the {total:,} photographs cannot be read, and are left out")
    wanted = {image for _, image in best}
    names = {
        image: record.file or record.id for image, record in enumerate(images.records()) if image in wanted
    }
    return [Hit(names[image], torch.tensor(-against).sigmoid().item()) for against, image in best]
