"""Regions that someone else extracted: from a file's arrays to checked `Regions`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from pretrain.common.errors import InputError
from pretrain.regions.types import BACKGROUND, ExtractorInfo, Regions, top_classes

# Rows that hold only labels do not say how many classes there are: these are Visual Genome's.
_DEFAULT_LABEL_COUNT = 1600
_ROWS_CONSULTED = 7
_LEAST_PIXEL_EXTENT = 1.5
_FP16_MAX = float(np.finfo(np.float16).max)


class _Form(NamedTuple):
    feature_width: int
    class_scores: Literal["distribution", "label", "none"]
    distribution_width: int


@dataclass
class FeatureRow:
    """One image's arrays, each with a row per region. Label columns skip the background."""

    place: str
    width: int
    height: int
    boxes: np.ndarray
    features: np.ndarray
    distributions: np.ndarray | None = None
    labels: np.ndarray | None = None
    label_confidences: np.ndarray | None = None
    attributes: np.ndarray | None = None
    attribute_confidences: np.ndarray | None = None

    @property
    def form(self) -> _Form:
        if self.distributions is not None:
            return _Form(self.features.shape[1], "distribution", self.distributions.shape[1])
        return _Form(self.features.shape[1], "none" if self.labels is None else "label", 0)

    def regions(self, info: ExtractorInfo) -> Regions:
        for name, array in vars(self).items():
            if isinstance(array, np.ndarray) and not -_FP16_MAX <= array.min() <= array.max() <= _FP16_MAX:
                raise InputError(f"{self.place}: {name} holds a value that is not finite in fp16")
        width, scores, classes = self.form
        if width != info.feature_width:
            raise InputError(f"{self.place}: has {width} features, but the first have {info.feature_width}")
        if scores != info.class_scores or classes not in (0, info.class_count):
            raise InputError(f"{self.place}: has other class scores than the first images")
        if self.boxes.max() < _LEAST_PIXEL_EXTENT < min(self.width, self.height):
            raise InputError(f"{self.place}: its boxes are shares of the image's size; give them in pixels")

        size = np.array([self.width, self.height], np.int32)
        regions = Regions(size, self.boxes.astype(np.float32), self.features.astype(np.float16))
        if self.distributions is not None:
            regions.class_ids, regions.class_probabilities = top_classes(self.distributions)
        elif self.labels is not None and self.label_confidences is not None:
            regions.class_ids = (self.labels + 1).astype(np.int32)
            regions.class_probabilities = self.label_confidences.astype(np.float16)
            if regions.class_ids.min() < 0 or regions.class_ids.max() >= info.class_count:
                raise InputError(
                    f"{self.place}: a label lies outside the {info.class_count - 1} classes;"
                    " list your detector's classes with --class_names"
                )
        if self.attributes is not None and self.attribute_confidences is not None:
            regions.attribute_ids = (self.attributes[:, 0] + 1).astype(np.int32)
            regions.attribute_probabilities = self.attribute_confidences[:, 0].astype(np.float16)
        return regions


def describe_import(
    source: object,
    rows: Iterable[FeatureRow | InputError],
    name: str,
    class_names: list[str],
    attribute_names: list[str],
) -> ExtractorInfo:
    """The first few rows vote on the feature width and the class scores, as any one may be damaged."""
    first = list(islice(rows, _ROWS_CONSULTED))
    forms = Counter(row.form for row in first if isinstance(row, FeatureRow))
    if not forms:
        raise InputError(str(first[0]) if first else f"{source}: holds no features")
    width, scores, class_count = forms.most_common(1)[0][0]
    if scores == "label":
        class_count = 1 + (len(class_names) or _DEFAULT_LABEL_COUNT)
    if class_names and 1 + len(class_names) != class_count:
        raise InputError(
            f"{source}: has {max(0, class_count - 1)} classes besides the background,"
            f" but --class_names lists {len(class_names)}"
        )
    return ExtractorInfo(
        *("imported", name, width, class_count, scores),
        class_names=[BACKGROUND, *class_names] if class_names else [],
        attribute_names=["none", *attribute_names] if attribute_names else [],
    )
