"""The decisions that the engine meets in a graph, found by running it under stand-in rules."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial

from featurize.family_features import is_foldable
from featurize.group_class import PLAIN
from featurize.recompute import Repeats
from opgraph.fusion.families import family_of
from opgraph.fusion.group import cut
from opgraph.fusion.legality import LIMITS, Limits, why_illegal
from opgraph.fusion.partition import Planner
from opgraph.graph import Graph
from opgraph.ops.kinds import VENDORED
from rule_export.language.ast import (
    SIBLING_MATMULS,
    AttentionPattern,
    ClassPattern,
    Condition,
    MergePattern,
    Pattern,
    Rule,
)
from rule_export.match.rule_match import Features, classes_of
from rule_export.planner.merge_loop import Draft, nodes_of
from rule_export.planner.merge_order import merge_in_stages
from rule_export.planner.rule_policy import Judge, Parts
from rule_export.planner.siblings import merge_horizontally

_FOLD = MergePattern("conv", "pointwise")
_CHEAP = (Condition("recompute_per_byte", "<=", 0.2),)
"""About what measured rules allow."""
_PAIRS = (Condition("launches_saved", "==", 1),)
"""Refusing larger sets brings up their halves."""


def decisions_in(graph: Graph, target: str) -> list[Parts]:
    """Each legal decision once, as its parts in run order, but for edges between two plain groups."""
    facts = _Facts(graph, LIMITS[target])
    met: dict[Parts, None] = {}
    for rules in _stand_ins(target):
        draft = _Rehearsal(_StandIn(facts, rules, target), facts)
        merge_in_stages(draft)
        merge_horizontally(draft)
        met |= {parts: None for parts in draft.judge.verdicts if not _is_plain_edge(facts.pattern(parts))}
    return [parts for parts in met if not facts.why_illegal(nodes_of(parts))]


class _Facts:
    """What holds whatever the rules, worked out once for all the stand-ins."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.graph = graph
        self.limits = limits
        self.pattern = cache(partial(classes_of, graph))
        self.why_illegal = cache(partial(why_illegal, Planner(graph), limits=limits))
        self.features = cache(self._features)
        self._repeats = Repeats(graph)

    def _features(self, parts: Parts) -> Features:
        """Only those that the stand-ins and their rewrites ask for."""
        nodes, pattern = nodes_of(parts), self.pattern(parts)
        is_edge = isinstance(pattern, MergePattern) and not pattern.siblings
        may_fold = pattern == _FOLD and not self.why_illegal(nodes)
        return {
            "recompute_per_byte": self._repeats.per_byte(parts) if is_edge else 0,
            "launches_saved": len(parts) - 1,
            "foldable": int(may_fold and is_foldable(cut(self.graph, nodes).group)),
            "family": family_of(self.graph, nodes) if pattern == SIBLING_MATMULS else "",
        }


class _StandIn(Judge):
    def __init__(self, facts: _Facts, rules: Sequence[Rule], target: str) -> None:
        self._facts = facts
        super().__init__(facts.graph, [rules], target)

    def pattern(self, parts: Parts) -> ClassPattern | None:
        return self._facts.pattern(parts)

    def features(self, parts: Parts) -> Features:
        return self._facts.features(parts)


class _Rehearsal(Draft):
    def __init__(self, judge: Judge, facts: _Facts) -> None:
        super().__init__(judge, facts.limits, lambda group: True, ())
        self._facts = facts

    def why_not(self, nodes: Collection[int], rewrite: str = "fuse") -> str:
        if self.planner.would_cycle(nodes):
            return "it would make a cycle"
        return self._facts.why_illegal(self.planner.nodes_with(nodes))


def _is_plain_edge(pattern: Pattern | None) -> bool:
    return (
        isinstance(pattern, MergePattern)
        and not pattern.siblings
        and {pattern.first, pattern.second} <= {*PLAIN}
    )


def _stand_ins(target: str) -> Iterator[list[Rule]]:
    """A set of rules for each way that measuring may come out."""

    def rule(pattern: Pattern, guard: tuple[Condition, ...] = (), rewrite: str = "fuse") -> Rule:
        return Rule("stand_in", target, pattern, guard, rewrite, 100 if rewrite == "fold" else 50)

    def edges(firsts: tuple[str, ...], seconds: tuple[str, ...]) -> list[Rule]:
        return [rule(MergePattern(first, second), _CHEAP) for first in firsts for second in seconds]

    tails, epilogues = edges(PLAIN, PLAIN), edges(VENDORED, PLAIN)
    attention = [rule(AttentionPattern()), *edges(PLAIN, ("attention",)), *edges(("attention",), PLAIN)]
    fold, siblings = rule(_FOLD, (), "fold"), MergePattern("any", "any", True)
    # All pays.
    yield [*edges(("any",), ("any",)), *attention, fold, rule(SIBLING_MATMULS, (), "batch"), rule(siblings)]
    # The vendor's matmul and conv are best left alone.
    yield [*tails, *attention, fold, rule(siblings, _PAIRS)]
    # Attention and folds do not pay, and batches only in pairs.
    yield [*tails, *epilogues, rule(SIBLING_MATMULS, _PAIRS, "batch")]
    # No tail forms, so that each op meets its neighbour alone.
    yield []
