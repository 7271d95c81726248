"""The regions of one image, and the description of what produced them."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.migrations import refuse

log = logging.getLogger(__name__)

# A dense row of 1,601 probabilities would nearly double a corpus.
TOP_CLASSES = 16
BACKGROUND = "__background__"  # class 0 of imported features
# The orders of this many unrelated channels correlate by 0, with a standard deviation of 1/16.
_SIGNED_CHANNELS, _MIN_CORRELATION = 256, 0.15

RelativeBoxes = Sequence[Sequence[float]]
"""x1, y1, x2, y2 of each, as shares of the image's width and height."""
Vector = NDArray[np.float16]
"""A dual encoder's embedding of a whole image or text, of length 1."""


@dataclass
class Regions:
    """An image as N regions with D features and K classes each. Boxes are x1, y1, x2, y2 in its pixels."""

    image_size: NDArray[np.int32]  # width, height
    boxes: NDArray[np.float32]  # [N, 4]
    features: NDArray[np.float16]  # [N, D]
    class_ids: NDArray[np.int32] | None = None  # [N, K], likeliest first
    class_probabilities: NDArray[np.float16] | None = None  # [N, K]
    attribute_ids: NDArray[np.int32] | None = None  # [N]
    attribute_probabilities: NDArray[np.float16] | None = None  # [N]
    pooled: NDArray[np.float16] | None = None  # [D], the whole image: a map's mean, or a class token
    vector: Vector | None = None  # [V]
    orientation: NDArray[np.int32] | None = None  # [1], EXIF's 2 to 8, if that turned the image upright

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in vars(self).values() if array is not None)

    def likeliest_classes(self, class_names: Sequence[str]) -> NDArray[np.int32]:
        """Each region's best class, [N]. The background tops most imported ones, so is passed over."""
        assert self.class_ids is not None
        if self.class_ids.shape[1] > 1 and class_names and class_names[0] == BACKGROUND:
            return np.where(self.class_ids[:, 0] == 0, self.class_ids[:, 1], self.class_ids[:, 0])
        return self.class_ids[:, 0]


def top_classes(probabilities: NDArray[np.float32]) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
    """The ids and probabilities that are stored of a distribution per region."""
    count = min(TOP_CLASSES, probabilities.shape[1])
    ids = np.argpartition(-probabilities, count - 1, axis=1)[:, :count]
    ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(probabilities, ids, 1), axis=1), 1)
    return ids.astype(np.int32), np.take_along_axis(probabilities, ids, 1).astype(np.float16)


def cosines(first: Any, second: Any) -> NDArray[np.float32]:
    """Compare vectors of length 1, row by row and in fp32."""
    return (np.asarray(first, np.float32) * np.asarray(second, np.float32)).sum(-1)


@dataclass
class FeatureSignature:
    """Statistics of some imported features. They tell two detectors apart where no weights can be hashed."""

    magnitude: float
    zero_share: float
    negative_share: float
    channel_ranks: list[int]
    """The rank of each of the first channels by its mean. Empty where that order is mostly noise."""

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> Self:
        """The signature of these images' [N, D] features."""
        images = [features[:, :_SIGNED_CHANNELS].astype(np.float64) for features in images]
        values, means = np.concatenate(images), np.stack([features.mean(0) for features in images])
        noise = means.var(0).mean() / len(means)
        is_telling = means.shape[1] == _SIGNED_CHANNELS and len(means) > 2 and means.mean(0).var() > 4 * noise
        ranks = means.mean(0).argsort().argsort().tolist() if is_telling else []
        figures = np.sqrt(np.mean(values**2)), np.mean(values == 0), np.mean(values < 0)
        magnitude, zero_share, negative_share = (float(f"{figure:.3g}") for figure in figures)
        return cls(magnitude, zero_share, negative_share, ranks)

    def contradiction(self, other: "FeatureSignature") -> str:
        """What shows that `other` is of another detector, and not just of other images; or nothing."""
        if max(self.magnitude, other.magnitude) > 3 * min(self.magnitude, other.magnitude):
            return f"features of magnitude {self.magnitude:g} and {other.magnitude:g}"
        for kind in ("zero", "negative"):
            mine, theirs = (getattr(each, f"{kind}_share") for each in (self, other))
            if abs(mine - theirs) > 0.35:
                return f"{mine:.0%} and {theirs:.0%} {kind} features"
        ranks = self.channel_ranks, other.channel_ranks
        return "unrelated channels" if all(ranks) and np.corrcoef(*ranks)[0, 1] < _MIN_CORRELATION else ""


