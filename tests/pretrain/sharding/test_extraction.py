"""Extracting like a model, at given boxes and under a launcher; and drawing the result."""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from pretrain.common.hub import weights_folder
from pretrain.regions.types import ExtractorInfo
from pretrain.shards.format import read_manifest
from tests.finetune.vqa.small import small_model
from tests.pretrain.sharding.inputs import GRID, file_bytes, jpeg, stored, write_files, write_tar
from tests.support import write_json


@pytest.fixture
def images(tmp_path):
    files = {"a.jpg": jpeg((50, 40), "navy"), "in/b.jpg": jpeg((60, 40), "gray"), "c.jpg": jpeg((70, 40))}
    return write_files(tmp_path / "images", files)


@pytest.fixture
def shard(vil_pretrain, images, tmp_path):
    flags = ["--images", images, "--corpus", "test", "--workers", 1, "--json"]
    return lambda out, *more: vil_pretrain("shard", *flags, "--out", tmp_path / out, *more)


@pytest.fixture
def boxes(tmp_path):
    """Of a.jpg at twice its size, and of b.jpg, which has none."""

    def write(*bboxes, **changes):
        first = {"id": 1, "file_name": "a.jpg", "width": 100, "height": 80} | changes
        content = {
            "images": [first, {"id": 2, "file_name": "b.jpg", "width": 60, "height": 40}],
            "annotations": [{"image_id": 1, "bbox": bbox, "segmentation": [[1.5]]} for bbox in bboxes],
        }
        return "--boxes", write_json(tmp_path / "instances.json", content)

    return write


def test_a_refusal_gives_the_command_that_makes_fitting_shards(
    shard, vil_pretrain, vil_finetune, tokenizer, shards, images, tmp_path
):
    weights = shutil.copytree(weights_folder("timm/resnet18.a1_in1k"), tmp_path / "weights")
    shard("trained", *GRID, "--weights", weights)
    model, extractor = tmp_path / "my model", read_manifest(tmp_path / "trained").extractor
    small_model("updn", tokenizer, extractor=extractor).save_pretrained(model)
    questions = write_files(tmp_path, {"q.csv": "image,question\n0,why\n"}) / "q.csv"
    refusal = vil_finetune(
        "predict", model, "--shards", shards, "--questions", questions, "--out", tmp_path / "r"
    )

    places = {"DIR": images, "SHARDS": tmp_path / "like"}
    _, *command = shlex.split(refusal.err.split("`")[1])
    assert vil_pretrain(*(places.get(word, word) for word in command), "--corpus", "test").status == 0
    assert file_bytes(tmp_path / "like") == file_bytes(tmp_path / "trained")

    moved = weights.rename(tmp_path / "moved")
    shard("out", "--like", model).refused("weights have moved", "--weights")
    shard("out", "--like", model, "--image_size", 64).refused("--image_size is set by --like")
    shard("out", "--like", tmp_path).refused("no exported model")
    assert vil_finetune("ask", model, images / "a.jpg", "Why?", "--weights", moved).status == 0
    content = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(content[:-4] + b"\0" * 4)
    shard("out", "--like", model, "--weights", moved).refused("was trained on grid", "moved gives grid")


def test_given_boxes_take_the_place_of_detection(shard, boxes, images, tmp_path):
    outcome = shard("out", *GRID, *boxes([10, 20, 30, 40], [90, -2, 12, 2]))
    found = {name: regions.boxes for name, (_, regions) in stored(tmp_path / "out").items()}
    assert json.loads(outcome.out)["skipped"] == {"images_not_in_boxes": 1}
    np.testing.assert_allclose(found["a"], [[5, 10, 20, 30], [45, 0, 50, 0]], atol=1e-4)
    assert found["in/b"].tolist() == [[0, 0, 60, 40]]
    assert read_manifest(tmp_path / "out").extractor.given_boxes

    shard("parts", *GRID, *boxes([1, 1, 1, 1]), "--part", "1/2")
    shard("parts", *GRID, *boxes([1, 1, 1, 2]), "--part", "2/2").refused("other boxes")
    turned = shard("turned", *GRID, *boxes([1, 1, 1, 1], width=40, height=50))
    assert "a.jpg: its boxes were drawn on it lying on its side" in turned.err


