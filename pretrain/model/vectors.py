"""A vector for an image alone and one for a text alone, whose cosine says how well the two match.

Both come from before co-attention, so a corpus is embedded once and searched by a matrix product. Where the
shards store a pretrained dual encoder's vectors, each is the stored one plus a correction, at first zero.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.model.backbone import ErnieVil, initialise
from pretrain.model.config import ModelConfig
from pretrain.model.packing import Grid, RegionInput, TextInput, pack_regions, pack_text
from pretrain.model.primitives import QuickDropout
from pretrain.regions.types import ExtractorInfo, Regions

VECTOR_WIDTH = 256
"""The width of learnt vectors. Those that correct a pretrained encoder's keep its width."""

_FIRST_SCALE, _FIRST_SCALE_OF_ENCODER, _MAX_SCALE = 17, 60, 100
_REGION_WIDTH, _WORD_WIDTH = 256, 128
_LABEL_SMOOTHING = 0.1
_MAX_DROPOUT = 0.25
_PRIOR = 100  # the penalty on the correction's squared weights is this, over the number of training images

# Adam's steps do not depend on the size of a gradient, so a factor on a parameter slows its learning as much.
_CORRECTION_RATE = 0.05
_TEMPERATURE_RATE = 0.02  # at the full rate, it sharpens as a small corpus is learnt by heart


class StoredEmbeddings(NamedTuple):
    """The extractor's embeddings of whole images and captions. Each is None where it gave none."""

    pooled: Tensor | None  # [B, F]
    image_vectors: Tensor | None  # [B, E]
    text_vectors: Tensor | None  # [B, E]

    @classmethod
    def of(cls, images: Sequence[Regions], text_vectors: Any = ()) -> Self:
        columns = [image.pooled for image in images], [image.vector for image in images], text_vectors
        return cls(*map(_stacked, columns))


def _stacked(rows: Sequence[Any]) -> Tensor | None:
    return torch.from_numpy(np.stack(rows)) if len(rows) and all(row is not None for row in rows) else None


class Vectors(NamedTuple):
    """The vectors of some images and of their captions."""

    images: Tensor  # [B, E], fp32, of length 1
    texts: Tensor  # [B, E], likewise
    scale: Tensor  # [1], the inverse temperature, which turns a cosine into a logit
    penalty: Tensor | float  # to add to each pair's loss
    label_smoothing: float


def mean_rows(rows: Tensor, grid: Grid) -> Tensor:
    """Average each sample's packed rows, in fp32: [N, D] to [B, D]."""
    cells = rows.float().index_select(0, grid.row_of_cell).unflatten(0, grid.occupied.shape)
    return (cells * grid.occupied[..., None]).sum(1) / grid.occupied.sum(1, keepdim=True)


class Projection(nn.Module):
    """The linear layer that makes an image's or a text's contrastive vector, or corrects its stored one."""

    def __init__(self, input_width: int, stored_width: int, dropout: float, config: ModelConfig) -> None:
        super().__init__()
        self.corrects = bool(stored_width)
        self.dropout = QuickDropout(dropout)
        self.linear = nn.Linear(input_width + stored_width, stored_width or VECTOR_WIDTH)
        initialise(config, self)
        if self.corrects:
            nn.init.zeros_(self.linear.weight)

    def forward(self, inputs: Sequence[Tensor], stored: Tensor | None) -> Tensor:
        parts = [F.layer_norm(part.float(), part.shape[1:]) for part in inputs]
        if not self.corrects:
            return F.normalize(self._project(parts))
        assert stored is not None
        stored = F.normalize(stored.float()) * math.sqrt(stored.shape[1])  # of the same size as the parts
        return F.normalize(stored + _CORRECTION_RATE * self._project([*parts, stored]))

    def _project(self, parts: list[Tensor]) -> Tensor:
        return self.linear(self.dropout(torch.cat(parts, 1)).to(self.linear.weight.dtype)).float()


