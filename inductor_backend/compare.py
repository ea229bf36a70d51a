"""Times a whole program under `torch.compile` with several sets of options, in alternating rounds."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_profiler.measure.timer_lock import HOST, timer_lock
from hostutil.errors import FusemineError
from hostutil.worker import Crash, Worker
from inductor_backend.workload import Built, Options, Workload
from opgraph.ops.tensors import Array
from ort_backend.bench.paired_timing import Timing, summary
from rule_export.exporters.module.load import module_of
from rule_export.exporters.registry import EXPORTERS
from rule_export.language.ast import Rule

DEFAULT = "default"

_LOADS, _LEAST_ROUNDS = 4, 2
_AS_CLOSE, _FEW_ROUNDINGS, _ROUNDING = 3, 8, 1e-5
"""An error is rounding up to so many times the default's, so many of the type's last digit, or so much."""
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""glibc then keeps freed buffers. Otherwise page faults come and go with the order of allocations."""


@dataclass(frozen=True)
class Comparison:
    built: Mapping[str, Built]
    """By side. The first is `DEFAULT`."""
    rounds: Sequence[Array]
    """For each load, milliseconds as rounds by sides by whole model and generated kernels."""

    def timing(self, side: str, over: str = DEFAULT, in_kernels: bool = False) -> Timing:
        columns = [list(self.built).index(name) for name in (over, side)]
        # A model may have no generated kernel at all.
        return summary([np.log(load[:, columns, int(in_kernels)].clip(1e-9)) for load in self.rounds])

    def is_right(self, side: str) -> bool:
        """Whether each output is as close to eager's as the default's is."""
        default = self.built[DEFAULT]
        least = max(_FEW_ROUNDINGS * default.epsilon, _ROUNDING)
        pairs = zip(self.built[side].errors, default.errors, strict=True)
        return all(own <= max(_AS_CLOSE * theirs, least) for own, theirs in pairs)


def ruled(rules: Sequence[Rule], starter: Sequence[Rule] = ()) -> Options:
    """Those of the module that `export` writes."""
    return partial(_options_in, EXPORTERS["inductor"](rules, starter).text)


def hand_written() -> dict[str, Any]:
    from inductor_backend.hand_written import options

    return options()


def compare(
    workload: Workload, sides: Mapping[str, Options], seconds: float, apart: bool = False, lock: str = HOST
) -> Comparison:
    """Against the default. Sides that are `apart` each get a process. Raises `FusemineError`."""
    sides = {DEFAULT: dict, **sides}
    try:
        with ExitStack() as stack:
            with timer_lock(HOST, shared=True):
                started = [stack.enter_context(_worker(workload)) for _ in (sides if apart else [DEFAULT])]
                workers = {name: started[at % len(started)] for at, name in enumerate(sides)}
                built = {name: workers[name].call("build", name, options) for name, options in sides.items()}
            with timer_lock(lock):
                return Comparison(built, [_rounds(workers, seconds / _LOADS) for _ in range(_LOADS)])
    except Crash as crash:
        raise FusemineError(f"{workload.path}: {crash}") from None


def default_ms(workload: Workload) -> float:
    """The caller holds the timer's lock."""
    with _worker(workload) as worker:
        worker.call("build", DEFAULT, dict)
        return float(np.median(_rounds({DEFAULT: worker}, 1)[:, 0, 0]))


def _rounds(workers: Mapping[str, Worker], seconds: float) -> Array:
    """Each round starts with the next side, so that none always follows the same other."""
    for worker in set(workers.values()):
        worker.call("reload")
    names, rounds = list(workers), list[list[tuple[float, float]]]()
    deadline = time.perf_counter() + seconds
    while len(rounds) <= _LEAST_ROUNDS or time.perf_counter() < deadline:
        first, step = len(rounds) // 2 % len(names), (-1) ** len(rounds)
        times_ms = {
            name: workers[name].call("turn", name) for name in (names[first:] + names[:first])[::step]
        }
        rounds.append([times_ms[name] for name in names])
    return np.array(rounds[1:])


def _worker(workload: Workload) -> Worker:
    environment = {**_ENVIRONMENT, "OMP_NUM_THREADS": str(workload.threads)}
    return Worker(partial(_compiled_model, workload), environment, own_group=True)


def _compiled_model(workload: Workload) -> Any:
    from inductor_backend.compiled_model import CompiledModel

    return CompiledModel(workload)


def _options_in(text: str) -> dict[str, Any]:
    return dict(module_of(text).options())
