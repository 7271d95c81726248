"""The null GPU: an H100 that computes nothing, over which torch's real CUDA and NCCL host code runs.

A preloaded library (csrc/) answers for the CUDA runtime and driver, cuBLAS and NCCL, and notes every call. So
it counts what the host does, but checks no value: the device reads back as zeros. It has no cuDNN.

    trace = null_gpu.run("pretrain", "train", "--recipe", "base", ..., ranks=8, steps=20)
    step = trace.steps[-1]
    print(len(step.launches), step.waits, step.cpu_seconds)
"""

from benchmarks.null_gpu.library import environment, why_unavailable
from benchmarks.null_gpu.running import run
from benchmarks.null_gpu.trace import Collective, Launch, Product, Span, Trace

__all__ = ["Collective", "Launch", "Product", "Span", "Trace", "environment", "run", "why_unavailable"]
