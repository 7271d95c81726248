import json

import pytest
from PIL import Image

from tests.support import write_json

GRID = ["--extractor", "grid", "--image_size", 32]


@pytest.fixture
def images(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (50, 40), colour).save(folder / f"{colour}.jpg")
    (folder / "broken.jpg").write_text("<html>404</html>")
    return folder


def test_unreadable_and_missing_photographs_are_named_and_counted(vil_pretrain, images, tmp_path):
    names = ["red.jpg", "broken.jpg", "gone.jpg", "blue.jpg"]
    content = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": n, "caption": text} for n in range(4) for text in ("a red cup on a table", " ")
        ],
    }
    captions = write_json(tmp_path / "captions.json", content)
    outcome = vil_pretrain(
        "shard", "--images", images, "--captions", captions, "--out", tmp_path / "out", *GRID
    )
    assert outcome.status == 0 and "broken.jpg" in outcome.err and "gone.jpg" in outcome.err

    counts = json.loads(vil_pretrain("inspect", tmp_path / "out", "--json").out)
    expected = {"images": 2, "captions": 2, "objects": 4, "attributes": 2, "relationships": 2}
    assert {key: counts[key] for key in expected} == expected
    assert counts["skipped"] == {"missing_images": 1, "unreadable_images": 1, "empty_captions": 2}
    assert (counts["feature_width"], counts["class_count"]) == (512, 1000)


def test_finished_shards_stay_and_unfinished_ones_are_redone(vil_pretrain, images, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / ".unfinished").touch()
    (out / "shard-00007.tar").write_text("left by a killed job")
    vil_pretrain("inspect", out).refused("has not finished")

    assert vil_pretrain("shard", "--images", images, "--out", out, *GRID).status == 0
    before = {path.name: path.read_bytes() for path in out.glob("[!.]*")}
    assert sorted(before) == ["manifest.json", "shard-00000.index.npz", "shard-00000.tar"]
    vil_pretrain("shard", "--images", images, "--out", out, *GRID).refused("finished shards")
    assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_bad_input_is_refused_before_anything_is_written(vil_pretrain, images, tmp_path):
    out = ["--out", tmp_path / "out"]
    vil_pretrain("shard", "--images", images, "--out", images).refused("not empty")
    vil_pretrain("shard", "--images", images, "--out", images / "red.jpg").refused("red.jpg")
    vil_pretrain("shard", "--images", tmp_path / "nowhere", *out).refused("nowhere")
    vil_pretrain("shard", "--features", tmp_path / "no.tsv", *out).refused("no.tsv", "No such file")
    vil_pretrain("shard", "--images", images, "--captions", tmp_path / "no.json", *out).refused("no.json")
    vil_pretrain("shard", "--images", images, *out, *GRID, "--max_boxes", 5).refused("--max_boxes")
    vil_pretrain("shard", "--images", images, *out, *GRID, "--weights", images).refused("cannot load")
    assert not (tmp_path / "out").exists()
