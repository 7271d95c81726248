"""Models that embed an image alone or a text alone: ours with a vector head, or a dual encoder as it is."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.common.errors import InputError
from pretrain.common.tensors import require_finite
from pretrain.model.arguments import checked_text, is_list, listed
from pretrain.model.lazy_extractor import ImagesLike, LazyExtractor, checked_image
from pretrain.model.stored import StoredModel
from pretrain.model.vectors import VectorHead, image_vectors, text_vectors
from pretrain.regions.catalog import build_extractor
from pretrain.regions.types import ExtractorInfo, Regions, Vector

SIGLIP = "siglip"
"""The name by which commands take the dual encoder itself as their model."""

_BATCH_SIZE = 256


class Embedder(nn.Module):
    """A mixin that embeds images and texts by a model's `vector_head`: in fp32, of length 1, on the CPU."""

    extractor: ExtractorInfo
    lazy_extractor: LazyExtractor
    vector_head: VectorHead | None

    def embed_images(self, photograph: ImagesLike) -> NDArray[np.float32]:
        """Compute the vector of an image alone, or a row for each image of a list."""
        images = listed(photograph, "photograph", checked_image)
        vectors = np.empty((len(images), self.vector_width), np.float32)
        found = self.lazy_extractor.regions_of_each(images)
        while batch := dict(islice(found, _BATCH_SIZE)):
            vectors[list(batch)] = self.vectors_of_regions(list(batch.values()))
        return vectors if is_list(photograph) else vectors[0]

    def embed_texts(self, text: Iterable[str]) -> NDArray[np.float32]:
        """Compute the vector of a text alone, or a row for each text of a list."""
        texts = listed(text, "text", checked_text)
        if isinstance(self, StoredModel):
            self.report_cut(texts)
        vectors = np.empty((len(texts), self.vector_width), np.float32)
        for start in range(0, len(texts), _BATCH_SIZE):
            vectors[start : start + _BATCH_SIZE] = self.vectors_of_texts(texts[start : start + _BATCH_SIZE])
        return vectors if is_list(text) else vectors[0]

    def vectors_of_regions(self, images: Sequence[Regions]) -> Tensor:
        """Embed one batch of images."""
        if self.extractor.vector_width and any(regions.vector is None for regions in images):
            raise InputError(
                f"{self.lazy_extractor.owner} needs the vectors of {self.extractor}, which these regions lack"
            )
        return require_finite(self._project_images(images).cpu())

    def vectors_of_texts(self, texts: Sequence[str], stored: Mapping[str, Vector] | None = None) -> Tensor:
        """Embed one batch of texts. `stored` has those of the encoder's vectors that need no computing."""
        if not self.extractor.vector_width:
            return require_finite(self._project_texts(texts, None).cpu())
        known = self.encoder_vectors(texts, stored or {})
        return require_finite(self._project_texts(texts, np.stack([known[text] for text in texts])).cpu())

    def encoder_vectors(self, texts: Sequence[str], stored: Mapping[str, Vector]) -> dict[str, Vector]:
        """Add to `stored` the dual encoder's vectors of the other `texts`, if the extractor is one."""
        known = dict(stored)
        new = [text for text in dict.fromkeys(texts) if text not in known]
        if new and self.extractor.vector_width:
            known.update(zip(new, self.lazy_extractor.embed_texts(new), strict=True))
        return known

    @property
    def has_vectors(self) -> bool:
        return self.vector_head is not None

    @property
    def vector_width(self) -> int:
        return self._head().width

    @property
    def logit_scale(self) -> float:
        """The inverse temperature, which turns a cosine into a logit."""
        return self._head().scale().item()

    def fingerprint(self) -> str:
        """Hash the extractor and the weights, so that vectors of different models are never compared."""
        digest = hashlib.sha256(self.extractor.identity.encode())
        for name, weight in sorted(self.state_dict().items()):
            if name.startswith(("backbone.", "vector_head.")):
                digest.update(weight.cpu().contiguous().numpy())
        return digest.hexdigest()

    def _project_images(self, images: Sequence[Regions]) -> Tensor:
        return image_vectors(self, images)

    def _project_texts(self, texts: Sequence[str], stored: Vector | None) -> Tensor:
        return text_vectors(self, texts, stored)

    def require_vectors(self) -> None:
        if not self.has_vectors:
            raise InputError(
                f"{self.lazy_extractor.owner}: has no vectors for an image or a text alone; pretrain with"
                f" --objectives.weights.contrastive 1, or take `{SIGLIP}` as the model"
            )

    def _head(self) -> VectorHead:
        self.require_vectors()
        return cast(VectorHead, self.vector_head)


class Siglip(Embedder):
    """A pretrained dual encoder as a model, without any training of ours."""

    config = None
    has_vectors = True
    has_matching_head = False

    def __init__(self, extractor: ExtractorInfo) -> None:
        super().__init__()
        self.extractor = replace(extractor, given_boxes=False)  # its vectors do not depend on the regions
        self.lazy_extractor = LazyExtractor(self.extractor, SIGLIP)

    @classmethod
    def from_pretrained(cls, weights: str | Path | None = None) -> Self:
        """Load SigLIP, or any other dual encoder from a folder or the hub."""
        if weights and Path(weights).exists():
            weights = Path(weights).resolve()
        extractor = build_extractor(SIGLIP, {"weights": str(weights)} if weights else {})
        model = cls(extractor.info)
        model.lazy_extractor.loaded = extractor
        return model

    @property
    def vector_width(self) -> int:
        return self.extractor.vector_width

    @property
    def logit_scale(self) -> float:
        return self.lazy_extractor.extractor.logit_scale

    def _project_images(self, images: Sequence[Regions]) -> Tensor:
        return F.normalize(torch.tensor(np.array([regions.vector for regions in images])).float())

    def _project_texts(self, texts: Sequence[str], stored: Vector | None) -> Tensor:
        return F.normalize(torch.tensor(stored).float())
