"""The planner: a graph and a policy give a plan. The policy says what pays, and legality what is allowed."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import permutations

from opgraph.fusion.group import Group, cut
from opgraph.graph import Graph
from opgraph.targets import TARGETS
from rule_export.language.ast import OpPattern, Rule
from rule_export.planner.facts import Facts
from rule_export.planner.merge_loop import Draft
from rule_export.planner.merge_order import run_phases
from rule_export.planner.plan import Parts, Plan, Refusal, nodes_of
from rule_export.planner.policy import Offer, Policy
from rule_export.planner.rule_policy import RulePolicy, fusing_all

Buildable = Callable[[Group], bool]

_NEVER = 2**30


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Going through all live objects again and again would take a quarter of a large graph's time."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # Another plan is in progress, and will set it back.
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@_without_full_collections()
def plan_graph(
    facts: Facts, policy: Policy, buildable: Buildable | None = None, explained: bool = True
) -> Plan:
    """`buildable` says whether a group's kernel can be generated. It is slow, so it is asked about the final
    groups only. The ops of those that fail are planned again, with it asked at each merge.

    Unless `explained`, the plan lists no refusals, which can take longer than planning.
    """
    graph, builds = facts.graph, cache(buildable or (lambda group: True))
    draft = Draft(facts, policy, builds)
    while True:
        run_phases(draft)
        groups = draft.planned_groups()
        kernels = [group.nodes for group in groups if group.rewrite != "fold"]
        failed = [nodes for nodes in kernels if buildable and not builds(cut(graph, nodes).group)]
        if not failed:
            return Plan(groups, tuple(draft.planner.groups()), _final_refusals(draft) if explained else ())
        # With every node a suspect nothing can fail, so there are at most three rounds.
        draft.suspects = set(graph.working_nodes if draft.suspects else nodes_of(tuple(failed)))
        draft.restart()


def plan_by_rules(
    graph: Graph,
    rules: Iterable[Rule],
    target: str,
    *,
    starter: Iterable[Rule] = (),
    buildable: Buildable | None = None,
    explained: bool = True,
) -> Plan:
    """With the rules for `target`. `rules` go before `starter`, whatever their priorities."""
    return plan_graph(
        Facts(graph, TARGETS[target].limits), RulePolicy(rules, target, starter), buildable, explained
    )


def fuse_all(graph: Graph, target: str, *, buildable: Buildable | None = None) -> Plan:
    """Fold, fuse and batch whatever is legal, in the order in which rules would."""
    return plan_by_rules(graph, fusing_all(target), target, buildable=buildable)


def _final_refusals(draft: Draft) -> tuple[Refusal, ...]:
    """The refusals that still stand, and one for each producer and consumer that stay apart."""
    refusals = []
    for refusal in draft.refusals:
        groups = tuple(draft.planner.groups(nodes_of(refusal.parts)))
        if len(groups) > 1 or not draft.offers_in(groups[0]):
            saved = 0 if refusal.kind == "legality" else _bytes_saved(draft, groups)
            refusals.append(replace(_described(draft, refusal), parts=groups, bytes_saved=saved))
    explained = {pair for refusal in refusals for pair in permutations(refusal.parts, 2)}
    for parts in draft.pairs():
        refusal = _why_apart(draft, parts)
        if not (refusal.kind == "uncovered" and parts in explained):
            refusals.append(_described(draft, refusal))
    return tuple(sorted(dict.fromkeys(refusals), key=lambda refusal: (-refusal.bytes_saved, refusal.parts)))


def _described(draft: Draft, refusal: Refusal) -> Refusal:
    names_ops = refusal.rule and isinstance(refusal.rule.pattern, OpPattern) and refusal.kind != "veto"
    pattern = refusal.rule.pattern if refusal.rule and names_ops else draft.facts.pattern(refusal.parts)
    return replace(refusal, pattern=pattern)


def _why_apart(draft: Draft, parts: Parts) -> Refusal:
    if reason := draft.why_not(nodes_of(parts)):
        return Refusal(parts, "legality", reason)
    verdict = draft.on_merge(parts)
    if isinstance(verdict, Offer):
        # At a fixpoint no legal merge is on offer, so one of the two has changed since.
        verdict = Refusal(parts, "conflict", "one of them has joined its siblings", verdict.rule)
    return replace(verdict, bytes_saved=_bytes_saved(draft, parts))


def _bytes_saved(draft: Draft, parts: Parts) -> int:
    features = None if draft.planner.would_cycle(nodes_of(parts)) else draft.facts.features(parts)
    return int(features["bytes_saved"]) if features else 0
