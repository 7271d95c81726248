import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.corpora.tables import read_table
from pretrain.inference.outputs import write_table

COLUMNS = {"image": ("file_name", "image"), "caption": ("caption", "text"), "split": ("split",)}
CELLS = [("000", "NA"), ("2.00", 'a 12" pizza'), ("c.jpg", "un café")]
CLEAN = "image,caption\n" + "".join(f"{image},{caption}\n" for image, caption in CELLS)


def read(folder, content, encoding="utf-8", **settings):
    (folder / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_table(folder / "table", COLUMNS, encoding, optional=["split"], **settings))


def cells(rows):
    return [(row["image"], row["caption"]) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "| "),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace("c.jpg,un café", "\ufeffCaption,Image\nun café,c.jpg"),
        json.dumps([{"image": image, "caption": caption} for image, caption in CELLS]),
        json.dumps({"info": {}, "data": [{"image": image, "text": text} for image, text in CELLS]}, indent=1),
        CLEAN.replace("image,caption", '"File Name","TEXT"'),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        'Our "captions, by image\n\n' + CLEAN,
        CLEAN.replace("c.jpg", "image,caption\nc.jpg"),
        '{"image": "000", "Caption": "NA"}\n\n{"image": 2.00, "text": "a 12\\" pizza", "more": [1]}\n'
        + json.dumps({"image": "c.jpg", "caption": "un café"}),
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    assert cells(read(tmp_path, content)) == CELLS


def test_parquet_reads_like_text_and_keeps_its_numbers(tmp_path):
    table = pyarrow.table({"Image": [7, 8], "caption_1": ["NA", None], "caption_2": [["a", "b"], ["c"]]})
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    rows = read(tmp_path, content.getvalue(), lists=["caption"])
    assert [(row.raw("image"), row.texts("caption")) for row in rows] == [(7, ["NA", "a", "b"]), (8, ["c"])]
    with pytest.raises(InputError, match="table: is not a readable Parquet file"):
        read(tmp_path, content.getvalue()[:-9])


@pytest.mark.parametrize(
    "content",
    [
        "image,caption_1,Caption 2,caption3\n1,a dog,,it's up\n",
        """image,caption\n1,"['a dog', ""it's up""]"\n""",
    ],
)
def test_several_captions_in_a_row(tmp_path, content):
    [row] = read(tmp_path, content, lists=["caption"])
    assert row.texts("caption") == ["a dog", "it's up"]


def test_a_list_that_pandas_wrote_may_hold_numbers_and_gaps(tmp_path):
    content = """image,caption\n1,"['a', None, nan]"\n2,"[1, 2.5]"\n3,[1]\n4,"[1, or so]"\n"""
    texts = [row.texts("caption") for row in read(tmp_path, content)]
    assert texts == [["a", "", ""], ["1", "2.5"], ["[1]"], ["[1, or so]"]]


def test_a_workbook_or_a_pickle_is_refused_with_what_to_do(tmp_path):
    with pytest.raises(InputError, match="save the sheet as CSV"):
        read_table(tmp_path / "captions.XLSX", COLUMNS)
    with pytest.raises(InputError, match="a pickle is not read"):
        read_table(tmp_path / "captions.pkl", COLUMNS)


@given(
    st.lists(st.tuples(*[st.text('a",;\t\n é', max_size=6).map(lambda text: f"x{text}y")] * 2), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    if delimiter == "\t":
        rows = [tuple(cell.replace("\t", " ") for cell in row) for row in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("image", "caption"), *rows])
    assert cells(read(tmp_path_factory.mktemp("table"), text.getvalue())) == rows


@pytest.mark.parametrize(
    "captions", [['"Stop" on a sign', '"all quoted"'], ['"never closed', "b"], ['"opened', "b", 'it is 12"']]
)
def test_a_quote_in_a_plain_tsv_is_text(tmp_path, captions):
    content = "image\tcaption\n" + "".join(f"a\t{caption}\n" for caption in captions)
    assert cells(read(tmp_path, content)) == [("a", caption) for caption in captions]


def test_rows_know_their_line_and_hold_the_columns_that_exist(tmp_path):
    rows = read(tmp_path, 'title\nsplit,image,caption,file_name\nval,1,"two\nlines",a\n\n,2,x,b\n')
    assert [(row.place[-6:], row["image"], row["caption"], row["split"]) for row in rows] == [
        ("line 3", "a", "two\nlines", "val"),
        ("line 6", "b", "x", ""),
    ]
    assert rows[1].cells == {"split": "", "image": "2", "caption": "x", "file_name": "b"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    line = 4 if encoding == "cp1252" else 1
    with pytest.raises(InputError, match=f"table: line {line} is not UTF-8.*--encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert cells(read(tmp_path, CLEAN.encode(encoding), encoding=encoding)) == CELLS
    with pytest.raises(InputError, match="no such text encoding"):
        read(tmp_path, CLEAN, encoding="base64")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("image,words\na,b\n", r"no header names the caption \(caption, text\)"),
        ("image,caption,Caption\n", "line 1: two columns are named caption"),
        ("image,caption\na,red, round\n", "line 2: expected 2 cells, not 3"),
        ('image,caption\na,b\nc,"open\nd,e\n', "line 3: .* must end with one"),
        ("image,caption\na," + "x" * 10**6, "line 2: longer than the limit"),
        (json.dumps({n: [{"image": n, "text": n}] for n in "ab"}), "has rows under a and b"),
        ('{"image": "a"}', "has no key for the caption"),
        ('{"image": "a", "caption": ["b"]}', "line 1: caption must be text"),
        ('{"image": "a", "caption": "b"}\n{"image"', "line 2: is not one JSON object"),
        ('{"image": ' + "[" * 10**5, "line 1: is nested more than 64 deep"),
    ],
    ids=range(11),
)
def test_faults_are_named_with_their_place(tmp_path, content, message):
    with pytest.raises(InputError, match=f"table: {message}"):
        cells(read(tmp_path, content))


@given(st.lists(st.text(st.sampled_from("\\ud8é\ud83d\ude00")), max_size=3), st.integers(0, 40))
def test_half_an_emoji_in_json_is_a_question_mark(tmp_path_factory, texts, shift):
    """Also where the reader's buffer ends inside an escape."""
    content = json.dumps([{"image": "a" * (2**16 - 30 - shift), "caption": text} for text in texts])
    expected = [row["caption"].encode(errors="replace").decode() for row in json.loads(content)]
    assert [row["caption"] for row in read(tmp_path_factory.mktemp("half"), content)] == expected


def test_an_id_keeps_its_type(tmp_path):
    lines = [json.dumps({"image": name, "caption": ""}) for name in (0, 7.0, "7", "07", "")]
    assert [row.identifier("image") for row in read(tmp_path, "\n".join(lines))] == [0, 7, "7", "07", None]


def test_a_table_that_a_command_wrote_is_read_back(tmp_path):
    texts = ["=1+1", "-5", "- a list", "@home", "'tis", 'a "b"', "two\nlines"]
    for name in ("out.csv", "out.tsv", "out.jsonl"):
        write_table(tmp_path / name, ["image", "caption"], [("a", text) for text in texts])
        assert [row["caption"] for row in read_table(tmp_path / name, COLUMNS, optional=["split"])] == texts


def test_a_quoted_cell_of_a_tsv_may_span_the_lines_that_are_looked_ahead(tmp_path):
    rows = [(str(number), "three\nshort\nlines") for number in range(700)]
    csv.writer(text := io.StringIO(), delimiter="\t").writerows([("image", "caption"), *rows])
    assert cells(read(tmp_path, text.getvalue())) == rows
