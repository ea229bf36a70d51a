"""Builds CUDA source with g++, unchanged but for its inline PTX, and runs its grids on fibers."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from opgraph.fusion.group import digest
from tests.cuda_harness.ptx import with_ptx_as_calls

ORDERS = ("forward", "backward", "shuffled")

_HERE = Path(__file__).parent
_CHECKED = [
    *("-O0", "-w", "-ffp-contract=off", "-fwrapv", "-fsanitize=kernel-address,alignment,bounds"),
    *("--param", "asan-instrumentation-with-call-threshold=0", "-include", str(_HERE / "cuda_words.h")),
]
_SHARED_REGION = """
extern char __start_block_shared[], __stop_block_shared[];
__attribute__((used)) __shared__ char never_empty;
extern "C" { char *shared_region[] = {__start_block_shared, __stop_block_shared}; }
"""
_GUARD_BYTES = 256


class KernelFault(Exception):
    pass


class _Launch(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("entry", "arguments", "blocks", "threads", "warp_width", "order", "seed"),
            *("shared_start", "shared_bytes", "buffers", "buffer_count"),
        )
    )


def device_buffer(nbytes):
    """Bytes aligned as a GPU aligns them, with nothing else next to them, and all 0xff."""
    memory = np.full(nbytes + 3 * _GUARD_BYTES, 0xFF, np.uint8)
    start = _GUARD_BYTES + -memory.ctypes.data % _GUARD_BYTES
    return memory[start : start + nbytes]


def signatures(source):
    """The parameters of each kernel in `source`."""
    found = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\((.*?)\)", source, re.DOTALL)
    return {name: [parameter.strip() for parameter in listed.split(",")] for name, listed in found}


def _built(folder, source, flags):
    library = folder / f"{digest([source, flags])}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, library.name)
            command = ["g++", "-std=c++17", "-fPIC", "-shared", "-o", draft, "-xc++", "-", "-xnone", *flags]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr[:4000]
            draft.replace(library)
    return str(library)


class Grid:
    """The kernels of `sources`, built in one run of the compiler."""

    def __init__(self, sources, folder, warp_width=32):
        source = "\n".join(dict.fromkeys(sources))
        self.parameters, self.warp_width = signatures(source), warp_width
        entries = [
            f'extern "C" void enter_{name}(const long long *arguments) {{ call({name}, arguments); }}'
            for name in self.parameters
        ]
        fibers = _built(
            folder, (_HERE / "fibers.cpp").read_text(), ["-O2", "-U_FORTIFY_SOURCE", f"-I{_HERE}"]
        )
        self._run_grid = ctypes.CDLL(fibers).run_grid
        self._run_grid.restype = ctypes.c_char_p
        whole = "\n".join([with_ptx_as_calls(source), *entries, _SHARED_REGION])
        self._kernels = ctypes.CDLL(_built(folder, whole, [*_CHECKED, fibers]))

    def launch(self, function, blocks, threads, arguments, order="shuffled", seed=0):
        """An argument is a `device_buffer` or a size. The kernel may touch no other memory."""
        is_buffer = [isinstance(argument, np.ndarray) for argument in arguments]
        assert is_buffer == ["*" in parameter for parameter in self.parameters[function]]
        regions = np.array([(x.ctypes.data, x.nbytes) for x in arguments if isinstance(x, np.ndarray)])
        words = np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments], np.int64)
        shared_start, shared_stop = (ctypes.c_int64 * 2).in_dll(self._kernels, "shared_region")
        launch = _Launch(
            ctypes.cast(self._kernels[f"enter_{function}"], ctypes.c_void_p).value,
            *(words.ctypes.data, blocks, threads, self.warp_width, ORDERS.index(order), seed),
            *(shared_start, shared_stop - shared_start, regions.ctypes.data, len(regions)),
        )
        if fault := self._run_grid(ctypes.byref(launch)):
            raise KernelFault(f"{function}: {fault.decode()}")
