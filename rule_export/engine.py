"""The engine: a graph and rules give a plan. Rules say what pays; `why_illegal` says what is allowed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from opgraph.graph import Graph
from opgraph.group import Group, cut
from opgraph.legality import LIMITS
from rule_export.judge import Judge, Parts
from rule_export.matching import merge_pattern_of
from rule_export.merging import Draft, nodes_of
from rule_export.pattern_rules import plan_with_patterns
from rule_export.plans import Plan, Refusal
from rule_export.rules import MergePattern, Rule


def plan_graph(
    graph: Graph,
    rules: Iterable[Rule],
    target: str,
    *,
    starter: Iterable[Rule] = (),
    buildable: Callable[[Group], bool] | None = None,
) -> Plan:
    """Plan `graph` with the rules for `target`; `rules` go before `starter`, whatever their priorities.

    `buildable` says whether a group's kernel can be generated. It is slow, so it is asked about
    the final groups only. The ops of those that fail are planned again, with it asked at each merge.
    """
    judge = Judge(graph, [rules, starter], target)
    builds = cache(buildable or (lambda group: True))
    suspects: Collection[int] = ()
    while True:
        draft, refusals = plan_with_patterns(partial(Draft, judge, LIMITS[target], builds, suspects))
        groups = draft.planned_groups()
        failed = [g.nodes for g in groups if buildable and not builds(cut(graph, g.nodes).group)]
        if not failed:
            return Plan(groups, tuple(draft.planner.groups()), _final_refusals(draft, refusals))
        # With every node a suspect nothing can fail, so there are at most three rounds.
        suspects = set(graph.working_nodes if suspects else nodes_of(tuple(failed)))


def fuse_all(graph: Graph, target: str, *, buildable: Callable[[Group], bool] | None = None) -> Plan:
    """Merge every producer and consumer that may legally be merged."""
    return plan_graph(
        graph, [Rule("fuse_all", target, MergePattern("any", "any"))], target, buildable=buildable
    )


def _final_refusals(draft: Draft, of_patterns: Sequence[Refusal]) -> tuple[Refusal, ...]:
    """The refusals of patterns that still stand, and one for each pair of neighbours that stay apart."""
    refusals = []
    for refusal in of_patterns:
        groups = tuple(draft.planner.groups(nodes_of(refusal.parts)))
        if len(groups) > 1 or not draft.offers_in(groups[0]):
            refusals.append(replace(refusal, parts=groups, bytes_saved=_bytes_saved(draft, groups)))
    explained = {(a, b) for refusal in refusals for a in refusal.parts for b in refusal.parts}
    for parts in dict.fromkeys(
        pair for group in draft.planner.groups() for pair in draft.pairs_around(group)
    ):
        refusal = _why_apart(draft, parts)
        merge = merge_pattern_of(draft.judge.graph, parts)
        is_edge = merge is not None and not merge.siblings
        if refusal.rule or (is_edge and not (refusal.kind == "uncovered" and parts in explained)):
            refusals.append(refusal)
    return tuple(sorted(dict.fromkeys(refusals), key=lambda refusal: (-refusal.bytes_saved, refusal.parts)))


def _why_apart(draft: Draft, parts: Parts) -> Refusal:
    if reason := draft.why_not(nodes_of(parts)):
        return Refusal(parts, "legality", reason)
    verdict = draft.judge.merge(parts)
    assert isinstance(verdict, Refusal), "at a fixpoint no legal merge is on offer"
    return replace(verdict, bytes_saved=_bytes_saved(draft, parts))


def _bytes_saved(draft: Draft, parts: Parts) -> int:
    features = None if draft.planner.would_cycle(nodes_of(parts)) else draft.judge.features(parts)
    return int(features["bytes_saved"]) if features else 0
