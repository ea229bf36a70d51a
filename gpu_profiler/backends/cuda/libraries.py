"""Finds NVIDIA's libraries, and calls those that CuPy does not wrap."""

from __future__ import annotations

import ctypes
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpu_profiler.measure.device import KernelFault
from kernelgen.ir.loop_nest import Unsupported

LOADED: dict[str, ctypes.CDLL | None] = {}

_SONAME_VERSIONS = {"nvrtc": (13, 12), "cublasLt": (13, 12), "cudnn": (9,)}
_LOADING = threading.Lock()


def find_library(name: str) -> ctypes.CDLL | None:
    """The one that CuPy would use: version 14 asks cuda-pathfinder, and 13 the system's loader."""
    # A second thread could find NVRTC loaded, and use it before the first has loaded its builtins.
    with _LOADING:
        if name not in LOADED:
            LOADED[name] = _loaded(name)
        return LOADED[name]


def _loaded(name: str) -> ctypes.CDLL | None:
    places = [f"lib{name}.so.{version}" for version in _SONAME_VERSIONS[name]]
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        places = [load_nvidia_dynamic_lib(name).abs_path]
    except (ImportError, RuntimeError, ValueError):  # An older pathfinder does not know of cuDNN.
        pass
    for place in places:
        try:
            return ctypes.CDLL(place)
        except OSError:
            continue
    return None


def library_version(name: str) -> int:
    """As the library counts it, such as 130101. It is 0 if there is no such library."""
    if (library := find_library(name)) is None:
        return 0
    function = getattr(library, f"{name}GetVersion")
    function.restype = ctypes.c_size_t
    return int(function())


@dataclass(frozen=True)
class LibraryCall:
    run: Callable[[], Any]
    """Queues it on the stream. It keeps its buffers and descriptors alive."""
    resources: Mapping[str, int]
    """As in `KernelInfo`."""


class Handle(ctypes.c_void_p):
    """One of a library's objects, which goes when this does."""


class Library(ABC):
    """Without prototypes ctypes cuts a plain number to 32 bits, so each wider argument is given its type."""

    name: str
    """What the names of its functions start with."""
    status_name: str
    """The function that spells a status."""

    def __init__(self) -> None:
        self._library = find_library(self.name)

    @cached_property
    def _handle(self) -> Handle:
        return self.made("Create")

    @abstractmethod
    def is_refusal(self, status: int) -> bool: ...

    def function(self, name: str) -> Any:
        return getattr(self._library, self.name + name)

    def call(self, name: str, *arguments: Any) -> None:
        """Raises `Unsupported` if the library has no kernel for it, and else `KernelFault`."""
        if status := self.function(name)(*arguments):
            spell = self.function(self.status_name)
            spell.restype = ctypes.c_char_p
            message = f"{self.name}{name}: {spell(status).decode()}"
            if self.is_refusal(status):
                raise Unsupported(message)
            raise KernelFault("out_of_memory" if "ALLOC" in message else "crash", message)

    def made(self, create: str, *arguments: Any) -> Handle:
        self.call(create, ctypes.byref(handle := Handle()), *arguments)
        destroy = self.function(create.replace("Create", "Destroy"))
        weakref.finalize(handle, destroy, ctypes.c_void_p(handle.value)).atexit = False
        return handle
