"""Capacities, the choice of a graph, and the choice of the flat step, without any ranks."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.engine.config import TrainConfig
from pretrain.engine.fast import graphs
from pretrain.engine.fast.graphs import PROBED_BATCHES, FilledBatches
from pretrain.engine.ranks import ParallelConfig
from pretrain.engine.zero.fast_paths import obstacle_to_flat_step
from pretrain.model.filler import extended


class Rows(NamedTuple):
    values: torch.Tensor

    def sizes(self):
        return {"rows": len(self.values)}

    def filled(self, capacity):
        return Rows(extended(self.values, capacity["rows"]))


class Source:
    """A sample has 10 to 36 rows of ones, but the one at `giant` has 9,999."""

    def __init__(self, seed, giant=None):
        self.lengths = np.random.default_rng(seed).integers(10, 37, 20_000)
        if giant:
            self.lengths[giant] = 9999

    def __getitem__(self, positions):
        return Rows(torch.ones(self.lengths[positions].sum()))


@given(st.integers(0, 2**32))
def test_batches_of_64_take_a_few_shapes_with_little_filler(seed):
    source = Source(seed)
    filled = FilledBatches(source, [64])
    batches = [filled[64 * step + np.arange(64)].values for step in range(100, 300)]
    capacities = [capacity["rows"] for capacity in filled.capacities[64]]
    assert sum(len(batch) not in capacities for batch in batches) <= 1
    assert sum(batch.sum() for batch in batches) == source.lengths[6400:19200].sum()
    assert source.lengths[6400:19200].sum() / sum(map(len, batches)) > 0.87


def test_the_fullest_of_32_ranks_has_little_more_than_its_own_rows():
    source = Source(0)
    filled, rng = FilledBatches(source, [64]), np.random.default_rng(0)
    steps = rng.integers(20_000, size=(50, 32, 64))
    fullest = np.mean([max(len(filled[batch].values) for batch in step) for step in steps])
    assert fullest < 1.03 * source.lengths[steps].sum(2).max(1).mean()


def test_a_batch_that_fits_no_capacity_is_left_whole():
    giant = 4 * PROBED_BATCHES
    source = Source(0, giant)
    positions = giant + np.arange(4)
    assert FilledBatches(source, [4])[positions].values.equal(source[positions].values)


def test_a_graph_gets_the_new_values_and_only_batches_of_its_shapes(monkeypatch):
    monkeypatch.setattr(graphs, "record", lambda work, pool: (work, pool))
    seen = []
    captured = graphs.Graphs(lambda batch: seen.append(batch.values.tolist()))
    captured.capture(first := Rows(torch.zeros(2)))
    monkeypatch.delattr(graphs, "record")
    captured.capture(first)  # is not captured again: the graph that it replaced would free what others use
    assert captured.replay(Rows(torch.tensor([1.0, 2.0]))) and not captured.replay(Rows(torch.ones(3)))
    assert seen == [[1, 2]] and not first.values.any()


@pytest.mark.parametrize(
    ("nodes", "pairs", "passes", "expected"),
    [(1, 512, 1, False), (4, 64, 1, False), (4, 512, 2, False), (4, 512, 1, True)],
)
def test_base_overlaps_its_exchange_only_between_nodes_at_a_large_batch(nodes, pairs, passes, expected):
    config = TrainConfig(steps=1, batch_size=8 * nodes * pairs * passes, micro_batch_size=pairs)
    layout = ParallelConfig.of(config, 8 * nodes, on_gpu=True, best_precision="bf16")
    like_base = torch.nn.ParameterList(torch.empty(239_000_000 // 388, device="meta") for _ in range(388))
    task = SimpleNamespace(module=like_base, fixed_shapes=True)
    assert bool(obstacle_to_flat_step(task, config, layout, nodes, has_own_settings=False)) is expected
