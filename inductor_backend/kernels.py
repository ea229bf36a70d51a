"""Builds the modules that Inductor writes. g++ takes as long to start as to compile six of their kernels,
so the C++ of several modules goes into one library, which Inductor's own compiler and flags build.
"""

from __future__ import annotations

import ctypes
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._inductor.codecache import CppCodeCache, PyCodeCache
from torch._inductor.exc import CppCompileError

from hostutil.cores import usable_cores
from hostutil.file_cache import FileCache, Kind
from inductor_backend.lowering import inductor_source
from opgraph.fusion.group import Group, digest
from opgraph.pytorch.export import first_cause

_MODULE, _LIBRARY = Kind("inductor", ".json"), Kind("inductor", ".so")
_CPP_KERNEL = re.compile(
    r"^(\w+) = async_compile\.cpp_pybinding\(.*?, r'''(.*?)'''\)$", re.MULTILINE | re.DOTALL
)
_MODULES_A_LIBRARY = 24


@dataclass(frozen=True)
class InductorKernel:
    """All that Inductor makes of one side of a sample."""

    hash: str
    group: Group
    stores: tuple[str, ...]


@dataclass(frozen=True)
class Loaded:
    call: Callable[[list[Any]], Sequence[Any]]
    code: str
    """A hash of its kernels."""


def cpp_kernels(source: str) -> dict[str, str]:
    return dict(_CPP_KERNEL.findall(source))


@dataclass(frozen=True)
class KernelCache:
    files: FileCache
    device: str
    threads: int

    def build(self, kernels: Sequence[InductorKernel], timeout_s: float) -> dict[str, str]:
        """As `Device.compile`. The compiler runs while this thread lowers the next kernels."""
        deadline, errors = time.monotonic() + timeout_s, {}
        missing = [kernel for kernel in kernels if not self._entry(kernel)]
        size = min(_MODULES_A_LIBRARY, max(len(missing) // usable_cores(), _MODULES_A_LIBRARY // 3))
        with ThreadPoolExecutor(usable_cores()) as pool:
            builds = []
            for start in range(0, len(missing), size):
                sources = {}
                for kernel in missing[start : start + size]:
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    try:
                        sources[kernel.hash] = inductor_source(
                            kernel.group, kernel.stores, self.device, self.threads
                        )
                    except Exception as error:  # A fault in Inductor costs one sample.
                        errors[kernel.hash] = f"Inductor cannot lower it: {first_cause(error)}"
                builds.append(pool.submit(self._built, sources))
            for build in builds:
                errors |= build.result()
        return errors

    def load(self, kernel: InductorKernel) -> Loaded:
        entry = self._entry(kernel)
        assert entry
        source, library = entry
        kernels = cpp_kernels(source)
        bound = _CPP_KERNEL.sub(lambda found: f"{found[1]} = None", source)
        module = PyCodeCache.load(f"{bound}\n# {kernel.hash}\n")
        for name, code in kernels.items():
            setattr(module, name, _on_tensors(ctypes.CDLL(str(library))[_symbol(code)]))
        return Loaded(module.call, digest(list(kernels.values()) or source))

    def _entry(self, kernel: InductorKernel) -> tuple[str, Path | None] | None:
        if not (entry := self.files.get(_MODULE, kernel.hash)):
            return None
        source, key = json.loads(entry.read_bytes())
        library = self.files.get(_LIBRARY, key) if key else None
        return (source, library) if library or not key else None

    def _built(self, sources: Mapping[str, str]) -> dict[str, str]:
        codes = dict.fromkeys(code for source in sources.values() for code in cpp_kernels(source).values())
        text = "".join(re.sub(r"\bkernel\(", f"{_symbol(code)}(", code, count=1) for code in codes)
        try:
            if key := text and digest([text, list(sources)]):
                library = CppCodeCache.load("", optimized_code=text)
                self.files.put(_LIBRARY, key, Path(library._name).read_bytes())
        except CppCompileError as error:
            if len(sources) == 1:
                return dict.fromkeys(sources, str(error.output))
            return {key: why for each in sources.items() for key, why in self._built(dict([each])).items()}
        for own, source in sources.items():
            self.files.put(_MODULE, own, json.dumps([source, key]).encode())
        return {}


def _symbol(code: str) -> str:
    return f"kernel_{digest(code)}"


def _on_tensors(function: Any) -> Callable[..., None]:
    def call(*tensors: Any) -> None:
        function(*[ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors])

    function.restype = None
    return call
