"""A GPU as a device: kernels from NVRTC, each at the best of its launch shapes, timed as graph replays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from gpu_profiler.c_compiler import usable_cores
from gpu_profiler.cuda_compiler import Cubin, CudaCompileError, compile_cuda, nvrtc_version
from gpu_profiler.cuda_driver import Buffer, Gpu, GpuProperties, NoGpu, Work, gpu_count, gpu_properties
from gpu_profiler.cuda_resources import Resources, read_resources, worst_of
from gpu_profiler.device import Call, KernelFault, Side
from gpu_profiler.labels import DeviceInfo, KernelInfo
from kernelgen.cuda_kernel import CudaKernel, Variant, cuda_kernel
from kernelgen.nest import Unsupported
from opgraph.dims import size_of
from opgraph.group import Group, digest
from opgraph.tensors import Array

_TIMER_VERSION = "1"
_REPLAY_US, _SHORTEST_REPLAY_US = 300.0, 200.0
_MOST_REPEATS = 512
_TUNING_REPEATS = 16
_TUNING_BYTES = 256 << 20
"""Large kernels are repeated less, so that one trial of a launch shape moves about this much."""
_TUNING_ROUNDS = 3
_POISON = 0xFF


@dataclass(frozen=True)
class CudaDevice:
    info: DeviceInfo
    versions: Mapping[str, str]
    index: int
    properties: GpuProperties
    cache_dir: Path

    @property
    def lock_name(self) -> str:
        return f"cuda-{digest(self.properties.bus_id)[:12]}"

    @property
    def memory_bytes(self) -> int:
        return self.properties.memory_bytes // 2

    def kernel(self, group: Group) -> CudaKernel:
        return cuda_kernel(group, self.properties.warp_width)

    def cubin(self, kernel: CudaKernel) -> Cubin:
        return compile_cuda(kernel.source, self.properties.sm, self.cache_dir)

    def compile(self, kernels: Sequence[CudaKernel], timeout_s: float) -> Mapping[str, str]:
        def complaint(kernel: CudaKernel) -> str:
            try:
                self.cubin(kernel)
            except CudaCompileError as error:
                return str(error)
            return ""

        # One core is left to the timing process.
        pool = ThreadPoolExecutor(max(1, usable_cores() - 1))
        try:
            complaints = pool.map(complaint, kernels, timeout=timeout_s)
            return {kernel.hash: text for kernel, text in zip(kernels, complaints, strict=True) if text}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def arena(self, nbytes: int) -> CudaArena:
        return CudaArena(self, self.gpu.allocate(nbytes))

    @cached_property
    def gpu(self) -> Gpu:
        return Gpu(self.index)

    @cached_property
    def best_variants(self) -> dict[str, Variant]:
        """By kernel hash. Most parts recur in many samples, and are tuned once."""
        return {}


@dataclass(frozen=True)
class CudaArena:
    device: CudaDevice
    memory: Buffer

    def buffer(self, offset: int, nbytes: int) -> Buffer:
        return self.memory[offset : offset + nbytes]

    def write(self, offset: int, data: Array) -> None:
        self.device.gpu.write(self.buffer(offset, data.nbytes), data)

    def fill(self, offset: int, nbytes: int, byte: int) -> None:
        self.device.gpu.fill(self.buffer(offset, nbytes), byte)

    def read(self, offset: int, nbytes: int) -> Array:
        return self.device.gpu.read(self.buffer(offset, nbytes))

    def bind(self, calls: Sequence[Call[CudaKernel]]) -> Side:
        kernels, steps = [], []
        for call in calls:
            variant = self._best_variant(call)
            resources = asdict(self._resources(call.kernel, variant))
            kernels.append(KernelInfo(call.kernel.hash, resources, variant.description))
            steps.append(self.loaded(call, variant))
        return GraphSide(partial(self.device.gpu.capture, _in_turn(steps)), self.device.gpu, kernels)

    def bind_runtime_op(self, group: Group, offsets: Sequence[int]) -> tuple[Side, Side]:
        raise Unsupported("a single op has no runtime's kernel to be timed against on CUDA")

    def loaded(self, call: Call[CudaKernel], variant: Variant) -> Work:
        """The launches of one variant, which have run once."""
        gpu, group = self.device.gpu, call.group
        arguments = [
            self.buffer(offset, group.types[name].nbytes)
            for name, offset in zip((*group.inputs, *group.outputs), call.offsets, strict=True)
        ]
        for nbytes in variant.scratch_bytes:
            arguments.append(gpu.allocate(size_of(nbytes, {})))
            gpu.fill(arguments[-1], _POISON)
        cubin = self.device.cubin(call.kernel).path
        work = _in_turn(
            [gpu.launcher(cubin, x.function, x.blocks, x.threads, arguments) for x in variant.launches]
        )
        gpu.run(work)
        return work

    def launchable(self, kernel: CudaKernel) -> list[Variant]:
        """The variants that are within the GPU's limits. Raises `KernelFault` if none is."""
        variants = [variant for variant in kernel.variants if self._resources(kernel, variant).occupancy]
        if not variants:
            raise KernelFault("over_limits", f"one block takes {self._resources(kernel, kernel.variants[0])}")
        return variants

    def _resources(self, kernel: CudaKernel, variant: Variant) -> Resources:
        return resources_of(variant, self.device.cubin(kernel), self.device.properties.sm)

    def _best_variant(self, call: Call[CudaKernel]) -> Variant:
        known = self.device.best_variants
        if call.kernel.hash not in known:
            variants = self.launchable(call.kernel)
            known[call.kernel.hash] = self._fastest(call, variants) if variants[1:] else variants[0]
        return known[call.kernel.hash]

    def _fastest(self, call: Call[CudaKernel], variants: Sequence[Variant]) -> Variant:
        gpu, group = self.device.gpu, call.group
        moved_bytes = sum(group.types[name].nbytes for name in (*group.inputs, *group.outputs))
        repeats = min(_TUNING_REPEATS, math.ceil(_TUNING_BYTES / moved_bytes))
        replays = [gpu.capture(self.loaded(call, variant), repeats) for variant in variants]
        rounds_us = [[gpu.time_us(replay) for replay in replays] for _ in range(_TUNING_ROUNDS)]
        best_us = [min(times_us) for times_us in zip(*rounds_us, strict=True)]
        return variants[best_us.index(min(best_us))]


