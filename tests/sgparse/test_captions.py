import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgparse import MAX_CHARACTERS
from sgparse.captions import read_captions
from sgparse.files import BadInput


def read(content, input_format, column=None):
    return [caption for _, caption in read_captions(io.StringIO(content), "in", input_format, column)]


@pytest.mark.parametrize(
    ("content", "input_format", "column", "expected"),
    [
        (
            '{"id": 1, "Caption": "a"}\n\n"b"\n{"text": null}\n{"text": 1.50}',
            "jsonl",
            None,
            ["a", "", "b", "", "1.50"],
        ),
        ('{"Alt": "a", "alt": "b", "caption": "c"}', "jsonl", "alt", ["b"]),
        ('id,caption\n1,"a, b"\n\n,\n2,NA\n3,"c\nd"\n', "csv", None, ["a, b", "", "", "NA", "c\nd"]),
        ("My captions;;\n\nid; Alt Text ;\n1;a, b;\n", "csv", None, ["a, b"]),
        ('caption\tid\n"a" b\t1\n"c ""d"""\t2\n"e\t3\n', "tsv", None, ['"a" b', '"c ""d"""', '"e']),
        ('caption\tid\n"a\nb"\t1\n"c ""d"""\t2\n', "tsv", None, ["a\nb", 'c "d"']),
        ("id,caption\n1,a\nCaption,id\nb,2\n", "csv", None, ["a", "b"]),
        ("a, b\thttp://127.0.0.1/1\nc\thttp://127.0.0.1/2\n", "tsv", "1", ["a, b", "c"]),
        ("caption,kind\na,text\n", "csv", None, ["a"]),
        ("1,a\n2,b\n", "csv", "2", ["a", "b"]),
    ],
)
def test_each_line_or_row_gives_one_caption(content, input_format, column, expected):
    assert read(content, input_format, column) == expected


@given(st.lists(st.text('ab ,;"\t\n')), st.sampled_from(",;"))
def test_what_the_csv_module_writes_is_read_back(captions, delimiter):
    writer = csv.writer(
        file := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n"
    )
    writer.writerows([("id", "caption"), *enumerate(captions)])
    assert read(file.getvalue(), "csv") == captions


@pytest.mark.parametrize(
    ("content", "input_format", "message"),
    [
        ('"a"\n{"caption": ', "jsonl", "line 2: expected a whole JSON value"),
        ('{"alt": "a"}', "jsonl", "line 1: no key caption or .* --column"),
        ('{"caption": ["a", "b"]}', "jsonl", "line 1: the caption must be one string"),
        ("[" * 100_000, "jsonl", "line 1: nested too deeply"),
        (f'\n"{"x" * (MAX_CHARACTERS + 1)}"', "jsonl", "line 2: the caption is longer"),
        ("id,alt\n1,a\n", "csv", "no header names caption or .* --column"),
        ("a dog\tu1\ntext\tu2\na cat\tu3\n", "tsv", "line 2: looks like a header, but has whole rows above"),
        ("caption,caption\na,b\n", "csv", "line 1: two columns"),
        ('title\nid,caption\n1,"a\nb"\n2,a, b\n', "csv", "line 5: expected 2 cells, not 3; put quotes"),
        ('id,caption\n1,"a\n2,b\n', "csv", "line 2: unexpected end of data"),
        ("id\tcaption\n1\ta\nb\n", "tsv", "line 3: expected 2 cells, not 1"),
        ('caption,"image\nid"\na,1\n', "csv", "line 1: a quoted cell of the header goes on"),
        ("Description,Holidays\n\nid,caption\n1,a\n", "csv", "line 3: looks like a second header"),
        ("Description\nid;caption\n1;a\n", "csv", "line 2: looks like a second header"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_by_its_line(content, input_format, message):
    with pytest.raises(BadInput, match=message):
        read(content, input_format)


@pytest.mark.parametrize("input_format", ["text", "jsonl", "csv"])
def test_an_endless_line_is_refused_without_reading_it_all(input_format):
    file = io.StringIO("x" * 3_000_000)
    with pytest.raises(BadInput, match="line 1: longer than the limit"):
        next(read_captions(file, "in", input_format, None))
    assert file.tell() < 1_100_000
