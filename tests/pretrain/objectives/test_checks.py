import numpy as np
import pytest
import torch

from pretrain.common.commandline import Parser
from pretrain.common.errors import InputError
from pretrain.engine.run.folder import Run
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.recipes.reader import read_request
from pretrain.recipes.schema import PRETRAINING
from pretrain.shards.reader import Shards
from tests.support import make_shards, scene_captions


@pytest.fixture
def build(recipe, tmp_path):
    def build(shards, *flags, recipe=recipe):
        arguments = [f"--recipe={recipe}", f"--data.shards={shards}", f"--out={tmp_path}/run", *flags]
        request = read_request(PRETRAINING, arguments, Parser("train"))
        run = Run(request.resolved_recipe(), request.user_keys)
        return PRETRAINING.build_task(run.recipe, run)

    return build


def test_many_cut_captions_are_refused_unless_the_limit_was_given_by_hand(build, recipe, tmp_path):
    shards = make_shards(tmp_path / "shards", [["a star"], ["a circle"], ["a red star"], ["a star " * 18]])
    with pytest.raises(
        InputError, match=r"25% of the captions of data\.shards are cut .*max_tokens 38 to keep"
    ):
        build(shards)
    (own := tmp_path / "own.yaml").write_text(f"extends: {recipe}\nmodel: {{max_tokens: 36}}")
    assert build(shards, "--model.max_tokens=36").batches and build(shards, recipe=own).batches


def test_matching_without_negatives_is_refused(build, shards, tmp_path):
    alike = make_shards(tmp_path / "alike", [["a star"], ["A star."], ["a star"]], seed=1)
    with pytest.raises(InputError, match=r"data\.shards has no negatives"):
        build(alike)
    with pytest.raises(InputError, match=r"data\.validation_shards has no negatives"):
        build(shards, f"--data.validation_shards={alike}")
    with pytest.raises(InputError, match="negative_rate is 0"):
        build(shards, "--objectives.negative_rate=0")
    assert build(alike, "--objectives.weights.matching=0").weights["matching"] == 0


def test_a_negative_is_never_a_caption_of_an_image_with_the_same_bytes(vil_pretrain, tmp_path):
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


@pytest.mark.parametrize("identity", ["random", "other"])
def test_init_keeps_a_vector_correction_only_for_its_own_encoder(build, tmp_path, identity):
    first, second = (
        make_shards(tmp_path / name, scene_captions(8), identity=own, vector_width=6)
        for name, own in [("first", "random"), ("second", identity)]
    )
    earlier = build(first, "--objectives.weights.contrastive=1").module
    for parameter in earlier.parameters():
        parameter.data += 1
    earlier.save_pretrained(tmp_path / "earlier")
    flags = [f"--init={tmp_path}/earlier", "--data.allow_other_extractor=true"]
    model = build(second, "--objectives.weights.contrastive=1", *flags).module
    torch.testing.assert_close(model.backbone.state_dict(), earlier.backbone.state_dict())
    assert {bool(weight.any()) for weight in model.vector_head.parameters()} == {identity == "random"}
