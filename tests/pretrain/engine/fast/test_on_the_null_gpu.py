"""The real `train` commands over the null GPU: what a step asks of the host, in counts."""

import json

import pytest

from benchmarks import null_gpu
from benchmarks.host import counts_of, usual_steps
from benchmarks.support import corpus
from pretrain.engine.run.checkpoints import checkpoint_of, read_state
from tests.support import write_questions

pytestmark = pytest.mark.skipif(bool(null_gpu.why_unavailable()), reason=str(null_gpu.why_unavailable()))

ALL_PATHS = "fast paths: padded_heads, attention_kernel, flat_parameters, cuda_graph, filler\n"
WIDE = ["--model.visual_width=64", "--model.visual_heads=1", "--model.co_width=64", "--model.co_heads=1"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Uncompiled, which changes only what is inside the graphs. `benchmarks.host` compiles."""
    folder = tmp_path_factory.mktemp("base")
    corpus.random_shards(folder / "shards", 512, 10, 36)
    flags = ["--recipe=base", f"--data.shards={folder / 'shards'}", "--train.compile=never"]
    return [
        *flags,
        f"--model.text_checkpoint={corpus.text_checkpoint(folder / 'text')}",
        "--model.text_init=none",
    ]


@pytest.mark.parametrize(
    ("ranks", "graphs", "flags"),
    [(1, 2, ["--train.micro_batch_size=32", "--train.batch_size=64"]), (24, 1, [])],
)
def test_a_step_of_base_takes_few_launches_and_one_wait(base, tmp_path, ranks, graphs, flags):
    trace = null_gpu.run("pretrain", "train", *base, *flags, f"--out={tmp_path}", ranks=ranks, steps=20)
    assert ALL_PATHS in trace.err and "self-check" not in trace.err
    counts, step = counts_of(trace), usual_steps(trace)[0]
    assert counts["launches"] <= 100 and counts["waits"] <= 1
    assert counts["slow_products"] == counts["later_compilations"] == counts["later_captures"] == 0
    assert (step.kinds["graph"], step.kinds["product"]) == (graphs, 0)
    assert any("forward_kernel" in launch.name for launch in trace.start.captured)
    exchanges = [each for each in step.collectives if each.size > 1000]
    assert {each.name for each in exchanges} == ({"reduce_scatter", "all_gather"} if ranks > 1 else set())
    assert all(each.alignment == 16 and each.size % 16 == 0 for each in exchanges)


def test_fine_tuning_takes_the_same_paths(shards, text_checkpoint, tmp_path):
    questions, annotations = write_questions(tmp_path, 20)
    flags = [
        "--recipe=ernie-vil-small",
        f"--model.text_checkpoint={text_checkpoint}",
        "--model.text_init=none",
    ]
    flags += [f"--data.shards={shards}", f"--data.questions={questions}", f"--data.annotations={annotations}"]
    flags += [
        "--data.min_answer_count=1",
        "--train.batch_size=16",
        "--train.steps=99",
        "--train.log_every=50",
    ]
    trace = null_gpu.run("finetune", "train", *flags, f"--out={tmp_path / 'run'}", ranks=2, steps=20)
    assert ALL_PATHS in trace.err
    counts = counts_of(trace)
    assert counts["launches"] <= 100 and counts["waits"] <= 1 and counts["steps_without_a_graph"] == 0


def test_a_pass_that_waits_goes_without_a_graph_and_a_resume_keeps_the_kernel(recipe, shards, tmp_path):
    flags = [f"--recipe={recipe}", f"--data.shards={shards}", *WIDE, "--train.precision=bf16"]
    flags += [f"--out={tmp_path / 'run'}", "--train.workers=0"]
    script = tmp_path / "waiting.py"
    script.write_text(
        "import sys, pretrain.task as task, pretrain.cli\n"
        "usual = task.pretraining_losses\n"
        "task.pretraining_losses = lambda model, pairs: [pairs.matches[0].item(), usual(model, pairs)][1]\n"
        "sys.exit(pretrain.cli.main())\n"
    )
    first = null_gpu.run(script, "train", *flags, "--train.steps=2")
    assert first.err.count("train.cuda_graph failed its self-check") == 1
    assert "fast paths: padded_heads, attention_kernel, flat_parameters\n" in first.err
    assert [step.kinds["graph"] for step in first.steps] == [0, 0]
    assert "with the attention kernel" in first.err
    assert read_state(checkpoint_of(tmp_path / "run", 2)).progress.attention_kernel is True

    resumed = null_gpu.run("pretrain", "train", *flags, "--train.steps=4")
    assert ALL_PATHS in resumed.err and "with the attention kernel" not in resumed.err
    assert json.loads((tmp_path / "run/status.json").read_text())["state"] == "finished"
