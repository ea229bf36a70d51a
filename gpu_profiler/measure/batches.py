"""Runs trials in batches within a budget: generate, compile on all cores, then time in the child."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from gpu_profiler.labels.label import FailureKind
from gpu_profiler.measure.device import Device, KernelFault
from gpu_profiler.measure.flop_estimate import work_of
from gpu_profiler.measure.measure import Job, Outcome, Refusal
from gpu_profiler.measure.periodic import period_of
from gpu_profiler.measure.timer_lock import HOST, timer_lock
from gpu_profiler.measure.timing_process import TimingProcess
from gpu_profiler.measure.trial import Trial, as_run_by
from kernelgen.ir.loop_nest import Unsupported
from opgraph.limits import MAX_SAMPLE_BYTES, memory_bytes
from opgraph.ops.dims import size_of

HANG_S = 60.0
"""A trial that takes longer has hung."""

_COMPILE_S = 300.0
_FIRST_BATCH, _LARGEST_BATCH = 8, 128
_BATCH_SHARE = 0.5
"""Of the time left, what one batch should take: the rest is a margin for a wrong guess."""

Tag = TypeVar("Tag")


@dataclass(frozen=True)
class Caps:
    """A trial beyond these is refused before anything is generated or allocated."""

    host_bytes: int
    work: float
    """As `work_of` counts it."""


LABELLING = Caps(host_bytes=MAX_SAMPLE_BYTES, work=3e9)
"""So that on a CPU a whole run stays under 4 GB, and no label takes over a few seconds."""


class Budget:
    """Seconds of a process's own work. Time spent waiting for another's timer is given back."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._started_at = seconds, time.monotonic()

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def left_s(self) -> float:
        return self._seconds - self.spent_s

    def refund(self, seconds: float) -> None:
        self._started_at += seconds


