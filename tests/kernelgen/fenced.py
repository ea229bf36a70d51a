"""Runs C kernels with each buffer against a page that cannot be touched, so that a stray read is a crash."""

import ctypes
import math
import mmap
import os
import warnings

import numpy as np

from gpu_profiler.backends.cpu.kernel_cache import KernelCache
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import DTYPES

_libc = ctypes.CDLL(None)


def fenced(array, at_end):
    """A copy that a child process shares, which ends or starts at a fence."""
    inside = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + inside):
        assert not _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + fence), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (inside - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, pages, start)
    copy[...] = array
    return copy


def _poisoned(tensor, sizes):
    array = np.empty([size_of(dim, sizes) for dim in tensor.shape], DTYPES[tensor.dtype])
    array.reshape(-1).view(np.uint8).fill(255)
    return array


class FencedKernels:
    def __init__(self, groups, cache_dir, compiler):
        self.cache = KernelCache(compiler, cache_dir)
        assert self.cache.compile([self.cache.kernel(group) for group in groups], math.inf) == {}

    def run(self, group, arrays, parts=1, at_end=True, sizes=None, only=None):
        """The greatest status of any part, or minus the signal that ended it, and the outputs."""
        sizes, kernel = sizes or group.sizes, self.cache.kernel(group)
        packings = kernel.code.packings
        inputs = [
            packings[name].pack(array) if name in packings else array
            for name, array in zip(group.inputs, arrays, strict=True)
        ]
        outputs = [_poisoned(group.types[name], sizes) for name in group.outputs]
        buffers = [fenced(array, at_end) for array in inputs + outputs]
        pointers = np.array([buffer.ctypes.data for buffer in buffers], np.uintp)
        extents = np.array([sizes[symbol] for symbol in group.symbols], np.int64)
        function = self.cache.function(kernel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The child takes no lock.
            child = os.fork()
        if not child:
            chosen = range(parts) if only is None else [only]
            os._exit(max(function(pointers.ctypes.data, extents.ctypes.data, at, parts) for at in chosen))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status, [buffer.copy() for buffer in buffers[len(inputs) :]]
