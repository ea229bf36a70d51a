"""Runs a step apart from the others, within its time."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fusemine.gpu_check.findings import Finding, failure
from gpu_profiler.backends.cuda.device import CudaDevice
from hostutil.worker import Crash, Worker


@dataclass(frozen=True)
class Setting:
    device: CudaDevice
    models: Sequence[Path]
    store_path: Path
    ends_at: float
    """By `time.monotonic`, which all processes share."""

    @property
    def left_s(self) -> float:
        return self.ends_at - time.monotonic()


@dataclass(frozen=True)
class Step:
    title: str
    run: Callable[[Setting], Iterator[Finding]]
    budget_share: float
    """The most that it may take. What it leaves goes to the last step."""


def findings_of(step: Step, setting: Setting) -> Iterator[Finding]:
    """In a worker of its own, so that a crash or a hang costs one step."""
    with Worker(partial(partial, _run_step), shows_output=True) as worker:
        worker.submit(step, setting)
        try:
            worker.wait_until_ready(setting.left_s)
            while finding := worker.result(setting.left_s):
                yield finding
        except TimeoutError:
            yield failure("the rest", "the step ran out of time")
        except Crash as crash:
            yield failure("the rest", str(crash))


def _run_step(step: Step, setting: Setting) -> Iterator[Finding | None]:
    """None comes last. Ctrl-C is for the caller, which stops the worker."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield from step.run(setting)
    except Exception as error:
        yield failure("the rest", error)
    yield None