@dataclass
class ExtractorInfo:
    """A description of the extractor of some regions. Shards and models record it, to refuse a mismatch."""

    name: str
    """An extractor that we can run, or `imported`."""
    identity: str
    """The SHA-256 of the weights, or the name given at import."""
    feature_width: int
    class_count: int = 0
    class_scores: Literal["distribution", "label", "none"] = "none"
    has_pooled: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    attribute_names: list[str] = field(default_factory=list)
    given_boxes: bool = False
    """Whether the user's boxes took the place of detection."""
    vector_width: int = 0
    """The width of the vector that each image and each caption has; 0 without a dual encoder."""
    signature: FeatureSignature | None = None
    """The statistics of imported features. Older shards and imported models have none."""

    def __str__(self) -> str:
        identity = repr(self.identity) if self.name == "imported" else self.identity[:12]
        return f"{self.name} ({identity}, {self.feature_width} features)"

    @property
    def scale(self) -> str:
        """The settings that change its features a little, and leave its identity as it is."""
        grid = self.settings.get("grid")
        return f"image size {self.settings.get('image_size')}" + (f" with a {grid} grid" if grid else "")

    def is_same(self, other: "ExtractorInfo") -> bool:
        mine, theirs = ((info.name, info.identity, info.feature_width) for info in (self, other))
        return mine == theirs

    def difference_from(self, other: "ExtractorInfo") -> str:
        """Why a model of these features would misread those of `other`; empty if it would not."""
        if not self.is_same(other):
            return f"the extractors {self} and {other}"
        if self.scale != other.scale:
            return f"{self.scale} and {other.scale}"
        if not (self.signature and other.signature):
            return ""
        sign = self.signature.contradiction(other.signature)
        has_distributions = self.class_scores == other.class_scores == "distribution"
        if has_distributions and self.class_count != other.class_count:
            sign = f"{self.class_count} and {other.class_count} classes"
        return sign and f"two detectors, both named {self.identity!r}, with {sign}"


def check_extractor(
    model: object, trained_on: ExtractorInfo, given: ExtractorInfo, *, allow_other: bool, flag: str
) -> None:
    """Refuse shards whose features would mean nothing to `model`, unless the user insists by `flag`."""
    if trained_on.name == "imported":
        source = f"--features PATH --features_name {shlex.quote(trained_on.identity)}"
    else:
        source = f"--like {shlex.quote(str(model))} --images DIR" + " --boxes FILE" * trained_on.given_boxes
    advice = f"make shards that fit with `vil-pretrain shard {source} --out SHARDS` and any --captions"
    names = f"the features that {model} was trained on and those of the shards"
    _check_match(names, trained_on, given, advice, allow_other, flag)


def check_sets_match(names: str, first: ExtractorInfo, other: ExtractorInfo, *, allow_other: bool) -> None:
    """Refuse to read two shard sets as one unless their features mean the same."""
    advice = "make both with one --extractor, --weights and settings"
    flag = "--allow_other_extractor (in a recipe, data.allow_other_extractor)" if first.is_same(other) else ""
    _check_match(names, first, other, advice, allow_other, flag)


def _check_match(
    names: str, first: ExtractorInfo, other: ExtractorInfo, advice: str, allow_other: bool, flag: str
) -> None:
    if not (difference := first.difference_from(other)):
        return
    mismatch = f"{names} come from {difference}"
    if first.feature_width != other.feature_width or not flag:
        raise InputError(f"{mismatch}; {advice}")
    if allow_other:
        log.warning(mismatch)
        return
    refusal = f"{mismatch}; {advice}, or pass {flag} to use these all the same"
    if not first.is_same(other):
        raise InputError(refusal)
    refuse(refusal)
