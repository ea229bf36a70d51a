"""Shares a budget out among the timings that a comparison needs, and reports what came of them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

from discovery.evaluation.bootstrap import comparison_of
from discovery.evaluation.policies.registry import baselines, plan_region
from discovery.evaluation.policies.roofline import Roofline, probes, roofline_of
from discovery.evaluation.regions import regions_in
from discovery.evaluation.report import Comparison, Reach, Report
from discovery.evaluation.schedule_timings import EvaluatedPolicy, TimingSchedule
from discovery.evaluation.time_plans import FIRST, PlanTimer, Request
from discovery.evaluation.timing_store import PlanStore
from discovery.mining.mine import Model
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.measure.device import Device
from hostutil.progress import Progress, silent

_LEAST_STEP_S = 5.0
"""A shorter step would end before its first batch had been compiled and timed."""


@dataclass
class _Spending:
    budget_s: float
    spent_s: float = 0.0
    ended: int = 0
    """Timings that were made, or that failed."""


class Evaluator:
    """Keep one for many questions: it remembers regions, plans and what is legal."""

    def __init__(
        self,
        models: Sequence[Model],
        store: PlanStore,
        info: DeviceInfo,
        device: Device[Any] | None = None,
        progress: Progress = silent,
    ) -> None:
        self._timer, self._progress = PlanTimer(store, info, device), progress
        self._regions = cache(partial(regions_in, models))
        self._planned = cache(plan_region)
        self._baselines = cache(partial(baselines, target=info.target))

    def judge(self, evaluated: Mapping[str, EvaluatedPolicy], budget_s: float, seed: int = 0) -> Report:
        """Against the hand-written policies, by measurement alone."""
        spending, info, measured_before = _Spending(budget_s), self._timer.info, self._timer.measured
        if (roofline := self._roofline(spending)) is None:
            none, neither = (Reach(len({r.key for r in self._regions(dense)})) for dense in (False, True))
            return Report(info, None, None, None, none, neither, 0, spending.spent_s)
        everyone = {**self._baselines(roofline), **evaluated}
        plain, dense = (
            TimingSchedule(self._regions(dense), everyone, self._timer, roofline, self._planned)
            for dense in (False, True)
        )
        plain.catch_up()
        dense.catch_up()
        ended = -1
        while spending.ended > ended:
            ended = spending.ended
            for share, requests in _steps(plain, dense, list(evaluated)[-1:]):
                self._spend(spending, share, requests)

        def comparison(schedule: TimingSchedule) -> Comparison | None:
            outcomes = schedule.outcomes()
            return comparison_of(outcomes, seed) if outcomes else None

        return Report(
            device=info,
            roofline=roofline,
            plain=comparison(plain),
            dense=comparison(dense),
            plain_reach=plain.reach(),
            dense_reach=dense.reach(),
            measured=self._timer.measured - measured_before,
            spent_s=spending.spent_s,
        )

    def _spend(self, spending: _Spending, share: float, requests: Iterable[Request]) -> None:
        """At most `share` of the budget that is left."""
        left_s, started_at = spending.budget_s - spending.spent_s, time.monotonic()

        def tick() -> None:
            spending.ended += 1
            spent_s = min(spending.spent_s + time.monotonic() - started_at, spending.budget_s)
            self._progress("timing plans", spent_s, spending.budget_s, f"{self._timer.measured:,} timed")

        spending.spent_s += self._timer.run(requests, min(max(share * left_s, _LEAST_STEP_S), left_s), tick)

    def _roofline(self, spending: _Spending) -> Roofline | None:
        groups = probes(self._timer.info.target)
        asked = {name: (self._timer.record(g), (g.working_nodes,), FIRST) for name, g in groups.items()}
        self._spend(spending, 1, asked.values())
        timings = {name: found for name, (record, plan, _) in asked.items() if (found := record.latest(plan))}
        return roofline_of(groups, timings) if len(timings) == len(groups) else None


def _steps(
    plain: TimingSchedule, dense: TimingSchedule, on_trial: Sequence[str]
) -> Iterator[tuple[float, Iterable[Request]]]:
    """One pass, with the share of what is left that each step may take. Passes go on while there is work."""
    yield 0.35, plain.policy_and_best_plans()
    yield 0.2, chain(plain.bests(), plain.fusions(on_trial))
    yield 0.16, plain.search()
    yield 0.2, plain.bests()
    yield 0.3, plain.paired_timings()
    yield 0.15, plain.paired_timings()
    yield 0.65, dense.policy_and_best_plans()
    yield 0.4, chain(dense.bests(), dense.fusions(on_trial))
    yield 0.25, dense.search()
    yield 0.3, dense.bests()
    yield 0.6, chain(plain.paired_timings(), dense.paired_timings())
    yield 0.25, chain(plain.fusions(), dense.fusions())
