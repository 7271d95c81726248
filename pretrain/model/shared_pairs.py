"""Pairs that share their texts and images. Each is packed, sent and encoded once, up to co-attention."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pretrain.model.backbone import ErnieVil
from pretrain.model.filler import extended, filled_inputs, filled_layout, input_sizes, layout_sizes
from pretrain.model.packing import (
    Indices,
    PackedIndex,
    RegionInput,
    TextInput,
    layout_of,
    places_of,
    starts_of,
)


class Copies(NamedTuple):
    """One stream of all the pairs."""

    rows: Tensor
    """For each of its rows, the row of the distinct texts or images that it copies."""
    layout: PackedIndex

    @classmethod
    def of(cls, distinct: PackedIndex, chosen: Indices, grid_step: int) -> Self:
        lengths = distinct.grid.occupied.sum(1).numpy()
        pairs, places = places_of(lengths[chosen])
        rows = starts_of(lengths)[chosen[pairs]] + places
        return cls(torch.from_numpy(rows), layout_of(lengths[chosen], rows[:0], grid_step))

    def filled(self, capacity: Mapping[str, int], stream: str) -> Self:
        layout = filled_layout(self.layout, capacity, stream)
        return type(self)(extended(self.rows, len(layout.grid.cell_of_row)), layout)


class SharedPairs(NamedTuple):
    text: TextInput
    regions: RegionInput
    text_copies: Copies
    region_copies: Copies

    @classmethod
    def of(
        cls, text: TextInput, regions: RegionInput, texts: Indices, images: Indices, grid_step: int
    ) -> Self:
        """Pair p is the text `texts[p]` with the image `images[p]`."""
        return cls(
            text,
            regions,
            Copies.of(text.layout, texts, grid_step),
            Copies.of(regions.layout, images, grid_step),
        )

    def sizes(self) -> dict[str, int]:
        return (
            input_sizes(self.text, self.regions)
            | layout_sizes(self.text_copies.layout, "pair_text")
            | layout_sizes(self.region_copies.layout, "pair_region")
        )

    def filled(self, capacity: Mapping[str, int]) -> Self:
        return type(self)(
            *filled_inputs(self.text, self.regions, capacity),
            self.text_copies.filled(capacity, "pair_text"),
            self.region_copies.filled(capacity, "pair_region"),
        )

    def fused(self, backbone: ErnieVil) -> Tensor:
        """[pairs, co_width]."""
        words, (features, boxes, _) = backbone.encode_text(self.text), self.regions
        visual = backbone.region_embedding(features.to(words.dtype), boxes.to(words.dtype))
        return backbone.fuse(
            words.index_select(0, self.text_copies.rows),
            visual.index_select(0, self.region_copies.rows),
            self.text_copies.layout,
            self.region_copies.layout,
        ).fused
