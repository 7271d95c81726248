import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pretrain.detector.batches import GroundTruth
from pretrain.detector.validation import Detections, detection_metrics, score_image

LEFT, RIGHT = [0.0, 0, 10, 10], [20.0, 0, 30, 10]
NEAR_LEFT, OFF_LEFT = [3.0, 0, 13, 10], [4.0, 0, 14, 10]  # IoUs of 0.54 and 0.43


def image(objects, detections):
    truth = GroundTruth(*(torch.tensor(column) for column in zip(*objects, strict=True)))
    return score_image(Detections(*(torch.tensor(column) for column in zip(*detections, strict=True))), truth)


def test_figures_that_were_worked_out_by_hand():
    first = image(
        [(LEFT, 0, [True, True, False]), (RIGHT, 1, [False, False, True])],
        [(NEAR_LEFT, 0, 0.7, [3.0, 1, 2]), (LEFT, 2, 0.6, [3.0, 2, 1]), (RIGHT, 1, 0.5, [1.0, 2, 3])],
    )
    second = image([(LEFT, 0, [True, False, False])], [(OFF_LEFT, 0, 0.9, [3.0, 2, 1])])
    # Class 0 has a precision of 1/2 at 51 of 101 recalls, class 1 is perfect, and class 2 does not occur.
    expected = {"map": (0.5 * 51 / 101 + 1) / 2, "attribute_accuracy": 2 / 4}
    assert detection_metrics([first, second]) == pytest.approx(expected)


def test_a_class_that_is_never_detected_scores_zero():
    missed = image([(LEFT, 0, [False])], [(LEFT, 1, 0.9, [1.0])])
    assert detection_metrics([missed]) == {"map": 0, "attribute_accuracy": 0}


def coco_of(images):
    """From each image's (box, class, score) rows."""
    rows = [(number, *row) for number, own in enumerate(images) for row in own]
    annotations = [
        {"id": row, "image_id": number, "category_id": kind, "score": score, "iscrowd": 0, "area": 1}
        | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
        for row, (number, (x1, y1, x2, y2), kind, score) in enumerate(rows, 1)
    ]
    coco, numbers = COCO(), [{"id": number} for number in range(max(3, len(images)))]
    coco.dataset = {"images": numbers, "categories": numbers[:3], "annotations": annotations}
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(30))
def test_the_map_is_that_of_pycocotools_also_with_ties(seed):
    rng = np.random.default_rng(seed)

    def rows(most):
        count = rng.integers(1, most)
        corners = rng.integers(0, 3, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(2, 5, (count, 2))]).astype(float)
        scores = np.sort(rng.integers(1, 8, count))[::-1] / 8
        return list(zip(boxes.tolist(), rng.integers(0, 3, count).tolist(), scores.tolist(), strict=True))

    truths, detections = [rows(9) for _ in range(6)], [rows(30) for _ in range(6)]
    evaluation = COCOeval(coco_of(truths), coco_of(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    precisions = evaluation.eval["precision"][0, :, :, 0, -1]
    results = [
        image([(box, kind, [False]) for box, kind, _ in truth], [(*row, [0.0]) for row in found])
        for truth, found in zip(truths, detections, strict=True)
    ]
    assert detection_metrics(results)["map"] == pytest.approx(precisions[precisions >= 0].mean(), abs=1e-12)
