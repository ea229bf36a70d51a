"""Some regions and some policies: which plans are still to be timed, and what the timings so far say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from discovery.evaluation.best_plan import is_small, next_plans
from discovery.evaluation.bootstrap import Fusion, Outcome, Time
from discovery.evaluation.policies.plan_space import Plan, PlanSpace
from discovery.evaluation.policies.roofline import Roofline
from discovery.evaluation.regions import Region
from discovery.evaluation.report import Reach
from discovery.evaluation.time_plans import FIRST, FRESH, PlanTimer, Record, Request, ratio_of, uncertainty_of
from opgraph.fusion.sample import Sample
from opgraph.ops.kinds import CONTRACTIONS
from rule_export.planner.policy import Policy

EvaluatedPolicy = Policy | Mapping[str, Policy]
"""One policy, or one for each architecture."""

_DENSE_WEIGHT = 0.1
"""The share of a matmul's or conv's time that a decision is taken to move."""
_MEASURING_S, _MEASURING_S_AN_OP, _MEASURED_PASSES = 1.0, 0.1, 200
"""Roughly what a region costs to measure."""


class TimingSchedule:
    """Its methods that give requests go by stake, and look at each region only as they come to it."""

    def __init__(
        self,
        regions: Sequence[Region],
        evaluated: Mapping[str, EvaluatedPolicy],
        timer: PlanTimer,
        roofline: Roofline,
        planned: Callable[[Policy, PlanSpace], Plan],
    ) -> None:
        self._given, self._evaluated, self._timer = regions, evaluated, timer
        self._roofline, self._planned = roofline, planned
        self._searched: set[Record] = set()

    def catch_up(self) -> None:
        """Plans the regions that have timings. Charged to the budget, that could use up a short rerun."""
        list(self._timed())

    def policy_plans(self) -> Iterator[Request]:
        for region in self._regions:
            record = self._record(region)
            fusing = sorted({*self._plans(region).values()} - {record.space.unfused})
            yield from ((record, plan, FIRST) for plan in fusing or [record.space.unfused])

    def policy_and_best_plans(self) -> Iterator[Request]:
        """A best plan follows as soon as it is known, so that a cut in the budget wastes little."""
        waiting: dict[Record, None] = {}
        asked = {self._record(region): region for region in self._regions}
        for request in self.policy_plans():
            for record in [r for r in waiting if r is not request[0] and self._is_timed(asked[r])]:
                del waiting[record]
                yield record, record.leader(), FRESH
            waiting[request[0]] = None
            yield request

    def bests(self) -> Iterator[Request]:
        return ((record, record.leader(), FRESH) for record in map(self._record, self._timed()))

    def paired_timings(self) -> Iterator[Request]:
        """Each policy's plan against the best. One that wins takes its place, and the next call goes on."""
        for region in filter(self._is_judged, self._regions):
            record = self._record(region)
            best = record.succession()[-1]
            yield record, best, FRESH
            others = sorted({*self._plans(region).values()} - {best, record.space.unfused})
            yield from ((record, plan, record.against(best)) for plan in others)

    def fusions(self, names: Iterable[str] | None = None) -> Iterator[Request]:
        """Each fused kernel of some policies, or else of all, against its own ops."""
        for region in self._timed():
            plans = self._plans(region)
            for name in names or plans:
                for record in self._fused_kernels(region, plans[name]):
                    yield record, (record.space.group.working_nodes,), FIRST

    def search(self) -> Iterator[Request]:
        starts: dict[Record, set[Plan]] = {}
        for region in self._timed():
            starts.setdefault(self._record(region), set()).update(self._plans(region).values())
        # Those that have had no step go first, so that a cut in the budget falls on all alike.
        for record in sorted(starts, key=lambda r: bool(r.ratios().keys() - starts[r])):
            plans = [] if record in self._searched else next_plans(record, starts[record], self._roofline)
            if not plans:
                self._searched.add(record)
            yield from ((record, plan, FIRST) for plan in plans)

    def outcomes(self) -> list[Outcome]:
        outcomes = []
        for region in self._judged():
            record, plans = self._record(region), self._plans(region)
            best = _time_of(record, record.best())
            times = {name: _time_beside(record, plan, best) for name, plan in plans.items()}
            fusions = {name: [*map(_fusion_of, self._fused_kernels(region, p))] for name, p in plans.items()}
            outcomes.append(Outcome(region, best, times, fusions))
        return outcomes

    def reach(self) -> Reach:
        def estimate_us(some: Iterable[Region]) -> float:
            return sum(region.count * sum(self._op_by_op_us(region)) for region in some)

        judged = self._judged()
        records = set(map(self._record, judged))
        small = {record for record in records if is_small(record.space)}
        lacking = {record for record, plan, attempt in self.paired_timings() if not record.has(plan, attempt)}
        failures = {
            f"{region.model.name}, {len(region.group.working_nodes)} ops of {region.group.family}: {reason}"
            for region in self._given
            for reason in self._record(region).failures.values()
        }
        return Reach(
            regions=len({region.key for region in self._given}),
            judged=len(records),
            exhausted=sum(not next_plans(record, (), self._roofline) for record in small),
            searched=len(self._searched & records - small),
            head_to_head=len(records - lacking),
            estimated_time_share=estimate_us(judged) / estimate_us(self._given) if judged else 0.0,
            failures=tuple(sorted(failures)),
        )

    @cached_property
    def _regions(self) -> list[Region]:
        """The most time at stake for each second of measuring goes first."""
        counts: Counter[str] = Counter()
        for region in self._given:
            counts[region.key] += region.count

        def utility(region: Region) -> tuple[float, str]:
            plain_us, dense_us = self._op_by_op_us(region)
            ops, passes_s = len(region.group.working_nodes), _MEASURED_PASSES * (plain_us + dense_us) / 1e6
            cost_s = _MEASURING_S + _MEASURING_S_AN_OP * ops + passes_s
            return counts[region.key] * (plain_us + _DENSE_WEIGHT * dense_us) / cost_s, region.key

        return sorted(self._given, key=utility, reverse=True)

    def _op_by_op_us(self, region: Region) -> tuple[float, float]:
        """By the roofline: the region's other ops, and its matmuls and convs."""
        times_us = [0.0, 0.0]
        for work in self._record(region).space.lone_work:
            times_us[work.group_class in CONTRACTIONS] += self._roofline.time_us(work)
        return times_us[0], times_us[1]

    def _record(self, region: Region) -> Record:
        return self._timer.record(region.group, region.free)

    def _plans(self, region: Region) -> dict[str, Plan]:
        space = self._record(region).space
        return {
            name: self._planned(
                evaluated_policy
                if isinstance(evaluated_policy, Policy)
                else evaluated_policy[region.model.architecture],
                space,
            )
            for name, evaluated_policy in self._evaluated.items()
        }

    def _fused_kernels(self, region: Region, plan: Plan) -> list[Record]:
        space = self._record(region).space
        fused = (Sample.of(space.cut(k).group, ()) for k in space.kernels(plan) if len(k.nodes) > 1)
        return [self._timer.record(each.group, each.free) for each in fused]

    def _is_timed(self, region: Region) -> bool:
        record = self._record(region)
        return bool(record.timings) and all(map(record.has, self._plans(region).values()))

    def _timed(self) -> Iterator[Region]:
        return filter(self._is_timed, self._regions)

    def _is_judged(self, region: Region) -> bool:
        """Whether a plan has been timed afresh that was at first as quick as any policy's."""
        if not self._is_timed(region):
            return False
        record = self._record(region)
        ratios = record.ratios()
        return ratios[record.picked()] <= min(ratios[plan] for plan in self._plans(region).values())

    def _judged(self) -> list[Region]:
        return list(filter(self._is_judged, self._regions))


def _time_of(record: Record, plan: Plan) -> Time:
    timing = record.latest(plan)
    ratio, uncertainty = (ratio_of(timing), uncertainty_of(timing)) if timing else (1.0, 0.0)
    return Time((record.space.key, plan), ratio * record.unfused_us, uncertainty)


def _time_beside(record: Record, plan: Plan, best: Time) -> Time:
    """From its paired timing with the best plan, if there has been one."""
    paired = record.timings.get((plan, best.of[1]))
    if paired is None:
        return _time_of(record, plan)
    return Time((record.space.key, plan), ratio_of(paired) * best.us, uncertainty_of(paired), rival=best)


def _fusion_of(record: Record) -> Fusion:
    timing = record.latest((record.space.group.working_nodes,))
    return Fusion(record.space.group, timing.verdict if timing else None)
