"""The workers that a run can use. Each is checked once, whenever it joins."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusemine.cluster import worker_tasks
from fusemine.cluster.scheduler import Scheduler, Task, Worker, WorkerFault, WorkerLost, connect, pause
from fusemine.cluster.worker_tasks import Offer, Wanted
from hostutil.errors import FusemineError

JOIN_S = 15.0
"""How long to wait for a worker, when there is none."""
_INTRODUCE_S = 60.0
"""A worker whose threads are all busy answers only when one is free."""
_STRAGGLER_S = 10.0
"""Once one has answered. A later answer still counts, but has no say in which device is picked."""


class WorkerPool:
    """Threads may share it."""

    def __init__(self, scheduler: Scheduler, wanted: Wanted, tell: Callable[[str], None]) -> None:
        self.scheduler, self.tell, self._wanted = scheduler, tell, wanted
        self._lock = threading.RLock()
        self._asked: dict[Worker, Task[Offer]] = {}
        self._offers: dict[Worker, Offer] = {}
        self._left_out: dict[Worker, str] = {}

    def offers(self) -> dict[Worker, Offer]:
        """Of the workers that are there now. Raises `FusemineError` once the scheduler is lost."""
        with self._lock:
            present = self.scheduler.workers()
            for worker in present:
                if not any(worker in known for known in (self._asked, self._offers, self._left_out)):
                    code = worker_tasks.code_hash()
                    self._asked[worker] = self.scheduler.start(
                        worker, worker_tasks.introduce, code, self._wanted
                    )
            for worker in [worker for worker, task in self._asked.items() if task.is_over]:
                self._take_answer(worker)
            return {worker: self._offers[worker] for worker in present if worker in self._offers}

    def leave_out(self, worker: Worker, reason: str) -> None:
        with self._lock:
            self._offers.pop(worker, None)
            self._left_out[worker] = reason
        self.tell(f"The worker {worker.address} is left out: {reason}")

    def shortage(self, what: str) -> FusemineError:
        address = self.scheduler.address
        with self._lock:
            reasons = self._left_out | dict.fromkeys(self._asked, "it is busy with other work")
        lines = [f"\n  {worker.address}: {reason}" for worker, reason in reasons.items()]
        return FusemineError(
            f"--scheduler {address}: {what}. Start one with `dask worker {address} --nthreads 1`, "
            f"where this fusemine is installed.{''.join(lines)}"
        )

    def gather(self) -> None:
        """Waits until the workers that are there have answered. Raises if none is of use."""
        started_at, first_at = time.monotonic(), None
        if not self.scheduler.workers():
            self.tell(f"The scheduler has no worker yet; waiting up to {JOIN_S:g} s.")
        while True:
            offers, now = self.offers(), time.monotonic()
            if offers:
                first_at = first_at or now
                if not self._asked or now - first_at > _STRAGGLER_S:
                    return
            elif now - started_at > (_INTRODUCE_S if self._asked else 0 if self._left_out else JOIN_S):
                raise self.shortage("there is no worker that can be used")
            pause()

    def _take_answer(self, worker: Worker) -> None:
        try:
            self._offers[worker] = self._asked.pop(worker).result()
        except WorkerLost:
            pass
        except WorkerFault as fault:
            reason = str(fault)
            if reason.startswith(("ModuleNotFoundError", "ImportError", "AttributeError", "TypeError")):
                reason = f"fusemine is not installed there, or is another version ({reason})"
            self.leave_out(worker, reason)


@contextmanager
def join(address: str | None, wanted: Wanted, tell: Callable[[str], None]) -> Iterator[WorkerPool | None]:
    """Without an address there is no cluster."""
    if address is None:
        yield None
        return
    with connect(address) as scheduler:
        worker_pool = WorkerPool(scheduler, wanted, tell)
        worker_pool.gather()
        yield worker_pool
