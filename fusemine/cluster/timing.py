"""The workers' devices of one model, as one device. Each compiles and times a batch at a time."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic

from fusemine.cluster import worker_tasks
from fusemine.cluster.scheduler import Task, Worker, WorkerFault, WorkerLost, pause
from fusemine.cluster.worker_tasks import Offer
from fusemine.cluster.workers import JOIN_S, WorkerPool
from fusemine.terminal.console import count
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.measure.batches import Budget, Caps, Tag
from gpu_profiler.measure.device import Arena, Device
from gpu_profiler.measure.measure import Outcome
from gpu_profiler.measure.trial import Trial
from hostutil.errors import FusemineError
from opgraph.fusion.group import Group
from opgraph.targets import DEFAULT_TARGET, TARGETS

_BATCH_S = 3.0
"""What a batch should take, and so what a lost worker or a killed run costs on each device."""
_FIRST_BATCH, _LARGEST_BATCH = 4, 64
_LATE_S = 10.0
"""How long after the budget a batch's outcomes are still waited for."""

Hardware = tuple[str, str]
"""A host, and the name of a device's lock there. Several workers may share one."""


class ClusterDevice:
    """A `RemoteDevice`. Kernels are generated here only to tell whether a label is stale."""

    lock_name = "cluster"

    def __init__(self, worker_pool: WorkerPool, model: Device[Any]) -> None:
        self.worker_pool, self._model = worker_pool, model
        self.info, self.versions, self.memory_bytes = model.info, model.versions, model.memory_bytes
        self.timed: Counter[str] = Counter()
        """How many trials each worker has answered, by its address."""
        self._told: set[Worker] = set()

    def has_vendor_op(self, group: Group) -> bool:
        return self._model.has_vendor_op(group)

    def kernel(self, group: Group) -> Any:
        return self._model.kernel(group)

    def compile(self, kernels: Sequence[Any], timeout_s: float) -> Mapping[str, str]:
        raise FusemineError(f"{self.info} is on a cluster, whose workers compile what they time")

    def arena(self, nbytes: int) -> Arena[Any]:
        raise FusemineError(f"{self.info} is on a cluster, and its memory cannot be reached from here")

    def run_remotely(
        self,
        trials: Iterable[tuple[Tag, Trial]],
        budget: Budget,
        report: Callable[[Tag, Outcome], None],
        caps: Caps,
    ) -> None:
        _Dispatch(self, iter(trials), budget, report, caps).run()

    def hardware(self) -> dict[Hardware, dict[Worker, Offer]]:
        """The workers that have this device now. Of any other it says, once, why it times nothing."""
        found: defaultdict[Hardware, dict[Worker, Offer]] = defaultdict(dict)
        for worker, offer in self.worker_pool.offers().items():
            if not (reason := self._unlike(offer)):
                found[offer.host, offer.devices[self.info.target].lock_name][worker] = offer
            elif worker not in self._told:
                self._told.add(worker)
                self.worker_pool.tell(f"The worker {worker.address} times nothing: {reason}.")
        return found

    def _unlike(self, offer: Offer) -> str:
        if not (device := offer.devices.get(self.info.target)):
            return offer.refusals[self.info.target].rstrip(".")
        if device.info != self.info:
            return f"it has {device.info}, fingerprint {device.info.fingerprint}, and devices are never mixed"
        return "; ".join(
            f"its {tool} is {device.versions[tool]}, and the others' is {version}"
            for tool, version in self.versions.items()
            if device.versions[tool] != version
        )


