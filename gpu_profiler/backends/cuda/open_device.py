"""Opens a GPU, or says what to install. All that can be known without running a kernel is checked here."""

from __future__ import annotations

import os
from pathlib import Path

from gpu_profiler.backends.cuda.cupy_driver import GpuProperties, NoGpu, gpu_properties
from gpu_profiler.backends.cuda.device import CudaDevice
from gpu_profiler.backends.cuda.driver import OLDEST_SM
from gpu_profiler.backends.cuda.libraries import find_library, library_version
from gpu_profiler.backends.cuda.nvrtc import nvrtc_version, supported_sms
from gpu_profiler.labels.label import DeviceInfo
from kernelgen.cuda.launch_types import Abilities
from opgraph.fusion.group import digest
from opgraph.ops.tensors import FLOATS

_TIMER_VERSION = "3"
_FIRST_MMA_SM = 80


def open_cuda(index: int, cache_dir: Path) -> CudaDevice:
    """Raises `NoGpu`."""
    gpu = gpu_properties(index)
    _require_tools(gpu)
    # A MIG slice may bear its GPU's name, and has a part of its multiprocessors and cache.
    fingerprint = digest(
        [gpu.name, gpu.sm, gpu.multiprocessors, gpu.l2_bytes, round(gpu.memory_bytes / 2**32)]
    )
    info = DeviceInfo("cuda", f"{gpu.name}, sm_{gpu.sm}, {gpu.multiprocessors} SMs", fingerprint[:12])
    abilities = _abilities(gpu)
    versions = {
        "compiler": "NVRTC {}.{}".format(*nvrtc_version()),
        "runtime": gpu.software,
        "baseline": _baseline(abilities),
        "timer": _TIMER_VERSION,
    }
    return CudaDevice(info, versions, index, gpu, abilities, cache_dir.absolute())


def _require_tools(gpu: GpuProperties) -> None:
    if gpu.sm < OLDEST_SM:
        raise NoGpu(f"{gpu.name} is sm_{gpu.sm}, and the oldest GPU that works is a V100 (sm_{OLDEST_SM})")
    for name, words in (("nvrtc", "NVRTC"), ("cublasLt", "cuBLAS, which matmuls are timed against,")):
        if not find_library(name):
            raise NoGpu.because(f"{words} was not found")
    major, minor = nvrtc_version()
    if gpu.sm not in supported_sms():
        raise NoGpu.because(f"NVRTC {major}.{minor} cannot compile for {gpu.name}, which is sm_{gpu.sm}")
    built_for = {"NVRTC": major, "cuBLAS": library_version("cublasLt") // 10000}
    if cudnn := find_library("cudnn"):
        built_for["cuDNN"] = cudnn.cudnnGetCudartVersion() // 1000
    for words, needed in built_for.items():
        if needed > gpu.driver_version // 1000:
            raise NoGpu.because(f"{words} is that of CUDA {needed}")


def _abilities(gpu: GpuProperties) -> Abilities:
    """TF32 is allowed, as ONNX Runtime allows it, unless NVIDIA's own switch forbids it to the libraries."""
    dtypes = FLOATS - {"f32"} if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else FLOATS
    tensor_cores = dtypes if gpu.sm >= _FIRST_MMA_SM else frozenset()
    return Abilities(gpu.warp_width, tensor_cores, cublas=True, cudnn=bool(find_library("cudnn")))


def _baseline(abilities: Abilities) -> str:
    cublas, cudnn = (library_version(name) for name in ("cublasLt", "cudnn"))
    libraries = [f"cuBLAS {_dotted(cublas)}", f"cuDNN {_dotted(cudnn)}" if cudnn else "no cuDNN"]
    return ", ".join([*libraries, "TF32" if "f32" in abilities.tensor_cores else "no TF32"])


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
