"""Pairs of a text and an image's regions in batches: for a user's own loop, and for inference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pretrain.common.errors import InputError
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.model.arguments import WrongType, checked_text, is_list, listed
from pretrain.model.lazy_extractor import checked_image
from pretrain.model.packing import Grid, Packer, RegionInput, TextInput
from pretrain.model.stored import StoredModel
from pretrain.regions.types import Regions

BATCH_SIZE = 64

Key = TypeVar("Key")
Measure = Callable[[Any, TextInput, RegionInput], Tensor]
"""A function of a model and a batch on its device, which gives a row or a number for each pair."""


class Pair(NamedTuple):
    """A caption and the regions of an image. `image` is its name, which the model does not read."""

    regions: Regions
    caption: str
    image: str = ""


class Batch(NamedTuple):
    """Pairs, packed for `encode`. `images` and `captions` tell which they are; the rest may change."""

    images: list[str]
    captions: list[str]
    packed_text: TextInput
    packed_regions: RegionInput

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=non_blocking), self)


class Outputs(NamedTuple):
    """What `encode` returns. Tokens and regions are padded with zeros, where their masks are false."""

    fused: Tensor  # [B, co_width]
    match_logits: Tensor | None  # [B], whose sigmoid is `match`; None without pretraining heads
    tokens: Tensor  # [B, L, text_width], from [CLS] to [SEP]
    token_mask: Tensor  # [B, L]
    regions: Tensor  # [B, K, visual_width], in the order of each pair's boxes
    region_mask: Tensor  # [B, K]


def collate(packer: Packer, pairs: Sequence[Pair]) -> Batch:
    captions = listed([pair.caption for pair in pairs], "caption", checked_text)
    for place, pair in enumerate(pairs):
        if not isinstance(pair.regions, Regions):
            raise WrongType(f"regions at index {place}", "Regions, as `extract` gives", pair.regions)
    packed = packer.pack(captions, [pair.regions for pair in pairs], all_tokens=True, all_regions=True)
    return Batch([pair.image for pair in pairs], captions, *packed)


def padded(rows: Tensor, output_grid: Grid) -> tuple[Tensor, Tensor]:
    """Pad the targets' `rows` to [B, L, D], with a mask. Column 0 of the grid is the pooled row's."""
    mask = output_grid.occupied[:, 1:]
    return rows.new_zeros(*mask.shape, rows.shape[1]).masked_scatter(mask[..., None], rows), mask


def fused_vectors(model: Any, text: TextInput, regions: RegionInput) -> Tensor:
    return model.backbone(text, regions).fused


def match_odds(model: Any, text: TextInput, regions: RegionInput) -> Tensor:
    """The log-odds of a match, which still rank pairs whose probabilities all round to 1."""
    return odds_of(model.matching_decoder, fused_vectors(model, text, regions))


def match_probabilities(model: Any, text: TextInput, regions: RegionInput) -> Tensor:
    odds = match_odds(model, text, regions)
    return nan_unless_finite(odds.sigmoid(), odds)


def odds_of(matching_decoder: nn.Linear, fused: Tensor) -> Tensor:
    """The matching head's log-odds for these fused vectors, [B]."""
    with torch.autocast(fused.device.type, enabled=False):  # bf16's few values would tie in a ranking
        return matching_decoder(fused.to(matching_decoder.weight.dtype)).diff(dim=1)[:, 0]


def measure_batches(
    model: StoredModel, measure: Measure, pairs: Iterable[tuple[Key, str, Regions]], batch_size: int
) -> Iterator[tuple[tuple[Key, ...], Tensor]]:
    """Yield each batch's keys and results, on the CPU. A GPU works while the next batch is packed."""
    remaining, running = iter(pairs), None
    while batch := list(islice(remaining, batch_size)):
        keys, texts, images = zip(*batch, strict=True)
        inputs = model.packer.pack(texts, images)
        if running:
            yield running[0], require_finite(running[1].cpu())
        with model.evaluating():
            running = keys, measure(model, *model.on_device(inputs)).float()
    if running:
        yield running[0], require_finite(running[1].cpu())


def measure_arguments(
    model: StoredModel, measure: Measure, photograph: object, text: object, role: str
) -> tuple[list[Tensor], bool]:
    """Run `measure` on the arguments of a method such as `match`, and say whether either was a list.

    Two lists pair off, and a single image or text goes with every item of the other.
    """
    photographs = listed(photograph, "photograph", checked_image)
    texts = listed(text, role, checked_text)
    if not is_list(photograph):
        photographs *= len(texts)
    elif not is_list(text):
        texts *= len(photographs)
    if len(photographs) != len(texts):
        raise InputError(f"photograph has {len(photographs)} items, but {role} has {len(texts)}")
    model.report_cut(texts)
    pairs = (
        (place, texts[place], regions) for place, regions in model.lazy_extractor.regions_of_each(photographs)
    )
    results: dict[int, Tensor] = {}
    for places, rows in measure_batches(model, measure, pairs, BATCH_SIZE):
        results.update(zip(places, rows, strict=True))
    return [results[place] for place in range(len(texts))], is_list(photograph) or is_list(text)
