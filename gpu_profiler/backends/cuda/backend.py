"""The target `cuda`: our CUDA kernels, against each other and cuBLAS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_profiler.backends.backend import Backend
from gpu_profiler.backends.cuda.device import CudaDevice, driver_answers, open_cuda
from gpu_profiler.backends.cuda.listing import cuda_listing
from kernelgen.cuda.kernel import cuda_kernel
from opgraph.fusion.group import Group


class CudaBackend(Backend):
    source_suffix = "cu"
    runs_on_host = False
    cached_elements, streamed_elements = 1 << 20, 1 << 24
    sign = "CUDA driver"

    def is_detected(self) -> bool:
        return driver_answers()

    def open(self, threads: int, index: int, cache_dir: Path) -> CudaDevice:
        return open_cuda(index, cache_dir)

    def source(self, group: Group, device_name: str = "") -> str:
        return cuda_kernel(group, tuned=False).source

    def listing(self, group: Group, cache_dir: Path, note: Callable[[str], None]) -> dict[str, Any]:
        listing = cuda_listing(group, cache_dir)
        for architecture, resources in listing.resources.items():
            note(f"{architecture}: {resources}")
        if not listing.resources:
            note("With NVRTC (the extra `nvrtc`), this would also show registers, spills and occupancy.")
        return {"source": listing.source, "resources": {sm: asdict(r) for sm, r in listing.resources.items()}}


BACKEND = CudaBackend()
