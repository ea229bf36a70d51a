"""What a compiled kernel takes from a GPU, and what each architecture has to give."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

_WARP_WIDTH = 32
_MAX_BLOCK_THREADS = 1024
_MAX_STATIC_SHARED_BYTES = 48 << 10
_MAX_THREAD_REGISTERS = 255
_REGISTERS = 64 << 10
_REGISTER_FILES = 4
_REGISTER_GRAIN = 8
_SHARED_GRAIN_BYTES = 128


@dataclass(frozen=True)
class Architecture:
    """The limits of one multiprocessor."""

    threads: int
    blocks: int
    shared_kib: int
    reserved_shared_bytes: int = 1024
    """For each block."""


ARCHITECTURES = {
    70: Architecture(2048, 32, 96, reserved_shared_bytes=0),
    75: Architecture(1024, 16, 64, reserved_shared_bytes=0),
    80: Architecture(2048, 32, 164),
    86: Architecture(1536, 16, 100),
    87: Architecture(1536, 16, 164),
    89: Architecture(1536, 24, 100),
    90: Architecture(2048, 32, 228),
    100: Architecture(2048, 32, 228),
    110: Architecture(1536, 24, 228),
    120: Architecture(1536, 24, 100),
}
"""By compute capability. One that is not listed has the limits of the nearest one before it."""


@dataclass(frozen=True)
class Resources:
    registers: int
    """For each thread."""
    spill_bytes: int
    shared_bytes: int
    threads: int
    """In each block."""
    occupancy: float
    """The share of a multiprocessor's threads that can be resident: 0 if one block is over its limits."""

    def __str__(self) -> str:
        return (
            f"{self.threads} threads, {self.registers} registers, {self.spill_bytes} bytes spilled, "
            f"{self.shared_bytes} bytes of shared memory, {self.occupancy:.0%} occupancy"
        )


def read_resources(ptxas_log: str, function: str, threads: int, sm: int) -> Resources:
    report = re.search(
        rf"Function properties for {function}\n.*?(?P<spilled>\d+) bytes spill stores"
        r".*?Used (?P<registers>\d+) registers(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
        ptxas_log,
        re.DOTALL,
    )
    if not report:
        raise ValueError(f"the compiler's log does not describe {function}: {ptxas_log!r}")
    registers, spilled, shared = (int(report[name] or 0) for name in ("registers", "spilled", "shared"))
    return Resources(registers, spilled, shared, threads, occupancy(registers, shared, threads, sm))


def worst_of(functions: Sequence[Resources]) -> Resources:
    """For a kernel that takes several launches."""
    return Resources(
        max(function.registers for function in functions),
        max(function.spill_bytes for function in functions),
        max(function.shared_bytes for function in functions),
        max(function.threads for function in functions),
        min(function.occupancy for function in functions),
    )


def occupancy(registers: int, shared_bytes: int, threads: int, sm: int) -> float:
    if (
        threads > _MAX_BLOCK_THREADS
        or registers > _MAX_THREAD_REGISTERS
        or shared_bytes > _MAX_STATIC_SHARED_BYTES
    ):
        return 0.0
    limits = ARCHITECTURES[max((known for known in ARCHITECTURES if known <= sm), default=min(ARCHITECTURES))]
    block_threads = _rounded_up(threads, _WARP_WIDTH)
    warp_registers = _rounded_up(registers, _REGISTER_GRAIN) * _WARP_WIDTH
    warps = _REGISTERS // _REGISTER_FILES // warp_registers * _REGISTER_FILES
    block_shared_bytes = _rounded_up(shared_bytes + limits.reserved_shared_bytes, _SHARED_GRAIN_BYTES)
    blocks = min(
        limits.blocks,
        min(limits.threads, warps * _WARP_WIDTH) // block_threads,
        (limits.shared_kib << 10) // block_shared_bytes,
    )
    return blocks * block_threads / limits.threads


def _rounded_up(amount: int, grain: int) -> int:
    return max(1, -(-amount // grain)) * grain
