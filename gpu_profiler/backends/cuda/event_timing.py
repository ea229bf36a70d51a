"""The two ways to time a side on a GPU. Python's gap between launches is no part of either."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

from gpu_profiler.backends.cuda.cupy_driver import Gpu, Work
from gpu_profiler.labels.label import KernelInfo
from kernelgen.ir.loop_nest import Unsupported

_BURST_US, _SHORTEST_BURST_US = 300.0, 200.0
_MOST_CAPTURED_PASSES = 512
_MOST_QUEUED_CALLS = 128
"""The driver's queue is finite, and one call of cuBLAS may be several launches."""
_FIRST_HOLD_CYCLES = 1 << 15
_LONGEST_HOLD_CYCLES = 1 << 23
"""These two are for each call that is to be queued."""


class _BurstSide(ABC):
    def __init__(self, gpu: Gpu, kernels: Sequence[KernelInfo], most_passes: int) -> None:
        self.kernels, self._gpu, self._most_passes = kernels, gpu, most_passes
        self._passes = 1

    def time_us(self, repeats: int) -> float:
        """It repeats more than it is asked to, where the cost of starting a burst would otherwise show."""
        self._passes = min(self._most_passes, max(self._passes, repeats))
        while True:
            burst_us = self._burst_us(self._passes)
            if burst_us >= _SHORTEST_BURST_US or self._passes == self._most_passes:
                return burst_us / self._passes
            self._passes = min(self._most_passes, math.ceil(self._passes * _BURST_US / max(burst_us, 1)))

    @abstractmethod
    def _burst_us(self, passes: int) -> float: ...


class GraphSide(_BurstSide):
    """`capture` gives the replay of a graph of so many passes."""

    def __init__(self, capture: Callable[[int], Work], gpu: Gpu, kernels: Sequence[KernelInfo] = ()) -> None:
        super().__init__(gpu, kernels, _MOST_CAPTURED_PASSES)
        self._capture = cache(capture)

    def _burst_us(self, passes: int) -> float:
        return self._gpu.time_us(self._capture(passes))


class QueuedSide(_BurstSide):
    """For `calls` that cannot be captured. They wait behind `hold`, which spins for so many cycles."""

    def __init__(
        self, calls: Sequence[Work], hold: Callable[[int], Work], gpu: Gpu, kernels: Sequence[KernelInfo] = ()
    ) -> None:
        super().__init__(gpu, kernels, max(1, _MOST_QUEUED_CALLS // len(calls)))
        self._calls, self._hold, self._cycles = list(calls), hold, _FIRST_HOLD_CYCLES

    def _burst_us(self, passes: int) -> float:
        while self._cycles <= _LONGEST_HOLD_CYCLES:
            # An untimed pass leaves the caches as a running model would.
            lead = [self._hold(self._cycles * len(self._calls) * (passes + 1)), *self._calls]
            burst_us = self._gpu.time_queued_us(in_turn(lead), in_turn(self._calls * passes))
            if burst_us is not None:
                return burst_us
            self._cycles *= 2
        raise Unsupported("the host could not queue its launches ahead of the GPU")


def in_turn(steps: Sequence[Work]) -> Work:
    return lambda: [step() for step in steps]
