"""Which plans of a region to time next, in search of its best. Estimates pick, and are never reported."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, islice

import networkx as nx
import numpy as np

from discovery.evaluation.policies.plan_space import Kernel, Nodes, Plan, PlanSpace, merged, plan_of
from discovery.evaluation.policies.roofline import Roofline
from discovery.evaluation.time_plans import Record

EXHAUSTIVE_OPS = 4
MOST_STEPS = 12
"""Plans that are timed for a larger region beyond those that the search starts from."""

_STEPS_AT_ONCE = 3
_LEADERS = 2
_WORTH_TIMING = 0.98
"""Of the best time so far: what a plan must be able to reach, by one standard deviation."""
_ROOFLINE_UNCERTAINTY, _TIMING_UNCERTAINTY = 0.4, 0.015
"""Standard deviations, as shares."""


class KernelTimes:
    """Estimates a plan as the sum of its kernels, whose times are inferred from the plans that were timed.

    It is Bayesian linear regression with the roofline as its prior, in units of the region's time op by op.
    """

    def __init__(self, record: Record, roofline: Roofline) -> None:
        self._space, self._roofline = record.space, roofline
        self._unit_us = sum(roofline.time_us(self._space.work(k)) for k in self._kernels(self._space.unfused))
        ratios = record.ratios()
        self._timed = [self._kernels(plan) for plan in ratios]
        times = np.array(list(ratios.values()))
        shared = np.array([self._covariances(kernels) for kernels in self._timed])
        self._precision = np.linalg.inv(shared + np.diag((_TIMING_UNCERTAINTY * times) ** 2))
        self._surprise = self._precision @ (times - [sum(map(self._prior, ks)) for ks in self._timed])

    def estimate(self, plan: Plan) -> tuple[float, float]:
        """The mean and the standard deviation."""
        kernels = self._kernels(plan)
        shared = np.array(self._covariances(kernels))
        variance = self._variance(kernels) - shared @ self._precision @ shared
        return float(sum(map(self._prior, kernels)) + shared @ self._surprise), float(max(variance, 0) ** 0.5)

    def _kernels(self, plan: Plan) -> frozenset[Kernel]:
        return frozenset(self._space.kernels(plan))

    def _prior(self, kernel: Kernel) -> float:
        return self._roofline.time_us(self._space.work(kernel)) / self._unit_us

    def _variance(self, kernels: frozenset[Kernel]) -> float:
        return sum((_ROOFLINE_UNCERTAINTY * self._prior(kernel)) ** 2 for kernel in kernels)

    def _covariances(self, kernels: frozenset[Kernel]) -> list[float]:
        return [self._variance(kernels & other) for other in self._timed]


def is_small(space: PlanSpace) -> bool:
    return len(space.unfused) <= EXHAUSTIVE_OPS


def next_plans(record: Record, starts: Collection[Plan], roofline: Roofline) -> list[Plan]:
    """None once the search is over. `starts` are the policies' plans."""
    space, ratios = record.space, record.ratios()
    if is_small(space):
        return [plan for plan in all_plans(space) if record.lacks(plan) and space.allows(plan)]
    if len(ratios.keys() - {*starts}) >= MOST_STEPS:
        return []
    leaders = sorted(ratios, key=ratios.__getitem__)[:_LEADERS]
    nearby = {plan for start in {*leaders, *starts} for plan in neighbours(space, start)}
    nearby.update(plan for other in ratios for plan in crossings(leaders[0], other))
    times = KernelTimes(record, roofline)
    estimates = {plan: times.estimate(plan) for plan in nearby if record.lacks(plan) and space.kernels(plan)}
    hopes = sorted((mean - deviation, plan) for plan, (mean, deviation) in estimates.items())
    hopeful = (plan for hope, plan in hopes if hope < _WORTH_TIMING * ratios[leaders[0]])
    return list(islice(filter(space.allows, hopeful), _STEPS_AT_ONCE))


def all_plans(space: PlanSpace) -> list[Plan]:
    """Each partition, and all that copying its producers into their readers makes of it. Some are illegal."""
    plans = [plan for plan in map(plan_of, _partitions(space.group.working_nodes)) if space.kernels(plan)]
    for plan in plans:
        plans += [
            new for new in dict.fromkeys(_copies(space, plan)) if new not in plans and space.kernels(new)
        ]
    return plans


def neighbours(space: PlanSpace, plan: Plan) -> Iterator[Plan]:
    """Two kernels that touch one tensor merge, a kernel splits behind one of its ops, or it is copied."""
    kernels = space.kernels(plan)
    touched = {kernel: {*space.work(kernel).inputs, *kernel.stores} for kernel in kernels}
    for first, second in combinations(kernels, 2):
        if touched[first] & touched[second]:
            yield merged(plan, [first.nodes, second.nodes])
    for nodes in plan:
        others = [other for other in plan if other != nodes]
        for at in nodes:
            head = space.upstream(nodes, space.group.nodes[at].outputs)
            if head != nodes:
                yield plan_of([*others, head, {*nodes} - {*head}])
    yield from _copies(space, plan)


def crossings(plan: Plan, other: Plan) -> Iterator[Plan]:
    """`plan`, but as `other` has it in one of the places where they differ."""
    differing = {*plan} ^ {*other}
    for place in nx.connected_components(nx.Graph((nodes[0], at) for nodes in differing for at in nodes)):
        yield plan_of({*plan} ^ {nodes for nodes in differing if nodes[0] in place})


def _copies(space: PlanSpace, plan: Plan) -> Iterator[Plan]:
    for producer in space.kernels(plan):
        if space.kinds(producer.nodes) <= {"pointwise", "layout"}:
            readers = space.readers(plan, producer)
            if len(readers) > space.group.stored_outputs.isdisjoint(producer.stores):
                yield space.copied(plan, producer, readers)


def _partitions(nodes: Sequence[int]) -> Iterator[list[Nodes]]:
    if not nodes:
        yield []
        return
    for rest in _partitions(nodes[1:]):
        yield [(nodes[0],), *rest]
        for at, part in enumerate(rest):
            yield [*rest[:at], (nodes[0], *part), *rest[at + 1 :]]
