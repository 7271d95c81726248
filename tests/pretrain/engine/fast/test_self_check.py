"""What the self-check must notice in bf16, and what it must let pass."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from finetune.tasks import installed_tasks
from pretrain.common import plugins
from pretrain.engine.fast import graphs
from pretrain.engine.fast.self_check import Mismatch, Reference
from pretrain.engine.ranks import ParallelConfig, Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.totals import PassResult
from pretrain.engine.zero.fast_paths import FastPaths
from pretrain.engine.zero.layers import compile_layers
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from tests.finetune.small import phrase_rows, vcr_record, write_csv, write_jsonl
from tests.support import MICRO_MODEL, write_questions

triton_attention = pytest.importorskip("pretrain.model.triton_attention")

from tests.pretrain.engine.fast import cases  # noqa: E402

# Heads of 64 and 128, as the kernel takes them.
MODEL = MICRO_MODEL | {"text_width": 128, "text_heads": 2, "visual_width": 128, "visual_heads": 1}
MODEL |= {"text_ffn": 128, "visual_ffn": 128, "co_width": 128, "co_heads": 1, "dropout": 0.1}
MODEL |= {"text_init": "none", "max_tokens": 36}
TASKS = ["pretraining", "vqa", "grounding", "retrieval", "vcr"]


def attention_in_fp32(queries, keys, values, query_offsets, key_offsets, _queries, _keys, dropout):
    """A stand-in for the kernel that rounds only once, and so is more exact than the plain path."""
    query_samples, key_samples = (
        torch.bucketize(torch.arange(len(rows)), offsets, right=True)
        for rows, offsets in [(queries, query_offsets), (keys, key_offsets)]
    )
    rows = (each.float().transpose(0, 1) for each in (queries, keys, values))
    attended = F.scaled_dot_product_attention(*rows, query_samples[:, None] == key_samples, dropout)
    return attended.transpose(0, 1).contiguous().to(queries.dtype)


@pytest.fixture
def fast_paths(recipe, shards, text_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(triton_attention, "packed_attention", attention_in_fp32)
    questions, annotations = write_questions(tmp_path, 20)
    data = {
        "vqa": {"questions": questions, "annotations": annotations, "min_answer_count": 1},
        "grounding": {"refs": write_csv(tmp_path / "phrases.csv", *phrase_rows(shards))},
        "vcr": {"questions": write_jsonl(tmp_path / "questions.jsonl", map(vcr_record, range(23)))},
    }
    data["vcr"]["allow_unsuitable_regions"] = "true"

    def build(name, seed=0):
        spec = PRETRAINING if name == "pretraining" else plugins.load("task", name, installed_tasks(), None)
        settings = {"recipe": {"pretraining": recipe, "vqa": "ernie-vil-tiny"}.get(name, f"{name}-tiny")}
        settings |= {"out": tmp_path / "run", "data.shards": shards, "model.text_checkpoint": text_checkpoint}
        settings |= {f"model.{key}": value for key, value in MODEL.items()}
        settings |= {f"data.{key}": value for key, value in data.get(name, {}).items()}
        read = read_recipe(
            spec, [f"--{key}={value}" for key, value in (settings | {"train.seed": seed}).items()]
        )
        task = spec.build_task(read, Run(read))
        always = dict.fromkeys(["attention_kernel", "padded_heads", "filler"], "always")
        size = max(task.group_size, 4 if name == "retrieval" else 8)
        config = replace(read.train, batch_size=size, micro_batch_size=size, precision="bf16", zero_stage=1)
        parallel = ParallelConfig.of(config, 1, False, "bf16", task.group_size)
        task.module.train()
        return FastPaths(task, replace(config, **always), parallel, Ranks(0, 1, torch.device("cpu")))

    return build


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("task", TASKS)
def test_a_correct_kernel_passes_and_so_does_filler(fast_paths, task, seed, caplog):
    fast = fast_paths(task, seed)
    fast.choose_kernels(None)
    fast.choose_graphs(None)
    assert fast.on == ["padded_heads", "attention_kernel", "filler"], caplog.text
    assert 0 < fast.check.passed["attention_kernel"] <= 1


def losing_a_gradient(number):
    def attend(*arguments):
        rows = arguments[number]
        return attention_in_fp32(*arguments[:number], rows.detach() + 0 * rows, *arguments[number + 1 :])

    return attend


def with_another_mask_in_backward(*arguments):
    forward, backward = attention_in_fp32(*arguments), attention_in_fp32(*arguments)
    return forward.detach() + (backward - backward.detach())


KERNEL_FAULTS = {
    **{
        f"no gradient of {name}": losing_a_gradient(n) for n, name in enumerate(["queries", "keys", "values"])
    },
    "doubled scores": lambda queries, *rest: attention_in_fp32(2 * queries, *rest),
    "a twentieth too much": lambda *arguments: 1.05 * attention_in_fp32(*arguments),
    "no dropout": lambda *arguments: attention_in_fp32(*arguments[:-1], 0.0),
    "another mask in backward": with_another_mask_in_backward,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_a_wrong_kernel_fails_even_where_rounding_is_largest(fast_paths, fault, monkeypatch):
    fast = fast_paths("retrieval")
    monkeypatch.setattr(triton_attention, "packed_attention", KERNEL_FAULTS[fault])
    fast.choose_kernels(None)
    assert fast.on == ["padded_heads"] and all(part.training for part in fast.model.modules())
    assert not any(getattr(part, "attention_kernel", False) for part in fast.model.modules())


class OneRankWithoutDeepSpeed:
    optimizer = None
    zero_optimization_stage = fp16_enabled = gradient_accumulation_steps = staticmethod(int)


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "padded_heads", "flat_parameters", "filler", "cuda_graph"])
def test_each_other_planted_fault_fails(fast_paths, key, monkeypatch):
    monkeypatch.setattr(graphs, "record", cases.record_on_a_cpu)
    fast = fast_paths("pretraining")
    fast._config = replace(fast._config, flat_parameters="always", cuda_graph="always")
    with cases.FAULTS[key]() if key else torch.enable_grad():
        fast.choose_kernels(None)
        step = fast.choose_flat_step(
            lambda _, optimizer: (OneRankWithoutDeepSpeed, optimizer), 1, has_own_settings=False
        )
        fast.choose_graphs(step)
    assert key not in fast.on and "attention_kernel" in fast.on
    assert key or len(fast.on) == 5


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", cases.scaling_an_output])
def test_a_backend_that_scales_an_output_fails(fast_paths, backend):
    fast = fast_paths("pretraining")
    fast._config = replace(fast._config, attention_kernel="never")
    compile_layers(fast.model)
    with torch.compiler.set_stance(force_backend=backend):
        fast.choose_kernels(None)
    torch.compiler.reset()
    assert fast.compiled == (backend == "eager"), fast.check.passed


def test_a_loss_over_other_targets_is_not_compared(fast_paths):
    check = fast_paths("grounding").check

    def result(loss, targets):
        gradients = [torch.ones(3)] * len(check._pass.parameters)
        return PassResult(torch.tensor([[loss, 0.0, targets]] * len(check._pass.names)), gradients)

    reference = Reference(result(20, targets=2), torch.tensor(0.01), torch.tensor(0.1))
    check.compare(result(30, targets=3), reference)
    with pytest.raises(Mismatch, match="the loss grounding"):
        check.compare(result(30, targets=2), reference)
