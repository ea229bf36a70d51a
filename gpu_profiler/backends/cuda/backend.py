"""The target `cuda`: our CUDA kernels, against each other, cuBLAS and cuDNN."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_profiler.backends.backend import Backend
from gpu_profiler.backends.cuda.device import CudaDevice
from gpu_profiler.backends.cuda.driver import has_gpu
from gpu_profiler.backends.cuda.listing import cuda_listing
from gpu_profiler.backends.cuda.open_device import open_cuda
from kernelgen.cuda.kernel import TENSOR_CORES, cuda_kernel
from opgraph.fusion.group import Group

_MIB = 1 << 20


class CudaBackend(Backend):
    source_suffix = "cu"
    runs_on_host = False
    cached_elements, streamed_elements = 1 << 20, 1 << 25
    # A third outgrow an H100's L2. Copying the largest to the GPU and back takes seconds, so they are few.
    swept_bytes = (
        *(0, 32 * _MIB, 1 << 10, 0, 4 * _MIB, 64 * _MIB, 0, 256 << 10, 32 * _MIB, 0, 16 * _MIB, 128 * _MIB),
        *(0, 16 << 10, 32 * _MIB, 0, 1 * _MIB, 64 * _MIB, 0, 8 * _MIB, 48 * _MIB, 0, 512 * _MIB),
    )
    # The models' own samples are mostly float32.
    swept_dtypes = ("f16", "bf16", "f32", "f16", "bf16")
    sign = "CUDA GPU"

    def is_detected(self) -> bool:
        return has_gpu()

    def open(self, threads: int, index: int, cache_dir: Path) -> CudaDevice:
        return open_cuda(index, cache_dir)

    def source(self, group: Group, device_name: str = "") -> str:
        return cuda_kernel(group, TENSOR_CORES, tuned=False).source

    def listing(self, group: Group, cache_dir: Path, note: Callable[[str], None]) -> dict[str, Any]:
        listing = cuda_listing(group, cache_dir)
        for architecture, resources in listing.resources.items():
            note(f"{architecture}: {resources}")
        if not listing.resources:
            note("With NVRTC (the extra `nvrtc`), this would also show registers, spills and occupancy.")
        return {"source": listing.source, "resources": {sm: asdict(r) for sm, r in listing.resources.items()}}


BACKEND = CudaBackend()
