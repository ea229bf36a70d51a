"""The worker that runs kernels, so that a crash or a hang costs one trial."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from gpu_profiler.measure.device import Device, KernelFault
from gpu_profiler.measure.measure import Job, Outcome, run_job
from hostutil.errors import NO_ROOM, FusemineError
from hostutil.worker import ONE_THREAD, Crash, Worker

_ENVIRONMENT = {
    # An idle BLAS thread would spin beside the timer.
    **ONE_THREAD,
    # glibc then keeps the reference's temporaries: fresh pages cost more than the arithmetic on them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_START_S = 120
_STORED_OUTPUT_LENGTH = 600


class TimingProcess:
    """Gives one outcome for each job submitted, in order. It starts when it is first given work."""

    def __init__(self, device: Device[Any]) -> None:
        self._device = device
        self._worker: Worker | None = None

    def __enter__(self) -> TimingProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def submit(self, jobs: Sequence[Job]) -> None:
        """All earlier jobs have been answered, or dropped by `stop`."""
        if self._worker and not self._worker.is_alive:
            self.stop()
        (self._worker or self._start()).submit(list(jobs))

    @property
    def is_running(self) -> bool:
        return self._worker is not None

    def outcome(self, timeout_s: float) -> Outcome | None:
        """The next job's, or None if it is not ready in time. After a crash, the other jobs are dropped."""
        assert self._worker
        try:
            outcome: Outcome = self._worker.result(timeout_s)
        except TimeoutError:
            return None
        except Crash as crash:
            outcome = _fault_of(crash)
        if isinstance(outcome, KernelFault) and outcome.kind in ("crash", "out_of_memory"):
            self.stop()
        return outcome

    def stop(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.stop()

    def _start(self) -> Worker:
        self._worker = Worker(partial(partial, _outcomes, self._device), _ENVIRONMENT, own_group=True)
        try:
            self._worker.wait_until_ready(_START_S)
        except TimeoutError:
            raise FusemineError(f"the timing process did not start within {_START_S} s") from None
        except Crash as crash:
            raise FusemineError(f"the timing process did not start: {_fault_of(crash).message}") from None
        return self._worker


def _fault_of(crash: Crash) -> KernelFault:
    message = f"{crash.cause}\n{crash.last_output[-_STORED_OUTPUT_LENGTH:]}".strip()
    return KernelFault("out_of_memory" if crash.was_killed else "crash", message)


def _outcomes(device: Device[Any], jobs: Sequence[Job]) -> Iterator[Outcome]:
    """In the worker. A full disk stops the run, and an unforeseen error costs one trial."""
    for job in jobs:
        try:
            yield run_job(job, device)
        except OSError as error:
            if error.errno in NO_ROOM:
                where = error.filename or "the timing process cannot write"
                raise FusemineError(f"{where}: {error.strerror}. Make room, and run it again.") from None
            yield KernelFault("crash", f"{type(error).__name__}: {error}")
        except FusemineError:
            raise
        except Exception as error:
            # Reports show the first line alone.
            yield KernelFault("crash", f"{type(error).__name__}: {error}\n{traceback.format_exc().strip()}")
