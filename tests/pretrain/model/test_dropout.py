import pytest
import torch

from pretrain.model.primitives import QuickDropout


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_it_drops_at_its_rate_keeps_the_mean_and_masks_the_gradient_alike(rate):
    torch.manual_seed(0)
    rows = torch.ones(50_001, 7, requires_grad=True)
    dropped = QuickDropout(rate)(rows)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 7, abs=0.01)
    assert torch.autograd.grad(dropped.sum(), rows)[0].equal(dropped)

    # Four neighbours share a draw, and must still be independent.
    marks = (dropped == 0).flatten()[:-3].view(-1, 4).T.float()
    assert (marks.corrcoef() - torch.eye(4)).abs().max() < 0.015


def test_it_follows_the_seed_and_rests_in_evaluation():
    dropout, rows = QuickDropout(0.5), torch.ones(9, 9)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(dropout(rows))
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    assert dropout.eval()(rows).equal(rows)
