import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from pretrain.common.errors import InputError
from pretrain.regions.bottom_up import checkpoints
from pretrain.regions.bottom_up.extractor import BottomUpExtractor
from pretrain.regions.catalog import extractor_of_model, without_local_paths
from pretrain.shards.reader import Shards
from tests.pretrain.regions.bottom_up import small
from tests.pretrain.regions.bottom_up.port_layout import (
    ANCHORS,
    PREDICTOR,
    RPN,
    plain_regions,
    port_shapes,
    random_weights,
    write_pickle,
)
from tests.support import needs_gpu

CONFIG = small.config(caffe_strides=True)


def photograph(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def regions_of(extractor, *images, boxes=()):
    return list(extractor.extract([image.copy for image in images], boxes))


@pytest.fixture
def weights(monkeypatch):
    """Of a published detector that is small."""
    monkeypatch.setattr(checkpoints, "CONFIG", CONFIG)
    monkeypatch.setattr(checkpoints, "CLASS_COUNT", 5)
    monkeypatch.setattr(checkpoints, "ATTRIBUTE_COUNT", 3)
    return random_weights(port_shapes(CONFIG.blocks, CONFIG.width, CONFIG.proposer_width, 5, 3))


@pytest.fixture
def weights_file(weights, tmp_path):
    return write_pickle(tmp_path / "weights.pkl", weights)


def test_the_full_size_layout_loads_from_the_hub_s_folder(tmp_path):
    shapes = port_shapes([3, 4, 23, 3], 64, 512, 1600, 400)
    weights = {name: torch.ones(()).expand(shape) for name, shape in shapes.items()}
    weights["backbone.stem.conv1.norm.num_batches_tracked"] = torch.tensor(0)
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    extractor = BottomUpExtractor(str(tmp_path))
    assert (extractor.info.feature_width, extractor.info.class_count, extractor.image_size) == (
        2048,
        1600,
        600,
    )
    assert all(
        (tensor == 1).all() for name, tensor in extractor.network.named_parameters() if "weight" in name
    )


@pytest.mark.parametrize("layout", [2, 3, 4, 5, "torch"])
def test_regions_equal_a_plain_pass_over_the_file_s_tensors(weights, layout, tmp_path):
    if layout == "torch":
        torch.save(weights, path := tmp_path / "pytorch_model.bin")
    else:
        weights[f"{PREDICTOR}.cls_score.weight"] = weights[f"{PREDICTOR}.cls_score.weight"].T.contiguous().T
        path = write_pickle(tmp_path / "weights.pkl", weights, layout)
    extractor, image = BottomUpExtractor(str(path), min_boxes=4, max_boxes=4), photograph(123, 96)
    extractor.half_precision = False
    [regions] = regions_of(extractor, image)

    boxes = torch.tensor([*regions.boxes.tolist(), [0, 0, 123, 96]])
    features, classes, attributes = plain_regions(
        weights, CONFIG.blocks, torch.tensor(np.array(image)), boxes
    )
    classes, attributes = (
        classes[:4, :-1].softmax(1).sort(descending=True),
        attributes[:4, :-1].softmax(1).max(1),
    )
    assert np.vstack([regions.features, regions.pooled]) == pytest.approx(features, rel=1e-3, abs=1e-3)
    assert regions.class_probabilities == pytest.approx(classes.values, abs=1e-3)
    assert regions.attribute_probabilities == pytest.approx(attributes.values, abs=1e-3)
    assert regions.class_ids.tolist() == classes.indices.tolist()
    assert regions.attribute_ids.tolist() == attributes.indices.tolist()


def test_proposals_start_from_the_file_s_anchors(weights, tmp_path):
    for name in ("objectness_logits", "anchor_deltas"):
        weights[f"{RPN}.{name}.weight"].zero_()
        weights[f"{RPN}.{name}.bias"].zero_()
    weights[f"{RPN}.objectness_logits.bias"][7] = 1
    weights[f"{RPN}.anchor_deltas.bias"][4 * 7] = 0.5  # half a width to the right
    weights[ANCHORS][7] = torch.tensor([2, 3, 22, 33])
    detector = checkpoints.load_published(write_pickle(tmp_path / "weights.pkl", weights))
    [image] = detector(torch.zeros(1, 3, 64, 64), [(64, 64)]).images()
    assert_close(image.boxes[:2], torch.tensor([[12, 3, 32, 33], [28, 3, 48, 33.0]]))


def test_tensors_without_a_place_are_named(weights, tmp_path):
    del weights[f"{PREDICTOR}.fc_attr.bias"]
    weights |= {"mask_head.weight": torch.ones(1), f"{PREDICTOR}.cls_score.bias": torch.ones(81)}
    with pytest.raises(InputError) as refusal:
        checkpoints.load_published(write_pickle(tmp_path / "other.pkl", weights))
    assert str(refusal.value).endswith(
        f"1 missing ({PREDICTOR}.fc_attr.bias); 1 without a place (mask_head.weight);"
        f" 1 of another shape ({PREDICTOR}.cls_score.bias is [81] for [6])"
    )


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["weights.pkl", "weights.bin"])
def test_no_code_in_a_file_runs(name, tmp_path):
    content = {"model": {"weight": Touches(tmp_path / "ran")}}
    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name.endswith("pkl") else torch.save)(content, file)
    with pytest.raises(InputError, match="cannot be read as weights"):
        checkpoints.load_published(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cannot be read as weights"),
        (b"<html>Not found</html>", "cannot be read as weights"),
        (pickle.dumps({"model": {"a": np.ones(99)}})[:-60], "truncated"),
        (pickle.dumps({"model": {"a": np.array([None])}}), "an array of type 'O8'"),
        (pickle.dumps({"model": {"a": "text"}}), "a is not a tensor"),
        (pickle.dumps([1]), "holds no named tensors"),
    ],
    ids=["empty", "page", "cut", "objects", "text", "list"],
)
def test_a_file_that_holds_no_weights(content, cause, tmp_path):
    (tmp_path / "weights.pkl").write_bytes(content)
    with pytest.raises(InputError, match=f"weights.pkl: .*{cause}"):
        checkpoints.load_published(tmp_path / "weights.pkl")


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (300, 20)])
def test_odd_photographs_give_valid_regions(weights_file, size):
    [regions] = regions_of(BottomUpExtractor(str(weights_file)), photograph(*size))
    assert len(regions.boxes) and np.isfinite(regions.features).all()
    assert (regions.boxes >= 0).all() and (regions.boxes <= size * 2).all()
    assert (regions.boxes[:, 2:] > regions.boxes[:, :2]).all()


