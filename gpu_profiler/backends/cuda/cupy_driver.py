"""Every call into CuPy: memory, launches, cuBLAS, graphs and events on one GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_profiler.measure.device import KernelFault
from hostutil.errors import FusemineError
from kernelgen.cuda.launch_types import Gemm, Matrix
from kernelgen.ir.loop_nest import Unsupported
from opgraph.ops.tensors import DTYPES, Array

Buffer = Any
"""A flat CuPy array of bytes. A slice of one is a buffer too."""
Work = Callable[[], Any]
"""Queues something on the GPU's stream, and does not wait for it."""

_LEAD_REPLAYS = (1, 4, 16)
_BLAS_TYPES = {"f32": "CUDA_R_32F", "f16": "CUDA_R_16F", "bf16": "CUDA_R_16BF"}
_NO_REDUCED_PRECISION_REDUCTION = 16
"""A math mode that CuPy has no name for. Without it, cuBLAS may add partial sums in a half type."""


class NoGpu(FusemineError):
    pass


@dataclass(frozen=True)
class GpuProperties:
    name: str
    sm: int
    """The compute capability: 90 for 9.0."""
    multiprocessors: int
    warp_width: int
    memory_bytes: int
    l2_bytes: int
    bus_id: str
    software: str


@dataclass(frozen=True)
class _Replay:
    graph: Any
    stream: Any
    work: Work
    """The graph holds bare addresses. This keeps their buffers alive."""

    def __call__(self) -> None:
        self.graph.launch(self.stream)


def cupy_version() -> str:
    """Raises `ImportError`."""
    import cupy

    return str(cupy.__version__)


def gpu_count() -> int:
    """At least 1, or it raises `NoGpu`."""
    try:
        import cupy
    except ImportError as error:
        cause = str(error).strip().splitlines()[0]
        raise NoGpu(f"CuPy cannot be imported ({cause}): pip install '.[cuda]' in a clone") from error
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise NoGpu(f"no CUDA device answers ({error}): check that `nvidia-smi` lists one") from error


def gpu_properties(index: int) -> GpuProperties:
    """It makes no context, so it takes none of the GPU's memory."""
    if not 0 <= index < (count := gpu_count()):
        raise NoGpu(f"there is no CUDA device {index}: --device takes 0 to {count - 1} here")
    import cupy

    runtime = cupy.cuda.runtime
    found = runtime.getDeviceProperties(index)
    return GpuProperties(
        name=found["name"].decode(),
        sm=10 * found["major"] + found["minor"],
        multiprocessors=found["multiProcessorCount"],
        warp_width=found["warpSize"],
        memory_bytes=found["totalGlobalMem"],
        l2_bytes=found["l2CacheSize"],
        bus_id=runtime.deviceGetPCIBusId(index),
        software=f"CuPy {cupy.__version__}, CUDA driver {runtime.driverGetVersion()}",
    )


@contextmanager
def _faults() -> Iterator[None]:
    """After an error such as 700 every later call fails too, so any error is a `crash`, but for memory."""
    import cupy

    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise KernelFault("out_of_memory", str(error)) from error
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        raise KernelFault("crash", str(error)) from error


@contextmanager
def _blas_faults(cublas: Any) -> Iterator[None]:
    try:
        yield
    except cublas.CUBLASError as error:
        if "NOT_SUPPORTED" in str(error):
            raise Unsupported(f"cuBLAS cannot run this product here: {error}") from error
        raise KernelFault("out_of_memory" if "ALLOC" in str(error) else "crash", str(error)) from error


