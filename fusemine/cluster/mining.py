"""Mines each model on an idle worker. The miner does on this machine what fails there."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from discovery.mining.mine_file import MiningJob, run_mining_job
from fusemine.cluster import worker_tasks
from fusemine.cluster.scheduler import Worker, WorkerFault, WorkerLost, pause
from fusemine.cluster.workers import WorkerPool
from fusemine.terminal.console import count
from hostutil.errors import FusemineError

_MODEL_S = 600.0
_SHOWN_REASONS = 3


@contextmanager
def spread(worker_pool: WorkerPool | None) -> Iterator[dict[str, Any]]:
    """The arguments that make `discovery.mining.mine.mine` use the workers, if there is a cluster."""
    if worker_pool is None:
        yield {}
        return
    miners = _Miners(worker_pool)
    try:
        yield {"remote": miners.mine, "jobs": max(1, len(worker_pool.offers()))}
    finally:
        miners.stopped = True
    if mined := miners.mined:
        worker_pool.tell(f"{count(len(mined), 'worker')} mined {count(mined.total(), 'graph')}.")
    for reason, graphs in miners.given_back.most_common(_SHOWN_REASONS):
        worker_pool.tell(f"{count(graphs, 'graph')} had to be mined on this machine: {reason}")


class _Miners:
    """Mining holds the interpreter's lock, so a worker gets one model at a time."""

    def __init__(self, worker_pool: WorkerPool) -> None:
        self._worker_pool, self._lock = worker_pool, threading.Lock()
        self._busy: set[Worker] = set()
        self.stopped = False
        self.mined: Counter[Worker] = Counter()
        self.given_back: Counter[str] = Counter()

    def mine(self, job: MiningJob) -> bytes:
        try:
            with self._idle_worker() as worker:
                return self._mine_on(worker, job)
        except (FusemineError, WorkerFault, WorkerLost) as error:
            # Of a bad model the miner tells, by its real name.
            if f"model{job.suffix}" not in str(error):
                with self._lock:
                    self.given_back[str(error) or "a worker was lost"] += 1
            raise

    def _mine_on(self, worker: Worker, job: MiningJob) -> bytes:
        task = self._worker_pool.scheduler.start(worker, worker_tasks.mine, run_mining_job, job)
        deadline = time.monotonic() + _MODEL_S
        while not (task.is_over or self.stopped):
            if time.monotonic() > deadline:
                self._worker_pool.leave_out(worker, f"it did not mine a model within {_MODEL_S:g} s")
                break
            pause()
        mined: bytes = task.result()
        self.mined[worker] += 1
        return mined

    @contextmanager
    def _idle_worker(self) -> Iterator[Worker]:
        worker = None
        while worker is None:
            if self.stopped or not (offers := self._worker_pool.offers()):
                raise FusemineError("no worker was left")
            with self._lock, suppress(ValueError):
                worker = min(offers.keys() - self._busy, key=self.mined.__getitem__)
                self._busy.add(worker)
                break
            pause()
        try:
            yield worker
        finally:
            self._busy.discard(worker)
