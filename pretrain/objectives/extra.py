"""What a plug-in's pretraining objective is made of. It trains beside the built-in ones."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from pretrain.engine.task import Term
from pretrain.model.backbone import Encoding
from pretrain.model.config import ModelConfig
from pretrain.objectives.masking import Mask
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.reader import GraphJson


class ObjectiveInputs(NamedTuple):
    """The B image-caption pairs of a batch, true and false, as they were before masking."""

    images: Sequence[Regions]
    graphs: Sequence[GraphJson]
    """Each caption's `text` and scene graph."""
    matches: Mask
    """[B]: whether the caption is the image's own."""
    token_ids: NDArray[np.int64]
    """The tokens of all captions, end to end."""
    token_targets: Mask
    """Over `token_ids`: the masked ones that have a row in `Encoding.token_targets`."""
    region_targets: Mask
    """Over the regions of all images, end to end: those that have a row in `Encoding.region_targets`."""
    seeds: NDArray[np.uint64]
    """[B]: draw each pair's random choices from its own seed, so that they do not depend on the batch."""


class Objective(nn.Module):
    """A further pretraining loss: a head on the backbone's encoding, and the targets that it predicts."""

    settings_type: ClassVar[type[Any]]
    """A dataclass. Its fields, and `weight`, are the recipe's keys under `extra_objectives.NAME`."""

    def __init__(self, settings: Any, model: ModelConfig, extractor: ExtractorInfo) -> None:
        super().__init__()
        self.settings = settings

    @staticmethod
    def targets(settings: Any, pairs: ObjectiveInputs) -> tuple[Any, int]:
        """Build tensors for `forward`, in any tuple or dict, and count their targets. Runs in the loader."""
        raise NotImplementedError

    def forward(self, encoding: Encoding, targets: Any) -> Term:
        """The loss, summed over the targets. Use every parameter, also where there is no target."""
        raise NotImplementedError
