"""Runs a step apart from the others, within its time, and each of its cases whatever became of the last."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from fusemine.gpu_check.findings import Finding, failure
from gpu_profiler.backends.cuda.device import CudaDevice
from hostutil.worker import Crash, Worker
from rule_export.language.ast import Rule

CASE_S = 60.0
"""A case that is silent for longer has hung."""

_Subject = TypeVar("_Subject")


@dataclass(frozen=True)
class Setting:
    device: CudaDevice
    models: Sequence[Path]
    folder: Path
    """The workspace that gets the labels and the timed plans."""
    ends_at: float
    """By `time.monotonic`, which all processes share."""
    rules: Sequence[Rule] = ()
    """Whose plans to time, besides the usual ones."""
    begun: frozenset[str] = frozenset()
    """The cases that an earlier process of this step took up."""

    @property
    def left_s(self) -> float:
        return self.ends_at - time.monotonic()


@dataclass(frozen=True)
class Begun:
    case: str


Events = Iterator[Finding | Begun]


@dataclass(frozen=True)
class Step:
    title: str
    run: Callable[[Setting], Events]
    budget_share: float
    """The most that it may take of the time that is left."""


def each_case(
    setting: Setting, cases: Mapping[str, _Subject], run: Callable[[str, _Subject], Iterable[Finding]]
) -> Events:
    """After an error the GPU may answer no more, so if `run` raises, the next case gets a new process."""
    for name, subject in cases.items():
        if name not in setting.begun:
            yield Begun(name)
            yield from run(name, subject)


def findings_of(step: Step, setting: Setting) -> Iterator[Finding]:
    """In a worker of its own, so that a crash or a hang costs one case, or a step that has none."""
    while True:
        case = ""
        with Worker(partial(partial, _run_step), shows_output=True) as worker:
            worker.submit(step, setting)
            try:
                worker.wait_until_ready(setting.left_s)
                while event := worker.result(min(setting.left_s, CASE_S) if case else setting.left_s):
                    if isinstance(event, Begun):
                        case, setting = event.case, replace(setting, begun=setting.begun | {event.case})
                    elif event.subject:
                        yield event
                    else:
                        yield replace(event, subject=case or "the rest")
                        break
                else:
                    return
            except TimeoutError:
                if setting.left_s <= 0:
                    yield failure("the rest", "the step ran out of time")
                    return
                yield failure(case or "the rest", f"it did not finish within {CASE_S:.0f} s")
            except Crash as crash:
                yield failure(case or "the rest", str(crash))
        if not case:
            return


def _run_step(step: Step, setting: Setting) -> Iterator[Finding | Begun | None]:
    """Ends with None, or with a failure that has no subject. Ctrl-C is for the caller, which stops it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield from step.run(setting)
    except Exception as error:
        yield failure("", error)
    else:
        yield None