def test_photographs_without_a_detection_or_a_proposal(weights, tmp_path):
    weights[f"{PREDICTOR}.cls_score.bias"][-1] = 200
    extractor = BottomUpExtractor(str(write_pickle(tmp_path / "background.pkl", weights)))
    [regions] = regions_of(extractor, photograph(120, 96))
    assert regions.class_probabilities.sum(1) == pytest.approx([1] * 10, abs=1e-2)

    weights[f"{RPN}.anchor_deltas.bias"].fill_(-20)
    extractor = BottomUpExtractor(str(write_pickle(tmp_path / "specks.pkl", weights)))
    assert regions_of(extractor, photograph(60, 48))[0].boxes.tolist() == [[0, 0, 60, 48]]


@pytest.mark.parametrize(
    "name", [f"{PREDICTOR}.cls_score", f"{PREDICTOR}.attr_score", f"{RPN}.anchor_deltas"]
)
def test_an_overflow_in_any_head_is_noticed(weights, tmp_path, name):
    weights[f"{name}.bias"][0] = torch.inf
    extractor = BottomUpExtractor(str(write_pickle(tmp_path / "infinite.pkl", weights)))
    with pytest.raises(InputError, match="not finite"):
        regions_of(extractor, photograph(60, 48))


def test_batch_mates_and_given_boxes_change_no_region(weights_file):
    extractor, images = (
        BottomUpExtractor(str(weights_file)),
        [photograph(240, 192, seed) for seed in range(3)],
    )
    extractor.half_precision, extractor.batch_size = False, 3
    together = regions_of(extractor, *images)[2]
    [alone] = regions_of(extractor, images[2])
    [given] = regions_of(extractor, images[2], boxes=[np.tile(alone.boxes / (240, 192, 240, 192), (4, 1))])
    assert together.boxes == pytest.approx(alone.boxes, abs=1e-2)
    assert together.features == pytest.approx(alone.features, abs=1e-2)
    assert given.features == pytest.approx(np.tile(alone.features, (4, 1)), abs=1e-2)


@needs_gpu
def test_half_precision_is_near_to_full(weights_file):
    extractor, image = BottomUpExtractor(str(weights_file)), photograph(240, 192)
    [half] = regions_of(extractor, image)
    assert extractor.half_precision
    extractor.half_precision = False
    assert half.pooled == pytest.approx(regions_of(extractor, image)[0].pooled, rel=0.02, abs=0.02)


def test_names_reach_the_shards(weights_file, vil_pretrain, tmp_path):
    (tmp_path / "images").mkdir()
    photograph(120, 96).save(tmp_path / "images" / "1.png")
    classes, attributes = tmp_path / "classes.txt", tmp_path / "attributes.txt"
    classes.write_bytes("\ufeffcat\r\ndog\r\nstop sign,stopsign\r\nsofa\r\nman\r\n\r\n".encode())
    attributes.write_text("red\ntall\nold")
    command = ["shard", "--images", tmp_path / "images", "--extractor", "bottom-up", "--workers", 1]
    vil_pretrain(*command, "--out", tmp_path / "a").refused("needs --weights")
    vil_pretrain(*command, "--weights", tmp_path / "no.pkl", "--out", tmp_path / "a").refused(
        "no.pkl: No such"
    )
    vil_pretrain(*command, "--weights", tmp_path, "--out", tmp_path / "a").refused("no detector")

    command += ["--weights", weights_file, "--attribute_names", attributes]
    vil_pretrain(*command, "--class_names", attributes, "--out", tmp_path / "a").refused(
        "lists 3 names", "has 5"
    )
    assert "which AttReg needs" in vil_pretrain(*command, "--out", tmp_path / "b").err
    assert vil_pretrain(*command, "--class_names", classes, "--out", tmp_path / "c").status == 0
    info = Shards([tmp_path / "c"]).extractor
    assert info.class_names == ["cat", "dog", "stop sign,stopsign", "sofa", "man"]
    assert info.attribute_names == ["red", "tall", "old"]
    assert without_local_paths(extractor_of_model("a model", info, {}).info) == info
