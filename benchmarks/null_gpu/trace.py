"""What a process asked of the null GPU, step by step."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

_NOISE = re.compile(r"^void |\b(at|native|c10|std)::|\(anonymous namespace\)::")


class Product(NamedTuple):
    """A batch of matrix products, in cuBLAS's column-major terms: torch's rows are `n`."""

    dtype: str
    batch: int
    m: int
    n: int
    k: int
    alignment: int
    """In bytes, of the worst operand. Tensor cores want 16, which is the most reported."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


class Collective(NamedTuple):
    name: str
    size: int
    """This rank's bytes."""
    alignment: int


class Launch(NamedTuple):
    kind: str
    """kernel, product, copy (fills too), collective or graph."""
    name: str
    """A kernel's name, a product's dtype, a copy's route or a collective's name."""
    numbers: tuple[int, ...]
    """The other fields of a product or a collective, a copy's bytes, or a graph's launches."""


@dataclass
class Span:
    launches: list[Launch] = field(default_factory=list)
    """Those that the host really issued."""
    captured: list[Launch] = field(default_factory=list)
    """Those that were only recorded into a CUDA graph."""
    waits: list[str] = field(default_factory=list)
    """What the host waited for each time: a stream, an event, a copy or the device."""
    captures: int = 0
    compilations: list[str] = field(default_factory=list)
    """torch.compile for each traced frame, and the name of each kernel built or taken from a cache."""
    cpu_seconds: float = 0.0
    """Of all the process's threads, but not of its loader workers."""
    wall_seconds: float = 0.0

    @property
    def kinds(self) -> Counter[str]:
        return Counter(launch.kind for launch in self.launches)

    @property
    def names(self) -> Counter[str]:
        return Counter(f"{launch.kind} {launch.name}" for launch in self.launches)

    @property
    def products(self) -> list[Product]:
        """Issued or captured."""
        both = self.launches + self.captured
        return [Product(name, *numbers) for kind, name, numbers in both if kind == "product"]

    @property
    def collectives(self) -> list[Collective]:
        """Issued or captured."""
        both = self.launches + self.captured
        return [Collective(name, *numbers) for kind, name, numbers in both if kind == "collective"]


@dataclass
class Trace:
    status: int
    out: str
    err: str
    start: Span
    """All before the first step."""
    steps: list[Span]
    """Each is a whole turn of the loop: with the vote, the next batch's copy, and any log line or save."""
    end: Span


def read_spans(lines: Iterable[str]) -> tuple[Span, list[Span], Span]:
    start, steps, end = Span(), [], Span()
    span, began = start, None
    for line in lines:
        if not line.endswith("\n"):  # the process was killed
            break
        match line[:-1].split("\t"):
            case ["issued", *_]:
                span.launches.append(_launch(line))
            case ["captured", *_]:
                span.captured.append(_launch(line))
            case ["wait", target]:
                span.waits.append(target)
            case ["capture"]:
                span.captures += 1
            case ["compilation", name]:
                span.compilations.append(name)
            case ["begin", name, cpu, wall]:
                if began:
                    span.cpu_seconds += float(cpu) - began[0]
                    span.wall_seconds += float(wall) - began[1]
                began = float(cpu), float(wall)
                span = {"start": start, "step": Span(), "end": end}[name]
                if name == "step":
                    steps.append(span)
    return start, steps, end


@cache
def _launch(line: str) -> Launch:
    _, kind, name, *numbers = line.split("\t")
    return Launch(kind, _NOISE.sub("", name)[:120], tuple(map(int, numbers)))
