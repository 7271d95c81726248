"""Imports of a tiny model that the official code saved, held to what that code computed with it."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from benchmarks.importing import pack
from finetune import VqaModel
from pretrain import PretrainingModel
from pretrain.common.errors import InputError
from pretrain.model.packing import pack_regions, pack_text
from pretrain.regions.types import Regions
from tests.support import shared

RELEASE = "official_ernie_vil/model-ernie-vil-tiny-en"


@pytest.fixture(scope="module")
def given():
    return dict(np.load(shared("official_ernie_vil/inputs.npz")))


@pytest.fixture(scope="module")
def official():
    return dict(np.load(shared("official_ernie_vil/outputs.npz")))


def inputs_of(model, given, exact=True):
    """With every row but the first as a target. `exact` takes [IMG] in the official float32."""
    ids, lengths, _ = model.tokenizer.encode(given["texts"].tolist(), model.config.max_tokens)
    np.testing.assert_array_equal(ids, given["src_ids"][given["input_mask"] == 1])
    keys = ("image_sizes", "pixel_boxes", "region_features", "region_counts")
    samples = zip(*(given[key] for key in keys), strict=True)
    images = [Regions(size, boxes[:count], features[:count]) for size, boxes, features, count in samples]
    regions = pack_regions(images, "mean", targets=np.ones(given["region_counts"].sum(), bool))
    if exact:
        regions = regions._replace(
            features=torch.from_numpy(given["image_embeddings"][given["image_mask"] == 1])
        )
    return pack_text(ids, lengths, given["pos_ids"][given["input_mask"] == 1] > 0), regions


def assert_close(ours, theirs, limit=2e-5):
    np.testing.assert_allclose(ours.detach().numpy(), theirs, atol=limit, rtol=0)


@pytest.fixture
def import_checkpoint(vil_pretrain, tmp_path):
    """A flat folder, as the official fine-tuning leaves it."""

    def run(head, *flags):
        release = shared(RELEASE)
        (tmp_path / "step_9").mkdir()
        for part in (release / "params", release.parent / "training_state", release.parent / "heads" / head):
            for file in part.iterdir():
                shutil.copyfile(file, tmp_path / "step_9" / file.name)
        companions = ["--config", *release.glob("*.json"), "--vocabulary", release / "vocab.txt"]
        done = vil_pretrain("import", tmp_path / "step_9", *companions, *flags, "--out", tmp_path / "model")
        assert done.status == 0 and "skipped 9 files" in done.err, done.err
        return tmp_path / "model"

    return run


@pytest.mark.parametrize("packed", [False, True])
def test_the_backbone(packed, vil_pretrain, tmp_path, given, official):
    source = pack(shared(RELEASE), tmp_path / "model.1.tar.gz") if packed else shared(RELEASE)
    done = vil_pretrain("import", source, "--out", tmp_path / "model")
    assert done.out == f"{tmp_path / 'model'}\n" and "no pretraining heads" in done.err
    model = PretrainingModel.from_pretrained(tmp_path / "model")

    text, regions = inputs_of(model, given)
    encoding = model.backbone(text, regions)
    assert_close(encoding.fused, official["fused"])
    assert_close(encoding.token_targets, official["text_output"][:, 1:][given["input_mask"][:, 1:] == 1])
    assert_close(encoding.region_targets, official["visual_output"][:, 1:][given["image_mask"][:, 1:] == 1])
    segments = torch.from_numpy(given["segmented_sent_ids"][given["input_mask"] == 1])
    assert_close(model.backbone(text._replace(segments=segments), regions).fused, official["segmented_fused"])
    assert_close(model.backbone(*inputs_of(model, given, exact=False)).fused, official["fused"], 3e-3)
    with pytest.raises(InputError, match="no pretraining heads"):
        model.match("photo.jpg", "a cat")


def test_the_vqa_head(import_checkpoint, tmp_path, given, official):
    answers = ["", *"abcdefghijkl"]
    (tmp_path / "label2ans.pkl").write_bytes(pickle.dumps(answers, protocol=0))
    model = VqaModel.from_pretrained(import_checkpoint("vqa", "--answers", tmp_path / "label2ans.pkl"))
    assert model.answers == answers
    assert_close(model(*inputs_of(model, given)).logits, official["vqa_logits"])
