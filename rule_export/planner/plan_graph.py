"""The engine: a graph and rules give a plan. Rules say what pays; `why_illegal` says what is allowed."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import permutations

from opgraph.fusion.group import Group, cut
from opgraph.fusion.legality import LIMITS
from opgraph.graph import Graph
from rule_export.language.ast import AttentionPattern, MergePattern, OpPattern, Rule
from rule_export.planner.merge_loop import Draft, nodes_of
from rule_export.planner.pattern_rules import plan_with_patterns
from rule_export.planner.plan import Plan, Refusal
from rule_export.planner.rule_policy import Judge, Offer, Parts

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
    graph: Graph,
    rules: Iterable[Rule],
    target: str,
    *,
    starter: Iterable[Rule] = (),
    buildable: Callable[[Group], bool] | None = None,
    explained: bool = True,
) -> Plan:
    """Plan `graph` with the rules for `target`; `rules` go before `starter`, whatever their priorities.

    `buildable` says whether a group's kernel can be generated. It is slow, so it is asked about
    the final groups only. The ops of those that fail are planned again, with it asked at each merge.
    Unless `explained`, the plan lists no refusals, which can take longer than planning.
    """
    judge = Judge(graph, [rules, starter], target)
    builds = cache(buildable or (lambda group: True))
    suspects: Collection[int] = ()
    while True:
        draft, refusals = plan_with_patterns(partial(Draft, judge, LIMITS[target], builds, suspects))
        groups = draft.planned_groups()
        kernels = [group.nodes for group in groups if group.rewrite != "fold"]
        failed = [nodes for nodes in kernels if buildable and not builds(cut(graph, nodes).group)]
        if not failed:
            order = tuple(draft.planner.groups())
            return Plan(groups, order, _final_refusals(draft, refusals) if explained else ())
        # With every node a suspect nothing can fail, so there are at most three rounds.
        suspects = set(graph.working_nodes if suspects else nodes_of(tuple(failed)))


def fuse_all(graph: Graph, target: str, *, buildable: Callable[[Group], bool] | None = None) -> Plan:
    """Fold, fuse and batch whatever is legal, in the order in which rules would."""
    edges, siblings = MergePattern("any", "any"), MergePattern("any", "any", siblings=True)
    rules = [
        *(Rule("fuse_all", target, pattern) for pattern in (AttentionPattern(), edges, siblings)),
        Rule("batch_all", target, siblings, rewrite="batch"),
        Rule("fold_all", target, edges, rewrite="fold", priority=100),
    ]
    return plan_graph(graph, rules, target, buildable=buildable)


def _final_refusals(draft: Draft, on_the_way: Sequence[Refusal]) -> tuple[Refusal, ...]:
    """The refusals that still stand, and one for each producer and consumer that stay apart."""
    refusals = []
    for refusal in on_the_way:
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
    pattern = refusal.rule.pattern if refusal.rule and names_ops else draft.judge.pattern(refusal.parts)
    return replace(refusal, pattern=pattern)


def _why_apart(draft: Draft, parts: Parts) -> Refusal:
    if reason := draft.why_not(nodes_of(parts)):
        return Refusal(parts, "legality", reason)
    verdict = draft.judge.merge(parts)
    if isinstance(verdict, Offer):
        # At a fixpoint no legal merge is on offer, so one of the two has changed since.
        verdict = Refusal(parts, "conflict", "one of them has joined its siblings", verdict.rule)
    return replace(verdict, bytes_saved=_bytes_saved(draft, parts))


def _bytes_saved(draft: Draft, parts: Parts) -> int:
    features = None if draft.planner.would_cycle(nodes_of(parts)) else draft.judge.features(parts)
    return int(features["bytes_saved"]) if features else 0
