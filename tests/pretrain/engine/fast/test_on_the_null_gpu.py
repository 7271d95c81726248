"""The real `train` commands over the null GPU: what a step asks of the host, in counts."""

import json

import pytest

from benchmarks import null_gpu
from benchmarks.host import counts_of, usual_steps
from benchmarks.support import corpus
from pretrain.engine.run.checkpoints import checkpoint_of, read_state
from tests.support import write_questions

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(null_gpu.why_unavailable()), reason=str(null_gpu.why_unavailable())),
]

ALL_PATHS = "fast paths: padded_heads, attention_kernel, flat_parameters, cuda_graph, filler\n"
WIDE = ["--model.visual_width=64", "--model.visual_heads=1", "--model.co_width=64", "--model.co_heads=1"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Uncompiled, which changes only what is inside the graphs. `benchmarks.host` compiles."""
    folder = tmp_path_factory.mktemp("base")
    shards = corpus.random_shards(folder / "shards", 512, 10, 36)
    return [*corpus.training_flags("base", shards, folder / "text"), "--train.compile=never"]


@pytest.mark.parametrize(
    ("ranks", "graphs", "flags"),
    [(1, 2, ["--train.micro_batch_size=32", "--train.batch_size=64"]), (24, 1, [])],
)
def test_a_step_of_base_takes_few_launches_and_one_wait(base, tmp_path, ranks, graphs, flags):
    trace = null_gpu.run("pretrain", "train", *base, *flags, f"--out={tmp_path}", ranks=ranks, steps=53)
    assert ALL_PATHS in trace.err and "self-check" not in trace.err
    counts, step = counts_of(trace), usual_steps(trace)[0]
    assert counts["launches"] <= counts["launches_with_a_log_line"] <= 60
    assert counts["waits"] == counts["waits_with_a_log_line"] == 1 and counts["unpinned_copies"] == 0
    assert "step 50/" in trace.err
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


@pytest.fixture
def small(recipe, shards, tmp_path):
    return [
        f"--recipe={recipe}",
        f"--data.shards={shards}",
        *WIDE,
        f"--out={tmp_path / 'run'}",
        "--train.workers=0",
    ]


def script_of(folder, prelude):
    (script := folder / "script.py").write_text(
        f"import sys, pretrain.cli\n{prelude}\nsys.exit(pretrain.cli.main())"
    )
    return script


def test_an_inductor_that_raises_costs_one_warning_with_its_cause(small, tmp_path):
    prelude = "import torch._inductor.compile_fx as inductor\n"
    prelude += "def fail(*_, **__): raise OSError('ptxas is missing')\ninductor.compile_fx = fail"
    flags = [*small, "--train.precision=bf16", "--train.compile=gpu", "--train.steps=2"]
    trace = null_gpu.run(script_of(tmp_path, prelude), "train", *flags, ranks=2)
    (warning,) = (line for line in trace.err.splitlines() if line.startswith("warning"))
    assert "train.compile" in warning and warning.endswith("ptxas is missing")
    assert ALL_PATHS in trace.err and ", compiled" not in trace.err and len(trace.steps) == 2


def test_no_thread_that_calls_torch_outlives_the_program(small, tmp_path):
    """One that returns from C++ while Python exits aborts the process, after a run that went well."""
    prelude = "import atexit, threading\n"
    prelude += "atexit.register(lambda: print('left:', *threading.enumerate(), file=sys.stderr))"
    trace = null_gpu.run(script_of(tmp_path, prelude), "train", *small, "--train.steps=1", ranks=2)
    (left,) = (line for line in trace.err.splitlines() if line.startswith("left:"))
    assert "MainThread" in left and "beat" not in left and "pin_memory" not in left


def test_a_t4_gets_neither_the_kernel_nor_a_warning(small):
    flags = [*small, "--train.precision=auto", "--train.steps=2"]
    trace = null_gpu.run("pretrain", "train", *flags, environment={"NULL_GPU_CAPABILITY": "75"})
    assert ALL_PATHS.replace("attention_kernel, ", "") in trace.err
    assert "in fp16" in trace.err and "warning" not in trace.err


def test_the_logged_memory_counts_the_graphs_pool_and_no_graph_dies_beside_those_that_train(small, tmp_path):
    prelude = """
import gc, torch, weakref
from pretrain.engine.fast import graphs
from pretrain.engine.metrics import speed

def record(work, pool=None, usual=graphs.record):
    replay, pool = usual(work, pool)
    print("captured", pool)
    weakref.finalize(replay.__self__, print, "freed").atexit = False
    return replay, pool

def peak_memory(device, usual=speed._peak_memory):
    gc.collect()
    pool = sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
    print("memory", usual(device), torch.cuda.memory_allocated(), pool)
    return usual(device)

graphs.record, speed._peak_memory = record, peak_memory
"""
    trace = null_gpu.run(script_of(tmp_path, prelude), "train", *small, "--train.precision=bf16", steps=4)
    *start, last = trace.out.splitlines()
    logged, allocated, pool = map(int, last.split()[1:])
    assert logged >= allocated + pool > allocated
    since = start[start.index(start[-1]) :]  # the graphs that train share the last pool
    assert (
        len(since) > 1 and set(since) == {start[-1]} and 2 * start.count("freed") == len(start) - len(since)
    )
