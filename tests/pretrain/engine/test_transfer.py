from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.engine.loader import Feed, load_steps
from pretrain.engine.ranks import Ranks
from pretrain.engine.transfer import Parcel, map_parts
from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from tests.support import needs_gpu, to_device


class Node(NamedTuple):
    left: object
    right: object


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    dtype = draw(st.sampled_from([torch.bool, torch.float16, torch.float32, torch.int64]))
    values = (3 * torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9))))).to(
        dtype
    )
    return values.mT if values.ndim > 1 and draw(st.booleans()) else values


@given(
    st.recursive(
        tensors() | st.none() | st.integers(0, 9),
        lambda parts: st.builds(Node, parts, parts) | st.tuples(parts, parts),
    )
)
def test_whatever_is_packed_arrives_equal_and_aligned(value):
    arrived = to_device([value], "cpu")
    torch.testing.assert_close(arrived, [value], atol=0, rtol=0)
    offsets = []
    map_parts(arrived, torch.Tensor, lambda tensor: offsets.append(tensor.data_ptr() % 16))
    assert not any(offsets)


def test_changing_one_tensor_leaves_the_others_fit_for_autograd():
    saved, changed = to_device([torch.ones(3), torch.ones(3)], "cpu")
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * saved).sum()
    changed.zero_()
    assert torch.autograd.grad(loss, weight)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_workers_deliver_the_batches_of_the_source(shards, tokenizer, device):
    batches = PretrainingBatches(shards, tokenizer, ModelConfig(), ObjectivesConfig(), seed=0)
    steps = load_steps(batches, range(48), 8, 4, Ranks(0, 1, torch.device(device)), workers=2)
    delivered = [micro_batch.batch for step in Feed(steps, lambda _: None) for micro_batch in step]
    expected = [batches[positions] for positions in np.arange(48).reshape(-1, 4)]
    torch.testing.assert_close(delivered, expected, atol=0, rtol=0, check_device=False)
    assert delivered[0].matches.device.type == device


@needs_gpu
def test_a_parcel_is_pinned_whole():
    assert Parcel.of([torch.ones(3)]).pin_memory().buffer.is_pinned()
