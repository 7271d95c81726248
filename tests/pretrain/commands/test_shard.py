"""Images, in folders and in tars, joined to their captions."""

import gzip
import json
import zlib

import pytest

from pretrain.corpora.img2dataset import read_tar
from tests.pretrain.sharding.inputs import (
    GRID,
    captions_by_width,
    jpeg,
    stored,
    write_files,
    write_tar,
)
from tests.support import shared, write_json

URL = "http://127.0.0.1"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def shard(vil_pretrain, out):
    return lambda *flags: vil_pretrain("shard", *flags, "--out", out, "--json", "--workers", 1, *GRID)


@pytest.fixture
def folder(tmp_path):
    """Photographs of the given widths, and their captions."""

    def write(widths, captions):
        files = {
            name: jpeg((width, 40)) if isinstance(width, int) else width for name, width in widths.items()
        }
        write_files(tmp_path, {"captions": captions})
        return "--images", write_files(tmp_path / "images", files), "--captions", tmp_path / "captions"

    return write


def sample(key, width, caption, **note):
    return {f"{key}.jpg": jpeg((width, 40)), f"{key}.json": note, f"{key}.txt": caption}


def test_unreadable_and_missing_images_are_named_and_counted(shard, folder):
    names = ["red.jpg", "broken.jpg", "gone.jpg", "blue.jpg"]
    content = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": n, "caption": text} for n in range(4) for text in ("a red cup on a table", " ")
        ],
    }
    outcome = shard(*folder({"red.jpg": 50, "blue.jpg": 51, "broken.jpg": "<html>404</html>"}, content))
    assert "broken.jpg" in outcome.err and "gone.jpg" in outcome.err
    summary = json.loads(outcome.out)
    expected = {"images": 2, "captions": 2, "objects": 4, "attributes": 2, "relationships": 2}
    assert {key: summary[key] for key in expected} == expected
    assert summary["read"] == {"images": 3, "captioned_images": 4, "captions": 8}
    assert summary["skipped"] == {
        **{"missing_images": 1, "unreadable_images": 1},
        **{"empty_captions": 4, "captions_of_skipped_images": 2},
    }


def test_a_path_finds_only_a_file_that_ends_like_it(shard, folder, out):
    widths = {
        "dogs/1.jpg": 41,
        "VG_100K_2/img.2.jpg": 42,
        "3.jpg": 43,
        "000000000004.jpg": 44,
        "5.jpg": 45,
        "5.png": 46,
    }
    names = ["cats/1.jpg", "img.2.jpg", "C:\\photos\\3.jpg", "val2014/COCO_val2014_000000000004.jpg", "5.png"]
    table = "image,caption\n" + "".join(
        f"{name},thing {n}\n" for n, name in enumerate([*names, "img.2.jpg"], 1)
    )
    assert json.loads(shard(*folder(widths, table)).out)["skipped"]["missing_images"] == 1
    assert captions_by_width(out) == {
        42: ["thing 2", "thing 6"],
        43: ["thing 3"],
        44: ["thing 4"],
        46: ["thing 5"],
    }


def test_names_that_may_mean_two_images_are_refused(shard, folder):
    flags = folder({"a/1.jpg": 41, "b/1.jpg": 42, "b/1.png": 43}, "image,caption\n1.jpg,a dog\n")
    shard(*flags).refused("1.jpg is ambiguous", "a/1.jpg or", "b/1.jpg")
    images = [{"id": 1, "file_name": name} for name in ("a/1.jpg", "b/1.jpg")]
    shard(*folder({}, {"images": images, "annotations": []})).refused("images[1]: id 1 names both")


@pytest.mark.parametrize("layout", ["tar", "files"])
def test_urls_join_downloads_whatever_their_order(shard, tmp_path, out, layout):
    captions = tmp_path / "cc.tsv"
    captions.write_text("".join(f"thing {n}\t{URL}/{url}\n" for n, url in enumerate("abcb")))
    files = sample("000000000", 42, "stale", url=f"{URL}/b") | sample(
        "000000001", 41, "stale", url=f"{URL}/a"
    )
    if layout == "tar":
        source = "--webdataset", write_tar(tmp_path / "00000.tar", files)
    else:
        source = "--images", write_files(tmp_path / "cc" / "00000", files).parent
    assert json.loads(shard(*source, "--captions", captions).out)["skipped"]["missing_images"] == 1
    assert captions_by_width(out) == {41: ["thing 0"], 42: ["thing 1", "thing 3"]}


