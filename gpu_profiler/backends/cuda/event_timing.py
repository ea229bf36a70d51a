"""Times a side on a GPU as the replay of a CUDA graph, so that Python's gap between launches is left out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

from gpu_profiler.backends.cuda.cupy_driver import Gpu, Work
from gpu_profiler.labels.label import KernelInfo

_BURST_US, _SHORTEST_BURST_US = 300.0, 200.0
_MOST_PASSES = 512


class GraphSide:
    """`capture` gives the replay of a graph of so many passes."""

    def __init__(self, capture: Callable[[int], Work], gpu: Gpu, kernels: Sequence[KernelInfo] = ()) -> None:
        self.kernels, self._gpu, self._capture = kernels, gpu, cache(capture)
        self._passes = 1

    def time_us(self, repeats: int) -> float:
        """It repeats more than it is asked to, where the cost of starting a burst would otherwise show."""
        self._passes = min(_MOST_PASSES, max(self._passes, repeats))
        while True:
            burst_us = self._gpu.time_us(self._capture(self._passes))
            if burst_us >= _SHORTEST_BURST_US or self._passes == _MOST_PASSES:
                return burst_us / self._passes
            self._passes = min(_MOST_PASSES, math.ceil(self._passes * _BURST_US / max(burst_us, 1)))


def in_turn(steps: Sequence[Work]) -> Work:
    return lambda: [step() for step in steps]
