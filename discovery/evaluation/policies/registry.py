"""The policies. Each gives a plan and nothing more: legality, kernels and timers are the same for all.

None takes an op over, so a lone op runs alike in every plan, and only fusion decisions are compared.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from discovery.dataset.decision_kind import class_takeover
from discovery.evaluation.policies.inductor import inductor_plan
from discovery.evaluation.policies.plan_space import Plan, PlanSpace, plan_of
from discovery.evaluation.policies.roofline import Roofline
from discovery.evaluation.policies.tvm import tvm_plan
from discovery.evaluation.policies.xla import xla_plan
from featurize.analysis import Analysis
from kernelgen.lower.group import lowers_to_strides
from opgraph.fusion.group import cut
from opgraph.fusion.legality import LIMITS, why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import Sample
from opgraph.ops.kinds import VENDORED
from rule_export.language.ast import AttentionPattern, Condition, MergePattern, Rule
from rule_export.match.rule_match import Features
from rule_export.planner.merge_loop import Draft, nodes_of
from rule_export.planner.pattern_rules import plan_with_patterns
from rule_export.planner.plan import Refusal
from rule_export.planner.rule_policy import Judge, Offer, Parts

Policy = Callable[[PlanSpace], Plan]
Worth = Callable[[Sample], float]
"""Above 0 for a merge that is to be made. The largest goes first."""

_Allows = Callable[[Plan], bool]


def hand_written(roofline: Roofline) -> dict[str, Policy]:
    return {
        "never": lambda space: space.unfused,
        "always": lambda space: _by_engine(_Rules(space, [_merging(space.target)])),
        "no_recompute": lambda space: _by_engine(
            _Rules(space, [_merging(space.target, Condition("recompute", "<=", 1))])
        ),
        "tvm": _stepwise(tvm_plan),
        "xla": _stepwise(partial(xla_plan, roofline=roofline)),
        "inductor": _stepwise(inductor_plan),
        "roofline": classifier_policy(partial(_roofline_gain_us, roofline)),
    }


def rules_policy(rules: Iterable[Rule], starter: Iterable[Rule] = ()) -> Policy:
    """What `apply` would plan, less its takeovers."""
    layers = [tuple(rules), tuple(starter)]
    return lambda space: _by_engine(_Rules(space, layers))


def classifier_policy(worth: Worth) -> Policy:
    """The engine's stages, with `worth` asked where rules would be."""
    return lambda space: _by_engine(_Advised(space, worth))


class _Rules(Judge):
    """Shares its features with the region's other policies."""

    def __init__(self, space: PlanSpace, layers: Sequence[Iterable[Rule]]) -> None:
        self.space = space
        super().__init__(space.group, layers, space.target)

    def features(self, parts: Parts) -> Features | None:
        return self.space.features(parts)


class _Advised(_Rules):
    def __init__(self, space: PlanSpace, worth: Worth) -> None:
        super().__init__(space, [_merging(space.target)])
        self._worth, self._untouched = worth, Planner(space.group)

    def best(self, rules: Sequence[Rule], parts: Parts) -> Offer | Refusal:
        if reason := why_illegal(self._untouched, nodes_of(parts), LIMITS[self.space.target]):
            return Refusal(parts, "legality", reason)
        verdict, sample = super().best(rules, parts), self.space.sample(parts)
        if isinstance(verdict, Refusal) or sample is None:
            return verdict
        gain = self._worth(sample)
        return replace(verdict, gain_us=gain) if gain > 0 else Refusal(parts, "guard", "it would not pay")


def _merging(target: str, *guard: Condition) -> list[Rule]:
    """Without a guard, the rules of `apply --fuse-all`, and takeovers.

    Those change no lone op here. They only get an epilogue asked as early as it is for the rules.
    """
    edges, siblings = MergePattern("any", "any"), MergePattern("any", "any", siblings=True)
    return [
        *(Rule("fuse", target, pattern, guard) for pattern in (AttentionPattern(), edges, siblings)),
        Rule("batch", target, siblings, guard, "batch"),
        Rule("fold", target, edges, guard, "fold", priority=100),
        *(Rule("take_over", target, class_takeover(kind)) for kind in VENDORED if target == "cpu"),
    ]


def _by_engine(judge: _Rules) -> Plan:
    """As `plan_graph` does it, without the reasons for what stays apart."""
    graph = judge.graph
    suspects: Collection[int] = ()
    while True:
        draft, _ = plan_with_patterns(
            partial(Draft, judge, LIMITS[judge.space.target], lowers_to_strides, suspects)
        )
        kernels = (group.nodes for group in draft.planned_groups() if group.rewrite != "fold")
        failed = [k for k in kernels if len(k) > 1 and not lowers_to_strides(cut(graph, k).group)]
        if not failed:
            return plan_of(draft.planner.groups())
        suspects = set(graph.working_nodes if suspects else nodes_of(tuple(failed)))


def _stepwise(planner: Callable[[PlanSpace, _Allows], Plan]) -> Policy:
    """Lowering is slow, so it is asked at each step only if it refuses the plan that comes without it."""

    def policy(space: PlanSpace) -> Plan:
        plan = planner(space, partial(space.allows, lowered=False))
        return plan if space.allows(plan) else planner(space, space.allows)

    return policy


def _roofline_gain_us(roofline: Roofline, sample: Sample) -> float:
    if sample.is_takeover:  # To a roofline, our kernel is as good as the vendor's.
        return roofline.launch_us
    analysis = Analysis(sample)
    return sum(map(roofline.time_us, analysis.parts)) - roofline.time_us(analysis.fused)
