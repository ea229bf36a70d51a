"""A group's CUDA source and what it takes from a GPU, for reading. It needs no device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_profiler.backends.cuda.device import resources_of
from gpu_profiler.backends.cuda.nvrtc import NvrtcMissing, compile_cuda
from gpu_profiler.backends.cuda.occupancy import Resources
from kernelgen.cuda.kernel import TENSOR_CORES, cuda_kernel
from opgraph.fusion.group import Group

LISTED_SMS = (80, 90)


@dataclass(frozen=True)
class Listing:
    source: str
    """Self-contained, at the default launch shape."""
    resources: Mapping[str, Resources]
    """By architecture, such as `sm_90`. Empty without NVRTC."""


def cuda_listing(group: Group, cache_dir: Path) -> Listing:
    """Raises `kernelgen.ir.loop_nest.Unsupported`."""
    kernel = cuda_kernel(group, TENSOR_CORES, tuned=False)
    [variant] = kernel.variants
    try:
        cubins = {sm: compile_cuda(kernel.source, sm, cache_dir) for sm in LISTED_SMS}
    except NvrtcMissing:
        cubins = {}
    return Listing(kernel.source, {f"sm_{sm}": resources_of(variant, cubins[sm], sm) for sm in cubins})
