"""What holds for grounding, retrieval and VCR alike."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks import null_gpu
from benchmarks.host import counts_of
from benchmarks.support.jobs import Job
from finetune import GroundingModel, RetrievalModel, VcrModel
from finetune.tasks import installed_tasks
from pretrain.common import plugins
from pretrain.common.errors import InputError
from pretrain.recipes.reader import read_recipe
from tests.finetune.small import (
    phrase_rows,
    small_model,
    task_of,
    training_flags,
    vcr_record,
    write_csv,
    write_jsonl,
)
from tests.support import damage_image, losses_of, metrics_of

MODELS = {"grounding": GroundingModel, "retrieval": RetrievalModel, "vcr": VcrModel}
each_task = pytest.mark.parametrize("task", MODELS)


@pytest.fixture(scope="module")
def data(shards, tmp_path_factory):
    """For each task, the flags of its training and of its evaluation."""
    folder = tmp_path_factory.mktemp("data")
    phrases = write_csv(folder / "phrases.csv", *phrase_rows(shards))
    questions = write_jsonl(folder / "questions.jsonl", map(vcr_record, range(23)))
    return {
        "grounding": (["--data.refs", phrases], ["--refs", phrases, "--split", "train"]),
        "retrieval": (
            ["--data.validation_shards", shards, "--data.allow_overlap=true", "--ranking.neighbours", 3],
            ["--retrieval_images", 7],
        ),
        "vcr": (
            ["--data.questions", questions, "--data.hold_out", 0.2, "--data.object_shards", shards],
            ["--questions", questions, "--object_shards", shards],
        ),
    }


def finetune(*arguments, ranks=1):
    return Job(arguments, ranks, package="finetune").finish()


@pytest.mark.slow
@each_task
def test_two_ranks_then_one_give_the_same_curve_and_scores(
    task, data, shards, text_checkpoint, vil_finetune, vil_pretrain, tmp_path
):
    training, evaluation = data[task]
    flags = ["train", *training_flags(task, shards, text_checkpoint, *training), "--train.validate_every", 2]
    flags += ["--optimizer.layer_decay", 0.8]
    fast = ["--train.flat_parameters=always", "--train.filler=always"]
    first, second = {
        "grounding": (["--train.zero_stage=3"], ["--train.zero_stage=1", *fast]),
        "retrieval": (["--train.zero_stage=2", *fast], ["--train.zero_stage=0"]),
        "vcr": (["--train.zero_stage=1", *fast], ["--train.zero_stage=3"]),
    }[task]
    moved, plain = tmp_path / "moved", tmp_path / "plain"
    log = finetune(
        *flags, "--train.steps", 2, *first, "--train.micro_batch_size", 2, "--out", moved, ranks=2
    ).err()
    log += finetune(*flags, "--train.steps", 6, *second, "--out", moved).err()
    warnings = [line for line in log.splitlines() if "warning" in line and "validation_shards" not in line]
    assert "fast paths: flat_parameters, filler" in log and not warnings, log
    finetune(*flags, "--train.steps", 6, "--out", plain)
    assert losses_of(moved) == pytest.approx(losses_of(plain), abs=1e-3)
    ours, theirs = (
        {k: v for k, v in metrics_of(run)[1].items() if "validation_" in k} for run in (moved, plain)
    )
    assert ours and ours == pytest.approx(theirs, abs=1e-3)

    evaluate = ["evaluate", plain / "model", "--shards", shards, *evaluation, "--json"]
    alone = json.loads(vil_finetune(*evaluate).out)
    shared = finetune(*evaluate, "--batch_size", 4, ranks=2)
    assert (json.loads(shared.out()), shared.out(1)) == (alone, "")

    assert vil_pretrain("report", plain, "--out", tmp_path / "report.html").status == 0
    page = (tmp_path / "report.html").read_text()
    assert task in page.lower() and ("the yellow circle" in page) == (task == "grounding")


@pytest.mark.slow
@each_task
@pytest.mark.skipif(bool(null_gpu.why_unavailable()), reason=str(null_gpu.why_unavailable()))
def test_on_a_gpu_each_step_is_a_cuda_graph(task, data, shards, text_checkpoint, tmp_path):
    flags = training_flags(task, shards, text_checkpoint, *data[task][0], "--out", tmp_path / "run")
    flags += ["--train.precision=bf16", "--train.compile=never", "--train.attention_kernel=never"]
    flags += ["--train.steps=99", "--train.log_every=50", "--train.validate_every=50", "--train.workers=0"]
    trace = null_gpu.run("finetune", "train", *flags, ranks=2, steps=12)
    assert "flat_parameters, cuda_graph, filler\n" in trace.err and "self-check" not in trace.err
    counts = counts_of(trace)
    assert counts["launches"] <= 100 and counts["waits"] <= 1 and counts["steps_without_a_graph"] == 0


@each_task
def test_filler_changes_no_loss_or_gradient(task, data, shards, text_checkpoint, tmp_path):
    built = task_of(task, shards, text_checkpoint, *data[task][0], "--out", tmp_path / "run")
    batches = [built.batches[np.arange(5) + start] for start in (0, 5)]
    capacity = {name: max(batch.sizes()[name] for batch in batches) + 3 for name in batches[0].sizes()}

    def results(batch):
        terms = built.losses(built.module, batch)
        # Without allow_unused: ZeRO needs a gradient for every parameter.
        return terms, torch.autograd.grad(
            sum(term.loss for term in terms.values()), built.module.parameters()
        )

    def shapes(batch):
        return [leaf.shape for leaf in torch.utils._pytree.tree_leaves(batch) if torch.is_tensor(leaf)]

    filled = [batch.filled(capacity) for batch in batches]
    assert built.fixed_shapes and shapes(filled[0]) == shapes(filled[1]) != shapes(batches[1])
    (terms, gradients), (filled_terms, filled_gradients) = results(batches[0]), results(filled[0])
    assert_close([term[:2] for term in filled_terms.values()], [term[:2] for term in terms.values()])
    assert_close(filled_gradients, gradients, atol=1e-5, rtol=1e-4)


@each_task
def test_a_damaged_image_is_replaced_only_if_allowed(task, data, shards, text_checkpoint, tmp_path):
    damaged = shutil.copytree(shards.folders[0], tmp_path / "shards")
    damage_image(damaged, 3)
    flags = [task, damaged, text_checkpoint, *data[task][0], "--out", tmp_path / "run"]
    with pytest.raises(InputError, match="image 3 is damaged"):
        task_of(*flags).batches[np.arange(100)]
    counts = task_of(*flags, "--data.max_damaged_images", 1).batches[np.arange(100)].counts
    assert counts["replaced_samples"] > 0 and max(counts.values()) == 100


@each_task
def test_a_broken_model_gives_no_figure(task, data, shards, tokenizer, vil_finetune, tmp_path):
    model = small_model(MODELS[task], tokenizer)
    model.backbone.region_embedding.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    vil_finetune("evaluate", tmp_path, "--shards", shards, *data[task][1]).refused("not finite")


@each_task
def test_another_tasks_model_is_refused_by_name(task, data, shards, tokenizer, vil_finetune, tmp_path):
    other = "vcr" if task == "grounding" else "grounding"
    small_model(MODELS[task], tokenizer).save_pretrained(tmp_path)
    vil_finetune("evaluate", tmp_path, "--shards", shards, *data[other][1]).refused(f"is a {task} model")
    vil_finetune("faithfulness", tmp_path, "--shards", shards).refused(f"is a {task} model")
    with pytest.raises(InputError, match=f"is a {task} model"):
        MODELS[other].from_pretrained(tmp_path)


@each_task
@pytest.mark.parametrize("size", ["tiny", "small", "base", "large"])
def test_the_shipped_recipes(task, size, data, shards):
    flags = ["--recipe", f"{task}-{size}", "--data.shards", shards, *data[task][0], "--out", "unused"]
    recipe = read_recipe(plugins.load("task", task, installed_tasks(), None), [*map(str, flags)])
    assert max(recipe.optimizer.decay_epochs) < recipe.train.epochs
    if size in ("base", "large"):
        papers = {
            "grounding": (20, 256, 1e-4, 0.9),
            "retrieval": (40, 64, 1e-5, 1),
            "vcr": (6, 64, 1e-4, 0.9),
        }
        train, optimizer = recipe.train, recipe.optimizer
        assert (train.epochs, train.batch_size, optimizer.learning_rate, optimizer.layer_decay) == papers[
            task
        ]
        assert recipe.model.text_layers == {"base": 12, "large": 24}[size]
