"""The CPU as a device: kernels from the system's C compiler, timed by `timer.c`."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from gpu_profiler.c_compiler import find_compiler, usable_cores
from gpu_profiler.device import Call, KernelFault, Side
from gpu_profiler.guarded import HostMemory
from gpu_profiler.kernel_cache import CpuKernel, KernelCache
from gpu_profiler.labels import DeviceInfo, KernelInfo
from gpu_profiler.runtime_op import bind_runtime_op
from opgraph.errors import FusemineError
from opgraph.group import Group, digest
from opgraph.ops import OPS
from opgraph.tensors import Array

_TIMER_SOURCE = Path(__file__).with_name("timer.c")
_HUGE_PAGE_BYTES = 2 << 20
_ARENA_BYTES = 1 << 30
_SHARED_WORK = 1 << 16
"""Elements times cost. Less takes a few microseconds, and handing it to other threads would take as long."""
_IDENTITY = ("vendor_id", "model name", "cpu family", "model", "CPU implementer", "CPU part")


class _CCall(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_void_p), ("buffers", ctypes.c_void_p), ("parts", ctypes.c_int64))


@dataclass(frozen=True)
class CpuDevice:
    info: DeviceInfo
    versions: Mapping[str, str]
    cache: KernelCache
    lock_name = "cpu"
    memory_bytes = _ARENA_BYTES

    def kernel(self, group: Group) -> CpuKernel:
        return self.cache.kernel(group)

    def compile(self, kernels: Sequence[CpuKernel], timeout_s: float) -> Mapping[str, str]:
        return self.cache.compile(kernels, timeout_s)

    def arena(self, nbytes: int) -> CpuArena:
        return CpuArena(self._memory[:nbytes], self)

    @cached_property
    def timer(self) -> Any:
        library = self.cache.compiler.build([_TIMER_SOURCE.read_text()], self.cache.cache_dir)
        function = ctypes.CDLL(str(library)).time_calls_us
        function.argtypes, function.restype = [ctypes.c_void_p, *[ctypes.c_int64] * 3], ctypes.c_double
        return function

    @cached_property
    def _memory(self) -> Array:
        """Pages are taken as they are touched. In huge ones, buffers always get the same cache sets."""
        try:
            block = mmap.mmap(-1, _ARENA_BYTES + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise KernelFault("out_of_memory", f"no room for the arena: {error.strerror}") from error
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(block, np.uint8)
        return memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :]


@dataclass(frozen=True)
class CpuArena(HostMemory):
    device: CpuDevice

    def bind(self, calls: Sequence[Call[CpuKernel]]) -> Side:
        return _KernelSide(self, calls)

    def bind_runtime_op(self, group: Group, offsets: Sequence[int]) -> tuple[Side, Side]:
        return bind_runtime_op(group, self.pointers(offsets), self.device.info.threads)


class _KernelSide:
    def __init__(self, arena: CpuArena, calls: Sequence[Call[CpuKernel]]) -> None:
        device = arena.device
        self.kernels = [KernelInfo(call.kernel.hash) for call in calls]
        self._timer = device.timer
        self._buffers = [np.array(arena.pointers(call.offsets), np.uintp) for call in calls]
        self._calls = (_CCall * len(calls))()
        for c_call, call, buffers in zip(self._calls, calls, self._buffers, strict=True):
            c_call.kernel = ctypes.cast(device.cache.function(call.kernel), ctypes.c_void_p)
            c_call.buffers = buffers.ctypes.data
            c_call.parts = device.info.threads if _work(call.group) >= _SHARED_WORK else 1
        self._threads = max(c_call.parts for c_call in self._calls)

    def time_us(self, repeats: int) -> float:
        elapsed_us = float(self._timer(self._calls, len(self._calls), repeats, self._threads))
        if elapsed_us < 0:
            raise KernelFault("out_of_memory", "a kernel's scratch memory or a thread could not be had")
        return elapsed_us


def open_cpu(threads: int, cache_dir: Path) -> CpuDevice:
    if not 1 <= threads <= usable_cores():
        raise FusemineError(
            f"cannot time on {threads} threads: give --threads 1 to {usable_cores()}, the cores here"
        )
    compiler = find_compiler()
    versions = {
        "compiler": compiler.version,
        "runtime": f"onnxruntime {_runtime_version()}",
        "timer": digest(_TIMER_SOURCE.read_text())[:8],
    }
    return CpuDevice(
        _describe(threads, compiler.lanes), versions, KernelCache(compiler, cache_dir.absolute())
    )


def _work(group: Group) -> int:
    moved = sum(group.types[name].elements for name in (*group.inputs, *group.outputs))
    return moved + sum(OPS[node.op].cost * group.types[node.outputs[0]].elements for node in group.nodes)


def _runtime_version() -> str:
    """Importing ONNX Runtime takes a while, and is needed only if it came under another package name."""
    try:
        return metadata.version("onnxruntime")
    except metadata.PackageNotFoundError:
        import onnxruntime

        return str(onnxruntime.__version__)


def _describe(threads: int, lanes: int) -> DeviceInfo:
    """Clouds give many CPUs one name, so the fingerprint takes in the model number and the caches too."""
    cpuinfo = Path("/proc/cpuinfo")
    first_core = cpuinfo.read_text().partition("\n\n")[0] if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(.*?)\s*: (.*)$", first_core, re.MULTILINE))
    caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    identity = [
        platform.machine(),
        *map(fields.get, _IDENTITY),
        *(size.read_text() for size in caches),
        lanes,
    ]
    name = " ".join(fields.get("model name", platform.machine()).split())
    model = f" family {fields['cpu family']} model {fields['model']}" if "cpu family" in fields else ""
    return DeviceInfo("cpu", f"{name}{model}, {32 * lanes}-bit vectors", digest(identity)[:12], threads)
