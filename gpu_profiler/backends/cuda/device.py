"""A GPU as a device: kernels from NVRTC and calls of libraries, each group at the best of its variants."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from gpu_profiler.backends.cuda.cublas_lt import CublasLt
from gpu_profiler.backends.cuda.cudnn import Cudnn
from gpu_profiler.backends.cuda.cupy_driver import (
    Buffer,
    Gpu,
    GpuProperties,
    Work,
)
from gpu_profiler.backends.cuda.event_timing import GraphSide, in_turn
from gpu_profiler.backends.cuda.libraries import LibraryCall, find_library
from gpu_profiler.backends.cuda.nvrtc import Cubin, CudaCompileError, compile_cuda
from gpu_profiler.backends.cuda.occupancy import Resources, read_resources, worst_of
from gpu_profiler.labels.label import DeviceInfo, KernelInfo
from gpu_profiler.measure.device import Call, KernelFault, Side, VendorCall
from hostutil.cores import usable_cores
from kernelgen.cuda.kernel import CudaKernel, cuda_kernel
from kernelgen.cuda.launch_types import FAULT, Abilities, Convolution, Gemm, Launch, Step, Variant
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group, digest
from opgraph.ops.dims import size_of, total
from opgraph.ops.tensors import Array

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
    abilities: Abilities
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
        return cuda_kernel(group, self.abilities)

    def has_vendor_op(self, group: Group) -> bool:
        """Calls of cuBLAS and cuDNN are among a kernel's own variants."""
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

    def listing(self, kernel: CudaKernel) -> str:
        """All that NVRTC was given, and all that it said."""
        try:
            log = self.cubin(kernel).log
        except CudaCompileError as error:
            log = str(error)
        calls = [repr(step) for x in kernel.variants for step in x.steps if not isinstance(step, Launch)]
        return "\n".join(
            ["NVRTC's log:", log, *dict.fromkeys(calls), "", "The kernel's source:", kernel.source]
        )

    def prepared(self, step: Gemm | Convolution, buffers: Mapping[str, Buffer]) -> LibraryCall:
        if isinstance(step, Gemm):
            return self._cublas.prepared(step, buffers)
        return self._cudnn.prepared(step, buffers)

    @cached_property
    def _cublas(self) -> CublasLt:
        return CublasLt(self.gpu)

    @cached_property
    def _cudnn(self) -> Cudnn:
        # It opens cuBLASLt by its bare name, which finds a wheel's only if that is loaded.
        find_library("cublasLt")
        return Cudnn(self.gpu, self.memory_bytes // 4)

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
        return self.side([self.loaded(call, self._best_variant(call)) for call in calls])

    def bind_sides(
        self, fused: Sequence[Call[CudaKernel] | VendorCall], unfused: Sequence[Call[CudaKernel] | VendorCall]
    ) -> tuple[Side, Side, None]:
        calls = [call for call in (*fused, *unfused) if isinstance(call, Call)]
        if len(calls) < len(fused) + len(unfused):
            raise Unsupported("a single op has no runtime's kernel to be timed against on CUDA")
        return self.bind(calls[: len(fused)]), self.bind(calls[len(fused) :]), None

    def side(self, programs: Sequence[Program]) -> Side:
        gpu, steps = self.device.gpu, [step for program in programs for step in program.steps]
        return GraphSide(partial(gpu.capture, in_turn(steps)), gpu, [program.info for program in programs])

    def loaded(self, call: Call[CudaKernel], variant: Variant) -> Program:
        """One variant, which has run once. Raises `IndexFault`, or `Unsupported` if a library refuses it."""
        gpu, group = self.device.gpu, call.group
        buffers = {
            name: self.buffer(offset, group.types[name].nbytes)
            for name, offset in zip((*group.inputs, *group.outputs), call.offsets, strict=True)
        }
        for name, nbytes in variant.scratch_bytes.items():
            buffers[name] = gpu.allocate(size_of(nbytes, {}))
            gpu.fill(buffers[name], 0 if name == FAULT else _POISON)
        calls = {x: self.device.prepared(x, buffers) for x in variant.steps if not isinstance(x, Launch)}

        def work(step: Step) -> Work:
            if not isinstance(step, Launch):
                return calls[step].run
            cubin, arguments = self.device.cubin(call.kernel).path, [buffers[name] for name in step.arguments]
            return gpu.launcher(cubin, step.function, step.blocks, step.threads, arguments)

        steps = list(map(work, variant.steps))
        gpu.run(in_turn([*map(work, variant.setup), *steps]))
        if FAULT in buffers and gpu.read(buffers[FAULT]).any():
            raise IndexFault("mismatch", "an index is out of range")
        return Program(steps, variant, self._info(call.kernel, variant, calls.values()))

    def launchable(self, kernel: CudaKernel) -> list[Variant]:
        """The variants that are within the GPU's limits. Raises `KernelFault` if none is."""
        variants = [x for x in kernel.variants if not x.launches or self._resources(kernel, x).occupancy]
        if not variants:
            raise KernelFault("over_limits", f"one block takes {self._resources(kernel, kernel.variants[0])}")
        return variants

    def _info(self, kernel: CudaKernel, variant: Variant, calls: Collection[LibraryCall]) -> KernelInfo:
        resources = asdict(self._resources(kernel, variant)) if variant.launches else {}
        if variant.multiplies and not calls:
            resources |= {
                "tensor_cores": int(bool(variant.mma_dtype)),
                "inexact": int(variant.mma_dtype == "f32"),
            }
        for name, value in (pair for call in calls for pair in call.resources.items()):
            resources[name] = max(value, resources.get(name, 0))
        scratch = (n for name, n in variant.scratch_bytes.items() if name not in variant.weight_buffers)
        resources["scratch_bytes"] = resources.get("scratch_bytes", 0) + size_of(total(scratch), {})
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
        """Of those that a library does not refuse, and whose scratch there is room for."""
        programs, refusals = [], []
        for variant in variants:
            try:
                programs.append(self.loaded(call, variant))
            except (Unsupported, KernelFault) as error:
                if isinstance(error, KernelFault) and error.kind != "out_of_memory":
                    raise
                refusals.append(error.with_traceback(None))
        if not programs:
            raise refusals[0]
        sides = [self.side([program]) for program in programs]
        rounds_us = [[side.time_us(1) for side in sides] for _ in range(_TUNING_ROUNDS)]
        best_us = [min(times_us) for times_us in zip(*rounds_us, strict=True)]
        return programs[best_us.index(min(best_us))].variant


def resources_of(variant: Variant, cubin: Cubin, sm: int) -> Resources:
    log = cubin.log
    return worst_of([read_resources(log, x.function, x.threads, sm) for x in variant.launches])
