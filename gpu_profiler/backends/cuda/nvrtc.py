"""Compiles CUDA source with NVRTC, for any architecture and without a GPU."""

from __future__ import annotations

import ctypes
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hostutil.errors import FusemineError
from hostutil.file_cache import is_intact, publish
from hostutil.scratch import scratch_folder
from opgraph.fusion.group import digest

_CACHE_VERSION = 1
# No contraction into FMAs: a fused kernel then rounds as its parts do.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")
_FIRST_CACHING_NVRTC = (12, 9)
_LOADING = threading.Lock()


class NvrtcMissing(FusemineError):
    pass


class CudaCompileError(FusemineError):
    pass


@dataclass(frozen=True)
class Cubin:
    path: Path
    """Beside it lie its source, PTX and compiler log, as .cu, .ptx and .log."""

    @property
    def log(self) -> str:
        return self.path.with_suffix(".log").read_text()

    @property
    def ptx(self) -> str:
        return self.path.with_suffix(".ptx").read_text()


def compile_cuda(source: str, sm: int, cache_dir: Path) -> Cubin:
    """Cached by content. Threads may call this at once, and then compile in parallel."""
    key = digest([_CACHE_VERSION, nvrtc_version(), _OPTIONS, source])
    path = cache_dir / f"sm_{sm}" / f"{key}.cubin"
    if not all(is_intact(path.with_suffix(suffix)) for suffix in (".cubin", ".log")):
        products = {".cu": source.encode(), **_run_nvrtc(source, sm)}
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(cache_dir) as scratch:
            # The cubin comes last, so that the rest is there whenever it is.
            for suffix in (".cu", ".log", ".ptx", ".cubin"):
                draft = scratch / suffix
                draft.write_bytes(products[suffix])
                publish(draft, path.with_suffix(suffix))
    return Cubin(path)


@cache
def nvrtc_version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@cache
def _nvrtc() -> ctypes.CDLL:
    """The library that CuPy would use: version 14 asks cuda-pathfinder, and 13 the system's loader."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # A second thread could find NVRTC loaded, and use it before the first has loaded its builtins.
        with _LOADING:
            places = [load_nvidia_dynamic_lib("nvrtc").abs_path]
    except (ImportError, RuntimeError):
        places = ["libnvrtc.so.13", "libnvrtc.so.12"]
    for place in places:
        try:
            return ctypes.CDLL(place)
        except OSError:
            continue
    raise NvrtcMissing("NVRTC, CUDA's run-time compiler, was not found: pip install '.[nvrtc]' in a clone")


def _run_nvrtc(source: str, sm: int) -> dict[str, bytes]:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    options = [f"--gpu-architecture=sm_{sm}", *_OPTIONS]
    if nvrtc_version() >= _FIRST_CACHING_NVRTC:
        # Where there is a driver NVRTC has a cache of its own, and a hit in it reports no resources.
        options.append("--no-cache")
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None):
        raise CudaCompileError("NVRTC could not create a program")

    def fetch(product: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{product}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{product}")(program, content)
        return content.raw

    try:
        arguments = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), arguments)
        log = fetch("ProgramLog").rstrip(b"\0")
        if status:
            major, minor = nvrtc_version()
            raise CudaCompileError(
                f"NVRTC {major}.{minor} could not compile for sm_{sm}: {log.decode(errors='replace').strip()}"
            )
        return {".log": log, ".ptx": fetch("PTX").rstrip(b"\0"), ".cubin": fetch("CUBIN")}
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
