"""Stands in for CuPy, cuBLASLt and cuDNN: kernels run on the fiber harness, and a made-up clock times them.

It offers only what the product calls, with CuPy's signatures, and is strict where a GPU is. Its GPUs are
named so that nobody could take a time from here for a measurement.
"""

import ctypes
import os
import weakref
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gpu_profiler.backends.cuda import libraries
from tests.cuda_harness.grid import Grid, KernelFault, device_buffer
from tests.cuda_harness.libraries import CublasLt, Cudnn

__version__ = "0 (stand-in)"

LAUNCH_US = 40.0
GRAPH_US = 3.0
THREAD_US = 1e-3
LIBRARY_US = 30.0
DRIVER_VERSION = 13000
PYTHON_GAP_US = 48.0
"""What each call takes the host. It is longer than a launch, so a GPU that is not held stands idle."""
MEMORY_BYTES = int(os.environ.get("STAND_IN_MEMORY_BYTES", 20 << 20))
PROPERTIES = {
    "name": b"STAND-IN, NOT A GPU",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 2,
    "warpSize": 32,
    "totalGlobalMem": MEMORY_BYTES,
    "l2CacheSize": 16 << 10,
}

state = SimpleNamespace(device=0, stream=None, error=0, host_us=0.0, gpu_us=0.0, launches=[])
"""`gpu_us` is when the GPU will have done all that is queued."""
_allocations = weakref.WeakValueDictionary()
_ran_since_write = {}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")


class CUDADriverError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def _check():
    if state.error:
        raise CUDARuntimeError(state.error)


def _queue(action, cost_us, stream=None):
    _check()
    assert stream in (None, state.stream) and state.stream, "work on another stream would race"
    if state.stream.captured is not None:
        state.stream.captured.append((action, cost_us))
    else:
        state.host_us += PYTHON_GAP_US
        state.gpu_us = max(state.gpu_us, state.host_us) + cost_us
        action()


def _write(action, stream):
    _ran_since_write.clear()
    _queue(action, LAUNCH_US, stream)


def _wait():
    _check()
    if state.stream.captured is not None:
        raise CUDARuntimeError(900)
    state.host_us = max(state.host_us, state.gpu_us)


class MemoryPointer:
    def __init__(self, array):
        self.array, self.bytes = array, array.view(np.ndarray)

    @property
    def ptr(self):
        _allocations[self.bytes.ctypes.data, self.bytes.nbytes] = self.array
        return self.bytes.ctypes.data

    def memset_async(self, value, size, stream=None):
        assert size <= self.bytes.nbytes
        _write(lambda: self.bytes[:size].fill(value), stream)

    def copy_from_device_async(self, src, size, stream=None):
        _queue(lambda: np.copyto(self.bytes[:size], src.bytes[:size]), LAUNCH_US, stream)


class ndarray(np.ndarray):
    @property
    def data(self):
        return MemoryPointer(self)

    def __array_wrap__(self, result, *_):
        """Each of CuPy's own ops is a launch."""
        _queue(lambda: None, LAUNCH_US)
        return result.view(ndarray)

    def set(self, arr, stream=None):
        assert (type(arr), arr.dtype, arr.shape) == (np.ndarray, self.dtype, self.shape)
        _write(lambda: np.copyto(self, arr), stream)

    def get(self, stream=None):
        _wait()
        return np.array(self)


def empty(shape, dtype=float):
    _check()
    if shape > MEMORY_BYTES:
        raise OutOfMemoryError(f"Out of memory allocating {shape} bytes")
    return device_buffer(shape).view(dtype).view(ndarray)


def asarray(a):
    return np.array(a).view(ndarray)


def fuse(*args):
    return args[0]


amax, exp, maximum, sqrt, sum = np.amax, np.exp, np.maximum, np.sqrt, np.sum


