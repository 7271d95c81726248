"""Pairs that share their texts and images. Each is packed, sent and encoded once, up to co-attention."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pretrain.common.rng import Indices
from pretrain.model.backbone import Encoding, ErnieVil
from pretrain.model.filler import extended, filled_inputs, filled_layout, input_sizes, layout_sizes
from pretrain.model.packing import PackedIndex, RegionInput, TextInput, layout_of, rows_of_samples


class Copies(NamedTuple):
    """One stream of all the pairs, as copies of the rows of the distinct texts or images."""

    rows: Tensor  # [N], the row that each one copies
    layout: PackedIndex

    @classmethod
    def of(cls, distinct: PackedIndex, chosen: Indices, grid_step: int) -> Self:
        """Copy the `chosen` samples. Only a sample's first copy keeps its targets."""
        lengths = distinct.grid.occupied.sum(1).numpy()
        rows = rows_of_samples(lengths, chosen)
        is_first = np.isin(np.arange(len(chosen)), np.unique(chosen, return_index=True)[1])
        is_target = np.isin(rows, distinct.output_rows[len(lengths) :].numpy())
        targets = np.flatnonzero(is_target & is_first.repeat(lengths[chosen]))
        return cls(torch.from_numpy(rows), layout_of(lengths[chosen], targets, grid_step))

    def filled(self, capacity: Mapping[str, int], stream: str) -> Self:
        layout = filled_layout(self.layout, capacity, stream)
        return type(self)(extended(self.rows, len(layout.grid.cell_of_row)), layout)

    def gather(self, distinct: Tensor) -> Tensor:
        # In fp32, since the backward pass adds up the gradients of a row's copies.
        return distinct.float().index_select(0, self.rows).to(distinct.dtype)


class Pairing(NamedTuple):
    """Which text and which image make up each pair."""

    text: Copies
    regions: Copies

    @classmethod
    def of(
        cls, text: TextInput, regions: RegionInput, texts: Indices, images: Indices, grid_step: int
    ) -> Self:
        """Pair p is the text `texts[p]` with the image `images[p]`."""
        return cls(Copies.of(text.layout, texts, grid_step), Copies.of(regions.layout, images, grid_step))

    def sizes(self) -> dict[str, int]:
        return layout_sizes(self.text.layout, "pair_text") | layout_sizes(self.regions.layout, "pair_region")

    def filled(self, capacity: Mapping[str, int]) -> Self:
        return type(self)(
            self.text.filled(capacity, "pair_text"), self.regions.filled(capacity, "pair_region")
        )

    def fuse(self, backbone: ErnieVil, words: Tensor, visual: Tensor) -> Encoding:
        """Encode all pairs, from the distinct texts' and images' rows as they enter co-attention."""
        text, regions = self
        return backbone.fuse(text.gather(words), regions.gather(visual), text.layout, regions.layout)


class SharedPairs(NamedTuple):
    """Distinct texts and images, and their pairing."""

    text: TextInput
    regions: RegionInput
    pairing: Pairing

    @classmethod
    def of(
        cls, text: TextInput, regions: RegionInput, texts: Indices, images: Indices, grid_step: int
    ) -> Self:
        return cls(text, regions, Pairing.of(text, regions, texts, images, grid_step))

    def sizes(self) -> dict[str, int]:
        return input_sizes(self.text, self.regions) | self.pairing.sizes()

    def filled(self, capacity: Mapping[str, int]) -> Self:
        return type(self)(*filled_inputs(self.text, self.regions, capacity), self.pairing.filled(capacity))

    def fused(self, backbone: ErnieVil) -> Tensor:
        """The fused vector of each pair, [pairs, co_width]."""
        return self.pairing.fuse(backbone, *backbone.encode_apart(self.text, self.regions)).fused