def test_detections_in_pixels_and_vcrs_metadata_are_boxes_too(shard, images, tmp_path):
    def boxes_in(name):
        return {key: regions.boxes.round(3).tolist() for key, (_, regions) in stored(tmp_path / name).items()}

    shutil.copy(images / "a.jpg", images / "COCO_train2014_000000000009.jpg")
    detections = [{"det_id": n, "image_id": 9, "box": [5, n, 20, 30], "score": 0.7} for n in (10, 2)]
    shard("mattnet", *GRID, "--boxes", write_json(tmp_path / "dets.json", detections))
    assert boxes_in("mattnet") == {"9": [[5, 10, 25, 40], [5, 2, 25, 32]]}
    detections[0]["box"][2] = 300
    resized = shard("resized", *GRID, "--boxes", write_json(tmp_path / "dets.json", detections))
    assert resized.status == 2 and "at their original size" in resized.err

    write_json(images / "in/b.json", {"width": 120, "height": 80, "boxes": [[10, 20, 30, 60, 0.9]]})
    shard("vcr", *GRID, "--boxes", images)
    assert boxes_in("vcr") == {"in/b": [[5, 10, 15, 30]]}
    write_json(images / "a.json", {"width": 50, "height": 40, "boxes": [[60, 0, 70, 9, 0.9]]})
    shard("outside", *GRID, "--boxes", images).refused("a.json: boxes[0]: the box lies outside")


def test_a_model_trained_on_given_boxes_says_so_when_it_gets_none(shard, boxes, tokenizer, tmp_path):
    info = ExtractorInfo("grid", "", 512, given_boxes=True)
    small_model("updn", tokenizer, extractor=info).save_pretrained(tmp_path / "model")
    like = [
        "--like",
        tmp_path / "model",
        "--weights",
        tmp_path,
    ]  # holds none, so it ends before any extraction
    assert "trained on given boxes" in shard("out", *like).err
    assert "trained on given boxes" not in shard("out", *like, *boxes()).err


def test_bad_boxes_are_refused(shard, boxes, images):
    shard("out", *boxes([1, 2, 3])).refused("annotations[0]: bbox[3]")
    shard("out", *boxes([1, 2, -3, 4])).refused("annotations[0]: bbox[2]")
    shard("out", *boxes([1, 2, 3, 4], [101, 2, 3, 4])).refused("annotations[1]: the box lies outside")
    shard("out", *boxes([1, 2, 3, 4], width=0)).refused("images[0]: width")
    shard("out", *boxes([1, 2, 3, 4], id=3)).refused("image_id 1 is not among")
    shard("out", *boxes([1, 2, 3, 4], file_name="in/b.jpg")).refused("images[1]", "a second time")
    shard("out", *boxes(*[[1, 2, 3, 4]] * 1001)).refused("limit of 1,000 boxes")
    shard("out", *boxes()).refused("holds no boxes")
    shard("out", *boxes([0.1, 0.2, 0.5, 0.5])).refused("holds no boxes in pixels")
    shard("out", *boxes(), "--max_boxes", 3).refused("does not go with --boxes")
    shutil.rmtree(images / "in")
    shard("out", *boxes([1, 2, 3, 4], file_name="z.jpg")).refused("none of its 2 images")


def test_the_processes_of_a_launcher_share_the_work(shard, images, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    (images / "c.jpg").write_text("broken")
    outcomes = []
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        outcomes.append(shard("out", *GRID))
    first, last = outcomes
    assert (first.status, first.out, json.loads(last.out)["images"]) == (0, "", 2)
    assert (first.err + last.err).count("c.jpg: not an image") == 1
    assert read_manifest(tmp_path / "out").job.parts == 2


def test_samples_are_drawn_on_the_photographs_at_hand(shard, vil_pretrain, boxes, images, tmp_path):
    shard("out", *GRID, *boxes([10, 20, 30, 40]))
    inspect = ["inspect", tmp_path / "out", "--json", "--pictures", tmp_path / "drawn"]
    (images / "in" / "b.jpg").unlink()
    assert json.loads(vil_pretrain(*inspect, "--images", images).out)["pictures"] == 1
    [picture] = map(Image.open, (tmp_path / "drawn").iterdir())
    scale, yellow = picture.width / 50, (255, 255, 0)
    assert picture.getpixel((5 * scale + 1, 20 * scale)) == yellow
    assert picture.getpixel((10 * scale, 20 * scale)) == pytest.approx((0, 0, 128), abs=3)
    label = picture.crop((6 * scale, 10.3 * scale, 19 * scale, 12 * scale))
    assert yellow in {colour for _, colour in label.getcolors(10_000)}

    same_key = write_tar(tmp_path / "0.tar", {"a.jpg": jpeg()})
    vil_pretrain(*inspect, "--webdataset", same_key).refused("holds none of the photographs")
    own = write_tar(tmp_path / "1.tar", {"a.jpg": (images / "a.jpg").read_bytes()})
    assert vil_pretrain(*inspect, "--webdataset", same_key, own).status == 0
    vil_pretrain(*inspect).refused("either --images or --webdataset")