@cache
def _grid(cubin):
    assert cubin.read_bytes().startswith(b"\x7fELF")
    return Grid([cubin.with_suffix(".cu").read_text()], Path(os.environ["STAND_IN_FOLDER"]))


class RawModule:
    def __init__(self, *, path=None):
        assert isinstance(path, str)
        self.grid = _grid(Path(path))

    def get_function(self, name):
        if name not in self.grid.parameters:
            raise CUDADriverError("CUDA_ERROR_NOT_FOUND: named symbol not found")
        return RawKernel(self.grid, name)


class RawKernel:
    def __init__(self, grid, name):
        self.grid, self.name = grid, name

    def __call__(self, grid, block, args):
        assert type(grid) is type(block) is type(args) is tuple
        assert all(isinstance(argument, ndarray | np.int64) for argument in args)
        _queue(_Launch(self, *grid, *block, args), LAUNCH_US + THREAD_US * grid[0] * block[0])


def _is_news(key, kept):
    """Until the host writes again, a repeat would give the same results, and the harness is slow."""
    is_news = key not in _ran_since_write
    _ran_since_write[key] = kept
    return is_news


class _Launch:
    def __init__(self, kernel, blocks, threads, args):
        self.grid, self.shape = kernel.grid, (kernel.name, blocks, threads)
        self.arguments = [x.view(np.ndarray) if isinstance(x, ndarray) else x for x in args]
        self.key, self.kept = (kernel, *map(id, args)), args

    def __call__(self):
        if not _is_news(self.key, self.kept):
            return
        state.launches.append(self.shape)
        try:
            self.grid.launch(*self.shape, self.arguments)
        except KernelFault:
            # As on a GPU, the error shows at a later call, and at every call after that.
            state.error = 700


class Graph:
    def __init__(self, captured):
        self.cost_us = GRAPH_US + np.sum([cost_us for _, cost_us in captured])
        self.actions = {getattr(action, "key", action): action for action, _ in captured}.values()

    def launch(self, stream=None):
        _queue(lambda: [action() for action in self.actions], self.cost_us, stream)


class Stream:
    ptr = 1 << 33

    def __init__(self, *, non_blocking=False):
        self.captured = None

    def use(self):
        state.stream = self

    def synchronize(self):
        _wait()

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph


class Event:
    def record(self, stream=None):
        assert stream is state.stream
        self.at_us = max(state.gpu_us, state.host_us)

    @property
    def done(self):
        return self.at_us <= state.host_us

    def synchronize(self):
        _wait()


def get_elapsed_time(start_event, end_event):
    assert end_event.done
    return (end_event.at_us - start_event.at_us) / 1000


class Device:
    def __init__(self, device=None):
        self.id = device

    def use(self):
        state.device = self.id


def getDeviceCount():
    if count := int(os.environ.get("STAND_IN_GPUS", "2")):
        return count
    raise CUDARuntimeError(100)


def memory_at(address):
    """The rest of a buffer whose address was asked for, and which is still alive."""
    nbytes = max(start + size - address for start, size in _allocations if start <= address)
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def queue_call(key, action):
    """Of a library. Like a launch, it may be captured."""

    def call():
        if _is_news(key, action):
            action()

    call.key = key
    _queue(call, LIBRARY_US)


_itself = SimpleNamespace(state=state, memory_at=memory_at, queue_call=queue_call)
cublas_lt, cudnn = CublasLt(_itself), Cudnn(_itself)
if __name__ == "cupy":
    libraries.LOADED.update(cublasLt=cublas_lt, cudnn=cudnn)

cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Graph=Graph,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    get_elapsed_time=get_elapsed_time,
    driver=SimpleNamespace(CUDADriverError=CUDADriverError),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceGetPCIBusId=lambda device: f"stand-in {os.getpid()}:{device}",
        driverGetVersion=lambda: DRIVER_VERSION,
        getDeviceCount=getDeviceCount,
        getDeviceProperties=lambda device: PROPERTIES,
    ),
)
