"""The decisions that lie between the rules' plan for a region and a plan that was timed to be quicker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from discovery.evaluation.policies.plan_space import Plan, PlanSpace
from discovery.evaluation.policies.registry import CompilerStyle, plan_region
from discovery.evaluation.regions import regions_in
from discovery.evaluation.time_plans import PlanTimer
from discovery.evaluation.timing_store import PlanStore
from discovery.mining.mine import Mined, Model
from discovery.sampling.active_learning import decisions_met, mined_at
from gpu_profiler.labels.label import TIE_MARGIN, DeviceInfo
from rule_export.language.ast import Rule
from rule_export.planner.plan import Parts, nodes_of
from rule_export.planner.policy import Policy
from rule_export.planner.rule_policy import RulePolicy


def missed_decisions(
    models: Sequence[Model], rules: Sequence[Rule], store: PlanStore, info: DeviceInfo
) -> Iterator[Mined]:
    """Where most time is lost first. A plan of the rules that was never timed counts as beaten."""
    if not store.count(info):
        return
    timer, policy, losses = PlanTimer(store, info, None), RulePolicy(rules, info.target), []
    for region in (*regions_in(models), *regions_in(models, dense=True)):
        if store.timings(info, region.key) and (record := timer.record(region.group, region.free)).timings:
            ratios, best = record.ratios(), record.leader()
            lost = ratios.get(plan_region(policy, record.space), 1 + 2 * TIE_MARGIN) - ratios[best]
            if lost > TIE_MARGIN * ratios[best]:
                losses.append((lost * record.unfused_us * region.count, region, record.space, best))
    for _, region, space, best in sorted(losses, key=lambda loss: -loss[0]):
        yield from mined_at(_disputed(space, policy, best), space, region.model, region.count)


def _disputed(space: PlanSpace, policy: Policy, best: Plan) -> list[Parts]:
    """The policy's merges that the best plan lacks, and those that lead to it and that the policy lacks."""
    made = [parts for parts, is_made in decisions_met(space, policy).items() if is_made]
    leading = decisions_met(space, CompilerStyle(lambda space, allows: best))
    own = plan_region(policy, space)
    return [
        *(parts for parts in made if not _holds(best, parts)),
        *(parts for parts, is_made in leading.items() if is_made and not _holds(own, parts)),
    ]


def _holds(plan: Plan, parts: Parts) -> bool:
    return any(set(nodes_of(parts)) <= set(kernel) for kernel in plan)
