"""Lets each policy plan each region, spends a budget on timing the plans, and reports what came out."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from discovery.evaluation.figures import Fusion, Outcome, Time, comparison_of
from discovery.evaluation.plans import Plan, PlanSpace
from discovery.evaluation.policies import Policy, hand_written
from discovery.evaluation.regions import Region, regions_in
from discovery.evaluation.report import Comparison, Reach, Report
from discovery.evaluation.roofline import Roofline, probes, roofline_of
from discovery.evaluation.search import KernelTimes, is_small, next_plans
from discovery.evaluation.store import PlanStore
from discovery.evaluation.timing import FIRST, FRESH, PlanTimer, Record, Request
from discovery.miner import Model
from discovery.progress import Progress, silent
from featurize.classes import CONTRACTIONS
from gpu_profiler.device import Device
from gpu_profiler.labels import DeviceInfo

Entrant = Policy | Mapping[str, Policy]
"""One policy, or one for each architecture."""

_CONTENDING = 1.05
"""A plan this near the best may have lost by noise, so it is timed afresh too."""
_SHARES = {"policies": 0.6, "afresh": 0.6, "fusions": 0.3, "search": 0.45}
"""Of the budget that is left, what each step of a pass may take. Passes go on while there is work."""
_LEAST_STEP_S = 4.0
"""A shorter step would end before its first batch had been compiled and timed."""
_DENSE_STAKE = 0.1
"""The share of a matmul's or conv's time that a decision is taken to move."""
_MEASURING_S, _MEASURING_S_AN_OP, _MEASURED_PASSES = 1.0, 0.1, 200
"""Roughly what a region costs to measure."""


@dataclass
class _Spending:
    budget_s: float
    spent_s: float = 0.0


class Referee:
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
        self._planned = cache(lambda policy, space: policy(space))
        self._hand_written = cache(hand_written)
        self._searched: set[Record] = set()

    def judge(self, entrants: Mapping[str, Entrant], budget_s: float, seed: int = 0) -> Report:
        """Against the hand-written policies, by measurement alone."""
        spending, measured_before = _Spending(budget_s), self._timer.measured
        if (roofline := self._roofline(spending)) is None:
            reach = [Reach(len({region.group for region in self._regions(d)})) for d in (False, True)]
            return Report(self._timer.info, None, None, None, reach[0], reach[1], 0, spending.spent_s)
        everyone = {**self._hand_written(roofline), **entrants}
        regions = self._by_stake([*self._regions(False), *self._regions(True)], roofline)
        self._searched.clear()
        steps = {
            "policies": partial(self._policy_plans, regions, everyone),
            "afresh": partial(self._contenders, regions, everyone),
            "fusions": partial(self._fusions, regions, everyone),
            "search": partial(self._search, regions, everyone, roofline),
        }
        while True:
            asked = [
                self._spend(spending, _SHARES[step], steps[step]())
                for step in ("policies", "afresh", "fusions", "search", "afresh")
            ]
            if not any(asked):
                break
        plain, dense = (self._comparison(self._regions(d), everyone, seed) for d in (False, True))
        reach = [self._reach(self._regions(d), everyone, roofline) for d in (False, True)]
        measured = self._timer.measured - measured_before
        return Report(
            self._timer.info, roofline, plain, dense, reach[0], reach[1], measured, spending.spent_s
        )

    def regrets(
        self, entrants: Mapping[str, Entrant], budget_s: float = 0, dense: bool = False
    ) -> dict[str, float | None]:
        """For picking among entrants, and not for reporting: a plan that is still untimed is estimated.

        Only regions count that have been judged before, and whose architecture every entrant plans for.
        """
        spending = _Spending(budget_s)
        roofline = self._roofline(spending)
        regions = [
            region
            for region in self._regions(dense)
            if all(callable(entrant) or region.model.architecture in entrant for entrant in entrants.values())
            and self._record(region).timings
        ]
        if roofline is None or not regions:
            return dict.fromkeys(entrants)
        ordered = self._by_stake(regions, roofline)
        wanted = (
            (self._record(r), plan, FIRST) for r in ordered for plan in self._plans(r, entrants).values()
        )
        self._spend(spending, 1, wanted)
        totals_us, best_us = dict.fromkeys(entrants, 0.0), 0.0
        for region in regions:
            record = self._record(region)
            ratios, weight_us = record.ratios(), region.count * record.unfused_us
            plans, least = self._plans(region, entrants), min(ratios.values())
            if untimed := {*plans.values()} - ratios.keys():
                times = KernelTimes(record, roofline)
                ratios |= {plan: max(times.estimate(plan)[0], least) for plan in untimed}
            best_us += weight_us * least
            for name, plan in plans.items():
                totals_us[name] += weight_us * ratios[plan]
        return {name: total_us / best_us - 1 for name, total_us in totals_us.items()}

    def _spend(self, spending: _Spending, share: float, requests: Iterable[Request]) -> bool:
        """Whether any timing came to an end."""
        left_s, started_at, outcomes = spending.budget_s - spending.spent_s, time.monotonic(), []

        def tick() -> None:
            outcomes.append(None)
            spent_s = min(spending.spent_s + time.monotonic() - started_at, spending.budget_s)
            self._progress("timing plans", spent_s, spending.budget_s, f"{self._timer.measured:,} timed")

        spending.spent_s += self._timer.run(requests, min(max(share * left_s, _LEAST_STEP_S), left_s), tick)
        return bool(outcomes)

    def _roofline(self, spending: _Spending) -> Roofline | None:
        groups = probes(self._timer.info.target)
        asked = {name: (self._timer.record(g), (g.working_nodes,), FIRST) for name, g in groups.items()}
        self._spend(spending, 1, asked.values())
        timings = {name: found for name, (record, plan, _) in asked.items() if (found := record.latest(plan))}
        return roofline_of(groups, timings) if len(timings) == len(groups) else None

    def _record(self, region: Region) -> Record:
        return self._timer.record(region.group)

    def _plans(self, region: Region, entrants: Mapping[str, Entrant]) -> dict[str, Plan]:
        space = self._record(region).space
        return {
            name: self._planned(entrant if callable(entrant) else entrant[region.model.architecture], space)
            for name, entrant in entrants.items()
        }

    def _by_stake(self, regions: Sequence[Region], roofline: Roofline) -> list[Region]:
        """The most time at stake for each second of measuring goes first."""
        distinct = {(region.group, region.model.name): region for region in regions}.values()
        counts: Counter[str] = Counter()
        for region in distinct:
            counts[region.group.key] += region.count

        def worth(region: Region) -> tuple[float, str]:
            plain_us, dense_us = _op_by_op_us(self._timer.space(region.group), roofline)
            ops, passes_s = len(region.group.working_nodes), _MEASURED_PASSES * (plain_us + dense_us) / 1e6
            cost_s = _MEASURING_S + _MEASURING_S_AN_OP * ops + passes_s
            return counts[region.group.key] * (plain_us + _DENSE_STAKE * dense_us) / cost_s, region.group.key

        return sorted(distinct, key=worth, reverse=True)

    def _policy_plans(self, regions: Iterable[Region], entrants: Mapping[str, Entrant]) -> Iterator[Request]:
        for region in regions:
            record = self._record(region)
            fusing = sorted({*self._plans(region, entrants).values()} - {record.space.unfused})
            yield from ((record, plan, FIRST) for plan in fusing or [record.space.unfused])

    def _timed(self, regions: Iterable[Region], entrants: Mapping[str, Entrant]) -> Iterator[Region]:
        """Those in which every entrant's plan has a time."""
        for region in regions:
            record = self._record(region)
            if record.timings and all(map(record.has, self._plans(region, entrants).values())):
                yield region

    def _contenders(self, regions: Iterable[Region], entrants: Mapping[str, Entrant]) -> Iterator[Request]:
        for region in self._timed(regions, entrants):
            record = self._record(region)
            ratios = {plan: ratio for plan, ratio in record.ratios().items() if plan not in record.failures}
            best = min(ratios, key=ratios.__getitem__)
            for plan in (best, *self._plans(region, entrants).values()):
                if plan in ratios and ratios[plan] <= _CONTENDING * ratios[best]:
                    yield record, plan, FRESH

    def _fusions(self, regions: Sequence[Region], entrants: Mapping[str, Entrant]) -> Iterator[Request]:
        """Each fused kernel against its own ops. Those of the last entrants, which are on trial, go first."""
        for name in reversed(list(entrants)):
            for region in self._timed(regions, entrants):
                for record in self._fused_kernels(region, self._plans(region, entrants)[name]):
                    yield record, (record.space.group.working_nodes,), FIRST

    def _fused_kernels(self, region: Region, plan: Plan) -> list[Record]:
        space = self._record(region).space
        return [self._timer.record(space.cut(k).group) for k in space.kernels(plan) if len(k.nodes) > 1]

    def _search(
        self, regions: Sequence[Region], entrants: Mapping[str, Entrant], roofline: Roofline
    ) -> Iterator[Request]:
        starts: dict[Record, set[Plan]] = {}
        for region in self._timed(regions, entrants):
            starts.setdefault(self._record(region), set()).update(self._plans(region, entrants).values())
        # Those with the fewest steps behind them go first, so that a cut in the budget falls on all alike.
        for record in sorted(starts, key=lambda r: len(r.ratios().keys() - starts[r]) > 0):
            if record not in self._searched:
                plans = next_plans(record, starts[record], roofline)
                if not plans:
                    self._searched.add(record)
                yield from ((record, plan, FIRST) for plan in plans)

    def _judged(self, regions: Iterable[Region], entrants: Mapping[str, Entrant]) -> list[Region]:
        """Those whose best plan has been timed afresh, and was at first as quick as any entrant's."""

        def is_settled(region: Region) -> bool:
            record = self._record(region)
            ratios = record.ratios()
            return all(
                ratios[record.best()] <= ratios[plan] for plan in self._plans(region, entrants).values()
            )

        return list(filter(is_settled, self._timed(regions, entrants)))

    def _comparison(
        self, regions: Iterable[Region], entrants: Mapping[str, Entrant], seed: int
    ) -> Comparison | None:
        outcomes = []
        for region in self._judged(regions, entrants):
            record, plans = self._record(region), self._plans(region, entrants)
            outcomes.append(
                Outcome(
                    region,
                    _time_of(record, record.best()),
                    {name: _time_of(record, plan) for name, plan in plans.items()},
                    {
                        name: list(map(_fusion_of, self._fused_kernels(region, p)))
                        for name, p in plans.items()
                    },
                )
            )
        return comparison_of(outcomes, seed) if outcomes else None

    def _reach(self, regions: Sequence[Region], entrants: Mapping[str, Entrant], roofline: Roofline) -> Reach:
        def estimate_us(some: Iterable[Region]) -> float:
            return sum(r.count * sum(_op_by_op_us(self._timer.space(r.group), roofline)) for r in some)

        judged = self._judged(regions, entrants)
        records = {self._record(region) for region in judged}
        failures = {
            f"{region.model.name}, {len(region.group.working_nodes)} ops of {region.group.family}: {reason}"
            for region in regions
            for reason in self._record(region).failures.values()
        }
        small = {record for record in records if is_small(record.space)}
        return Reach(
            regions=len({region.group for region in regions}),
            judged=len(records),
            exhausted=sum(not next_plans(record, (), roofline) for record in small),
            searched=len(self._searched & records - small),
            estimated_time_share=estimate_us(judged) / estimate_us(regions) if regions else 1.0,
            failures=tuple(sorted(failures)),
        )


def _op_by_op_us(space: PlanSpace, roofline: Roofline) -> tuple[float, float]:
    """By the roofline: the region's other ops, and its matmuls and convs."""
    times_us = [0.0, 0.0]
    for work in space.lone_work:
        times_us[work.group_class in CONTRACTIONS] += roofline.time_us(work)
    return times_us[0], times_us[1]


def _time_of(record: Record, plan: Plan) -> Time:
    timing = record.latest(plan)
    ratio, noise = (1 / timing.speedup, timing.noise) if timing else (1.0, 0.0)
    return Time((record.space.group.key, plan), ratio * record.unfused_us, noise)


def _fusion_of(record: Record) -> Fusion:
    timing = record.latest((record.space.group.working_nodes,))
    return Fusion(record.space.group, timing.verdict if timing else None)
