"""Filler and padded heads change no loss and no gradient."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.engine.data.transfer import map_parts
from pretrain.model.primitives import aligned_linear
from tests.pretrain.model.reference import assert_same_as_padded, model_and_batches
from tests.support import make_shards, scene_captions


def shapes_of(batch):
    shapes = []
    map_parts(batch, torch.Tensor, lambda tensor: shapes.append(tensor.shape))
    return shapes


@pytest.fixture(scope="module", params=["distribution", "none"])
def any_shards(request, tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("shards"), scene_captions(8), request.param)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([0, 0.3, 1]), st.randoms())
def test_a_filled_batch_gives_the_padded_models_result(any_shards, tokenizer, start, size, rate, random):
    model, batches = model_and_batches(any_shards, tokenizer, token_rate=rate, region_rate=rate)
    for part in model.modules():
        part.padded_heads = True
    batch, other = batches[start + np.arange(size)], batches[np.arange(size)]
    capacity = {
        name: max(value, other.sizes()[name]) + random.choice([0, 1, 9])
        for name, value in batch.sizes().items()
    }
    assert shapes_of(batch.filled(capacity)) == shapes_of(other.filled(capacity))
    assert_same_as_padded(model, batch, packed=batch.filled(capacity))


@given(st.integers(0, 3), st.integers(1, 17), st.integers(1, 17))
def test_a_padded_linear_map_is_the_plain_one(count, inputs, outputs):
    shapes = [(count, inputs), (outputs, inputs), (outputs,)]
    values = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    results = [linear(*values) for linear in (aligned_linear, torch.nn.functional.linear)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), values) for result in results))
