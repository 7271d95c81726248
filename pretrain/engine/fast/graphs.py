"""CUDA graphs of a forward and backward pass, and the few fixed capacities that filler brings batches to."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.data.transfer import map_parts
from pretrain.engine.task import Batch, BatchSource, FillableBatch

Replay = Callable[[], None]
Sizes = Mapping[str, int]

PROBED_BATCHES = 32

# For each capacity: how many standard deviations a sum may lie above its mean, and how far a width may exceed
# the widest seen. The first holds about 90% of batches. The others lie close together, as all ranks wait for
# the one with the most rows, and their graphs share the memory of the largest.
_MARGINS = ((2, 0), (2.5, 0), (3, 0), (3.75, 8), (5.5, 8))


def fits(sizes: Sizes, capacity: Sizes) -> bool:
    return all(size <= capacity[name] for name, size in sizes.items())


def capacities_of(probed: Sequence[Sizes]) -> list[Sizes]:
    """Derive the capacities, the smallest first, from the sizes of some batches."""
    seen = {name: np.array([sizes[name] for sizes in probed]) for name in probed[0]}
    return [
        {
            name: int(values.max()) + extra_width
            if name.endswith("_width")
            else math.ceil(values.mean() + deviations * values.std())
            for name, values in seen.items()
        }
        for deviations, extra_width in _MARGINS
    ]


class FilledBatches:
    """A source's batches, each filled up to the smallest capacity that holds it, or else left as it is.

    The capacities come from the start of the stream, so a resumed run has the same shapes, and with them the
    same dropout masks.
    """

    def __init__(self, source: BatchSource, sample_counts: Collection[int]) -> None:
        self._source, self.locality = source, getattr(source, "locality", None)
        self.capacities: dict[int, list[Sizes]] = {}
        """By the number of samples in a micro-batch."""
        self.examples: dict[int, list[NDArray[np.int64]]] = {}
        """By the same: the positions of probed batches that fit every capacity."""
        for count in sample_counts:
            positions = np.arange(PROBED_BATCHES * count).reshape(PROBED_BATCHES, count)
            probed = [self.read(batch).sizes() for batch in positions]
            self.capacities[count] = smallest, *_ = capacities_of(probed)
            self.examples[count] = [
                batch for batch, sizes in zip(positions, probed, strict=True) if fits(sizes, smallest)
            ]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, positions: NDArray[np.int64]) -> Batch:
        batch = cast(FillableBatch, self._source[positions])
        sizes = batch.sizes()
        for capacity in self.capacities.get(len(positions), ()):
            if fits(sizes, capacity):
                return batch.filled(capacity)
        return batch

    def read(self, positions: NDArray[np.int64]) -> FillableBatch:
        """Read a batch without filler."""
        note_progress()
        return cast(FillableBatch, self._source[positions])


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Replay


class Graphs:
    """CUDA graphs of `work`, which must leave all its results in tensors that were there before.

    Nothing in the graphs' memory then outlives a replay, so they share it, and replay in any order.
    """

    def __init__(self, work: Callable[[Any], None]) -> None:
        self._work = work
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, batch: Batch) -> None:
        """Capture the graph for every batch of these shapes. `work` really runs, to warm up."""
        if _shapes_of(_tensors_in(batch)) in self._graphs:
            return  # a graph that is replaced would free the cuBLAS workspace that the others use
        static = map_parts(batch, Tensor, torch.clone)
        inputs = _tensors_in(static)
        replay, self._pool = record(partial(self._work, static), self._pool)
        self._graphs[_shapes_of(inputs)] = _Graph(inputs, replay)

    def replay(self, batch: Batch) -> bool:
        """Run `work` on a batch. Returns False, with nothing done, if no graph has the batch's shapes."""
        tensors = _tensors_in(batch)
        if not (graph := self._graphs.get(_shapes_of(tensors))):
            return False
        pairs = defaultdict(list)
        for static, tensor in zip(graph.inputs, tensors, strict=True):
            if tensor.numel():
                pairs[tensor.dtype].append((static, tensor))
        for alike in pairs.values():  # one launch for each type, and not for each tensor
            statics, sources = zip(*alike, strict=True)
            torch._foreach_copy_(statics, sources)
        graph.replay()
        return True


def record(work: Callable[[], None], pool: Any = None) -> tuple[Replay, Any]:
    """Capture `work`. Returns the graph's replay, and its memory pool for the next graph to share."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            work()  # compiles, tunes and allocates what later passes reuse
            with _waits_refused():  # a wait inside the capture would leave CUDA in a state beyond repair
                work()
            # Other threads pin memory and watch NCCL, which must not count against this capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, graph.pool()


def seconds_on_device(work: Callable[[], None], repeats: int = 5) -> float:
    """Time `work` on the GPU, as the best of a few runs."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    work()
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def _waits_refused() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _tensors_in(batch: Batch) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_parts(batch, Tensor, tensors.append)
    return tensors


def _shapes_of(tensors: list[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors)
