import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.inference.outputs import spreadsheet_cell, write_arrays, write_table

TEXTS = st.text("=+-@ \t\r\n\"',;a1é", max_size=5)


@pytest.mark.parametrize("text", ["=1+1", "+44 20", "+1", "-2+3", "-", "@SUM(A1)", "\t=1", " =1", "-1\n=1"])
def test_a_formula_stays_text(text):
    assert spreadsheet_cell(text) == f"'{text}"


@pytest.mark.parametrize("value", ["a=b", "-3", -0.5, -1e-07, "'quoted'"])
def test_other_cells_and_negative_numbers_are_unchanged(value):
    assert spreadsheet_cell(value) == str(value)


@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4),
    st.sampled_from([(".csv", ","), (".TSV", "\t")]),
)
def test_any_text_comes_back_in_its_own_cell(tmp_path_factory, rows, form):
    path = tmp_path_factory.getbasetemp() / f"table{form[0]}"
    write_table(path, rows[0], rows[1:])
    with path.open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file, delimiter=form[1])) == [list(map(spreadsheet_cell, row)) for row in rows]


def test_numpy_reads_the_arrays_without_pickle(tmp_path):
    names, vectors = ["é", "", "😀bc"], np.arange(6).reshape(3, 2)
    write_arrays(tmp_path / "a.npz", {"name": ("U3", (3,), names), "vector": ("f4", (3, 2), vectors)})
    stored = np.load(tmp_path / "a.npz")
    assert stored["name"].tolist() == names and stored["vector"].tolist() == vectors.tolist()


def test_a_failure_leaves_the_earlier_table(tmp_path):
    (path := tmp_path / "table.csv").write_text("earlier")
    with pytest.raises(ZeroDivisionError):
        write_table(path, ["share"], ([1 / number] for number in (1, 0)))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