def test_downloads_without_their_urls_need_a_rule(shard, folder, out):
    widths = {"0.jpg": 40, f"1_{zlib.crc32(f'{URL}/b'.encode())}": 41}
    flags = folder(widths, f"thing 0\t{URL}/a\nthing 1\t{URL}/b\n")
    shard(*flags).refused("none of the 2 captioned images", "--image_name")
    shard(*flags, "--image_name", "{row}").refused("{row0}", "{row1}")
    assert shard(*flags, "--image_name", "{row0}_{crc32}").status == 0
    assert captions_by_width(out) == {41: ["thing 1"]}


def test_urls_that_a_rule_names_alike_are_left_out(shard, folder, out):
    flags = folder({"1.jpg": 41, "2.jpg": 42}, f"x\t{URL}/a/1.jpg\ny\t{URL}/b/1.jpg\nz\t{URL}/2.jpg\n")
    assert json.loads(shard(*flags, "--image_name", "{basename}").out)["skipped"]["ambiguous_images"] == 1
    assert captions_by_width(out) == {42: ["z"]}


def test_tars_give_their_own_captions_whatever_their_keys(shard, tmp_path, out):
    coco = "http://images.cocodataset.org/train2017/000000000009.jpg"
    write_tar(
        tmp_path / "00000.tar",
        sample("000", 41, "NA") | sample("a.b", 42, "dots") | sample("1", 45, "one", url=coco),
    )
    second = sample("000", 43, "the same key") | sample("../../up", 44, "outside")
    second |= sample("2", 45, "two", url=coco) | sample("4", 47, "long " * 3000)
    write_tar(
        tmp_path / "00001.tar", second | {"3.png": jpeg((46, 40)), "3.json": {"caption": "in the note"}}
    )
    write_json(tmp_path / "00000_stats.json", {"count": 10, "successes": 3})
    before = set(tmp_path.parent.iterdir()), set(tmp_path.iterdir()) | {out}
    outcome = shard("--webdataset", tmp_path / "{00000..00001}.tar")

    assert captions_by_width(out) == {
        **{41: ["NA"], 42: ["dots"], 43: ["the same key"], 44: ["outside"]},
        **{45: ["one", "two"], 46: ["in the note"], 47: []},
    }
    assert stored(out)["1"][0].coco_id == 9
    assert json.loads(outcome.out)["skipped"] == {
        "missing_images": 7,
        "duplicates": 1,
        "overlong_captions": 1,
    }
    assert (set(tmp_path.parent.iterdir()), set(tmp_path.iterdir())) == before


def test_padding_is_cropped_and_a_lost_rotation_restored(shard, tmp_path, out):
    note = {"original_width": 640, "original_height": 250}
    turned = note | {"exif": json.dumps({"Image Orientation": "Rotated 90 CW"})}
    padded, squashed = jpeg((64, 25), padded_to=64), jpeg((64, 64))
    files = {"a.jpg": padded, "a.json": note, "b.jpg": squashed, "b.json": note}
    files |= {"c.jpg": padded, "c.json": turned, "d.jpg": padded}
    shard("--webdataset", write_tar(tmp_path / "0.tar", files))
    sizes = {name: regions.image_size.tolist() for name, (_, regions) in stored(out).items()}
    assert sizes == {"a": [64, 25], "b": [64, 64], "c": [25, 64], "d": [64, 64]}


