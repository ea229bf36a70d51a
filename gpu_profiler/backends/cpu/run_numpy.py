"""Runs a group's C kernel on NumPy arrays in this process, with poisoned outputs and guard zones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from gpu_profiler.backends.cpu.calls import INDEX_OUT_OF_RANGE, fault_of
from gpu_profiler.backends.cpu.compiler import CompileError, Compiler, find_compiler
from gpu_profiler.backends.cpu.kernel_cache import CpuKernel, KernelCache
from gpu_profiler.measure.guarded_buffers import GuardedBuffers, HostMemory
from gpu_profiler.measure.trial import GUARD_BYTES, staggered_slots
from opgraph.fusion.group import Group
from opgraph.ops.tensors import DTYPES, Array


def compile_c_kernels(groups: Iterable[Group], cache_dir: Path, compiler: Compiler | None = None) -> None:
    """Builds many kernels in one batch, which is far quicker than one by one. Raises `CompileError`."""
    cache = KernelCache(compiler or find_compiler(), cache_dir)
    _compile(cache, [cache.kernel(group) for group in groups])


def run_c_kernel(
    group: Group, arrays: Sequence[Array], cache_dir: Path, parts: int = 1, compiler: Compiler | None = None
) -> list[Array]:
    """The outputs for the inputs `arrays`, whose shapes give any run-time sizes. The last part runs first.

    Weights are given as the group has them. Raises `IndexError` if the kernel finds an index out of range.
    """
    sizes = group.sizes_in(dict(zip(group.inputs, arrays, strict=True)))
    if sizes is None:
        wanted = ", ".join(f"{name} should be {group.types[name]}" for name in group.inputs)
        raise ValueError(f"{wanted}; got {', '.join(str(list(array.shape)) for array in arrays)}")
    static = group.sized(sizes)
    for name, array in zip(group.inputs, arrays, strict=True):
        if (array.dtype, array.shape) != (DTYPES[static.types[name].dtype], static.types[name].extents):
            raise ValueError(
                f"{name} should be {static.types[name]}, and is {array.dtype}{list(array.shape)}"
            )
    cache = KernelCache(compiler or find_compiler(), cache_dir)
    kernel = cache.kernel(group)
    _compile(cache, [kernel])
    packings = kernel.code.packings
    arrays = [packings[x].pack(a) if x in packings else a for x, a in zip(group.inputs, arrays, strict=True)]
    slots = staggered_slots([*(a.nbytes for a in arrays), *(static.types[v].nbytes for v in group.outputs)])
    memory = HostMemory(np.empty(slots[-1].offset + slots[-1].nbytes + GUARD_BYTES, np.uint8))
    buffers = GuardedBuffers(memory, static, slots, arrays)
    buffers.poison()
    pointers = np.array(memory.pointers([slot.offset for slot in slots]), np.uintp)
    extents = np.array([sizes[symbol] for symbol in group.symbols], np.int64)
    for part in reversed(range(parts)):
        status = cache.function(kernel)(pointers.ctypes.data, extents.ctypes.data, part, parts)
        if status:
            buffers.outputs()
            raise IndexError("an index is out of range") if status == INDEX_OUT_OF_RANGE else fault_of(status)
    return buffers.outputs()


def _compile(cache: KernelCache, kernels: Sequence[CpuKernel]) -> None:
    for message in cache.compile(kernels, math.inf).values():
        raise CompileError(message)
