"""Opens the device of a target."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gpu_profiler.measure.device import Device
from hostutil.errors import FusemineError

TARGETS = ("auto", "cpu", "cuda")


def open_device(target: str, threads: int, index: int, cache_dir: Path) -> Device[Any]:
    """`auto` is CUDA if a driver answers. `threads` is for the CPU, and `index` picks the GPU."""
    if target not in TARGETS:
        raise FusemineError(f"unknown target '{target}': use one of {', '.join(TARGETS)}")
    if target != "cpu":
        from gpu_profiler.backends.cuda import device

        if target == "cuda" or device.driver_answers():
            return device.open_cuda(index, cache_dir)
    from gpu_profiler.backends.cpu.device import open_cpu

    return open_cpu(threads, cache_dir)
