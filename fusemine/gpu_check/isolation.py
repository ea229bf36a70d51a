"""Runs a step apart from the others, within its time."""

from __future__ import annotations

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from fusemine.gpu_check.findings import Finding, failure
from gpu_profiler.backends.cuda.device import CudaDevice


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
    """In a process of its own, so that a crash or a hang costs one step. A forked one could not use CUDA."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_run_step, args=(step, setting, theirs))
    with theirs:
        child.start()
    try:
        while ours.poll(max(0.0, setting.left_s)):
            if (finding := ours.recv()) is None:
                return
            yield finding
        yield failure("the rest", "the step ran out of time")
    except EOFError:
        child.join()
        yield failure("the rest", f"the step's process ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        ours.close()


def _run_step(step: Step, setting: Setting, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for finding in step.run(setting):
            parent.send(finding)
    except Exception as error:
        parent.send(failure("the rest", error))
    parent.send(None)
