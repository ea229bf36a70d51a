"""A GPU as a device: kernels from NVRTC and calls of cuBLAS, each group at the best of its variants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from gpu_profiler.backends.cuda.cupy_driver import (
    Buffer,
    Gpu,
    GpuProperties,
    NoGpu,
    Work,
    gpu_count,
    gpu_properties,
)
from gpu_profiler.backends.cuda.event_timing import GraphSide, QueuedSide, in_turn
from gpu_profiler.backends.cuda.nvrtc import Cubin, CudaCompileError, compile_cuda, nvrtc_version
from gpu_profiler.backends.cuda.occupancy import Resources, read_resources, worst_of
from gpu_profiler.labels.label import DeviceInfo, KernelInfo
from gpu_profiler.measure.device import Call, KernelFault, Side, VendorCall
from hostutil.cores import usable_cores
from kernelgen.cuda.kernel import CudaKernel, cuda_kernel
from kernelgen.cuda.launch_types import FAULT, Gemm, Launch, Variant
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group, digest
from opgraph.ops.dims import size_of, total
from opgraph.ops.tensors import Array

_TIMER_VERSION = "2"
_TUNING_ROUNDS = 3
_POISON = 0xFF


class IndexFault(KernelFault):
    """A gather met an index out of range."""


@dataclass(frozen=True)
class CudaDevice:
    info: DeviceInfo
    versions: Mapping[str, str]
    index: int
    properties: GpuProperties
    cache_dir: Path

    @property
    def lock_name(self) -> str:
        """By PCI address, so the MIG slices of one GPU time in turn."""
        return f"cuda-{digest(self.properties.bus_id)[:12]}"

    @property
    def memory_bytes(self) -> int:
        return self.properties.memory_bytes // 2

    def kernel(self, group: Group) -> CudaKernel:
        if group.symbols:
            raise Unsupported("on CUDA, kernels are timed at fixed sizes only")
        return cuda_kernel(group, self.properties.warp_width, cublas=True)

    def has_vendor_op(self, group: Group) -> bool:
        """Calls of cuBLAS are among a kernel's own variants."""
        return False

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

    def hold(self, cycles: int) -> Work:
        return self.gpu.launcher(self._hold_cubin, "hold", 1, self.properties.warp_width, [cycles])

    @cached_property
    def _hold_cubin(self) -> Path:
        source = Path(__file__).with_name("hold.cu").read_text()
        return compile_cuda(source, self.properties.sm, self.cache_dir).path

    @cached_property
    def gpu(self) -> Gpu:
        return Gpu(self.index)

    @cached_property
    def best_variants(self) -> dict[str, Variant]:
        """By kernel hash. Most parts recur in many samples, and are tuned once."""
        return {}


@dataclass(frozen=True)
class Program:
    """A variant with its buffers."""

    steps: Sequence[Work]
    variant: Variant
    info: KernelInfo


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
        programs = [self.loaded(call, self._best_variant(call)) for call in calls]
        return self.side(programs, queued=_any_calls_cublas(programs))

    def bind_sides(
        self, fused: Sequence[Call[CudaKernel] | VendorCall], unfused: Sequence[Call[CudaKernel] | VendorCall]
    ) -> tuple[Side, Side, None]:
        """A launch costs less in a graph than in a queue, so both sides are timed in the same way."""
        calls = [call for call in (*fused, *unfused) if isinstance(call, Call)]
        if len(calls) < len(fused) + len(unfused):
            raise Unsupported("a single op has no runtime's kernel to be timed against on CUDA")
        programs = [self.loaded(call, self._best_variant(call)) for call in calls]
        queued = _any_calls_cublas(programs)
        return self.side(programs[: len(fused)], queued), self.side(programs[len(fused) :], queued), None

    def side(self, programs: Sequence[Program], queued: bool) -> Side:
        gpu, kernels = self.device.gpu, [program.info for program in programs]
        steps = [step for program in programs for step in program.steps]
        if queued:
            return QueuedSide(steps, self.device.hold, gpu, kernels)
        return GraphSide(partial(gpu.capture, in_turn(steps)), gpu, kernels)

    def loaded(self, call: Call[CudaKernel], variant: Variant) -> Program:
        """One variant, which has run once. Raises `IndexFault`."""
        gpu, group = self.device.gpu, call.group
        buffers = {
            name: self.buffer(offset, group.types[name].nbytes)
            for name, offset in zip((*group.inputs, *group.outputs), call.offsets, strict=True)
        }
        for name, nbytes in variant.scratch_bytes.items():
            buffers[name] = gpu.allocate(size_of(nbytes, {}))
            gpu.fill(buffers[name], 0 if name == FAULT else _POISON)
        cubin = self.device.cubin(call.kernel).path

        def work(step: Launch | Gemm) -> Work:
            if isinstance(step, Gemm):
                return gpu.multiplier(step, buffers)
            arguments = [buffers[name] for name in step.arguments]
            return gpu.launcher(cubin, step.function, step.blocks, step.threads, arguments)

        steps = list(map(work, variant.steps))
        gpu.run(in_turn([*map(work, variant.setup), *steps]))
        if FAULT in buffers and gpu.read(buffers[FAULT]).any():
            raise IndexFault("mismatch", "an index is out of range")
        return Program(steps, variant, self._info(call.kernel, variant))

    def launchable(self, kernel: CudaKernel) -> list[Variant]:
        """The variants that are within the GPU's limits. Raises `KernelFault` if none is."""
        variants = [x for x in kernel.variants if not x.launches or self._resources(kernel, x).occupancy]
        if not variants:
            raise KernelFault("over_limits", f"one block takes {self._resources(kernel, kernel.variants[0])}")
        return variants

    def _info(self, kernel: CudaKernel, variant: Variant) -> KernelInfo:
        resources = asdict(self._resources(kernel, variant)) if variant.launches else {}
        scratch = (n for name, n in variant.scratch_bytes.items() if name not in variant.weight_buffers)
        resources["scratch_bytes"] = size_of(total(scratch), {})
        if variant.multiplies:
            resources["tensor_cores"] = int(variant.calls_cublas)
        if variant.calls_cublas:
            resources["cublas_version"] = self.device.gpu.cublas_version
        return KernelInfo(kernel.hash, resources, variant.description)

    def _resources(self, kernel: CudaKernel, variant: Variant) -> Resources:
        return resources_of(variant, self.device.cubin(kernel), self.device.properties.sm)

    def _best_variant(self, call: Call[CudaKernel]) -> Variant:
        known = self.device.best_variants
        if call.kernel.hash not in known:
            variants = self.launchable(call.kernel)
            known[call.kernel.hash] = self._fastest(call, variants) if variants[1:] else variants[0]
        return known[call.kernel.hash]

    def _fastest(self, call: Call[CudaKernel], variants: Sequence[Variant]) -> Variant:
        programs = [self.loaded(call, variant) for variant in variants]
        sides = [self.side([program], _any_calls_cublas(programs)) for program in programs]
        rounds_us = [[side.time_us(1) for side in sides] for _ in range(_TUNING_ROUNDS)]
        best_us = [min(times_us) for times_us in zip(*rounds_us, strict=True)]
        return variants[best_us.index(min(best_us))]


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


def _any_calls_cublas(programs: Sequence[Program]) -> bool:
    return any(program.variant.calls_cublas for program in programs)
