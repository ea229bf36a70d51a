"""The decisions that the engine meets in a graph, found by running it under stand-in rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from featurize.classes import PLAIN, VENDORED
from opgraph.graph import Graph
from opgraph.group import Group
from opgraph.legality import LIMITS, why_illegal
from opgraph.plan import Planner
from rule_export.judge import Judge, Parts
from rule_export.merging import Draft, nodes_of
from rule_export.rules import SIBLING_MATMULS, AttentionPattern, Condition, MergePattern, Pattern, Rule
from rule_export.siblings import merge_horizontally
from rule_export.stages import merge_in_stages

_CHEAP = (Condition("recompute_per_byte", "<=", 0.2),)
"""About what measured rules allow."""
_PAIRS = (Condition("launches_saved", "==", 1),)
"""Refusing larger sets brings up their halves."""


def decisions_in(graph: Graph, target: str, buildable: Callable[[Group], bool] | None = None) -> list[Parts]:
    """Each legal decision once, as its parts in run order, but for edges between two plain groups.

    With `buildable`, no decision builds on a group that it refuses.
    """
    builds = cache(buildable or (lambda group: True))
    met: dict[Parts, None] = {}
    for rules in _stand_ins(target):
        judge = Judge(graph, [rules], target)
        draft = Draft(judge, LIMITS[target], builds, set(graph.working_nodes) if buildable else ())
        merge_in_stages(draft)
        merge_horizontally(draft)
        met |= {parts: None for parts in judge.verdicts if not _is_plain_edge(judge.pattern(parts))}
    untouched = Planner(graph)
    return [parts for parts in met if not why_illegal(untouched, nodes_of(parts), LIMITS[target])]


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
    fold, siblings = rule(MergePattern("conv", "pointwise"), (), "fold"), MergePattern("any", "any", True)
    # All pays.
    yield [*edges(("any",), ("any",)), *attention, fold, rule(SIBLING_MATMULS, (), "batch"), rule(siblings)]
    # The vendor's matmul and conv are best left alone.
    yield [*tails, *attention, fold, rule(siblings, _PAIRS)]
    # Attention and folds do not pay, and batches only in pairs.
    yield [*tails, *epilogues, rule(SIBLING_MATMULS, _PAIRS, "batch")]
    # No tail forms, so that each op meets its neighbour alone.
    yield []
