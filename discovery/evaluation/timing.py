"""Times whole plans, verified, each in alternating rounds with its region op by op.

A plan's time is its ratio to that side. So plans that were timed hours apart can still be compared.
"""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from discovery.evaluation.plans import Plan, PlanSpace
from discovery.evaluation.store import PlanStore, Timed
from gpu_profiler.batches import LABELLING, BatchRunner, Budget, Caps
from gpu_profiler.device import Device, KernelFault
from gpu_profiler.labels import VENDOR_KERNEL, DeviceInfo, Timing
from gpu_profiler.measurement import Measurement, Outcome
from gpu_profiler.staleness import generator_hash, versions_of
from gpu_profiler.trial import Trial
from kernelgen.nest import Unsupported
from opgraph.group import Group, digest

FIRST, FRESH = 0, 1

_CAPS = Caps(LABELLING.host_bytes, 4 * LABELLING.work)
"""A region may hold several matmuls that are each as large as a label's."""
_MEDIAN_ERROR = 1.86
"""The standard error of a median of normal draws, in median absolute deviations of one."""
_REPEAT_DOUBT = 0.015
"""What a repeat on other pages and at another time adds, which no round shows."""


def ratio_of(timing: Timing) -> float:
    """The plan's time over the region's op by op. Taken round by round, it cancels the machine's drift."""
    return math.exp(statistics.median(_log_ratios(timing)))


def doubt_of(timing: Timing) -> float:
    """The standard deviation of that ratio's logarithm, from the spread of the rounds."""
    logs, middle = _log_ratios(timing), math.log(ratio_of(timing))
    spread = statistics.median(abs(log - middle) for log in logs)
    return math.hypot(_MEDIAN_ERROR * spread / math.sqrt(len(logs)), _REPEAT_DOUBT)


def _log_ratios(timing: Timing) -> list[float]:
    return [math.log(a / b) for a, b in zip(timing.fused_rounds_us, timing.unfused_rounds_us, strict=True)]


@dataclass(eq=False)
class Record:
    """What is known of the plans of one region, in whichever models it occurs."""

    space: PlanSpace
    timings: dict[tuple[Plan, int], Timing] = field(default_factory=dict)
    """By plan and attempt."""
    failures: dict[Plan, str] = field(default_factory=dict)

    @property
    def unfused_us(self) -> float:
        return statistics.median(timing.unfused_us for timing in self.timings.values())

    def has(self, plan: Plan, attempt: int = FIRST) -> bool:
        """The plan without fusion is the other side of every timing."""
        return plan == self.space.unfused or (plan, attempt) in self.timings

    def lacks(self, plan: Plan, attempt: int = FIRST) -> bool:
        """The plan without fusion is timed against itself only if nothing else gives the region's time."""
        return not (self.timings and self.has(plan, attempt)) and plan not in self.failures

    def ratios(self) -> dict[Plan, float]:
        """Each plan's first time, over the region's op by op."""
        first = {plan: ratio_of(t) for (plan, attempt), t in self.timings.items() if attempt == FIRST}
        return {**first, self.space.unfused: 1.0}

    def latest(self, plan: Plan) -> Timing | None:
        if plan == self.space.unfused:
            return None
        return self.timings.get((plan, FRESH)) or self.timings.get((plan, FIRST))

    def leader(self) -> Plan:
        """The plan whose first time was least, unless it has failed since."""
        ratios = self.ratios()
        sound = (plan for plan in ratios if plan == self.space.unfused or plan not in self.failures)
        return min(sound, key=ratios.__getitem__)

    def best(self) -> Plan:
        """Of those that have been timed afresh, the one whose first time was least."""
        ratios = self.ratios()
        return min((plan for plan in ratios if self.has(plan, FRESH)), key=ratios.__getitem__)


Request = tuple[Record, Plan, int]
"""With the attempt."""


class PlanTimer:
    """Without a device it times nothing, and takes what is stored as it is."""

    def __init__(self, store: PlanStore, info: DeviceInfo, device: Device[Any] | None) -> None:
        self.info, self.device, self._store = info, device, store
        self.measured = 0
        self._versions = json.dumps(dict(versions_of(device)), sort_keys=True) if device else ""
        self._records: dict[Group, Record] = {}
        self.space = cache(partial(PlanSpace, target=info.target))

    def record(self, group: Group) -> Record:
        if group not in self._records:
            record = self._records[group] = Record(self.space(group))
            for timed in self._store.timings(self.info, group.key):
                if self._is_fresh(record.space, timed):
                    record.timings[timed.plan, timed.attempt] = timed.timing
        return self._records[group]

    def run(self, requests: Iterable[Request], budget_s: float, tick: Callable[[], None]) -> float:
        """Times those that are lacking, taking them a batch ahead. Gives the seconds spent."""
        if self.device is None or budget_s <= 0:
            return 0.0
        budget = Budget(budget_s)

        def trials() -> Iterator[tuple[Request, Trial]]:
            asked = set()
            for request in requests:
                record, plan, attempt = request
                if budget.left_s <= 0:
                    return
                if request not in asked and record.lacks(plan, attempt):
                    asked.add(request)
                    yield request, record.space.trial(plan)

        def keep(request: Request, outcome: Outcome) -> None:
            self._keep(request, outcome)
            tick()

        BatchRunner(self.device, budget, keep, _CAPS).run(trials())
        return budget.spent_s

    def _keep(self, request: Request, outcome: Outcome) -> None:
        record, plan, attempt = request
        if not isinstance(outcome, Measurement):
            reason = str(outcome) if isinstance(outcome, KernelFault) else outcome.reason
            record.failures[plan] = reason.partition("\n")[0]
            return
        kernels = digest([kernel.hash for kernel in (*outcome.fused_kernels, *outcome.unfused_kernels)])
        timed = Timed(plan, attempt, outcome.timing, kernels, self._versions, generator_hash())
        self._store.add(self.info, record.space.group.key, timed)
        record.timings[plan, attempt] = outcome.timing
        self.measured += 1

    def _is_fresh(self, space: PlanSpace, timed: Timed) -> bool:
        """One from another generator is, if its kernels come out the same. It is then marked so."""
        device = self.device
        if device is None or (timed.versions, timed.generator) == (self._versions, generator_hash()):
            return True
        if timed.versions != self._versions or not space.allows(timed.plan, lowered=False):
            return False
        trial = space.trial(timed.plan)
        try:
            hashes = [
                VENDOR_KERNEL.hash if step.is_vendors(device) else device.kernel(step.group).hash
                for step in (*trial.fused_steps, *trial.unfused_steps)
            ]
        except Unsupported:
            return False
        if digest(hashes) == timed.kernels:
            self._store.add(self.info, space.group.key, replace(timed, generator=generator_hash()))
        return digest(hashes) == timed.kernels
