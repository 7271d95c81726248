import json

import numpy as np
import pytest

from pretrain import PretrainingModel
from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.shards.resolver import ImageResolver
from pretrain.shards.training_images import TrainingImages
from tests.support import as_release_0_1, flip_bit, make_shards, scene_captions


def named(numbers, pattern="photos/dog{}.jpg", digests=0):
    return [Record(str(n), pattern.format(n), digest=digests + n + 1) for n in numbers]


def seen(record, images):
    resolver = ImageResolver(images)
    return record.overlap(resolver, np.arange(resolver.image_count))


@pytest.fixture
def build(recipe):
    def build(*flags):
        run = Run(read_recipe(PRETRAINING, ["--recipe", recipe, *flags]))
        return PRETRAINING.build_task(run.recipe, run)

    return build


def test_a_saved_record_knows_its_images_by_name_or_bytes_and_no_others(tmp_path):
    record = TrainingImages(is_complete=True)
    for numbers in (range(2000), range(1000, 3000)):
        record = record.with_images(ImageResolver(named(numbers)), np.arange(0, 2000, 2))
    record.save(tmp_path)
    record = TrainingImages.load(tmp_path)
    assert len(record.low_bits) == 3 * 1500 and b"dog" not in (tmp_path / "training_images.npz").read_bytes()
    for pattern, digests, expected in [
        ("renamed{}.png", 0, 1500),
        ("DOG{}.png", 10**6, 1500),
        ("/all/photos/dog{}.jpg", 10**6, 1500),
        ("other/dog{}.jpg", 10**6, 0),
    ]:
        figures = seen(record, named(range(4000), pattern, digests))
        assert figures == {"images_evaluated": 4000, "images_seen_in_training": expected}


def test_a_damaged_record_is_refused(tmp_path):
    TrainingImages().with_images(ImageResolver(named(range(999))), range(999)).save(tmp_path)
    flip_bit(tmp_path / "training_images.npz", -900)
    with pytest.raises(InputError, match=r"training_images\.npz: is damaged"):
        TrainingImages.load(tmp_path)


def test_evaluate_says_how_many_images_the_model_has_seen(vil_pretrain, copied_run, shards, tmp_path):
    new = make_shards(tmp_path / "new", scene_captions(5), seed=1)
    command = ["evaluate", copied_run / "model", "--shards", shards, new, "--retrieval_images", 0]
    done = vil_pretrain(*command, "--json")
    assert json.loads(done.out).items() >= {"images_evaluated": 25, "images_seen_in_training": 20}.items()
    assert "warning: 20 of these 25 images were among the model's training images" in done.err
    as_release_0_1(copied_run)
    assert "images seen in training unknown" in vil_pretrain(*command).out


@pytest.mark.parametrize("start", ["--init={}/model", "--branch_from={}/checkpoints/step-00000003"])
def test_the_record_grows_from_run_to_run_and_stays_incomplete_after_an_older_model(
    build, copied_run, shards, tmp_path, start
):
    new = make_shards(tmp_path / "new", scene_captions(6), records=named(range(6)))
    (tmp_path / "list.txt").write_text("dog5.jpg")
    flags = [start.format(copied_run), f"--data.shards={new}", f"--data.exclude={tmp_path}/list.txt"]
    build(*flags, "--out", tmp_path / "second").module.save_pretrained(tmp_path / "model")
    record = PretrainingModel.from_pretrained(tmp_path / "model").training_images
    assert [seen(record, each)["images_seen_in_training"] for each in (shards, new)] == [20, 5]

    as_release_0_1(copied_run)
    figures = seen(build(*flags, "--out", tmp_path / "third").module.training_images, new)
    assert (figures["images_seen_in_training"], figures["images_seen_at_least"]) == (None, 5)


def test_validation_images_are_not_trained_on(build, tmp_path):
    training = make_shards(tmp_path / "train", scene_captions(8), records=named(range(8)))
    copies = [Record("a", "a.png", digest=2), Record("b", "Dog4.png", digest=99), *named([50])]
    validation = make_shards(tmp_path / "val", scene_captions(3), records=copies)
    flags = ["--data.shards", training, "--out", tmp_path / "run", "--data.validation_shards"]

    def trained(task):
        images, captions, _ = task.batches.pairs_at(np.arange(400))
        return {*images.tolist(), *training.images_of(captions)}

    assert trained(task := build(*flags, validation)) == {0, 2, 3, 5, 6, 7}
    assert seen(task.module.training_images, validation)["images_seen_in_training"] == 0
    assert trained(build(*flags, validation, "--data.allow_overlap=true")) == set(range(8))
    with pytest.raises(InputError, match="train: no image is left to train on"):
        build(*flags, training)


def test_an_older_run_that_validated_on_its_training_images_resumes_with_them(build, copied_run, shards):
    as_release_0_1(copied_run)
    task = build("--data.shards", shards, "--data.validation_shards", shards, "--out", copied_run)
    assert len(task.batches) == shards.caption_count and list(task.fingerprints) == ["data.shards"]
