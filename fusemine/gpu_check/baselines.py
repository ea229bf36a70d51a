"""The other ways to compute a contest on the GPU, each ready for the timer that times our kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusemine.gpu_check.cases import BaselineCase
from gpu_profiler.backends.cuda.cupy_driver import Gpu, Work
from opgraph.ops.tensors import Array


@dataclass(frozen=True)
class Entry:
    result: Array
    capture: Callable[[int], Work]
    """Gives the replay of a graph of so many runs."""


Baseline = Callable[[Gpu, BaselineCase, Sequence[Array]], Entry]


def cupy_ops(gpu: Gpu, baseline_case: BaselineCase, inputs: Sequence[Array], fused: bool = False) -> Entry:
    work = gpu.array_program(baseline_case.in_cupy, inputs, fused)
    return Entry(gpu.read(work()), partial(gpu.capture, work))


def cupy_fuse(gpu: Gpu, baseline_case: BaselineCase, inputs: Sequence[Array]) -> Entry:
    return cupy_ops(gpu, baseline_case, inputs, fused=True)


def torch_compile(gpu: Gpu, baseline_case: BaselineCase, inputs: Sequence[Array]) -> Entry:
    # Its pool of compiling processes would outlive a step that is stopped.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch

    torch.cuda.set_device(gpu.index)
    stream = torch.cuda.ExternalStream(gpu.stream_handle)
    torch.cuda.set_stream(stream)
    tensors = [torch.tensor(array, device="cuda") for array in inputs]
    formula = baseline_case.in_torch
    # What is compiled is cached by code object, and all contests share this lambda's.
    torch.compiler.reset()
    compiled = torch.compile(lambda *operands: formula(torch, *operands), dynamic=False)

    def capture(repeats: int) -> Work:
        # Its allocator must know of a capture, so the graph is its own.
        graph: Any = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                compiled(*tensors)
        replay: Work = graph.replay
        return replay

    return Entry(compiled(*tensors).cpu().numpy(), capture)
