import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from pretrain.regions.bottom_up.extractor import confidences, select


def plain_confidences(boxes, probabilities):
    best = [0.0] * len(boxes)
    for scores in probabilities.T:
        for box in nms(boxes, scores, 0.3).tolist():
            best[box] = max(best[box], scores[box].item())
    return best


def plain_selection(confidence, min_boxes, max_boxes):
    kept = [box for box, value in enumerate(confidence) if value >= 0.2]
    ranked = sorted(range(len(confidence)), key=lambda box: -confidence[box])
    if len(kept) < min_boxes:
        return ranked[:min_boxes]
    return ranked[:max_boxes] if len(kept) > max_boxes else kept


@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 300),
    classes=st.integers(1, 40),
    spread=st.sampled_from([0, 30, 600]),
    sharpness=st.sampled_from([0.5, 3, 30]),
    has_ties=st.booleans(),
    limits=st.sampled_from([(10, 36), (10, 100), (36, 36), (1, 2)]),
)
def test_the_rule_equals_a_loop_over_the_classes(seed, count, classes, spread, sharpness, has_ties, limits):
    torch.manual_seed(seed)
    corners = spread * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + 100 * torch.rand(count, 2)], 1)
    probabilities = (sharpness * torch.randn(count, classes + 1)).softmax(1)[:, :-1]
    if has_ties:
        boxes, probabilities = (boxes / 16).round(), probabilities.round(decimals=1)

    expected = plain_confidences(boxes, probabilities)
    assert confidences(boxes, probabilities).tolist() == expected
    assert select(boxes, probabilities, *limits).tolist() == plain_selection(expected, *limits)


def test_a_box_that_loses_its_best_class_counts_by_another():
    boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [0, 1, 10, 11.0]])
    probabilities = torch.tensor([[0.75, 0.0], [0.5, 0.25], [0.625, 0.125]])
    assert confidences(boxes, probabilities).tolist() == [0.75, 0.25, 0]
