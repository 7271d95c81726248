"""Validating a detector: its mAP and its attribute accuracy, at an IoU of 0.5."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from pretrain.detector.batches import DetectorBatches, GroundTruth
from pretrain.engine.data.loader import load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward
from pretrain.regions.bottom_up.extractor import NMS_IOU
from pretrain.regions.bottom_up.network import OFFSET_UNITS, ImageOutput
from pretrain.regions.bottom_up.proposals import Size, apply_offsets

_MATCH_IOU = 0.5
_CANDIDATES, _DETECTIONS = 1000, 100  # of an image
_RECALLS = np.linspace(0, 1, 101)


class Detections(NamedTuple):
    """The detections in one image, the likeliest first."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor
    attribute_logits: Tensor  # without "none"


class ImageResult(NamedTuple):
    """The classes of one image's objects, its detections with their verdicts, and its attributes' counts."""

    true_classes: NDArray[np.int64]
    classes: NDArray[np.int64]
    scores: NDArray[np.float32]
    is_hit: NDArray[np.bool_]
    attributes: int
    attributes_found: int


@torch.no_grad()
def validate(
    model: Forward,
    ranks: Ranks,
    *,
    batches: DetectorBatches,
    micro_batch_size: int,
    workers: int | None = None,
) -> dict[str, float]:
    own: dict[int, ImageResult] = {}
    for batch, counted in load_epoch(batches, micro_batch_size, ranks, workers):
        detections = map(detections_of, model(batch.normalised(), batch.sizes).images(), batch.sizes)
        if counted:
            own.update(zip(batch.keys, map(score_image, detections, batch.truths()), strict=True))
    # In an order of their own, or tied scores would make the mAP depend on the ranks.
    results = sorted(chain(*(part.items() for part in ranks.gather(own))))
    return detection_metrics([image for _, image in results])


def detections_of(image: ImageOutput, size: Size) -> Detections:
    """Pick an image's detections. Unlike regions, they move by their class's offsets, and share proposals."""
    predicted = image.predictions
    probabilities = predicted.class_logits.softmax(1)[:, :-1]
    scores, places = probabilities.flatten().topk(min(_CANDIDATES, probabilities.numel()))
    rows, classes = places // probabilities.shape[1], places % probabilities.shape[1]
    offsets = predicted.offsets[rows, classes] * scores.new_tensor(OFFSET_UNITS)
    boxes = apply_offsets(image.boxes[rows], offsets, size)
    kept = batched_nms(boxes, scores, classes, NMS_IOU)[:_DETECTIONS]
    return Detections(boxes[kept], classes[kept], scores[kept], predicted.attribute_logits[rows[kept], :-1])


def score_image(detections: Detections, truth: GroundTruth) -> ImageResult:
    """Score an image. An object with k attributes gets the k best guesses of its likeliest detection."""
    overlaps = box_iou(truth.boxes, detections.boxes)
    is_detected, likeliest = (overlaps >= _MATCH_IOU).max(1)
    places = detections.attribute_logits[likeliest].argsort(1, descending=True).argsort(1)
    guessed = (places < truth.attributes.sum(1, keepdim=True)) & is_detected[:, None]
    return ImageResult(
        true_classes=truth.classes.cpu().numpy(),
        classes=detections.classes.cpu().numpy(),
        scores=detections.scores.cpu().numpy(),
        is_hit=_hits((overlaps * (truth.classes[:, None] == detections.classes)).cpu().numpy()),
        attributes=int(truth.attributes.sum()),
        attributes_found=int((guessed & truth.attributes).sum()),
    )


def _hits(overlaps: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Whether each detection, in turn, finds an object still free. `overlaps` is [objects, detections]."""
    hits, overlaps = [], overlaps[::-1]  # of two equally close objects, pycocotools takes the later
    for column in overlaps.T:
        hits.append(column.max() >= _MATCH_IOU)
        if hits[-1]:
            overlaps[column.argmax()] = 0
    return np.array(hits)


def detection_metrics(images: list[ImageResult]) -> dict[str, float]:
    """Compute the mAP over the classes that occur, and the attribute accuracy."""
    *columns, attributes, found = zip(*images, strict=True)
    true_classes, classes, scores, is_hit = map(np.concatenate, columns)
    ranked = np.argsort(-scores, kind="stable")
    classes, is_hit = classes[ranked], is_hit[ranked]
    precisions = [
        _average_precision(is_hit[classes == number], count)
        for number, count in Counter(true_classes.tolist()).items()
    ]
    return {"map": float(np.mean(precisions)), "attribute_accuracy": sum(found) / max(1, sum(attributes))}


def _average_precision(is_hit: NDArray[np.bool_], object_count: int) -> float:
    """COCO's AP of ranked detections: the mean, over 101 recalls, of the best precision from there on."""
    hits = is_hit.cumsum()
    precisions = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 for a recall that is never reached
    best = np.maximum.accumulate(precisions[::-1])[::-1]
    return best[np.searchsorted(hits / object_count, _RECALLS)].mean()
