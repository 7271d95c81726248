"""The bottom-up detector as an extractor: published weights, or those of `train-detector`."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from pretrain.common.errors import InputError
from pretrain.common.files import sha256_of
from pretrain.common.tensors import WEIGHTS_FILE
from pretrain.regions.bottom_up.checkpoints import load_published, load_stored
from pretrain.regions.bottom_up.network import PIXEL_MEAN, PIXEL_STD, Detector, resized
from pretrain.regions.bottom_up.proposals import Size, whole_image
from pretrain.regions.extractor import DetectingExtractor, ImageLoader, regions_from
from pretrain.regions.importers import Names, read_names
from pretrain.regions.types import ExtractorInfo, Regions, RelativeBoxes

log = logging.getLogger(__name__)

NMS_IOU = 0.3
MIN_CONFIDENCE = 0.2

_HUB_FILE = "pytorch_model.bin"
# The last stage holds some 5 MB for each box.
_BOXES_AT_ONCE = {"cpu": 32, "cuda": 320}


def confidences(boxes: Tensor, probabilities: Tensor) -> Tensor:
    """Compute each box's highest probability among the classes in whose NMS it survives, or 0.

    `probabilities` is [N, C], without the background. All classes share the boxes, and so one table of
    overlaps: in each round, every class keeps its best remaining box and drops those that overlap it.
    """
    overlaps = (box_iou(boxes, boxes) >= NMS_IOU).fill_diagonal_(True)
    remaining = probabilities.T.clone(memory_format=torch.contiguous_format)
    result = probabilities.new_zeros(len(boxes))
    while (best := remaining.max(1)).values.max() > 0:
        result.scatter_reduce_(0, best.indices, best.values, "amax")
        remaining.masked_fill_(overlaps[best.indices], 0)
    return result


def select(boxes: Tensor, probabilities: Tensor, min_boxes: int, max_boxes: int) -> Tensor:
    """Select the confident boxes in order; or, if those are too few or too many, the best by confidence."""
    confidence = confidences(boxes, probabilities)
    confident = (confidence >= MIN_CONFIDENCE).nonzero().flatten()
    count = min(max(len(confident), min_boxes), max_boxes)
    return confident if count == len(confident) else confidence.argsort(descending=True, stable=True)[:count]


class BottomUpExtractor(DetectingExtractor):
    """Extracts regions with the bottom-up detector, by the paper's rule."""

    mean, std = PIXEL_MEAN, (PIXEL_STD,) * 3

    def __init__(
        self,
        weights: str | None = None,
        image_size: int | None = None,
        min_boxes: int = 10,
        max_boxes: int = 36,
        class_names: Path | None = None,
        attribute_names: Path | None = None,
    ) -> None:
        super().__init__(min_boxes, max_boxes)
        if not weights:
            raise InputError(
                "the bottom-up extractor needs --weights: the published faster_rcnn_from_caffe_attr.pkl,"
                f" the {_HUB_FILE} of unc-nlp/frcnn-vg-finetuned, or a model of train-detector"
            )
        network, names, weights_file = _load(Path(weights))
        self.network = network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.image_size = image_size or network.config.image_size
        self.info = ExtractorInfo(
            name="bottom-up",
            identity=sha256_of(weights_file),
            feature_width=network.config.feature_width,
            class_count=network.class_count,
            class_scores="distribution",
            has_pooled=True,
            settings=self.settings(weights, self.image_size),
            class_names=_listed(class_names, network.class_count) or names.classes,
            attribute_names=_listed(attribute_names, network.attribute_count) or names.attributes,
        )
        self._has_checked_names = False

    def resize(self, image: Image.Image) -> Image.Image:
        return resized(image, self.image_size)

    def extract(
        self, images: Sequence[ImageLoader], boxes: Sequence[RelativeBoxes] = ()
    ) -> Iterator[Regions | InputError]:
        # Not before, as an extractor that is rebuilt for a model is then given that model's names.
        if not (self.info.class_names or self._has_checked_names):
            log.warning("the regions will have no class names, which AttReg needs; see --class_names")
        self._has_checked_names = True
        return super().extract(images, boxes)

    def regions_of(self, pixels: Tensor, original_sizes: list[Size]) -> list[Regions]:
        size = (pixels.shape[3], pixels.shape[2])
        maps, inside = self.network.feature_maps(pixels, [size] * len(pixels))
        anchors = self.network.proposer(maps, inside)
        _check_finite(anchors.logits, anchors.offsets)
        proposals = [self.network.proposals(own, size) for own in anchors.images()]
        return list(map(partial(self._regions, size=size, selects=True), maps, proposals, original_sizes))

    def regions_at(self, pixels: Tensor, original_sizes: list[Size], boxes: list[Tensor]) -> list[Regions]:
        size = (pixels.shape[3], pixels.shape[2])
        maps, _ = self.network.feature_maps(pixels, [size] * len(pixels))
        scaled = [given * given.new_tensor(size * 2) for given in boxes]
        return list(map(partial(self._regions, size=size, selects=False), maps, scaled, original_sizes))

    def _regions(
        self, feature_map: Tensor, boxes: Tensor, original_size: Size, size: Size, *, selects: bool
    ) -> Regions:
        """Run the head on one image's boxes. The whole image is a last box, for the pooled features."""
        chunks = torch.cat([boxes, whole_image(size, self.device)]).split(_BOXES_AT_ONCE[self.device.type])
        parts = zip(*(self.network.head(feature_map[None], [chunk]) for chunk in chunks), strict=True)
        features, class_logits, _, attribute_logits = map(torch.cat, parts)
        kept = torch.arange(len(boxes), device=self.device)
        if selects:
            _check_finite(class_logits)
            kept = select(boxes, class_logits[:-1].softmax(1)[:, :-1], self.min_boxes, self.max_boxes)

        # The background and "none" are left out of what is stored: they would top most regions.
        classes, attributes = (logits[kept, :-1].softmax(1) for logits in (class_logits, attribute_logits))
        relative_boxes = boxes[kept] / boxes.new_tensor(size * 2)
        regions = regions_from(original_size, relative_boxes, features[kept], classes, features[-1])
        likeliest = attributes.max(1)
        regions.attribute_ids = likeliest.indices.int().cpu().numpy()
        regions.attribute_probabilities = likeliest.values.half().cpu().numpy()
        return regions


def _check_finite(*scores: Tensor) -> None:
    """Raise on scores that are not finite, which NMS would pass over in silence."""
    if not all(each.isfinite().all() for each in scores):
        raise FloatingPointError


def _load(path: Path) -> tuple[Detector, Names, Path]:
    """The detector, the names that come with it, and the file that identifies it."""
    if not path.exists():
        raise InputError(f"{path}: No such file or folder; bottom-up weights are not fetched by a hub name")
    if (path / _HUB_FILE).exists():
        path /= _HUB_FILE
    if path.is_dir():
        return *load_stored(path), path / WEIGHTS_FILE
    return load_published(path), Names([], []), path


def _listed(file: Path | None, count: int) -> list[str]:
    names = read_names(file) if file else []
    if names and len(names) != count:
        raise InputError(f"{file}: lists {len(names):,} names, but the detector has {count:,}")
    return names
