"""The CPU as a device: kernels from the system's C compiler, and ONNX Runtime's ops as the vendor's."""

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

from gpu_profiler.backends.cpu.cache_cooling import cache_sizes, cooling_for
from gpu_profiler.backends.cpu.calls import BoundCall, c_array, fault_of
from gpu_profiler.backends.cpu.compiler import find_compiler, inlined
from gpu_profiler.backends.cpu.kernel_cache import CpuKernel, KernelCache
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.measure.device import Call, KernelFault, Side, VendorCall
from gpu_profiler.measure.flop_estimate import work_of
from gpu_profiler.measure.guarded_buffers import HostMemory
from gpu_profiler.measure.timer_lock import HOST
from hostutil.cores import usable_cores
from hostutil.errors import FusemineError
from opgraph.fusion.families import connected_parts
from opgraph.fusion.group import Group, digest
from opgraph.ops.dims import size_of
from opgraph.ops.kinds import VENDORED
from opgraph.ops.tensors import Array

_Calls = Sequence[Call[CpuKernel] | VendorCall]

_TIMER = Path(__file__).with_name("timer.c")
_SESSION_TIMER = Path(__file__).with_name("session_timer.c")
_HUGE_PAGE_BYTES = 2 << 20
_ARENA_BYTES = 1 << 30
_SHORT_WORK = 1 << 21
"""A pass with less takes under 50 us, and would feel the caches that entering the session has cooled."""
_MOST_COPIES, _COPIED_NODES = 8, 32
_IDENTITY = ("vendor_id", "model name", "cpu family", "model", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class CpuDevice:
    info: DeviceInfo
    versions: Mapping[str, str]
    cache: KernelCache
    lock_name = HOST
    memory_bytes = _ARENA_BYTES

    def has_vendor_op(self, group: Group) -> bool:
        return len(group.working_nodes) == 1 and group.nodes[group.working_nodes[0]].kind in VENDORED

    def kernel(self, group: Group) -> CpuKernel:
        return self.cache.kernel(group)

    def compile(self, kernels: Sequence[CpuKernel], timeout_s: float) -> Mapping[str, str]:
        return self.cache.compile(kernels, timeout_s)

    def arena(self, nbytes: int) -> CpuArena:
        return CpuArena(self._memory[:nbytes], self)

    @cached_property
    def timer(self) -> Any:
        library = self.cache.compiler.build([inlined(_TIMER)], self.cache.cache_dir)
        function = ctypes.CDLL(str(library)).time_calls_us
        function.argtypes, function.restype = [ctypes.c_void_p, *[ctypes.c_int64] * 3], ctypes.c_double
        return function

    @cached_property
    def session_timer(self) -> Path:
        return self.cache.compiler.build([inlined(_SESSION_TIMER)], self.cache.cache_dir)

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

    def bind_sides(self, fused: _Calls, unfused: _Calls) -> tuple[Side, Side, Side | None]:
        """Both sides always get the same timer, and so the same threads and caches."""
        both, threads = [*fused, *unfused], self.device.info.threads
        cooling = cooling_for(both, self)
        # Merging independent parts saves nodes and nothing else, so there the nodes must cost what they do:
        # each kernel of either side is a node of its own, and no empty call is subtracted.
        as_nodes = len(fused) == 1 and len(connected_parts(fused[0].group, fused[0].group.working_nodes)) > 1
        if not (cooling or as_nodes or _vendor_calls(both)):
            return self._kernel_side(fused), self._kernel_side(unfused), None
        from gpu_profiler.backends.cpu.ort_session import (
            BoundVendorCall,
            SessionSide,
            Setting,
        )  # Loads ONNX Runtime.

        copies = 1 if cooling else _copies(unfused)
        setting = Setting(self.device.session_timer, threads, cooling, copies, as_nodes)
        first, second = (
            SessionSide(
                [self._bound(c) if isinstance(c, Call) else BoundVendorCall(c, self) for c in calls], setting
            )
            for calls in (fused, unfused)
        )
        surplus = 0 if as_nodes else _vendor_calls(unfused) - _vendor_calls(fused)
        return first, second, SessionSide([None] * surplus, setting) if surplus > 0 else None

    def _kernel_side(self, calls: _Calls) -> Side:
        return _KernelSide([self._bound(call) for call in calls if isinstance(call, Call)], self.device.timer)

    def _bound(self, call: Call[CpuKernel]) -> BoundCall:
        return BoundCall(call, self, self.device.cache, self.device.info.threads)


class _KernelSide:
    def __init__(self, calls: Sequence[BoundCall], timer: Any) -> None:
        self.kernels = [call.info for call in calls]
        self._bound, self._calls, self._timer = calls, c_array(calls), timer
        self._threads = max(c_call.parts for c_call in self._calls)

    def time_us(self, repeats: int) -> float:
        elapsed_us = float(self._timer(self._calls, len(self._calls), repeats, self._threads))
        if elapsed_us < 0:
            raise fault_of(round(-elapsed_us))
        return elapsed_us


def _vendor_calls(calls: _Calls) -> int:
    return sum(isinstance(call, VendorCall) for call in calls)


def _copies(calls: _Calls) -> int:
    if sum(size_of(work_of(call.group), {}) for call in calls) >= _SHORT_WORK:
        return 1
    nodes = sum(len(call.group.nodes) if isinstance(call, VendorCall) else 1 for call in calls)
    return min(max(_COPIED_NODES // nodes, 2), _MOST_COPIES)


def open_cpu(threads: int, cache_dir: Path) -> CpuDevice:
    if not 1 <= threads <= usable_cores():
        raise FusemineError(
            f"cannot time on {threads} threads: give --threads 1 to {usable_cores()}, the cores here"
        )
    compiler = find_compiler()
    versions = {
        "compiler": compiler.version,
        "runtime": f"onnxruntime {_runtime_version()}",
        "timer": digest([inlined(_TIMER), inlined(_SESSION_TIMER)])[:8],
    }
    return CpuDevice(
        _describe(threads, compiler.lanes), versions, KernelCache(compiler, cache_dir.absolute())
    )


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
    identity = [platform.machine(), *map(fields.get, _IDENTITY), *cache_sizes(), lanes]
    name = " ".join(fields.get("model name", platform.machine()).split())
    model = f" family {fields['cpu family']} model {fields['model']}" if "cpu family" in fields else ""
    return DeviceInfo("cpu", f"{name}{model}, {32 * lanes}-bit vectors", digest(identity)[:12], threads)
