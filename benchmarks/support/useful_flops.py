"""The arithmetic of a pretraining step that some loss reads: no padding, and no gradient of an input."""

import numpy as np

from pretrain.model.packing import Grid
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatch

# Each multiply-add is two operations, and is done once forward and twice backward.
_PER_PRODUCT, _PER_PRODUCT_OF_AN_INPUT = 6, 4


def _lengths(grid: Grid) -> np.ndarray:
    return grid.occupied.sum(1).numpy()


def _block(queries: np.ndarray, keys: np.ndarray, width: int, key_width: int, inner: int, ffn: int) -> int:
    """Attention of one stream to itself or to the other, with the feed-forward network after it."""
    attention = 2 * inner * (width * queries.sum() + key_width * keys.sum() + queries @ keys)
    return int(attention + 2 * width * ffn * queries.sum())


def useful_flops(model: PretrainingModel, batch: PretrainingBatch) -> int:
    config, samples = model.config, len(batch.matches)
    text = batch.text.layout, config.text_width, config.text_ffn, config.text_layers
    visual = batch.regions.layout, config.visual_width, config.visual_ffn, config.visual_layers
    decoders = model.tokenizer.size, model.region_decoder.out_features

    products = samples * config.co_width * 2
    for (layout, width, ffn, layers), (other, other_width, *_), classes in zip(
        (text, visual), (visual, text), decoders, strict=True
    ):
        rows, outputs = _lengths(layout.grid), _lengths(layout.output_grid)
        products += (layers - 1) * _block(rows, rows, width, width, width, ffn)
        products += _block(outputs, rows, width, width, width, ffn)
        co_attention = _block(rows, _lengths(other.grid), width, other_width, config.co_width, ffn)
        products += config.visual_layers * co_attention
        products += samples * width * config.co_width + int(outputs.sum() - samples) * width * (
            width + classes
        )
    embedding = (batch.regions.features.numel() + batch.regions.boxes.numel()) * config.visual_width
    return _PER_PRODUCT * products + _PER_PRODUCT_OF_AN_INPUT * embedding
