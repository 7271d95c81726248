"""Captions that come with their images: beside them, in tars of other shapes, and in Parquet."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from pretrain.shards.reader import Shards
from tests.pretrain.sharding.inputs import GRID, captions_by_width, jpeg, row, stored, write_files, write_tar

OTHER_SPLITS = ("images_of_other_splits", "rows_of_other_splits")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def shard(vil_pretrain, out):
    def run(*flags):
        extractor = [] if "--features" in flags else GRID
        return vil_pretrain("shard", *flags, "--out", out, "--json", "--workers", 1, *extractor)

    return run


def photo(width):
    return jpeg((width, 40))


def write_parquet(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path


@pytest.mark.parametrize("source", ["--images", "--webdataset"])
def test_captions_beside_images(shard, tmp_path, out, source):
    files = {"0.jpg": photo(40), "0.txt": "\ufeffa text\r\n", "0.json": {"caption": "stale"}}
    files |= {"1.JPG": photo(41), "1.json": {"caption": ["one", "two"]}}
    files |= {"2.input.jpg": photo(42), "2.output.txt": "two suffixes"}
    files |= {"3.jpg": photo(43), "3.jpg.txt": "after the name"}
    files |= {"4.jpg": photo(44), "4.txt": "0 0.5 0.5 0.2 0.1\n"}
    (folder := tmp_path / "download" / "00000").mkdir(parents=True)
    write_files(folder, files) if source == "--images" else write_tar(folder / "0.tar", files)
    assert shard(source, folder.parent).status == 0
    expected = {40: ["a text"], 41: ["one", "two"], 42: ["two suffixes"], 43: ["after the name"], 44: []}
    assert captions_by_width(out) == expected


def test_a_corpus_without_captions_or_images_shows_its_suffixes(shard, tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"0.img": photo(40), "0.cap": "a dog"})
    shard("--webdataset", tar).refused("holds no images", ".cap", ".img")
    log = shard("--webdataset", write_tar(tar, {"0.jpg": photo(40), "0.cap": "a dog"})).err
    assert log.index("holds no captions among files with .cap") < log.index("planned")


def test_parquet_as_the_hub_stores_it(shard, tmp_path, out):
    def write(name, widths, captions):
        images = [width and {"bytes": photo(width), "path": f"{width % 2}.jpg"} for width in widths]
        return write_parquet(tmp_path / "data" / name, image=images, caption=captions)

    write("train-00000-of-00002.parquet", [40, 41, 40, None], [["a", "b"], ["c"], ["d"], ["lost"]])
    write("train-00001-of-00002.parquet", [42], [["another 0.jpg"]])
    write("test-00000-of-00001.parquet", [43], [["held out"]])
    skipped = json.loads(shard("--parquet", tmp_path / "data").out)["skipped"]
    assert skipped == {"missing_images": 1, "duplicates": 1} | dict.fromkeys(OTHER_SPLITS, 1)
    assert captions_by_width(out) == {40: ["a", "b", "d"], 41: ["c"], 42: ["another 0.jpg"]}
    assert not list(out.rglob("images-*"))


def test_longer_conversations_in_parquet_are_counted(shard, tmp_path, out):
    turns = [{"from": "human", "value": "Describe it."}, {"from": "gpt", "value": "a dog"}]
    file = write_parquet(
        tmp_path / "0.parquet", image=[photo(40), photo(41)], conversations=[turns, turns * 2]
    )
    assert json.loads(shard("--parquet", file).out)["skipped"] == {"longer_conversations": 1}
    assert captions_by_width(out) == {40: ["a dog"], 41: []}


def test_caption_files_may_be_given_by_a_pattern(shard, tmp_path, out):
    write_files(
        tmp_path, {f"{n}.csv": f"image,caption\n{n},a dog" for n in (1, 2)} | {"rows": f"{row(1)}\n{row(2)}"}
    )
    shard("--features", tmp_path / "rows", "--captions", tmp_path / "{1..2}.csv")
    assert stored(out).keys() == {"1", "2"}


def test_half_an_emoji_in_a_caption_beside_an_image_is_a_question_mark(shard, tmp_path, out):
    shard("--images", write_files(tmp_path / "in", {"a.jpg": photo(40), "a.json": {"caption": "dog \ud83d"}}))
    assert captions_by_width(out) == {40: ["dog ?"]}


def test_the_columns_of_parquet_may_be_chosen(shard, tmp_path, out):
    file = write_parquet(tmp_path / "0.parquet", before=[photo(40)], after=[photo(41)], words=["a dog"])
    shard("--parquet", file).refused("before, after", "--image_column")
    shard("--parquet", write_parquet(tmp_path / "1.parquet", image=["0.jpg"])).refused("as --captions")
    shard("--parquet", file, "--image_column", "after", "--caption_column", "words")
    assert captions_by_width(out) == {41: ["a dog"]}


def test_one_parquet_file_gives_the_images_of_one_of_its_splits(shard, tmp_path, out):
    images = [{"bytes": photo(width), "path": None} for width in (40, 41)]
    file = write_parquet(tmp_path / "all.parquet", image=images, text=["a", "b"], split=["test", "train"])
    skipped = json.loads(shard("--parquet", file, "--captions", file, "--split", "train").out)["skipped"]
    assert skipped == dict.fromkeys(OTHER_SPLITS, 1)
    assert captions_by_width(out) == {41: ["b"]}


def test_a_placeholder_is_dropped_on_request(shard, tmp_path, out):
    files = {f"dead{n}.jpg": photo(40) for n in range(3)} | {"a.jpg": photo(41), "copy.jpg": photo(41)}
    outcome = shard("--images", write_files(tmp_path / "images", files), "--max_identical", 2)
    assert json.loads(outcome.out)["skipped"] == {"placeholder_images": 3}
    assert stored(out).keys() == {"a", "copy"}


def test_a_row_rule_that_is_off_by_one_is_refused(shard, tmp_path, out):
    urls = "".join(f"thing {n}\thttp://127.0.0.1/{n}\n" for n in (1, 2, 3))
    write_files(tmp_path, {"list.tsv": urls, "rows.tsv": "\n".join(map(row, (1, 2, 3)))})
    flags = "--captions", tmp_path / "list.tsv", "--features", tmp_path / "rows.tsv", "--image_name"
    shard(*flags, "{row0}").refused("finds 2 files, but 3")
    shard(*flags, "{row1}")
    assert stored(out)["2"][0].captions == ["thing 2"]


def test_a_background_line_does_not_shift_the_class_names(shard, tmp_path, out):
    names = "\n".join(["__background__", *(f"class {n}" for n in range(29))])
    write_files(
        tmp_path, {"names.txt": names, "names.json": names.split("\n"), "rows.tsv": row(1, columns=10)}
    )
    shard("--features", tmp_path / "rows.tsv", "--class_names", tmp_path / "names.json").refused("JSON")
    write_files(tmp_path, {"names.csv": f"name\n{names}"})
    shard("--features", tmp_path / "rows.tsv", "--class_names", tmp_path / "names.csv").refused("first line")
    for first in ("Background", "name"):
        doubtful = write_files(tmp_path, {"doubtful": names.replace("__background__", first)}) / "doubtful"
        shard("--features", tmp_path / "rows.tsv", "--class_names", doubtful).refused(first, "__background__")
    shard("--features", tmp_path / "rows.tsv", "--class_names", tmp_path / "names.txt")
    shards = Shards([out])
    found = np.take(shards.extractor.class_names, shards.regions(0).class_ids[:, 0])
    assert found.tolist() == ["class 0", "class 7", "class 28"]


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("--features", "detections.hdf5", "HDF5 is not read; give features as"),
        ("--features", "features.lmdb/data.mdb", "LMDB is not read"),
        ("--features", "npy/1.npy", ".npy is not read"),
        ("--images", "photos.zip", "unpack it first"),
    ],
)
def test_a_format_that_is_not_read_is_named(shard, tmp_path, flag, name, message):
    write_files(tmp_path, {name: b"\x89"})
    shard(flag, tmp_path / name.partition("/")[0]).refused(message)
