"""The regions of one image, and the description of what produced them."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError

log = logging.getLogger(__name__)

# A dense row of 1,601 probabilities would nearly double a corpus.
TOP_CLASSES = 16
BACKGROUND = "__background__"  # class 0 of imported features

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

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in vars(self).values() if array is not None)

    def likeliest_classes(self, class_names: Sequence[str]) -> NDArray[np.int32]:
        """[N]. The background tops most regions of an imported distribution, and is passed over."""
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
class ExtractorInfo:
    """Which extractor made some regions. Shards and models record it, so that a mismatch is refused."""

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


def check_extractor(
    model: object, trained_on: ExtractorInfo, given: ExtractorInfo, *, allow_other: bool, flag: str
) -> None:
    """Refuse shards whose features would mean nothing to `model`, unless the user insists by `flag`."""
    command = f"vil-pretrain shard {_flags_like(model, trained_on)} --out SHARDS"
    advice = f"make shards that fit with `{command}` and any --captions"
    if trained_on.is_same(given):
        if (own := trained_on.scale) != given.scale:
            log.warning(f"{model} was trained at {own}, but the shards were made at {given.scale}; {advice}")
        return
    mismatch = f"{model} was trained on the extractor {trained_on}, but the shards come from {given}"
    if trained_on.feature_width != given.feature_width:
        raise InputError(f"{mismatch}; {advice}")
    if not allow_other:
        raise InputError(f"{mismatch}; {advice}, or pass {flag} to use these all the same")
    log.warning(mismatch)


def _flags_like(model: object, info: ExtractorInfo) -> str:
    if info.name == "imported":
        return f"--features PATH --features_name {shlex.quote(info.identity)}"
    return f"--like {shlex.quote(str(model))} --images DIR" + " --boxes FILE" * info.given_boxes
