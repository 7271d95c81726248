"""Texts and regions as a model's packed inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from pretrain.model.packing import RegionInput, TextInput, pack_regions, pack_text, starts_of, usual_grid_step
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import Regions


@dataclass
class Packer:
    """Packs a model's inputs. It is all that a loader worker needs of the model."""

    tokenizer: Tokenizer
    max_tokens: int
    image_token: Literal["mean", "pooled"] | None
    """How to fill an [IMG] row before each image's regions, if there is to be one."""
    grid_step: int = field(default_factory=usual_grid_step)

    def pack(
        self, texts: Sequence[str], images: Sequence[Regions], *, all_regions: bool = False
    ) -> tuple[TextInput, RegionInput]:
        """With `all_regions`, every region is a target, so that the model gives an output for each."""
        ids, lengths, _ = self.tokenizer.encode(texts, self.max_tokens)
        ids = np.insert(ids, starts_of(lengths)[lengths == 0], 0)  # "?" alone has no word, but needs a row
        targets = np.full(sum(len(image.boxes) for image in images), all_regions)
        return (
            pack_text(ids, lengths.clip(1), grid_step=self.grid_step),
            pack_regions(images, self.image_token, targets=targets, grid_step=self.grid_step),
        )
