"""The registry of targets. Rules and plans need only a target's row; its backend builds and measures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """What one kernel may hold."""

    max_ops: int = 64
    max_buffers: int = 128
    """Inputs and outputs together. Both limits hold for each part that no edge joins to the others."""
    max_total_ops: int = 2048
    max_total_buffers: int = 1024
    """For all parts together."""


@dataclass(frozen=True)
class Target:
    module: str
    """Defines `BACKEND`. It is imported at its first use, so that reading a rule loads no compiler."""
    limits: Limits = Limits()
    compiler: str = ""
    """The name of the compiler whose kernels it times, unless they are ours. That one plans by itself, and
    fuses unless it is told not to. So its rules are vetoes, and its backend is a `CompilerBackend`."""
    unknown_features: tuple[str, ...] = ()
    """Those that its exported module could not compute as a label has them, and so no guard may use."""


_BY_ORDER = ("live_values", "register_pressure")
"""They follow the order of a kernel's ops, which a label sorts by a hash."""

TARGETS = {
    "cpu": Target("gpu_profiler.backends.cpu.backend"),
    # Each buffer is a kernel parameter, and those hold 4 KB in all.
    "cuda": Target("gpu_profiler.backends.cuda.backend", Limits(max_total_buffers=480)),
    "inductor_cpu": Target("inductor_backend.cpu", compiler="Inductor", unknown_features=_BY_ORDER),
    "inductor_cuda": Target("inductor_backend.cuda", compiler="Inductor", unknown_features=_BY_ORDER),
}
DEFAULT_TARGET = "cpu"
"""It works anywhere, and `apply` builds for it."""
AUTO = "auto"