class VectorHead(nn.Module):
    """The two projections, and the learnt temperature of the contrastive loss."""

    def __init__(self, config: ModelConfig, extractor: ExtractorInfo, vocabulary_size: int) -> None:
        super().__init__()
        stored_width = extractor.vector_width
        self.width = stored_width or VECTOR_WIDTH
        self._region_widths = [extractor.feature_width]
        self._text_widths = [config.text_width, config.text_width if stored_width else _WORD_WIDTH]
        self.regions: nn.Linear | None = None
        self.words: nn.Embedding | None = None
        if not stored_width:
            self.regions = nn.Linear(extractor.feature_width, _REGION_WIDTH)
            self._region_widths.append(_REGION_WIDTH)
            # A table of its own: the backbone's is tied to the token head, which pushes all rows one way.
            self.words = nn.Embedding(vocabulary_size, _WORD_WIDTH)
            initialise(config, self.regions, self.words)
        image_width = extractor.feature_width + sum(self._region_widths)  # the whole image's feature too
        dropout = min(max(config.dropout, config.feature_dropout), _MAX_DROPOUT)
        # Twice as much for an image, which comes again with each of its captions and so is memorised first.
        self.images = Projection(image_width, stored_width, 2 * dropout, config)
        self.texts = Projection(sum(self._text_widths), stored_width, dropout, config)
        self.first_scale = _FIRST_SCALE_OF_ENCODER if stored_width else _FIRST_SCALE
        self.scale_growth = nn.Parameter(torch.zeros(1))
        self.corpus_size: int | None = None
        """The number of training images, which a task sets. The fewer, the smaller the correction is kept."""

    def scale(self) -> Tensor:
        """The inverse temperature, [1]."""
        growth = (_TEMPERATURE_RATE * self.scale_growth.float()).exp()
        return (self.first_scale * growth).clamp(max=_MAX_SCALE)

    def mean_regions(self, regions: RegionInput) -> Tensor:
        """Average each image's features, and for learnt vectors also a hidden layer of them.

        That layer sees each region before the mean, in which a small object would be lost.
        """
        rows = regions.features.float()
        if self.regions:
            hidden = self.regions(F.layer_norm(rows, rows.shape[1:]).to(self.regions.weight.dtype))
            rows = torch.cat([rows, F.gelu(hidden).float()], 1)
        return mean_rows(rows, regions.layout.grid)

    def mean_words(self, backbone: ErnieVil, text: TextInput, rows: Tensor) -> Tensor:
        """Average each text's encoded `rows`, and also plain embeddings of its words.

        The second is a bag of words, which a small corpus trains sooner than it does the layers.
        """
        words = (self.words or backbone.text_embedding.words)(text.token_ids)
        return mean_rows(torch.cat([rows.float(), words.float()], 1), text.layout.grid)

    def of_images(self, features: Tensor, stored: StoredEmbeddings) -> Tensor:
        means = features.split(self._region_widths, 1)
        whole = means[0] if stored.pooled is None else stored.pooled
        return self.images([whole, *means], stored.image_vectors)

    def of_texts(self, words: Tensor, stored: Tensor | None) -> Tensor:
        return self.texts(words.split(self._text_widths, 1), stored)

    def forward(self, features: Tensor, words: Tensor, stored: StoredEmbeddings) -> Vectors:
        """Embed pairs from the `mean_regions` of their images and the `mean_words` of their texts."""
        images, texts = self.of_images(features, stored), self.of_texts(words, stored.text_vectors)
        # An encoder's vectors are not learnt by heart, and smoothing would only blur them.
        smoothing = _LABEL_SMOOTHING if self.training and not self.images.corrects else 0.0
        return Vectors(images, texts, self.scale(), self._penalty(), smoothing)

    def _penalty(self) -> Tensor | float:
        """A Gaussian prior on the correction. It keeps the encoder's knowledge, however long the run."""
        if not (self.training and self.corpus_size and self.images.corrects):
            return 0.0
        squares = sum(side.linear.weight.float().square().sum() for side in (self.images, self.texts))
        return _PRIOR / self.corpus_size * _CORRECTION_RATE**2 * squares


def image_vectors(model: Any, images: Sequence[Regions]) -> Tensor:
    """Embed one batch of images with a model that has a `vector_head`: [B, E], on its device."""
    regions = model.on_device(pack_regions(images, model.config.image_token))
    stored = model.on_device(StoredEmbeddings.of(images))
    with model.evaluating():
        return model.vector_head.of_images(model.vector_head.mean_regions(regions), stored)


def text_vectors(model: Any, texts: Sequence[str], stored: NDArray[Any] | None = None) -> Tensor:
    """Embed one batch of texts likewise. `stored` are the encoder's vectors, if the extractor has any."""
    ids, lengths, _ = model.tokenizer.encode(texts, model.config.max_tokens)
    text, given = model.on_device((pack_text(ids, lengths), None if stored is None else torch.tensor(stored)))
    with model.evaluating():
        words = model.vector_head.mean_words(model.backbone, text, model.backbone.encode_text(text))
        return model.vector_head.of_texts(words, given)