def test_a_tar_cut_anywhere_gives_only_whole_samples(tmp_path):
    files = sample("0", 41, "a") | sample("1", 42, "b") | sample("2", 43, "c")
    whole = write_tar(tmp_path / "0.tar", files).read_bytes()
    end, counts = -(-len(whole.rstrip(b"\0")) // 512) * 512, []
    for size in range(0, end + 512, 128):
        (tmp_path / "0.tar").write_bytes(whole[:size])
        samples, broken_at, *_ = read_tar(tmp_path / "0.tar", "utf-8")
        assert broken_at is not None
        assert [note.captions[0] for *_, note in samples] == list("abc"[: len(samples)])
        counts.append(len(samples))
    assert counts == sorted(counts) and set(counts) == {0, 1, 2, 3}


def test_truncated_tars_are_named_and_counted(shard, tmp_path, out):
    whole = write_tar(tmp_path / "0.tar", sample("0", 41, "a") | sample("1", 42, "b")).read_bytes()
    (tmp_path / "0.tar").write_bytes(whole[: whole.index(b"1.txt")])
    shard("--webdataset", tmp_path / "*.tar", "--max_damaged", 0).refused("1 truncated tars among 1")
    outcome = shard("--webdataset", tmp_path)
    assert "0.tar: it is cut short" in outcome.err
    assert (json.loads(outcome.out)["skipped"], captions_by_width(out)) == (
        {"truncated_tars": 1},
        {41: ["a"]},
    )


def test_tars_that_cannot_be_read_as_given_are_refused(shard, tmp_path, out):
    tar = write_tar(tmp_path / "0.tar", sample("0", 41, "café".encode("cp1252")))
    (tmp_path / "0.tgz").write_bytes(gzip.compress(tar.read_bytes()))
    shard("--webdataset", tmp_path / "0.tgz").refused("0.tgz: is compressed")
    shard("--webdataset", tmp_path / "{0..1}.tar").refused("1.tar: No such file")
    shard("--webdataset", tar).refused("0.tar: 0.txt is not UTF-8", "--encoding")
    shard("--webdataset", tar, "--encoding", "cp1252")
    assert captions_by_width(out) == {41: ["café"]}


def test_a_placeholder_under_many_ids_is_reported(shard, tmp_path):
    files = {f"dead{n}.jpg": jpeg() for n in range(7)} | {"alive.jpg": jpeg(colour="blue")}
    summary = json.loads(
        shard("--images", write_files(tmp_path / "images", files), "--images_per_shard", 3).out
    )
    [(example, count)] = summary["most_identical"].items()
    assert (summary["images"], summary["identical_images"], count, example[:4]) == (8, 7, 7, "dead")


def test_bad_input_is_refused_before_anything_is_written(vil_pretrain, tmp_path):
    images = write_files(tmp_path / "images", {"red.jpg": jpeg(), "notes.txt": "", "._red.jpg": ""})
    out = ["--out", tmp_path / "out"]
    vil_pretrain("shard", "--images", images, "--out", images).refused("not empty")
    vil_pretrain("shard", "--images", images, "--out", images / "red.jpg").refused("red.jpg")
    vil_pretrain("shard", "--images", tmp_path / "nowhere", *out).refused("nowhere")
    vil_pretrain("shard", "--features", tmp_path / "no.tsv", *out).refused("no.tsv", "No such file")
    vil_pretrain("shard", "--images", images, "--captions", tmp_path / "no.json", *out).refused("no.json")
    vil_pretrain("shard", "--images", images, *out, *GRID, "--max_boxes", 5).refused("--max_boxes")
    vil_pretrain("shard", "--images", images, *out, *GRID, "--weights", images).refused("holds neither")
    vil_pretrain("shard", "--images", images, *out, "--split", "val").refused("leave out --split")
    vil_pretrain("shard", "--images", images, *out, "--part", "0/4").refused("1/N to N/N")
    vil_pretrain("shard", "--images", images, *out, "--max_damaged", 5).refused("share from 0 to 1")
    assert not (tmp_path / "out").exists()
    write_files(tmp_path, {"out/.job/mine.txt": ""})
    vil_pretrain("shard", "--images", images, *out).refused("mine.txt", "not written by")


def test_the_real_visual_genome_sample_in_its_two_folders(shard, tmp_path, out):
    real = shared("formats/visual_genome")
    files = {
        f"VG_100K{'_2' * (path.stem == '1')}/{path.name}": path.read_bytes() for path in real.glob("images/*")
    }
    outcome = shard(
        "--images", write_files(tmp_path / "vg", files), "--captions", real / "region_descriptions.json"
    )
    assert json.loads(outcome.out)["skipped"] == {"missing_images": 1, "captions_of_skipped_images": 255}
    found = {
        name: (len(record.captions), *regions.image_size) for name, (record, regions) in stored(out).items()
    }
    assert found == {"1": (262, 800, 600), "2": (256, 800, 600), "4": (257, 640, 480), "5": (248, 800, 600)}


def test_the_real_coco_sample(shard, out):
    real = shared("formats/coco_full_size")
    summary = json.loads(shard("--images", real / "images", "--captions", real / "captions.json").out)
    assert (summary["images"], summary["captions"], summary["skipped"]) == (40, 200, {})
    record, regions = stored(out)["159269"]
    assert (record.coco_id, regions.image_size.tolist()) == (159269, [427, 640])
    assert record.captions[0] == "some outdoor tables sitting next to  some umbrellas "
