"""What `shard` does by default with input that would spoil a model: it leaves it out, or refuses."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from pretrain.common.hub import weights_folder
from pretrain.sharding import sources
from pretrain.shards.format import read_manifest
from pretrain.shards.reader import Shards
from tests.pretrain.sharding.inputs import GRID, captions_by_width, jpeg, row, stored, write_files, write_tar

URL = "http://127.0.0.1"


@pytest.fixture
def shard(vil_pretrain, tmp_path, monkeypatch):
    """Writes some files, and shards them into a new `out`."""
    monkeypatch.chdir(tmp_path)

    def run(files, flags):
        write_files(tmp_path, files)
        shutil.rmtree("out", ignore_errors=True)
        extractor = [] if "--features" in flags or "--shards" in flags else GRID
        return vil_pretrain("shard", *flags.split(), "--out=out", "--json", "--workers=1", *extractor)

    return run


def image(width):
    return jpeg((width, 40))


def captioned(name, width):
    return {f"{name}.jpg": image(width), f"{name}.txt": "a dog"}


def skipped(outcome):
    return json.loads(outcome.out)["skipped"]


def table(*rows):
    return "\n".join(["image,caption", *(f"{name},a dog" for name in rows)])


FLAT = {"photos/a.jpg": image(41), "photos/b.jpg": image(42)}
NESTED = {"photos/train/a.jpg": image(41), "photos/Test/b.jpg": image(42)}
LISTED = "--images photos --captions c.csv"
SPLIT_CORPORA = {
    "column": (FLAT | {"c.csv": "image,caption,split\nb.jpg,a dog,test\na.jpg,a dog,Train"}, LISTED),
    "file names": (
        FLAT | {"train.csv": table("a.jpg"), "my_test.csv": table("b.jpg")},
        "--images photos --captions my_test.csv train.csv",
    ),
    "listed folders": (NESTED | {"c.csv": table("train/a.jpg", "Test/b.jpg")}, LISTED),
    "folders": (NESTED | {"c.csv": table("a.jpg", "b.jpg")}, LISTED),
    "captions beside": (captioned("photos/train/a", 41) | captioned("photos/test/b", 42), "--images photos"),
    "tars": ({}, "--webdataset tars"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT_CORPORA)
def test_only_the_training_split_is_taken_unless_others_are_named(shard, tmp_path, name):
    (tmp_path / "tars").mkdir()
    for split, width in ("train", 41), ("test", 42):
        write_tar(tmp_path / f"tars/cc-{split}-000.tar", captioned("0", width))
    files, flags = SPLIT_CORPORA[name]
    assert skipped(shard(files, flags))["images_of_other_splits"] == 1
    assert captions_by_width(tmp_path / "out").keys() == {41}
    for split, widths in ("test", {42}), ("all", {41, 42}):
        shard({}, f"{flags} --split {split}")
        assert captions_by_width(tmp_path / "out").keys() == widths
        assert read_manifest(tmp_path / "out").flags == {"split": [split]}
    shard({}, f"{flags} --split val").refused("its splits are test, train, not val")


@pytest.mark.parametrize("held_out", ["test", "val"])  # one sorts before `train`, and one after
def test_an_image_that_is_also_in_a_held_out_file_stays_out_of_training(shard, held_out):
    files = {"train.tsv": f"{row(1)}\n{row(2)}", f"{held_out}.tsv": row(1), "c.csv": table(1, 2)}
    flags = f"--features train.tsv {held_out}.tsv --captions c.csv"
    for split, kept in ("", "2"), (f"--split {held_out}", "1"):
        assert shard(files, f"{flags} {split}").status == 0
        assert [record.id for record in Shards(["out"]).records()] == [kept]


def test_held_out_splits_alone_are_refused_and_images_without_captions_are_all_taken(shard):
    shard(FLAT | {"c.csv": "image,caption,split\na.jpg,x,val\nb.jpg,y,test"}, LISTED).refused("none is for")
    assert json.loads(shard(NESTED, "--images photos").out)["images"] == 4


def test_many_missing_images_are_refused_but_half_of_a_list_of_urls_may_be_dead(shard, tmp_path):
    rng = np.random.default_rng(0)
    rows = "\n".join(row(number, features=rng.random((3, 10), "f4")) for number in range(12))
    flags = "--features rows.tsv --captions c.csv"
    shard({"rows.tsv": rows, "c.csv": table(*range(20))}, flags).refused("8 missing images among 20", "12")
    assert not list(tmp_path.glob("out/*.tar"))
    assert skipped(shard({}, f"{flags} --max_damaged 0.5"))["missing_images"] == 8
    flags += " --image_name {basename}"
    assert shard({"c.csv": table(*(f"{URL}/{n}" for n in range(24)))}, flags).status == 0
    shard({"c.csv": table(*(f"{URL}/{n}" for n in range(25)))}, flags).refused("13 missing", "50%")


def test_a_dead_links_placeholder_is_left_out_and_many_named_copies_are_refused(shard, tmp_path):
    files = {}
    for number in range(7):
        files |= captioned(number, 41 if number < 4 else 42) | {f"{number}.json": {"url": f"{URL}/{number}"}}
    write_tar(tmp_path / "0.tar", files)
    assert skipped(shard({}, "--webdataset 0.tar"))["placeholder_images"] == 4
    assert captions_by_width(tmp_path / "out").keys() == {42}

    shard({f"photos/{n}.jpg": image(41) for n in range(11)}, "--images photos").refused("--max_identical")
    assert json.loads(shard({}, "--images photos --max_identical 11").out)["identical_images"] == 11
    rows = {"rows.tsv": "\n".join(row(10**n) for n in range(11)), "c.csv": table(*(10**n for n in range(11)))}
    shard(rows, "--features rows.tsv --captions c.csv").refused("more than 10 images have its bytes")


def test_a_urls_login_and_query_are_neither_stored_nor_logged(shard, tmp_path, vil_pretrain):
    urls = [f"http://me:secret@127.0.0.1/get?key=secret{number}" for number in range(3)]
    files = {f"{n}.jpg": image(40 + n) for n in (0, 1)} | {f"{n}.json": {"url": urls[n]} for n in (0, 1)}
    write_tar(tmp_path / "0.tar", files)
    captions = {"c.tsv": "".join(f"thing {number}\t{url}\n" for number, url in enumerate(urls))}
    log = shard(captions, "--webdataset 0.tar --captions c.tsv").err
    assert "lacks 1 images: http://127.0.0.1/get" in log and "secret" not in log
    (tmp_path / "out").rename("old")
    shard({}, "--shards old --captions c.tsv")  # the hashes still join
    assert captions_by_width(tmp_path / "out") == {40: ["thing 0"], 41: ["thing 1"]}
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("old/shard-*"))


def test_no_folder_of_this_machine_is_stored(shard, tmp_path):
    shutil.copytree(weights_folder("timm/resnet18.a1_in1k"), "resnet")
    shard(FLAT | {"c.csv": table(tmp_path / "photos/a.jpg")}, f"{LISTED} --weights resnet")
    assert read_manifest(tmp_path / "out").extractor.settings["weights"] == "./resnet"
    assert [(record.id, record.file) for record, _ in stored(tmp_path / "out").values()] == [("a", "a.jpg")]
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in tmp_path.glob("out/[!.]*"))


def test_every_file_in_a_folder_is_read_or_counted(shard, tmp_path):
    files = {"a.jfif": image(41), "a.txt": "One dog.\r\nA dog that sits on\r\nthe lawn.\r\n\r\n"}
    files |= {"b": image(42), "b.txt": "a cat\na tabby cat", "c.jpg": image(43), "c.png": image(44)}
    files |= {"c.mov": "video", "d.heic": "cut short", "stray.txt": "no image", "e.cr3": "raw", ".f.jpg": ""}
    outcome = shard({f"photos/{name}": content for name, content in files.items()}, "--images photos")
    assert skipped(outcome) == {"other_files": 4, "unreadable_images": 1} and "1 .cr3" in outcome.err
    assert captions_by_width(tmp_path / "out") == {
        **{41: ["One dog.", "A dog that sits on the lawn."], 42: ["a cat", "a tabby cat"]},
        **{43: [], 44: []},
    }


def test_boxes_that_ignore_exif_follow_the_turn(shard, tmp_path):
    files, patches = {}, {}
    for orientation in (1, 3, 6):
        (pixels := Image.new("L", (80, 40))).paste(255, (8, 8, 24, 16))
        pixels.getexif()[0x0112] = orientation
        pixels.save(content := io.BytesIO(), "JPEG", exif=pixels.getexif())
        files[f"photos/{orientation}.jpg"] = content.getvalue()
        patches[str(orientation)] = ImageOps.exif_transpose(pixels).getbbox()
    files["boxes.json"] = {
        "images": [{"id": name, "file_name": f"{name}.jpg", "width": 160, "height": 80} for name in patches],
        "annotations": [{"image_id": name, "bbox": [16, 16, 32, 16]} for name in patches],
    }
    shard(files, "--images photos --boxes boxes.json")
    regions = {name: own for name, (_, own) in stored(tmp_path / "out").items()}
    assert {name: tuple(own.boxes[0].round()) for name, own in regions.items()} == patches
    assert regions["1"].orientation is None and regions["6"].orientation.tolist() == [6]


def test_a_log_shows_the_progress_within_a_shard(shard, monkeypatch):
    monkeypatch.setattr(sources, "SECONDS_BETWEEN_LOGS", 0)
    log = shard({"rows.tsv": "\n".join(map(row, range(3)))}, "--features rows.tsv").err
    assert log.index("planned") < log.index("images: 2 of 3") < log.index("wrote")


def test_whole_paths_inside_the_source_lose_the_folder_that_they_share(shard, tmp_path):
    names = ["/home/alice/cats/1", "/home/alice/dogs/1"]
    write_tar(tmp_path / "0.tar", captioned(names[0], 41) | captioned(names[1], 42))
    for flags in "--webdataset 0.tar", "--features rows.tsv":
        shard({"rows.tsv": "\n".join(map(row, names))}, flags)
        assert stored(tmp_path / "out").keys() == {"cats/1", "dogs/1"}
        assert not any(b"alice" in path.read_bytes() for path in tmp_path.glob("out/[!.]*"))
