"""Compiled C kernels, built in batches and found again by the hash of each."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gpu_profiler.backends.cpu.compiler import CompileError, Compiler
from hostutil.cores import usable_cores
from hostutil.file_cache import FileCache, Kind, checked
from kernelgen.cpu.kernel import CKernel, c_kernel, c_source
from opgraph.fusion.group import Group, digest

_LINK = Kind("kernel", ".kernel")
_SMALLEST_UNIT = 3
"""Kernels in one source file. With fewer, parsing the prelude is most of the work."""


@dataclass(frozen=True)
class CpuKernel:
    code: CKernel
    hash: str


@dataclass(frozen=True)
class KernelCache:
    """A library holds a batch, and a link keyed by each kernel's hash points to it."""

    compiler: Compiler
    cache_dir: Path

    def kernel(self, group: Group) -> CpuKernel:
        code = c_kernel(group, self.compiler.lanes)
        return CpuKernel(code, digest([_setting(self.compiler, code.headers), code.definitions, code.source]))

    def compile(self, kernels: Sequence[CpuKernel], timeout_s: float) -> dict[str, str]:
        """Gives the compiler's message by hash for each kernel that failed. Raises `TimeoutError`."""
        deadline = time.monotonic() + timeout_s
        intact = cache(checked)
        missing = {kernel.hash: kernel for kernel in kernels if not intact(self._library_of(kernel))}
        units = _balanced(list(missing.values()), min(usable_cores(), -(-len(missing) // _SMALLEST_UNIT)))
        errors = {}
        while units:
            sources = [c_source([kernel.code for kernel in unit], self.compiler.lanes) for unit in units]
            results = self.compiler.build_each(sources, self.cache_dir, deadline - time.monotonic())
            halves = []
            for unit, result in zip(units, results, strict=True):
                if not isinstance(result, CompileError):
                    FileCache(self.cache_dir).link(_LINK, [kernel.hash for kernel in unit], result)
                elif len(unit) > 1:
                    halves += _balanced(unit, 2)
                else:
                    errors[unit[0].hash] = str(result)
            units = halves
        return errors

    def function(self, kernel: CpuKernel) -> Any:
        """Loads a compiled kernel into this process."""
        function = _library(self._library_of(kernel))[kernel.code.name]
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
        return function

    def _library_of(self, kernel: CpuKernel) -> Path:
        return FileCache(self.cache_dir).path(_LINK, kernel.hash).resolve()


@cache
def _setting(compiler: Compiler, headers: tuple[str, ...]) -> str:
    return digest([c_source([CKernel("", "", headers=headers)], compiler.lanes), compiler.key])


@cache
def _library(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _balanced(kernels: Sequence[CpuKernel], count: int) -> list[list[CpuKernel]]:
    """`count` units of about the same length of source."""
    units: list[list[CpuKernel]] = [[] for _ in range(count)]
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.code.source)):
        min(units, key=lambda unit: sum(len(k.code.source) for k in unit)).append(kernel)
    return units