class Gpu:
    """Makes one GPU, and a stream on it, current in this thread. Methods raise `KernelFault`."""

    @_faults()
    def __init__(self, index: int) -> None:
        import cupy

        self.index, self._cupy = index, cupy
        cupy.cuda.Device(index).use()
        # The default stream cannot be captured.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self._start, self._end = cupy.cuda.Event(), cupy.cuda.Event()

    @property
    def stream_handle(self) -> int:
        return int(self._stream.ptr)

    @_faults()
    def allocate(self, nbytes: int) -> Buffer:
        return self._cupy.empty(nbytes, np.uint8)

    @_faults()
    def write(self, buffer: Buffer, data: Array) -> None:
        buffer.set(data, self._stream)
        self._stream.synchronize()

    @_faults()
    def fill(self, buffer: Buffer, byte: int) -> None:
        buffer.data.memset_async(byte, buffer.nbytes, self._stream)

    @_faults()
    def copy(self, target: Buffer, source: Buffer) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, self._stream)

    @_faults()
    def read(self, buffer: Buffer) -> Array:
        data: Array = buffer.get(self._stream)
        self._stream.synchronize()
        return data

    @_faults()
    def launcher(
        self, cubin: Path, function: str, blocks: int, threads: int, arguments: Sequence[Buffer | int]
    ) -> Work:
        # Given source, CuPy would compile it with options of its own, such as flush-to-zero.
        kernel = self._cupy.RawModule(path=str(cubin)).get_function(function)
        typed = tuple(np.int64(x) if isinstance(x, int) else x for x in arguments)
        return lambda: kernel((blocks,), (threads,), typed)

    @_faults()
    def multiplier(self, gemm: Gemm, buffers: Mapping[str, Buffer]) -> Work:
        """A call of cuBLAS. CuPy refuses one during a capture, so it is timed by `time_queued_us`."""
        cublas, handle = self._blas
        scalars = np.array([gemm.alpha, gemm.beta], np.float32)

        def placed(matrix: Matrix) -> tuple[int, int, int, int]:
            address = buffers[matrix.buffer].data.ptr + matrix.offset * DTYPES[matrix.dtype].itemsize
            code = getattr(self._cupy.cuda.runtime, _BLAS_TYPES[matrix.dtype])
            return address, code, matrix.leading, matrix.batch_stride

        a, b, c = map(placed, (gemm.a, gemm.b, gemm.c))
        turns = [cublas.CUBLAS_OP_T if x.transposed else cublas.CUBLAS_OP_N for x in (gemm.a, gemm.b)]
        head = (handle, *turns, gemm.m, gemm.n, gemm.k)
        tail = (cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT)

        def multiply() -> Mapping[str, Buffer]:
            alpha, beta = scalars.ctypes.data, scalars.ctypes.data + scalars.itemsize
            with _blas_faults(cublas):
                if gemm.batch > 1:
                    cublas.gemmStridedBatchedEx(*head, alpha, *a, *b, beta, *c, gemm.batch, *tail)
                else:
                    cublas.gemmEx(*head, alpha, *a[:3], *b[:3], beta, *c[:3], *tail)
            # The call holds bare addresses. Naming their buffers here keeps them alive.
            return buffers

        return multiply

    @cached_property
    def cublas_version(self) -> int:
        cublas, handle = self._blas
        return int(cublas.getVersion(handle))

    @cached_property
    def _blas(self) -> tuple[Any, int]:
        """The module, and a handle of our own, so that its math mode does not reach CuPy's ops."""
        try:
            cublas = self._cupy.cuda.cublas
        except ImportError as error:
            raise Unsupported(
                "cuBLAS, which products are timed against, was not found: pip install '.[cuda]' in a clone"
            ) from error
        with _blas_faults(cublas):
            handle = cublas.create()
            cublas.setMathMode(handle, _NO_REDUCED_PRECISION_REDUCTION)
        return cublas, handle

    @_faults()
    def array_program(self, formula: Callable[..., Any], inputs: Sequence[Array], fused: bool) -> Work:
        """`formula(cupy, *arrays)`, as CuPy's own ops or under `cupy.fuse`. The work gives its result."""
        arrays = [self._cupy.asarray(array) for array in inputs]

        def program(*operands: Any) -> Any:
            return formula(self._cupy, *operands)

        return partial(self._cupy.fuse(program) if fused else program, *arrays)

    @_faults()
    def run(self, work: Work) -> None:
        work()
        self._stream.synchronize()

    @_faults()
    def capture(self, work: Work, repeats: int) -> Work:
        """`work`, `repeats` times over, as one CUDA graph. It must have run once, to load its kernels."""
        self._stream.begin_capture()
        try:
            for _ in range(repeats):
                work()
        finally:
            graph = self._stream.end_capture()
        return _Replay(graph, self._stream, work)

    @_faults()
    def time_us(self, replay: Work) -> float:
        """The time of one replay of a graph, between two events.

        Untimed replays go first. They leave the caches as a running model would, and hold the GPU
        while Python queues the rest. If the GPU got to the first event before that, more are tried.
        """
        for lead in _LEAD_REPLAYS:
            for _ in range(lead):
                replay()
            elapsed_us, held = self._between_events(replay)
            if held:
                break
        return elapsed_us

    @_faults()
    def time_queued_us(self, blocker: Work, work: Work) -> float | None:
        """The time of `work`, queued while `blocker` holds the GPU. None if it did not hold long enough."""
        blocker()
        elapsed_us, held = self._between_events(work)
        return elapsed_us if held else None

    def _between_events(self, work: Work) -> tuple[float, bool]:
        """Also tells whether all was queued before the GPU got to it."""
        self._start.record(self._stream)
        work()
        self._end.record(self._stream)
        held = not self._start.done
        self._end.synchronize()
        return float(self._cupy.cuda.get_elapsed_time(self._start, self._end)) * 1000, held
