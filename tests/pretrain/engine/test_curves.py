"""Short forms of the two benchmarks that hold a run to one curve."""

import pytest

from benchmarks import chaos, layouts

pytestmark = pytest.mark.slow


def test_uneven_and_idle_ranks_draw_the_curve_of_one_process(tmp_path):
    chosen = [
        layouts.Layout(3, 3, accumulates=False, workers=0),
        layouts.Layout(4, 2, accumulates=True, workers=2),
    ]
    result = layouts.measure(tmp_path, chosen)
    assert result["steps"] == 20 and result["largest_loss_difference"] < 1e-3
    assert min(result["steps_with_an_idle_rank"].values()) > 0


def test_a_run_that_is_killed_again_and_again_draws_the_unbroken_curve(tmp_path):
    result = chaos.measure(tmp_path, kills=3, most_ranks=2, seed=0)
    assert result["passed"], result
    assert sum(result["changing_layout"]["kills"].values()) == 3
