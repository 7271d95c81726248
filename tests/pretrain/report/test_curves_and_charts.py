import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.report.curves import HEIGHT, MOST_POINTS, WIDTH, Curve, Series, chart, read_curves


@given(st.integers(1, 3000), st.booleans())
def test_points_are_means_of_neighbours_and_leave_no_value_out(count, smooth):
    curve = Curve()
    for step in range(1, count + 1):
        curve.add(step, step**2)
    points, first = curve.points(smooth=smooth), 1
    assert min(count, 40) <= len(points) <= MOST_POINTS
    for middle, value in points:
        steps = np.arange(first, round(2 * middle) - first + 1)
        assert value == pytest.approx((steps**2).mean())
        first += len(steps)
    assert first == count + 1


def test_what_is_no_number_or_no_whole_line_is_left_out(tmp_path):
    records = [{"step": 1, "loss": 3}, {"step": 2, "loss": None, "skipped": True}, {"step": 3, "loss": 1.0}]
    lines = ["\ufeff" + json.dumps(records[0]), "", "\0\0", "[1]", *map(json.dumps, records[1:])]
    (path := tmp_path / "metrics.jsonl").write_text("\r\n".join([*lines, '{"step": 4, "loss": 0.']))
    curves, last_step = read_curves(path)
    assert (list(curves), last_step) == (["loss"], 3)
    assert curves["loss"].points().tolist() == [[1, 3], [3, 1]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x" * 2**21, "line 1 is longer"),
        (json.dumps({"step": 1} | dict.fromkeys(range(600), 0)), "500 figures"),
    ],
    ids=["long", "wide"],
)
def test_limits(tmp_path, content, cause):
    (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_curves(tmp_path / "metrics.jsonl")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1), st.booleans())
def test_any_values_stay_inside_the_axes_and_in_order(values, is_loss):
    points = np.column_stack([np.arange(1, len(values) + 1), sorted(values)])
    drawn = chart("", [Series(0, "training", points)], len(values), is_share=False, is_loss=is_loss)
    xs, ys = np.array(drawn.lines[0].places).T
    assert xs[-1] == WIDTH and HEIGHT >= ys[0] >= ys[-1] >= 0 and (np.diff(ys) <= 0).all()
    assert 2 <= len(drawn.y_ticks) <= 10


@pytest.mark.parametrize(("values", "is_logarithmic"), [([2, 3, 4], False), ([0.1, 1, 10], True)])
def test_a_value_is_drawn_at_the_height_of_its_label(values, is_logarithmic):
    drawn = chart(
        "", [Series(0, "training", np.column_stack([[1, 2, 3], values]))], 3, is_share=False, is_loss=True
    )
    heights = {float(label): y for y, label in drawn.y_ticks}
    assert [y for _, y in drawn.lines[0].places] == [heights[value] for value in values]
    assert drawn.is_logarithmic == is_logarithmic and math.isclose(heights[values[1]], HEIGHT / 2)
