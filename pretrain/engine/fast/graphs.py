"""CUDA graphs of a forward and backward pass, one for each set of shapes."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.engine.data.transfer import map_parts
from pretrain.engine.task import Batch

Replay = Callable[[], None]


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Replay


class Graphs:
    """Captures of `work`, which must leave all its results in tensors that were there before.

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