class BatchRunner(Generic[Tag]):
    """Calls `report` with each trial's tag and outcome. A trial that the budget cuts short has none."""

    def __init__(
        self,
        device: Device[Any],
        budget: Budget,
        report: Callable[[Tag, Outcome], None],
        caps: Caps = LABELLING,
        process: TimingProcess | None = None,
    ) -> None:
        """A `process` that is given is left running."""
        self._device, self._budget, self._report, self._caps = device, budget, report, caps
        self._kernel = lru_cache(maxsize=4096)(device.kernel)
        self._process, self._owns_process = process or TimingProcess(device), process is None
        self._submitted: deque[tuple[Tag, Job]] = deque()
        self._finished = 0

    def run(self, trials: Iterable[tuple[Tag, Trial]]) -> None:
        source = iter(trials)
        try:
            if isinstance(self._device, RemoteDevice):
                self._device.run_remotely(source, self._budget, self._report, self._caps)
            elif self._device.lock_name == HOST:
                self._run_in_turn(source)
            else:
                self._run_overlapped(source)
        finally:
            if self._owns_process:
                self._process.stop()

    def _run_in_turn(self, trials: Iterator[tuple[Tag, Trial]]) -> None:
        """Compiling would disturb a timer on the same CPU, so it too happens under the lock."""
        more = True
        while more and self._budget.left_s > 0:
            with self._turn():
                batch, more = self._prepared(trials)
                self._submit(batch)
                self._collect()

    def _run_overlapped(self, trials: Iterator[tuple[Tag, Trial]]) -> None:
        batch, more = self._prepared(trials)
        while (batch or more) and self._budget.left_s > 0:
            with self._turn():
                self._submit(batch)
                batch, more = self._prepared(trials)
                self._collect()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with timer_lock(self._device.lock_name) as waited_s:
            self._budget.refund(waited_s)
            try:
                yield
            except KeyboardInterrupt:
                while self._submitted and self._process.is_running and (done := self._process.outcome(0)):
                    self._finish(self._submitted.popleft()[0], done)
                raise
            finally:
                if self._submitted:
                    self._process.stop()

    def _prepared(self, trials: Iterator[tuple[Tag, Trial]]) -> tuple[list[tuple[Tag, Job]], bool]:
        """The next batch, compiled, and whether there may be another."""
        size, taken, batch = self._batch_size(), 0, []
        for tag, trial in islice(trials, size):
            if self._budget.left_s <= 0:
                return [], False
            taken += 1
            if isinstance(job := self._job(as_run_by(self._device, trial)), Job):
                batch.append((tag, job))
            else:
                self._finish(tag, job)
        kernels = {kernel.hash: kernel for _, job in batch for kernel in job.kernels.values()}
        kind: FailureKind = "compile_error"
        try:
            errors = self._device.compile(list(kernels.values()), min(self._budget.left_s, _COMPILE_S))
        except TimeoutError:
            if self._budget.left_s <= 0:
                return [], False
            kind = "hang"  # The machine may be to blame, so a rerun tries again.
            errors = dict.fromkeys(kernels, f"its batch was not compiled within {_COMPILE_S:.0f} s")
        ready = []
        for tag, job in batch:
            if messages := [errors[k.hash] for k in job.kernels.values() if k.hash in errors]:
                self._finish(tag, KernelFault(kind, messages[0]))
            else:
                ready.append((tag, job))
        return ready, taken == size

    def _batch_size(self) -> int:
        """Small at first, so that labels come early, and at the end, so that little is compiled in vain."""
        affordable = self._finished * self._budget.left_s * _BATCH_SHARE / self._budget.spent_s
        wanted = (
            3 * self._finished if math.isinf(self._budget.left_s) else min(affordable, 3 * self._finished)
        )
        return int(max(_FIRST_BATCH, min(_LARGEST_BATCH, wanted)))

    def _job(self, trial: Trial) -> Job | Outcome:
        # A GPU takes milliseconds for what would take the reference minutes.
        period = period_of(trial.group) if self._device.lock_name != HOST else None
        verified = replace(trial, group=period.group, free=None) if period else trial
        arena_bytes = trial.layout.nbytes
        for needed, limit in (
            (arena_bytes, self._device.memory_bytes),
            (verified.reference_bytes + verified.layout.nbytes, self._caps.host_bytes),
            # The host still holds a large sample's inputs and outputs, a few times over.
            (arena_bytes, max(self._caps.host_bytes, memory_bytes() // 8)),
        ):
            if needed > limit:
                return Refusal(f"it needs {needed >> 20} MiB, and a sample may take {limit >> 20}", True)
        if (work := size_of(work_of(verified.group), {})) > self._caps.work:
            return Refusal(
                f"it takes {work:.2g} operations, and a sample may take {self._caps.work:.2g}", True
            )
        steps = [s for s in (*trial.fused_steps, *trial.unfused_steps) if not s.is_vendors(self._device)]
        try:
            return Job(trial, {step.shipped.key: self._kernel(step.shipped) for step in steps}, period)
        except Unsupported as error:
            return Refusal(str(error))
        # A fault in the generator costs one sample, as one in a kernel does.
        except Exception as error:
            return KernelFault("compile_error", f"its source could not be generated: {error!r}")

    def _submit(self, batch: Iterable[tuple[Tag, Job]] = ()) -> None:
        self._submitted.extend(batch)
        if self._submitted:
            self._process.submit([job for _, job in self._submitted])

    def _collect(self) -> None:
        while self._submitted:
            if not self._process.is_running:
                if self._budget.left_s <= 0:
                    return
                self._submit()
            outcome = self._process.outcome(min(self._budget.left_s, HANG_S))
            if outcome is None:
                if self._budget.left_s <= 0:
                    return
                self._process.stop()
                outcome = KernelFault("hang", f"it did not finish within {HANG_S:.0f} s")
            self._finish(self._submitted.popleft()[0], outcome)

    def _finish(self, tag: Tag, outcome: Outcome) -> None:
        self._finished += 1
        self._report(tag, outcome)


@runtime_checkable
class RemoteDevice(Protocol):
    """A `Device` on other machines. They compile and time, and nothing that runs here describes it."""

    def run_remotely(
        self,
        trials: Iterable[tuple[Tag, Trial]],
        budget: Budget,
        report: Callable[[Tag, Outcome], None],
        caps: Caps,
    ) -> None:
        """As `BatchRunner.run`, but outcomes may come in any order."""
