import pytest
import torch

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
