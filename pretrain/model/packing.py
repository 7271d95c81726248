"""The model's inputs, with every index that it needs worked out beforehand.

Loader workers run this, so that the model itself never searches a mask or waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.common.memory import arena
from pretrain.common.rng import Indices
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import Regions

GPU_GRID_STEP = 8

_WHOLE_IMAGE_BOX = (0, 0, 1, 1, 1)


class Grid(NamedTuple):
    """Where packed rows sit in the [B, L] grid that attention needs, in both directions."""

    row_of_cell: Tensor  # [B * L]; empty cells repeat row 0
    cell_of_row: Tensor  # [N]
    occupied: Tensor  # [B, L]
    offsets: Tensor | None  # [B + 1], where each sample's rows begin; None if they do not lie together

    @classmethod
    def of_cells(cls, cell_of_row: Indices, samples: int, width: int, offsets: Tensor | None) -> Self:
        row_of_cell = np.zeros(samples * width, np.int64)
        row_of_cell[cell_of_row] = np.arange(len(cell_of_row))
        occupied = np.zeros(samples * width, bool)
        occupied[cell_of_row] = True
        rows, cells, marks = map(torch.from_numpy, (row_of_cell, cell_of_row, occupied.reshape(-1, width)))
        return cls(rows, cells, marks, offsets)


class PackedIndex(NamedTuple):
    """The indices of one packed stream: whose each row is, and which rows are output."""

    grid: Grid
    output_rows: Tensor
    """The only rows that the last layer computes: each sample's first, then the targets."""
    output_grid: Grid
    """Where those sit in the last layer's grid of queries."""


