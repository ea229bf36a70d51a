"""Finds a target's backend by its name."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from gpu_profiler.backends.backend import Backend, CompilerBackend
from gpu_profiler.measure.device import Device
from hostutil.errors import FusemineError
from opgraph.targets import AUTO, DEFAULT_TARGET, TARGETS


def targets_for(target: str) -> tuple[str, ...]:
    """Those that `target` may stand for."""
    if target not in (AUTO, *TARGETS):
        raise FusemineError(f"unknown target {target!r}; use one of {', '.join((AUTO, *TARGETS))}")
    return tuple(name for name in TARGETS if name == target or (target == AUTO and _may_be_picked(name)))


def backend_of(target: str) -> Backend:
    backend: Backend = import_module(TARGETS[target].module).BACKEND
    return backend


def compiler_backend(target: str) -> CompilerBackend | None:
    """None if the target's kernels are ours."""
    backend = backend_of(target) if TARGETS[target].compiler else None
    return backend if isinstance(backend, CompilerBackend) else None


def pick_target(target: str, tell: Callable[[str], None] = lambda _: None) -> str:
    """Settles `auto` on the first target whose sign is here, or else on the default, and says which."""
    choices = targets_for(target)
    if target != AUTO:
        return target
    signs = {name: backend_of(name).sign for name in choices if name != DEFAULT_TARGET}
    picked = next((name for name in signs if backend_of(name).is_detected()), DEFAULT_TARGET)
    why = f"a {signs[picked]}" if picked in signs else f"no {' or '.join(signs.values())}"
    tell(f"Target auto picked {picked}: {why} was found.")
    return picked


def open_device(target: str, threads: int, index: int, cache_dir: Path) -> Device[Any]:
    """`threads` is for a CPU, and `index` picks one of several devices."""
    return backend_of(pick_target(target)).open(threads, index, cache_dir)


def _may_be_picked(target: str) -> bool:
    return target == DEFAULT_TARGET or bool(backend_of(target).sign)
