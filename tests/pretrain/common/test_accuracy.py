import itertools

import numpy as np
import pytest
import torch

from pretrain.common.accuracy import accuracy, chance_of_hit, count_ahead
from pretrain.common.commandline import print_result


def test_an_accuracy_comes_with_chance_and_wilsons_interval(capsys):
    figures = accuracy("r1", np.arange(100) < 81, 0.25, scale=100)
    assert figures == {"r1": 81, "r1_chance": 25, "r1_interval": pytest.approx([72.22, 87.49], abs=0.01)}
    print_result({"images": 30, "recall": figures, **accuracy("empty", [], 0.5)}, as_json=False)
    assert capsys.readouterr().out.splitlines() == [
        "images                  30",
        "recall                  r1 81.0  (95% interval 72.2212 to 87.4852; chance 25.0)",
        "empty                   no score",
    ]


def test_the_interval_covers_the_truth_when_the_examples_of_an_image_go_together():
    rng, images = np.random.default_rng(0), np.arange(60).repeat(5)
    bounds = [
        accuracy("a", rng.random(300) < rng.beta(0.3, 0.7, 60)[images], 0, images)["a_interval"]
        for _ in range(400)
    ]
    assert 0.92 < np.mean([low <= 0.3 <= high for low, high in bounds]) < 0.98


def test_a_tie_is_a_rival_even_if_rounding_breaks_it():
    scores = torch.tensor([[3, 3, 0], [3 + 1e-6, 3, 0], [3.001, 3, -torch.inf], [0, 1, 2], [0, 1, 2]])
    right = torch.tensor([[1, 0, 0], [1, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 0]]).bool()
    assert count_ahead(scores, right).tolist() == [1, 1, 0, 0, 3]


@pytest.mark.parametrize(("right", "top"), [(0, 1), (1, 1), (2, 3), (1, 5), (1, 10), (0, 10), (5, 1)])
def test_chance_is_the_share_of_all_rankings_that_hit(right, top):
    hits = [min(order[:top]) < right for order in itertools.permutations(range(5))]
    assert chance_of_hit([right], 5, top) == pytest.approx([np.mean(hits)])


def test_one_percent_at_a_chance_of_one_percent_is_still_a_score(capsys):
    figures = accuracy("overall", np.arange(100) < 1, 0.01, scale=100) | accuracy("r10", [1, 1], 1)
    print_result(figures, as_json=False)
    overall, recall = capsys.readouterr().out.splitlines()
    assert "1.0  (95% interval" in overall and recall.endswith("no score")
