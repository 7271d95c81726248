"""Validating a detector: its mAP and its attribute accuracy, at an IoU of 0.5."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import batched_nms, box_convert, box_iou

from pretrain.detector.batches import DetectorBatches, GroundTruth
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.data.loader import load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward
from pretrain.regions.bottom_up.extractor import NMS_IOU
from pretrain.regions.bottom_up.network import OFFSET_UNITS, ImageOutput
from pretrain.regions.bottom_up.proposals import Size, apply_offsets

_MATCH_IOU = 0.5
_CANDIDATES, _DETECTIONS = 1000, 100  # of an image


class Detections(NamedTuple):
    """The detections in one image, the likeliest first."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor
    attribute_logits: Tensor  # without "none"


class ImageResult(NamedTuple):
    """One image's truth and detections, as rows of class, score, x, y, width and height."""

    truth: NDArray[np.float32]
    detections: NDArray[np.float32]
    attributes: int
    attributes_detections: int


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
    is_detected, likeliest = (box_iou(truth.boxes, detections.boxes) >= _MATCH_IOU).max(1)
    places = detections.attribute_logits[likeliest].argsort(1, descending=True).argsort(1)
    guessed = (places < truth.attributes.sum(1, keepdim=True)) & is_detected[:, None]
    return ImageResult(
        _rows(truth.classes, torch.ones_like(truth.classes), truth.boxes),
        _rows(detections.classes, detections.scores, detections.boxes),
        int(truth.attributes.sum()),
        int((guessed & truth.attributes).sum()),
    )


def detection_metrics(images: list[ImageResult]) -> dict[str, float]:
    """Compute the mAP over the classes that occur, and the attribute accuracy."""
    truth, detections = (
        _by_class(image.truth for image in images),
        _by_class(image.detections for image in images),
    )
    precisions = [_average_precision(truth[number], detections[number]) for number in truth]
    attributes = sum(image.attributes for image in images)
    return {
        "map": float(np.mean(precisions)),
        "attribute_accuracy": sum(image.attributes_detections for image in images) / max(1, attributes),
    }


def _rows(classes: Tensor, scores: Tensor, boxes: Tensor) -> NDArray[np.float32]:
    return torch.column_stack([classes, scores, box_convert(boxes, "xyxy", "xywh")]).cpu().numpy()


def _by_class(images: Iterator[NDArray[np.float32]]) -> dict[int, list[dict[str, Any]]]:
    annotations = defaultdict(list)
    for image, rows in enumerate(images):
        for number, score, *box in rows.tolist():
            annotations[int(number)].append({"image_id": image, "score": score, "bbox": box})
    return annotations


def _average_precision(truth: list[dict[str, Any]], detections: list[dict[str, Any]]) -> float:
    """Compute one class's AP on just the images that have it: COCOeval would visit every image."""
    note_progress()
    images = [{"id": image} for image in {each["image_id"] for each in (*truth, *detections)}]

    def indexed(annotations: list[dict[str, Any]]) -> COCO:
        constant = {"category_id": 1, "iscrowd": 0, "area": 1}
        numbered = [{"id": number, **each, **constant} for number, each in enumerate(annotations, 1)]
        coco = COCO()
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": numbered}
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(truth), indexed(detections), "bbox")
        settings = evaluation.params
        settings.iouThrs, settings.maxDets = np.array([_MATCH_IOU]), [_DETECTIONS]
        settings.areaRng = settings.areaRng[:1]  # that of all sizes
        evaluation.evaluate()
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())
