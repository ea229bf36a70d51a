"""The target `cpu`: our C kernels, inside ONNX Runtime and against its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_profiler.backends.backend import Backend
from gpu_profiler.backends.cpu.compiler import find_compiler
from gpu_profiler.backends.cpu.device import CpuDevice, open_cpu
from hostutil.errors import FusemineError
from kernelgen.cpu.kernel import c_kernel, c_source
from kernelgen.lower.group import can_lower
from opgraph.fusion.group import Group

_AVX2_LANES = 8


class CpuBackend(Backend):
    source_suffix = "c"
    follows_runtime = True

    def require_tools(self) -> None:
        find_compiler()

    def can_build(self, group: Group) -> bool:
        return has_kernel(group) and super().can_build(group)

    def open(self, threads: int, index: int, cache_dir: Path) -> CpuDevice:
        return open_cpu(threads, cache_dir)

    def source(self, group: Group, device_name: str = "") -> str:
        bits = re.search(r"(128|256|512)-bit vectors", device_name)
        return _source(group, int(bits[1]) // 32 if bits else _AVX2_LANES)

    def listing(self, group: Group, cache_dir: Path, note: Callable[[str], None]) -> dict[str, Any]:
        try:
            lanes = find_compiler().lanes
        except FusemineError:
            note("No C compiler can say how wide this CPU's vectors are, so the kernel is for AVX2.")
            lanes = _AVX2_LANES
        return {"source": _source(group, lanes)}


def has_kernel(group: Group) -> bool:
    """Perhaps a slow one. It must be checked too, and Python gets no bfloat16 values from ONNX Runtime."""
    edge = (group.types[value] for value in (*group.inputs, *group.outputs))
    return all(tensor.dtype != "bf16" for tensor in edge) and can_lower(group)


def _source(group: Group, lanes: int) -> str:
    return c_source([c_kernel(group, lanes)], lanes)


BACKEND = CpuBackend()
