"""Every call into CuPy: memory, launches, graphs and events on one GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_profiler.backends.cuda.driver import find_driver
from gpu_profiler.measure.device import KernelFault
from hostutil.errors import FusemineError
from opgraph.ops.tensors import Array

Buffer = Any
"""A flat CuPy array of bytes. A slice of one is a buffer too."""
Work = Callable[[], Any]
"""Queues something on the GPU's stream, and does not wait for it."""

_LEAD_REPLAYS = (1, 4, 16)


class NoGpu(FusemineError):
    @staticmethod
    def because(cause: str) -> NoGpu:
        """With what to install for this machine's driver, unless the driver or the GPU is at fault."""
        driver = find_driver()
        cause, remedy = driver.problem or (f"{cause}, and the driver runs CUDA {driver.cuda}", driver.remedy)
        return NoGpu(f"no CUDA device answers: {cause}: {remedy}. To measure the CPU, give --target cpu")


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
    driver_version: int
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
        cause = next(filter(str.strip, str(error).replace("=", "").splitlines()), "")
        raise NoGpu.because(f"CuPy cannot be imported ({cause})") from error
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise NoGpu.because(f"CuPy fails ({error})") from error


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
        driver_version=runtime.driverGetVersion(),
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
        raise KernelFault("crash", f"{type(error).__name__}: {error}") from error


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

    def address(self, buffer: Buffer) -> int:
        return int(buffer.data.ptr)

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
            self._start.record(self._stream)
            replay()
            self._end.record(self._stream)
            was_held = not self._start.done
            self._end.synchronize()
            if was_held:
                break
        return float(self._cupy.cuda.get_elapsed_time(self._start, self._end)) * 1000
