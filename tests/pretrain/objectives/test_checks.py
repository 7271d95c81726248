import numpy as np
import pytest

from pretrain.model.config import ModelConfig
from pretrain.objectives import checks
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.shards.reader import Shards
from tests.support import make_shards


@pytest.fixture
def warnings_of(tokenizer, monkeypatch):
    def warnings_of(shards, max_tokens=36):
        heard = []
        monkeypatch.setattr(checks.log, "warning", heard.append)
        batches = PretrainingBatches(
            shards, tokenizer, ModelConfig(max_tokens=max_tokens), ObjectivesConfig(), 0
        )
        checks.warn_of_misleading_pairs(
            tokenizer, max_tokens, shards, batches.negatives_at, "data.validation_shards"
        )
        return heard

    return warnings_of


def test_many_cut_captions_are_warned_of_with_their_share(warnings_of, tmp_path):
    shards = make_shards(tmp_path, [["a star"], ["a circle"], ["a red star"], ["a small red star"]])
    assert warnings_of(shards, max_tokens=6) == []
    [warning] = warnings_of(shards, max_tokens=5)
    assert "25% of the captions of data.validation_shards are cut at model.max_tokens = 5" in warning


def test_shards_without_negatives_are_warned_of(warnings_of, tmp_path):
    [warning] = warnings_of(make_shards(tmp_path, [["a star"], ["A star."], ["a star"]]))
    assert "data.validation_shards has no negatives" in warning


def test_a_negative_is_never_a_caption_of_a_photograph_with_the_same_bytes(vil_pretrain, tmp_path):
    (tmp_path / "features").mkdir()
    contents = np.array([0, 1, 0, 2, 0, 1])
    for image, content in enumerate(contents):
        features, boxes = np.full((1, 4), content, np.float32), np.array([[0, 0, 5, 5]], np.float32)
        np.savez(tmp_path / f"features/{image}.npz", features=features, boxes=boxes, image_w=9, image_h=9)
    (tmp_path / "c.csv").write_text("image,caption\n" + "".join(f"{n},star number {n}\n" for n in range(6)))
    sources = ["--captions", tmp_path / "c.csv", "--features", tmp_path / "features", "--workers", 1]
    done = vil_pretrain("shard", *sources, "--images_per_shard", 2, "--out", tmp_path / "shards")
    assert done.status == 0, done.err
    shards = Shards([tmp_path / "shards"])
    content_of = contents[[int(record.id) for record in shards.records()]]
    batches = PretrainingBatches(shards, None, None, ObjectivesConfig(), 0)
    images, captions, matches = batches.pairs_at(np.arange(400))
    assert ((content_of[images] == content_of[shards.images_of(captions)]) == matches).all()
    assert 0.4 < matches.mean() < 0.6
