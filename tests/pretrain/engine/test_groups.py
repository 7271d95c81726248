"""Runs with the contrastive objective, whose steps are cut only between groups."""

import pytest

from benchmarks import null_gpu
from benchmarks.host import counts_of
from tests.support import losses_of, make_shards, metrics_of, scene_captions

CONTRASTIVE = ["--objectives.weights.contrastive=1", "--objectives.group_size=4", "--train.batch_size=12"]


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("encoded"), scene_captions(20), vector_width=10)


@pytest.mark.slow
def test_the_curve_depends_on_no_layout_and_no_resume(start, encoded, tmp_path):
    held_out = make_shards(tmp_path / "val", scene_captions(29)[20:], vector_width=10, seed=1, corpus="val")
    flags = [*CONTRASTIVE, f"--data.validation_shards={held_out}", "--train.validate_every=2"]
    start(tmp_path / "one", *flags, data=encoded).finish()
    for steps, ranks, layout in [
        (2, 2, ["--train.zero_stage=2", "--train.micro_batch_size=5"]),  # one of four passes is empty
        (
            4,
            2,
            ["--train.zero_stage=3", "--deepspeed.zero_optimization.stage3_param_persistence_threshold=0"],
        ),
        (6, 1, ["--train.zero_stage=1", "--train.flat_parameters=always", "--train.filler=always"]),
    ]:
        start(
            tmp_path / "other", *flags, *layout, f"--train.steps={steps}", ranks=ranks, data=encoded
        ).finish()

    assert losses_of(tmp_path / "other") == pytest.approx(losses_of(tmp_path / "one"), abs=1e-3)
    names = ["contrastive_loss", "image_retrieval_r1", "text_retrieval_r1", "encoder_image_retrieval_r1"]
    one, other = (
        [record[f"validation_{name}"] for record in metrics_of(tmp_path / run)[1::2] for name in names]
        for run in ("one", "other")
    )
    assert other == pytest.approx(one, abs=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(bool(null_gpu.why_unavailable()), reason=str(null_gpu.why_unavailable()))
def test_every_step_of_tiny_replays_a_graph(encoded, text_checkpoint, tmp_path):
    flags = ["--recipe=tiny", f"--model.text_checkpoint={text_checkpoint}", "--model.text_init=none"]
    flags += [f"--data.shards={encoded}", "--train.batch_size=128", "--train.precision=bf16"]
    flags += ["--train.log_every=50"]
    trace = null_gpu.run("pretrain", "train", *flags, f"--out={tmp_path}", ranks=2, steps=30)
    assert "flat_parameters, cuda_graph, filler\n" in trace.err and "self-check" not in trace.err
    counts = counts_of(trace)
    assert counts["steps_without_a_graph"] == 0 and counts["waits"] <= 1


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        (["--train.micro_batch_size=3"], ["a group of 4", "micro_batch_size 4", "--objectives.group_size 3"]),
        (["--train.batch_size=13"], ["equal groups", "--train.batch_size 12"]),
        (["--objectives.negative_rate=0.6"], ["at most 0.5"]),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(train_here, tmp_path, flags, causes):
    train_here(tmp_path / "run", *CONTRASTIVE, *flags).refused(*causes)
    assert not (tmp_path / "run").exists()
