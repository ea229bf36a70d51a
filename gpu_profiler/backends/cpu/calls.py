"""Calls of C kernels as the timers take them, with their weights packed."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from gpu_profiler.backends.cpu.kernel_cache import CpuKernel, KernelCache
from gpu_profiler.labels.label import KernelInfo
from gpu_profiler.measure.device import Call, KernelFault
from gpu_profiler.measure.flop_estimate import WORK_A_CYCLE, work_of
from gpu_profiler.measure.guarded_buffers import POISON, HostMemory
from gpu_profiler.measure.trial import GUARD_BYTES
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import Array

OUT_OF_MEMORY, INDEX_OUT_OF_RANGE = 1, 2
"""What a kernel may return."""

_SHARED_CYCLES = 32000
"""Less stays on one thread, as it does in an applied model."""


class CCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "buffers", "sizes")),
        ("parts", ctypes.c_int64),
    )


class BoundCall:
    """It owns all that its `CCall` points at, other than the arena."""

    def __init__(self, call: Call[CpuKernel], memory: HostMemory, cache: KernelCache, threads: int) -> None:
        group, code = call.group, call.kernel.code
        pointers = memory.pointers(call.offsets)
        self._packed = []
        for name, packing in code.packings.items():
            at = group.inputs.index(name)
            self._packed.append(on_own_pages(packing.pack(memory.array(call.offsets[at], group.types[name]))))
            pointers[at] = self._packed[-1].ctypes.data
        self.group = group
        shipped, named = call.free or group, dict(zip((*group.inputs, *group.outputs), pointers, strict=True))
        # Only the kernel's caller reads a size operand.
        self._buffers = np.array([named.get(x, 0) for x in (*shipped.inputs, *shipped.outputs)], np.uintp)
        self._sizes = np.array([shipped.sizes[name] for name in shipped.symbols], np.int64)
        parts = threads if size_of(work_of(group), {}) >= _SHARED_CYCLES * WORK_A_CYCLE else 1
        function = ctypes.cast(cache.function(call.kernel), ctypes.c_void_p)
        self.c_call = CCall(function, self._buffers.ctypes.data, self._sizes.ctypes.data, parts)
        scratch_bytes = code.scratch_bytes * parts
        self.info = KernelInfo(call.kernel.hash, {"scratch_bytes": scratch_bytes} if scratch_bytes else {})


def c_array(calls: Sequence[BoundCall]) -> ctypes.Array[CCall]:
    return (CCall * len(calls))(*(call.c_call for call in calls))


def on_own_pages(weights: Array) -> Array:
    """A copy between poison. Its pages are ordinary ones, like those of the runtime's weights."""
    data = weights.reshape(-1).view(np.uint8)
    pages = np.frombuffer(mmap.mmap(-1, data.size + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
    pages[:GUARD_BYTES] = pages[-GUARD_BYTES:] = POISON
    pages[GUARD_BYTES:-GUARD_BYTES] = data
    return pages[GUARD_BYTES:-GUARD_BYTES]


def fault_of(status: int) -> KernelFault:
    if status == INDEX_OUT_OF_RANGE:
        return KernelFault("mismatch", "it took a valid index to be out of range")
    return KernelFault("out_of_memory", "a kernel's scratch memory or a thread could not be had")
