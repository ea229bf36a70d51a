"""Compiles CUDA source with NVRTC, for any architecture and without a GPU."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gpu_profiler.backends.cuda.libraries import find_library
from hostutil.errors import FusemineError
from hostutil.file_cache import FileCache, Kind

_SOURCE, _LOG, _PTX, _CUBIN = (Kind("kernel", suffix) for suffix in (".cu", ".log", ".ptx", ".cubin"))
# No contraction into FMAs: a fused kernel then rounds as its parts do.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")
_FIRST_CACHING_NVRTC = (12, 9)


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
        return self.path.with_suffix(_LOG.suffix).read_text()

    @property
    def ptx(self) -> str:
        return self.path.with_suffix(_PTX.suffix).read_text()


def compile_cuda(source: str, sm: int, cache_dir: Path) -> Cubin:
    """Cached by content. Threads may call this at once, and then compile in parallel."""
    files, key = FileCache(cache_dir), [nvrtc_version(), _OPTIONS, sm, source]
    if not (files.get(_CUBIN, key) and files.get(_LOG, key)):
        # The cubin comes last, so that the rest is there whenever it is.
        for kind, content in {_SOURCE: source.encode(), **_run_nvrtc(source, sm)}.items():
            files.put(kind, key, content)
    return Cubin(files.path(_CUBIN, key))


@cache
def nvrtc_version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def supported_sms() -> list[int]:
    count = ctypes.c_int()
    _nvrtc().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    _nvrtc().nvrtcGetSupportedArchs(sms := (ctypes.c_int * count.value)())
    return list(sms)


def _nvrtc() -> ctypes.CDLL:
    if library := find_library("nvrtc"):
        return library
    raise NvrtcMissing("NVRTC, CUDA's run-time compiler, was not found: pip install '.[nvrtc]' in a clone")


def _run_nvrtc(source: str, sm: int) -> dict[Kind, bytes]:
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
        return {_LOG: log, _PTX: fetch("PTX").rstrip(b"\0"), _CUBIN: fetch("CUBIN")}
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
