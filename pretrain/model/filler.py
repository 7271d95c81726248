"""Filler rows: padding that brings a batch to a fixed capacity, as a CUDA graph needs.

Filler follows the real rows, and belongs to no sample: its place in an attention grid is an empty cell. So no
real row attends to it, and its gradient is exactly zero, as long as a loss gives filler targets no weight.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from pretrain.common.memory import arena
from pretrain.model.packing import Grid, PackedIndex, RegionInput, TextInput


def input_sizes(text: TextInput, regions: RegionInput) -> dict[str, int]:
    """Every size of the two streams that varies between batches of equally many samples."""
    return layout_sizes(text.layout, "text") | layout_sizes(regions.layout, "region")


def layout_sizes(layout: PackedIndex, stream: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, grid in ((stream, layout.grid), (f"{stream}_output", layout.output_grid)):
        sizes |= {f"{name}_rows": len(grid.cell_of_row), f"{name}_width": grid.occupied.shape[1]}
    return sizes


def filled_inputs(
    text: TextInput, regions: RegionInput, capacity: Mapping[str, int]
) -> tuple[TextInput, RegionInput]:
    """Pad both streams to `capacity`, which has the keys of `input_sizes` and no smaller values."""
    text_layout = filled_layout(text.layout, capacity, "text")
    region_layout = filled_layout(regions.layout, capacity, "region")
    tokens, rows = len(text_layout.grid.cell_of_row), len(region_layout.grid.cell_of_row)
    ids, positions, segments = (extended(values, tokens) for values in text[:-1])
    return (
        TextInput(ids, positions, segments, text_layout),
        RegionInput(extended(regions.features, rows), extended(regions.boxes, rows), region_layout),
    )


def extended(values: Tensor, length: int, fill: int = 0) -> Tensor:
    """Append rows of `fill`, up to `length` rows in all."""
    if length == len(values):
        return values
    longer = arena.lengthened(values, length)
    longer[len(values) :] = fill
    return longer


def filled_labels(labels: Tensor, layout: PackedIndex) -> Tensor:
    """Append a row of zeros for each filler target of `layout`."""
    return extended(labels, len(layout.output_rows) - len(layout.grid.occupied))


def real_targets(layout: PackedIndex) -> Tensor:
    """A mask over the targets of `layout`, false for filler."""
    grid = layout.output_grid
    return grid.occupied.flatten().index_select(0, grid.cell_of_row[len(grid.occupied) :])


def filled_layout(layout: PackedIndex, capacity: Mapping[str, int], stream: str) -> PackedIndex:
    grid = _filled_grid(layout.grid, capacity, stream)
    output_grid = _filled_grid(layout.output_grid, capacity, f"{stream}_output")
    return PackedIndex(grid, extended(layout.output_rows, len(output_grid.cell_of_row)), output_grid)


def _filled_grid(grid: Grid, capacity: Mapping[str, int], name: str) -> Grid:
    (samples, old_width), width = grid.occupied.shape, capacity[f"{name}_width"]
    rows = min(capacity[f"{name}_rows"], samples * width)  # so that filler always finds an empty cell
    sample_of_row, columns = np.divmod(grid.cell_of_row.numpy(), old_width)
    wider = Grid.of_cells(sample_of_row * width + columns, samples, width, grid.offsets)
    empty_cell = int(wider.occupied.numpy().argmin())
    return wider._replace(cell_of_row=extended(wider.cell_of_row, rows, empty_cell))