class GraphSide:
    """`capture` gives the replay of a graph of so many passes."""

    def __init__(self, capture: Callable[[int], Work], gpu: Gpu, kernels: Sequence[KernelInfo] = ()) -> None:
        self.kernels, self._gpu, self._capture = kernels, gpu, cache(capture)
        self._repeats = 1

    def time_us(self, repeats: int) -> float:
        """It repeats more than it is asked to, where the cost of starting a graph would otherwise show."""
        self._repeats = max(self._repeats, repeats)
        while True:
            replay_us = self._gpu.time_us(self._capture(self._repeats))
            if replay_us >= _SHORTEST_REPLAY_US or self._repeats >= _MOST_REPEATS:
                return replay_us / self._repeats
            wanted = self._repeats * _REPLAY_US / max(replay_us, 1)
            self._repeats = min(_MOST_REPEATS, math.ceil(wanted))


def resources_of(variant: Variant, cubin: Cubin, sm: int) -> Resources:
    log = cubin.log
    return worst_of([read_resources(log, x.function, x.threads, sm) for x in variant.launches])


def driver_answers() -> bool:
    try:
        return gpu_count() > 0
    except NoGpu:
        return False


def open_cuda(index: int, cache_dir: Path) -> CudaDevice:
    """Raises `FusemineError` if there is no such GPU, or no NVRTC."""
    gpu = gpu_properties(index)
    # A MIG slice may bear its GPU's name, and has a part of its multiprocessors and cache.
    fingerprint = digest(
        [gpu.name, gpu.sm, gpu.multiprocessors, gpu.l2_bytes, round(gpu.memory_bytes / 2**32)]
    )
    info = DeviceInfo("cuda", f"{gpu.name}, sm_{gpu.sm}, {gpu.multiprocessors} SMs", fingerprint[:12])
    major, minor = nvrtc_version()
    versions = {"compiler": f"NVRTC {major}.{minor}", "runtime": gpu.software, "timer": _TIMER_VERSION}
    return CudaDevice(info, versions, index, gpu, cache_dir.absolute())


def _in_turn(steps: Sequence[Work]) -> Work:
    return lambda: [step() for step in steps]
