import errno
import gc
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.common.memory import arena
from pretrain.engine.data import transfer
from pretrain.engine.data.loader import Prefetcher, load_steps
from pretrain.engine.data.transfer import PackedBatch, map_parts
from pretrain.engine.ranks import Ranks
from pretrain.model.config import ModelConfig
from pretrain.model.filler import extended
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
        lambda parts: (
            st.builds(Node, parts, parts) | st.tuples(parts, parts) | st.fixed_dictionaries({"a": parts})
        ),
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
    delivered = [micro_batch.batch for step in Prefetcher(steps, lambda _: None) for micro_batch in step]
    expected = [batches[positions] for positions in np.arange(48).reshape(-1, 4)]
    torch.testing.assert_close(delivered, expected, atol=0, rtol=0, check_device=False)
    assert delivered[0].matches.device.type == device


class Numbered:
    """A batch is its position, repeated in rows that are built in the worker's buffer and grow there."""

    def __init__(self, keeps):
        self.kept = {} if keeps else None

    def __getitem__(self, positions):
        rows = torch.from_numpy(arena.empty((50, 7), np.int64)).fill_(positions[0])
        address = rows.data_ptr()
        rows = extended(rows, 60, int(positions[0]))
        first = rows if self.kept is None else self.kept.setdefault("first", rows)
        return rows, first[:3].T, rows.data_ptr() == address, address


def numbered_steps(source, count=30):
    steps = load_steps(source, range(2 * count), 2, 1, Ranks(0, 1, torch.device("cpu")), workers=1)
    return ([micro_batch.batch for micro_batch in step] for step in Prefetcher(steps, lambda _: None))


def assert_numbered(steps):
    for position, (rows, *_) in enumerate(batch for step in steps for batch in step):
        assert rows.shape == (60, 7) and (rows == position).all()
    assert position == 59


def test_batches_are_built_in_a_few_buffers_and_never_copied():
    seen = [(rows.data_ptr(), *rest) for (rows, _, *rest), _ in numbered_steps(Numbered(keeps=False))]
    assert all(grew_in_place and here == there for here, grew_in_place, there in seen)
    assert len({here for here, *_ in seen}) <= transfer.BUFFERS_PER_WORKER
    assert_numbered(numbered_steps(Numbered(keeps=False)))


def test_a_batch_that_either_side_keeps_is_never_overwritten():
    assert_numbered(list(numbered_steps(Numbered(keeps=False))))
    assert not any(first.any() for step in numbered_steps(Numbered(keeps=True)) for _, first, *_ in step)


@pytest.mark.parametrize("room", [1024, 3072, 4096, 6912, 2**55])
def test_batches_arrive_whatever_room_the_buffers_have(monkeypatch, room):
    """The last is more than the system gives."""
    monkeypatch.setattr(transfer, "BUFFER_BYTES", room)
    assert_numbered(numbered_steps(Numbered(keeps=False)))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_workers_without_room_for_their_locks_end_in_one_error(monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("multiprocessing.synchronize.SemLock.__init__", no_room)
    with pytest.raises(InputError, match=r"No space left.*/dev/shm.*train\.workers"):
        next(numbered_steps(Numbered(keeps=False)))
    gc.collect()


@needs_gpu
def test_a_parcel_is_pinned_whole():
    assert PackedBatch.of([torch.ones(3)]).pin_memory().buffer.is_pinned()