class TextInput(NamedTuple):
    """The packed tokens of a batch, each text from [CLS] to [SEP]."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    segments: Tensor  # [T]
    layout: PackedIndex


class RegionInput(NamedTuple):
    """The packed regions of a batch."""

    features: Tensor  # [R, F], fp16; each sample starts with its [IMG] row, if the model has one
    boxes: Tensor  # [R, 5]: x1, y1, x2, y2 and the area, as shares of the image
    layout: PackedIndex


def usual_grid_step() -> int:
    """The multiple that grid widths are rounded up to: a GPU wants aligned masks, and few shapes."""
    return GPU_GRID_STEP if torch.cuda.is_available() else 1


def starts_of(lengths: Indices) -> Indices:
    """The first packed row of each sample."""
    return np.cumsum(lengths) - lengths


def places_of(lengths: Indices) -> tuple[Indices, Indices]:
    """The sample of each packed row, and its place within that sample."""
    samples = np.repeat(np.arange(len(lengths)), lengths)
    return samples, np.arange(len(samples)) - starts_of(lengths)[samples]


def rows_of_samples(lengths: Indices, chosen: Indices) -> Indices:
    """The packed rows of the `chosen` samples, end to end."""
    samples, places = places_of(lengths[chosen])
    return starts_of(lengths)[chosen[samples]] + places


def _grid(samples: Indices, columns: Indices, sample_count: int, step: int, offsets: Tensor | None) -> Grid:
    width = (int(columns.max()) // step + 1) * step
    return Grid.of_cells(samples * width + columns, sample_count, width, offsets)


def layout_of(lengths: Indices, target_rows: Indices, grid_step: int) -> PackedIndex:
    """Index a stream whose samples have these `lengths`. A loss will read the outputs of `target_rows`."""
    sample_count = len(lengths)
    samples, columns = places_of(lengths)
    _, target_columns = places_of(np.bincount(samples[target_rows], minlength=sample_count))
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    output_rows = np.concatenate([offsets[:-1], target_rows])
    output_columns = np.concatenate([np.zeros(sample_count, np.int64), 1 + target_columns])
    return PackedIndex(
        _grid(samples, columns, sample_count, grid_step, torch.from_numpy(offsets)),
        torch.from_numpy(output_rows),
        _grid(samples[output_rows], output_columns, sample_count, grid_step, None),
    )


def _rows_of(marked: NDArray[np.bool_] | None) -> Indices:
    return np.empty(0, np.int64) if marked is None else np.flatnonzero(marked)


def pack_text(
    token_ids: Indices,
    lengths: Indices,
    targets: NDArray[np.bool_] | None = None,
    grid_step: int = 1,
    segments: Indices | None = None,
) -> TextInput:
    """Make the text stream's input from the token ids of all texts, end to end.

    `targets` marks the tokens whose outputs a loss reads, and `segments` numbers each token's sentence.
    """
    _, positions = places_of(lengths)
    ids, places = torch.from_numpy(token_ids), torch.from_numpy(positions)
    sentences = torch.zeros_like(places) if segments is None else torch.from_numpy(segments)
    return TextInput(ids, places, sentences, layout_of(lengths, _rows_of(targets), grid_step))


def pack_regions(
    images: Sequence[Regions],
    image_token: Literal["mean", "pooled"] | None,
    hidden: NDArray[np.bool_] | None = None,
    targets: NDArray[np.bool_] | None = None,
    grid_step: int = 1,
) -> RegionInput:
    """Make the visual stream's input, with an [IMG] row before each image unless `image_token` is None.

    `hidden` marks the regions to zero, and `targets` those to predict, counted through all `images`.
    """
    counts = np.array([len(image.boxes) for image in images])
    samples, _ = places_of(counts)
    image_tokens = 1 if image_token else 0
    lengths = counts + image_tokens
    image_rows, region_rows = starts_of(lengths), np.arange(len(samples)) + image_tokens * (samples + 1)

    features = arena.empty((int(lengths.sum()), images[0].features.shape[1]), np.float16)
    for image, row, count in zip(images, image_rows + image_tokens, counts, strict=True):
        features[row : row + count] = image.features
    features[region_rows[_rows_of(hidden)]] = 0
    packed = torch.from_numpy(features)
    if image_token == "pooled":
        features[image_rows] = [image.pooled for image in images]
    elif image_token:
        visible = counts - np.bincount(samples[_rows_of(hidden)], minlength=len(images))
        # Weighted, since its own "mean" would round the sum to fp16 first, and that can overflow.
        shares = torch.from_numpy(1 / visible.clip(1)[samples]).half()
        rows, firsts = torch.from_numpy(region_rows), torch.from_numpy(starts_of(counts))
        features[image_rows] = F.embedding_bag(rows, packed, firsts, mode="sum", per_sample_weights=shares)

    sizes = np.tile([image.image_size for image in images], 2)[samples]
    corners = (np.concatenate([image.boxes for image in images]) / sizes).clip(0, 1)
    boxes = np.empty((len(features), 5), np.float32)
    boxes[image_rows] = _WHOLE_IMAGE_BOX
    boxes[region_rows] = np.column_stack([corners, (corners[:, 2:] - corners[:, :2]).prod(1)])
    layout = layout_of(lengths, region_rows[_rows_of(targets)], grid_step)
    return RegionInput(packed, torch.from_numpy(boxes), layout)


@dataclass
class Packer:
    """Packs a model's inputs. It is all that a loader worker needs of the model."""

    tokenizer: Tokenizer
    max_tokens: int
    image_token: Literal["mean", "pooled"] | None
    """How to fill an [IMG] row before each image's regions, if there is to be one."""
    grid_step: int = field(default_factory=usual_grid_step)

    def pack(
        self,
        texts: Sequence[str],
        images: Sequence[Regions],
        *,
        all_tokens: bool = False,
        all_regions: bool = False,
    ) -> tuple[TextInput, RegionInput]:
        """Tokenize and pack. With `all_tokens` or `all_regions`, the model gives an output for each."""
        ids, lengths, _ = self.tokenizer.encode(texts, self.max_tokens)
        ids = np.insert(ids, starts_of(lengths)[lengths == 0], 0)  # "?" alone has no word, but needs a row
        targets = np.full(sum(len(image.boxes) for image in images), all_regions)
        return (
            pack_text(ids, lengths.clip(1), np.full(len(ids), all_tokens), self.grid_step),
            pack_regions(images, self.image_token, targets=targets, grid_step=self.grid_step),
        )
