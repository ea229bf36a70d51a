"""The device whose kernels are Inductor's. Each side is the whole group, compiled as a model's graph is."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._inductor.cpp_builder import get_compiler_version_info, get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler

from gpu_profiler.backends.cpu.device import open_cpu
from gpu_profiler.labels.label import DeviceInfo, KernelInfo
from gpu_profiler.measure.device import Call, VendorCall
from gpu_profiler.measure.guarded_buffers import HostMemory
from gpu_profiler.measure.timer_lock import HOST
from gpu_profiler.measure.trial import Step, Trial
from hostutil.errors import FusemineError
from hostutil.file_cache import FileCache
from inductor_backend.kernels import InductorKernel, KernelCache
from inductor_backend.lowering import TORCH_DTYPES, why_unwritten
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group, digest
from opgraph.fusion.sample import Parts
from opgraph.limits import memory_bytes

_VERSION = "1"
"""Raise it when a change to the lowering, the hooks or the timer can move a time."""
_ALIGNMENT = 4096


@dataclass(frozen=True, eq=False)
class _Storing(Group):
    stores: tuple[str, ...] = ()

    @cached_property
    def key(self) -> str:
        return digest([self.to_json(), self.stores])


@dataclass(frozen=True)
class _WholeTrial(Trial):
    """Inductor is told to store the values between a side's parts. It may still run those in one loop."""

    @cached_property
    def fused_steps(self) -> tuple[Step, ...]:
        return (self._whole(self.fused),)

    @cached_property
    def unfused_steps(self) -> tuple[Step, ...]:
        return (self._whole(self.unfused),)

    def _whole(self, parts: Parts) -> Step:
        group = self.group
        made = ((value, part) for part in parts for at in part for value in group.nodes[at].outputs)
        stores = tuple(value for value, part in made if not group.readers.get(value, set()) <= set(part))
        storing = _Storing(**_fields_of(group), stores=stores)
        return Step(storing, (*group.inputs, *group.outputs), "kernel")


def _fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


@dataclass(frozen=True)
class InductorDevice:
    name: str
    versions: Mapping[str, str]
    lock_name: str
    memory_bytes: int
    cache: KernelCache
    hardware: str

    @cached_property
    def info(self) -> DeviceInfo:
        """Labels are stored by fingerprint, so it differs from that of our kernels on the same hardware."""
        target = f"inductor_{torch.device(self.cache.device).type}"
        return DeviceInfo(target, self.name, digest([target, self.hardware])[:12], self.cache.threads)

    def restated(self, trial: Trial) -> Trial:
        return _WholeTrial(**_fields_of(trial))

    def has_vendor_op(self, group: Group) -> bool:
        return False

    def kernel(self, group: Group) -> InductorKernel:
        if reason := why_unwritten(group):
            raise Unsupported(reason)
        key = digest([group.key, self.hardware, self.info.threads, dict(self.versions)])
        return InductorKernel(key, group, group.stores if isinstance(group, _Storing) else ())

    def compile(self, kernels: Sequence[InductorKernel], timeout_s: float) -> Mapping[str, str]:
        return self.cache.build(kernels, timeout_s)

    def arena(self, nbytes: int) -> _Arena:
        if self.cache.device != "cpu":
            torch.cuda.set_device(self.cache.device)
        torch.set_num_threads(self.info.threads)
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return _Arena(memory[-memory.ctypes.data % _ALIGNMENT :], self.cache)


@dataclass(frozen=True)
class _Arena(HostMemory):
    cache: KernelCache

    def bind_sides(
        self,
        fused: Sequence[Call[InductorKernel] | VendorCall],
        unfused: Sequence[Call[InductorKernel] | VendorCall],
    ) -> tuple[_Side, _Side, None]:
        first, second = (_Side(self, call) for call in (*fused, *unfused) if isinstance(call, Call))
        if first.code == second.code:
            raise Unsupported("Inductor writes the same kernels for both sides")
        return first, second, None


class _Side:
    """Inductor's wrapper allocates the results, as it does in a model. They are then copied to the arena."""

    def __init__(self, arena: _Arena, call: Call[InductorKernel]) -> None:
        group, loaded = call.group, arena.cache.load(call.kernel)
        scratch_bytes = sum(group.types[value].nbytes for value in call.kernel.stores)
        self.kernels, self.code = (
            [KernelInfo(call.kernel.hash, {"scratch_bytes": scratch_bytes})],
            loaded.code,
        )
        types = (group.types[value] for value in (*group.inputs, *group.outputs))
        tensors = [
            torch.from_numpy(arena.read(offset, own.nbytes))
            .view(TORCH_DTYPES[own.dtype])
            .reshape(own.extents)
            for offset, own in zip(call.offsets, types, strict=True)
        ]
        inputs = [tensor.to(arena.cache.device) for tensor in tensors[: len(group.inputs)]]
        self._outputs = tensors[len(group.inputs) :]
        self._timer = (_host_timer if arena.cache.device == "cpu" else _gpu_timer)(
            lambda: loaded.call([*inputs])
        )

    def time_us(self, repeats: int) -> float:
        spent_us, results = self._timer(repeats)
        for output, result in zip(self._outputs, results, strict=True):
            output.copy_(result)
        return spent_us / repeats


_Timer = Callable[[int], tuple[float, Sequence[Any]]]


def _host_timer(run: Callable[[], Sequence[Any]]) -> _Timer:
    """The wrapper's few microseconds of Python count on both sides, as they do in a model."""

    def timed(repeats: int) -> tuple[float, Sequence[Any]]:
        run()  # The copy of the last results has been through the caches.
        started = time.perf_counter()
        for _ in range(repeats - 1):
            run()
        results = run()
        return (time.perf_counter() - started) * 1e6, results

    return timed


def _gpu_timer(run: Callable[[], Sequence[Any]]) -> _Timer:
    run()  # Triton compiles and tunes.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()

    def timed(repeats: int) -> tuple[float, Sequence[Any]]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3, results

    return timed


def require_gpu(index: int) -> None:
    if index >= torch.cuda.device_count():
        raise FusemineError(
            f"inductor_cuda needs a GPU, and PyTorch {torch.__version__} finds none with the number {index}. "
            "Install a build of PyTorch for CUDA, or use --target inductor_cpu."
        )


def open_inductor(device_type: str, threads: int, index: int, cache_dir: Path) -> InductorDevice:
    files = FileCache(cache_dir.absolute())
    versions = {"runtime": f"torch {torch.__version__}", "timer": _VERSION}
    if device_type == "cpu":
        try:
            versions["compiler"] = get_compiler_version_info(get_cpp_compiler()).partition("_")[0][:80]
        except InvalidCxxCompiler:
            raise FusemineError("Inductor needs a C++ compiler: install g++, or name one in CXX") from None
        cpu, cache = open_cpu(threads, cache_dir).info, KernelCache(files, "cpu", threads)
        return InductorDevice(cpu.name, versions, HOST, memory_bytes() // 4, cache, cpu.fingerprint)
    require_gpu(index)
    gpu = torch.cuda.get_device_properties(index)
    identity = [gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, round(gpu.total_memory / 2**32)]
    bus_id = f"{gpu.pci_domain_id:04X}:{gpu.pci_bus_id:02X}:{gpu.pci_device_id:02X}.0"
    return InductorDevice(
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}",
        {**versions, "compiler": f"Triton, CUDA {torch.version.cuda}"},
        f"cuda-{digest(bus_id)[:12]}",
        gpu.total_memory // 4,
        KernelCache(files, f"cuda:{index}", threads=1),
        digest(identity),
    )
