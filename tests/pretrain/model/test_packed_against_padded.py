from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.engine.zero.layers import compile_layers
from pretrain.model import attention
from pretrain.model.config import ModelConfig
from pretrain.model.packing import pack_text
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.losses import pretraining_losses
from tests.padded import PaddedModel, pad, padded_losses
from tests.pretrain.model.reference import assert_same_as_padded, model_and_batches
from tests.support import MICRO_MODEL, make_shards, needs_gpu, scene_captions, to_device


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("image_token", ["mean", "pooled"])
@pytest.mark.parametrize("class_scores", ["distribution", "label", "none"])
def test_losses_and_every_gradient(tokenizer, tmp_path, class_scores, image_token, device):
    shards = make_shards(tmp_path, [*scene_captions(8), ["zebra " * 30, "."]], class_scores)
    model, batches = model_and_batches(shards, tokenizer, image_token)
    batch = batches[np.arange(shards.caption_count)]
    assert all(count for name, count in batch.counts.items() if name != "contrastive")
    gradients = assert_same_as_padded(model, batch, device)
    sizes = torch.stack([gradient.abs().max() for gradient in gradients])
    assert sizes.min() > 0 and sizes.median() > 1e-2  # far above the tolerance


def test_feature_dropout_hides_features_in_training_only(shards, tokenizer):
    config = ModelConfig(**MICRO_MODEL | {"feature_dropout": 0.25})
    embedding = PretrainingModel(config, tokenizer, shards.extractor).backbone.region_embedding
    hidden = []
    embedding.features.register_forward_pre_hook(lambda _, rows: hidden.append((rows[0] == 0).float().mean()))
    for is_training in (True, False):
        embedding.train(is_training)(torch.ones(1000, shards.extractor.feature_width), torch.ones(1000, 5))
    assert hidden == [pytest.approx(0.25, abs=0.02), 0]


@settings(max_examples=20)
@given(
    st.integers(0, 10**6),
    st.integers(1, 6),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([0, 0.5, 1]),
    st.sampled_from([1, 8]),
)
def test_any_batch_even_without_targets(shards, tokenizer, start, size, rate, negative_rate, grid_step):
    model, batches = model_and_batches(
        shards, tokenizer, token_rate=rate, region_rate=rate, negative_rate=negative_rate
    )
    batches.grid_step = grid_step
    batch = batches[start + np.arange(size)]
    for layout in (batch.text.layout, batch.regions.layout):
        assert (
            layout.grid.occupied.shape[1] % grid_step == layout.output_grid.occupied.shape[1] % grid_step == 0
        )
    assert_same_as_padded(model, batch)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(1, 6))
def test_attention_sample_by_sample(shards, tokenizer, start, size):
    model, batches = model_and_batches(shards, tokenizer)
    with (
        patch.object(attention, "MIN_LOOPED_WIDTH", 1),
        patch.object(attention, "_packed", wraps=attention._packed) as used,
    ):
        assert_same_as_padded(model, batches[start + np.arange(size)])
    assert used.called


def test_attention_sample_by_sample_with_dropout():
    asking, asked = (pack_text(np.arange(7), np.array(lengths)).layout.grid for lengths in ([3, 4], [6, 1]))

    def attended(dropout, *rows):
        torch.manual_seed(0)
        return attention.RaggedAttention.apply(*rows, asking, asked, dropout)

    rows = [torch.randn(7, 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(partial(attended, 0.3), rows)
    # Each query of the second sample has one key, which is either dropped or counts double.
    assert set((attended(0.5, *rows)[3:] / rows[2][6]).flatten().round(decimals=6).tolist()) == {0, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=needs_gpu)]
)
def test_compiled_layers_agree_and_200_batches_add_no_graph(shards, tokenizer, device, backend):
    model, batches = model_and_batches(shards, tokenizer)
    batches.grid_step = 8
    torch.compiler.reset()
    counters.clear()
    compile_layers(model)
    shapes = set()
    with torch.compiler.set_stance(force_backend=backend):
        for step in range(200):
            batch = batches[8 * step + np.arange(8 - step % 5)]
            shapes.add((len(batch.text.token_ids), len(batch.regions.boxes), len(batch.token_labels)))
            if step % 40 == 0:
                assert_same_as_padded(model, batch, device)
            else:
                pretraining_losses(model, to_device(batch, device))
            # A layer and a last layer for each stream, and co-attention.
            assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (5, {})
    assert len(shapes) > 150


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_bf16_stays_near_the_padded_model_in_fp32(shards, tokenizer, device):
    model, batches = model_and_batches(shards, tokenizer)
    batches.grid_step = 8
    batch = batches[np.arange(32)]

    def loss_and_gradient(losses, module, inputs):
        loss = sum(term.loss / batch.counts[name] for name, term in losses(module, inputs).items())
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).float().cpu()

    loss, gradient = loss_and_gradient(
        padded_losses, PaddedModel(model), pad(batch, model.extractor.class_count)
    )
    rough = loss_and_gradient(pretraining_losses, model.to(device, torch.bfloat16), to_device(batch, device))
    assert rough[0] == pytest.approx(loss, rel=0.01)
    assert 0 < (rough[1] - gradient).norm() / gradient.norm() < 0.1


def test_a_step_never_reads_a_value_back_from_the_device(shards, tokenizer):
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    model, batches = model_and_batches(shards, tokenizer)
    batch = batches[np.arange(8)]
    with Recorder():
        sum(term.loss for term in pretraining_losses(model, batch).values()).backward()
    assert "index_select" in called
    assert not called & {"_local_scalar_dense", "nonzero", "masked_select", "index"}
