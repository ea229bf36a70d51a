"""Leaves the CPU's caches as a running model would, before each pass over a group with weights.

A layer finds its operands where their producers left them, and its weights pushed out by the other
layers'. The runtime's packed weights lie at addresses of its own, so they can be evicted, but not flushed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from gpu_profiler.backends.cpu.kernel_cache import CpuKernel
from gpu_profiler.measure.device import Call, VendorCall
from gpu_profiler.measure.flop_estimate import tables_of
from gpu_profiler.measure.guarded_buffers import HostMemory
from opgraph.ops.tensors import Array

Span = tuple[int, int]
"""An address and a number of bytes."""

_OUT_OF_L2_BYTES = 64 << 10
"""A model whose layers have smaller weights may well keep them in L2."""
_OUT_OF_L3_BYTES = 512 << 10
"""Some dozens of layers with larger weights do not fit in L3, so a model reads them from memory."""
_USUAL_CACHE_BYTES = {2: 2 << 20, 3: 32 << 20}
_LONGEST_SWEEP_BYTES = 64 << 20
"""A cache that this does not empty holds a good part of a model, too."""


@dataclass(frozen=True)
class Cooling:
    sweep: Span
    """Reading this evicts all else."""
    warm: Sequence[Span]
    """To be read afterwards: the results' buffers, which a runtime reuses, and last the operands."""


def cooling_for(calls: Sequence[Call[CpuKernel] | VendorCall], memory: HostMemory) -> Cooling | None:
    """`calls` are those of both sides."""
    results: dict[int, int] = {}
    operands: dict[int, int] = {}
    weights: dict[int, int] = {}
    for call in calls:
        group = call.group
        cold = group.constants | tables_of(group)
        for name, offset in zip((*group.inputs, *group.outputs), call.offsets, strict=True):
            spans = results if name in group.outputs else weights if name in cold else operands
            spans[offset] = max(spans.get(offset, 0), group.types[name].nbytes)
    weights = {offset: nbytes for offset, nbytes in weights.items() if offset not in results}
    if (weight_bytes := sum(weights.values())) < _OUT_OF_L2_BYTES:
        return None
    sweep = _sweep(level=2 if weight_bytes < _OUT_OF_L3_BYTES else 3)
    warm = [
        (memory.pointers([offset])[0], nbytes)
        for offset, nbytes in (results | operands).items()
        if offset not in weights and nbytes < sweep.size
    ]
    return Cooling((sweep.ctypes.data, sweep.size), warm)


def cache_sizes() -> list[str]:
    """As Linux gives them, the smallest first."""
    return [
        size.read_text() for size in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    ]


@cache
def _sweep(level: int) -> Array:
    """Linux lists the two halves of L1 first, so a deeper cache's place is its level."""
    sizes = (int(size.strip().removesuffix("K")) << 10 for size in cache_sizes()[level:])
    return np.ones(min(3 * next(sizes, _USUAL_CACHE_BYTES[level]), _LONGEST_SWEEP_BYTES), np.uint8)
