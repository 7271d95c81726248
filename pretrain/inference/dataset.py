"""The pairs of shards, as a PyTorch dataset."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from pretrain.common.errors import InputError
from pretrain.model.arguments import WrongType, listed
from pretrain.model.pairs import Pair
from pretrain.model.stored import StoredModel
from pretrain.regions.types import check_extractor
from pretrain.shards.reader import Shards

Place = str | PathLike[str]


class ShardDataset(Dataset[Pair]):
    """A dataset of the captions of one shard set or several, each with its image's regions.

    Given a `model`, it refuses shards from another extractor than that model's.
    """

    def __init__(self, shards: Place | Sequence[Place], model: StoredModel | None = None) -> None:
        self._shards = Shards(listed(shards, "argument shards", _place))
        if not self._shards.caption_count:
            raise InputError(f"{self._shards}: holds no captions")
        if model is not None:
            check_extractor(
                "the model", model.extractor, self._shards.extractor, allow_other=False, flag="no model"
            )
        # An array, as a loader's workers would each end up with a copy of a list's strings.
        self._names = np.array([record.name.encode(errors="replace") for record in self._shards.records()])

    def __len__(self) -> int:
        return self._shards.caption_count

    def __getitem__(self, index: int) -> Pair:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Pair]:
        """A loader asks for a whole batch, which remote shards then fetch at once."""
        captions = [range(len(self))[index] for index in indices]
        images = self._shards.images_of(captions)
        found = zip(
            self._shards.regions_of(images),
            self._shards.graphs_of(captions),
            self._names[images],
            strict=True,
        )
        return [Pair(regions, graph["text"], name.decode()) for regions, graph, name in found]


def _place(given: object, name: str) -> str | Path:
    if not isinstance(given, str | PathLike):
        raise WrongType(name, "a folder or a URL", given)
    return given if isinstance(given, str) else Path(given)
