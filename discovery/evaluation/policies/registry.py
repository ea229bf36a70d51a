"""The baselines that rules are compared with, and the plan that any policy gives a region."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from discovery.dataset.decision_kind import class_pattern
from discovery.evaluation.policies.inductor import inductor_plan
from discovery.evaluation.policies.plan_space import Plan, PlanSpace, plan_of
from discovery.evaluation.policies.roofline import Roofline
from discovery.evaluation.policies.tvm import tvm_plan
from discovery.evaluation.policies.xla import xla_plan
from featurize.analysis import Analysis
from gpu_profiler.backends.registry import backend_of
from kernelgen.lower.group import lowers_to_strides
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from opgraph.ops.kinds import VENDORED
from rule_export.language.ast import Condition, Rule
from rule_export.planner.facts import Facts
from rule_export.planner.plan import Parts, Refusal, nodes_of
from rule_export.planner.plan_graph import plan_graph
from rule_export.planner.policy import GainPolicy, Offer, Policy, rewrite_for
from rule_export.planner.rule_policy import RulePolicy, fusing_all


def baselines(roofline: Roofline, target: str) -> dict[str, Policy]:
    # Replacing a lone op changes no plan here. It gets an epilogue asked as early as it is for the rules.
    replacing = [Rule("replace", target, class_pattern(kind)) for kind in VENDORED]
    replacing *= backend_of(target).follows_runtime
    return {
        "never": RulePolicy([], target),
        "always": RulePolicy([*fusing_all(target), *replacing], target),
        "no_recompute": RulePolicy(
            [*fusing_all(target, Condition("recompute", "<=", 1)), *replacing], target
        ),
        "tvm": CompilerStyle(tvm_plan),
        "xla": CompilerStyle(partial(xla_plan, roofline=roofline)),
        "inductor": CompilerStyle(inductor_plan),
        "roofline": gain_policy(partial(_roofline_gain_us, roofline), target),
    }


def gain_policy(gain: Callable[[Sample], float], target: str) -> Policy:
    """The classifier is one, and the roofline another."""
    return GainPolicy(gain, replaces_ops=backend_of(target).follows_runtime)


def plan_region(policy: Policy, space: PlanSpace) -> Plan:
    """What `apply` would plan, less its single-op replacements."""
    if isinstance(policy, CompilerStyle):
        return policy.cover(space)
    return plan_of(plan_graph(space, policy, _is_fast, explained=False).order)


class CompilerStyle(Policy):
    """Wants what another compiler's heuristics would fuse in a region.

    Those copy an op into several kernels, which the planner never does. So a comparison times their `cover`,
    lest the baseline be weaker than the compiler's own.
    """

    def __init__(self, heuristics: Callable[[PlanSpace, Callable[[Plan], bool]], Plan]) -> None:
        self._heuristics = heuristics
        self._covers: WeakKeyDictionary[PlanSpace, Plan] = WeakKeyDictionary()

    def cover(self, space: PlanSpace) -> Plan:
        """Lowering is slow, so it is asked at each step only if it refuses the plan that comes without it."""
        if space not in self._covers:
            plan = self._heuristics(space, partial(space.allows, lowered=False))
            self._covers[space] = plan if space.allows(plan) else self._heuristics(space, space.allows)
        return self._covers[space]

    def merge(self, facts: Facts, parts: Parts) -> Offer | Refusal:
        assert isinstance(facts, PlanSpace)
        is_fused = any(set(nodes_of(parts)) <= set(kernel) for kernel in self.cover(facts))
        if is_fused and (rewrite := rewrite_for(facts, parts)):
            return Offer(parts, rewrite, 0)
        return Refusal(parts, "guard", "that compiler would keep them apart")


def _is_fast(group: Group) -> bool:
    return len(group.working_nodes) == 1 or lowers_to_strides(group)


def _roofline_gain_us(roofline: Roofline, sample: Sample) -> float:
    if sample.is_single_op:  # To a roofline, our kernel is as good as the library's.
        return roofline.launch_us
    analysis = Analysis(sample)
    return sum(map(roofline.time_us, analysis.parts)) - roofline.time_us(analysis.fused)