def pick_device(worker_pool: WorkerPool, target: str, labelled: Mapping[DeviceInfo, int]) -> ClusterDevice:
    """The one that has the most labels already, so that a rerun goes on, or else the commonest."""
    offers = worker_pool.offers()
    if target == "auto":
        offered = {name for offer in offers.values() for name in offer.devices} - {DEFAULT_TARGET}
        target = next((name for name in TARGETS if name in offered), DEFAULT_TARGET)
        worker_pool.tell(f"Target auto picked {target}: {'a' if offered else 'no'} worker offers a GPU.")
    pieces: defaultdict[Any, dict[Hardware, Device[Any]]] = defaultdict(dict)
    for offer in offers.values():
        if device := offer.devices.get(target):
            pieces[device.info, *sorted(device.versions.items())][offer.host, device.lock_name] = device
    if not pieces:
        reasons = "".join(f"\n  {w.address}: {offer.refusals[target]}" for w, offer in offers.items())
        raise FusemineError(
            f"--scheduler {worker_pool.scheduler.address}: no worker can time on {target}{reasons}"
        )
    kind = max(pieces, key=lambda k: (labelled.get(k[0], 0), len(pieces[k]), k[0].fingerprint, k[1:]))
    picked = ClusterDevice(worker_pool, next(iter(pieces[kind].values())))
    hardware = picked.hardware()
    workers = count(sum(map(len, hardware.values())), "worker")
    worker_pool.tell(
        f"Timing on {count(len(hardware), 'device')}, through {workers} of {worker_pool.scheduler.address}."
    )
    return picked


@dataclass(frozen=True)
class _Batch(Generic[Tag]):
    trials: list[tuple[Tag, Trial]]
    task: Task[dict[int, Outcome]]
    started_at: float


class _Dispatch(Generic[Tag]):
    def __init__(
        self,
        device: ClusterDevice,
        source: Iterator[tuple[Tag, Trial]],
        budget: Budget,
        report: Callable[[Tag, Outcome], None],
        caps: Caps,
    ) -> None:
        self._device, self._worker_pool, self._source = device, device.worker_pool, source
        self._budget, self._report, self._caps = budget, report, caps
        self._waiting: deque[tuple[Tag, Trial]] = deque()
        self._running: dict[Hardware, _Batch[Tag]] = {}
        self._size = _FIRST_BATCH

    def run(self) -> None:
        busy_at = time.monotonic()
        try:
            while self._budget.left_s > -_LATE_S:
                for hardware in [each for each, batch in self._running.items() if batch.task.is_over]:
                    self._collect(self._running.pop(hardware))
                for hardware, offers in self._device.hardware().items():
                    if hardware not in self._running and self._has_work(self._size):
                        self._send(hardware, offers)
                if self._running:
                    busy_at = time.monotonic()
                elif not self._has_work(1):
                    return
                elif time.monotonic() - busy_at > 2 * JOIN_S:
                    raise self._worker_pool.shortage(f"no worker with {self._device.info} is left")
                pause()
        finally:
            for batch in self._running.values():
                batch.task.drop()

    def _has_work(self, size: int) -> bool:
        """Draws up to `size` trials. Drawing them takes time too."""
        if self._budget.left_s > 0:
            self._waiting.extend(islice(self._source, max(0, size - len(self._waiting))))
        return bool(self._waiting) and self._budget.left_s > 0

    def _send(self, hardware: Hardware, offers: Mapping[Worker, Offer]) -> None:
        """Workers that share a device take turns."""
        worker = min(offers, key=lambda worker: self._device.timed[worker.address])
        batch = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
        task = self._worker_pool.scheduler.start(
            worker,
            worker_tasks.time_batch,
            offers[worker].devices[self._device.info.target],
            [trial for _, trial in batch],
            self._budget.left_s,
            self._caps,
            devices=offers[worker].amount,
        )
        self._running[hardware] = _Batch(batch, task, time.monotonic())

    def _collect(self, batch: _Batch[Tag]) -> None:
        worker, outcomes = batch.task.worker, {}
        try:
            outcomes = batch.task.result()
        except WorkerLost:
            again = count(len(batch.trials), "sample")
            self._worker_pool.tell(
                f"The worker {worker.address} was lost; another takes the {again} that it held."
            )
        except WorkerFault as fault:
            self._worker_pool.leave_out(worker, str(fault))
        self._waiting.extendleft(reversed([t for at, t in enumerate(batch.trials) if at not in outcomes]))
        if outcomes:
            fitting = len(outcomes) * _BATCH_S / (time.monotonic() - batch.started_at)
            self._size = int(max(_FIRST_BATCH, min(fitting, 2 * self._size, _LARGEST_BATCH)))
            self._device.timed[worker.address] += len(outcomes)
        for at, outcome in outcomes.items():
            self._report(batch.trials[at][0], outcome)
