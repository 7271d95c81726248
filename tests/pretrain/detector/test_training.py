import shutil
import sys
from statistics import mean

import numpy as np
import pytest
import torch
import yaml

from benchmarks.support.jobs import Job
from pretrain.detector.batches import DetectorBatches
from pretrain.detector.examples import read_splits
from pretrain.detector.losses import DetectorLosses
from pretrain.detector.spec import DetectorData, LossConfig
from pretrain.shards.reader import Shards
from tests.pretrain.regions.bottom_up.small import data_flags, edit_json, random_detector, uneven_scenes
from tests.support import losses_of, metrics_of, run_process, shared

TINY = ["--recipe", "tiny", "--model.width", 4, "--model.image_size", 96, "--train.precision", "fp32"]
TINY += ["--optimizer.warmup_steps", 0, "--optimizer.decay_epochs"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return uneven_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def flags(scenes):
    return [*TINY, *data_flags(scenes), "--data.hold_out", 0.3, "--train.batch_size", 5]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("detector") / "run"
    saves = ["--train.checkpoint_every", 2, "--train.keep_checkpoints", 3]
    Job(["train-detector", *flags, *saves, "--train.steps", 4, "--out", out]).finish()
    return out


def test_an_image_s_losses_do_not_depend_on_its_batch(scenes):
    examples = read_splits(DetectorData(annotations=scenes, images=scenes, max_attributes=3)).training
    batches, detector = DetectorBatches(examples, 96, 3, seed=1, flip=True), random_detector()
    losses = DetectorLosses(LossConfig(anchors=16, regions=8), detector.class_count)
    together = losses(detector, batch := batches[np.arange(4)])
    alone = [losses(detector, batches[np.array([position])]) for position in range(4)]
    assert len(set(batch.sizes)) > 1 and set(batch.counts.values()) == {4}
    for name, term in together.items():
        torch.testing.assert_close(term.loss, sum(each[name].loss for each in alone), rtol=1e-4, atol=0)
        assert term.loss > 0


@pytest.mark.slow
def test_two_ranks_under_zero_3_resume_and_match_one_process(flags, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    for later in ("model", "checkpoints/step-00000003", "checkpoints/step-00000004"):
        shutil.rmtree(out / later, ignore_errors=True)
    layout = ["--train.zero_stage=3", "--train.micro_batch_size=2", "--train.activation_checkpointing=true"]
    job = Job(["train-detector", *flags, *layout, "--train.steps", 4, "--out", out], ranks=2).finish()
    assert "step-00000002" in job.err() and "2 x cpu" in job.err()
    assert losses_of(out) == pytest.approx(losses_of(run), abs=1e-3)
    assert metrics_of(out)[-1]["validation_map"] == pytest.approx(
        metrics_of(run)[-1]["validation_map"], abs=1e-3
    )


def test_the_trained_detector_makes_shards_for_pretraining(run, scenes, recipe, vil_pretrain, tmp_path):
    command = ["shard", "--images", scenes / "images", "--captions", scenes / "region_descriptions.json"]
    command += ["--extractor", "bottom-up", "--workers", 1, "--out", tmp_path / "shards"]
    vil_pretrain(*command, "--weights", run).refused(f"did you mean {run / 'model'}?")
    assert vil_pretrain(*command, "--weights", run / "model").status == 0
    info = Shards([tmp_path / "shards"]).extractor
    assert (
        sorted(info.class_names) == ["circle", "square", "star", "triangle"] and "red" in info.attribute_names
    )
    assert (info.feature_width, info.settings["image_size"]) == (128, 96)

    Job(
        ["train", "--recipe", recipe, "--data.shards", tmp_path / "shards", "--out", tmp_path / "run"]
    ).finish()
    assert np.isfinite(losses_of(tmp_path / "run")).sum() == 6

    newer = shutil.copytree(run / "model", tmp_path / "newer")
    edit_json(newer / "config.json", lambda config: config.update(format_version=2))
    vil_pretrain(*command[:-1], tmp_path / "other", "--weights", newer).refused("format version 2")


def test_the_visual_genome_sample_trains_with_a_falling_loss(tmp_path):
    folder = shared("formats/visual_genome")
    flags = [*TINY, *data_flags(folder), "--data.hold_out", 0, "--train.batch_size", 4, "--train.steps", 40]
    job = Job(["train-detector", *flags, "--optimizer.learning_rate", 3e-3, "--out", tmp_path]).finish()
    assert "1 of its images are not in" in job.err() and "4 images to train on" in job.err()
    assert mean(losses_of(tmp_path)[-5:]) < 0.75 * mean(losses_of(tmp_path)[:5])


def test_a_resume_with_other_annotations_is_refused(flags, run, scenes, vil_pretrain, tmp_path):
    other = shutil.copytree(scenes, tmp_path / "scenes")
    edit_json(other / "objects.json", lambda images: images[0]["objects"][0].update(names=["moon"]))
    command = ["train-detector", *flags, *data_flags(other), "--train.steps", 5, "--out", run, "--dry-run"]
    vil_pretrain(*command).refused("other data than data.annotations")


def test_the_paper_s_recipe_in_a_dry_run(scenes, vil_pretrain, tmp_path):
    command = ["train-detector", "--recipe", "resnet101", *data_flags(scenes), "--out", tmp_path, "--dry-run"]
    vil_pretrain(*command, "--model.caffe_strides", "true").refused("--backbone null")
    vil_pretrain(*command, "--model.blocks", 3, 4).refused("4 stages")
    plan = yaml.safe_load(vil_pretrain(*command, "--backbone", "null", "--model.width", 1, "--gpus", 16).out)
    assert (
        plan["recipe"]["model"]["blocks"] == [3, 4, 23, 3] and plan["memory_per_gpu_gib"]["activations"] > 0
    )


def test_the_launch_script_starts_this_command():
    done = run_process(
        sys.executable, "launch/detector.sh", "--local_rank=0", "--recipe", "tiny", check=False
    )
    done.refused("vil-pretrain", "train-detector --help")


def test_a_detector_is_not_taken_for_a_model(run, scenes, vil_pretrain, tmp_path):
    done = vil_pretrain("shard", "--images", scenes, "--like", run / "model", "--out", tmp_path)
    done.refused("is a detector", "--extractor bottom-up")


def test_under_slurm_the_ranks_train_the_detector(vil_pretrain, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("pretrain.commands.train.run_job", lambda _, command: started.extend(command))
    flags = ["--recipe=tiny", "--data.annotations=a", "--data.images=i", f"--out={tmp_path}"]
    assert vil_pretrain("train-detector", "--srun", *flags).status == 0
    assert started[-6:] == ["pretrain", "train-detector", *flags]
