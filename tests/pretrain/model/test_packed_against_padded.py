import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.engine.loader import to_device
from pretrain.model.config import ModelConfig
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.objectives.losses import pretraining_losses
from tests.padded import PaddedModel, pad, padded_losses
from tests.support import MICRO_MODEL, make_shards, scene_captions

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def model_and_batches(shards, tokenizer, image_token="mean", **objectives):
    torch.manual_seed(0)
    config = ModelConfig(**MICRO_MODEL, image_token=image_token)
    model = PretrainingModel(config, tokenizer, shards.extractor)
    for parameter in model.parameters():  # at its usual small start, attention is too even to show a fault
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model, PretrainingBatches(shards, tokenizer, config, ObjectivesConfig(**objectives), seed=0)


def assert_same_as_padded(model, batch, device="cpu"):
    def values_and_gradients(terms):
        total = sum(term.loss / max(1, batch.counts[name]) for name, term in terms.items())
        return terms, torch.autograd.grad(total, list(model.parameters()))

    model.to(device)
    padded_batch = to_device(pad(batch, model.extractor.class_count), device)
    packed = values_and_gradients(pretraining_losses(model, to_device(batch, device)))
    padded = values_and_gradients(padded_losses(PaddedModel(model), padded_batch))
    torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-5)
    return packed[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("image_token", ["mean", "pooled"])
@pytest.mark.parametrize("class_scores", ["distribution", "label", "none"])
def test_losses_and_every_gradient(tokenizer, tmp_path, class_scores, image_token, device):
    shards = make_shards(tmp_path, [*scene_captions(8), ["zebra " * 30, "."]], class_scores)
    model, batches = model_and_batches(shards, tokenizer, image_token)
    batch = batches[np.arange(shards.caption_count)]
    assert min(batch.counts.values()) > 0
    gradients = assert_same_as_padded(model, batch, device)
    sizes = torch.stack([gradient.abs().max() for gradient in gradients])
    assert sizes.min() > 0 and sizes.median() > 1e-2  # far above the tolerance


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0, 0.3, 1]), st.sampled_from([0, 0.5, 1]))
def test_any_batch_even_without_targets(shards, tokenizer, start, size, rate, negative_rate):
    model, batches = model_and_batches(
        shards, tokenizer, token_rate=rate, region_rate=rate, negative_rate=negative_rate
    )
    assert_same_as_padded(model, batches[start + np.arange(size)])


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
