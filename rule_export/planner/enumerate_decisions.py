"""The decisions that the planner meets in a graph, found by running it under stand-in rules."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from featurize.family_features import is_foldable
from featurize.group_class import PLAIN
from featurize.recompute import Repeats
from opgraph.fusion.families import family_of
from opgraph.fusion.group import cut
from opgraph.graph import Graph
from opgraph.ops.kinds import VENDORED
from opgraph.targets import DEFAULT_TARGET, Limits
from rule_export.language.ast import (
    SIBLING_MATMULS,
    AttentionPattern,
    Condition,
    MergePattern,
    Pattern,
    Rule,
)
from rule_export.match.rule_match import Features
from rule_export.planner.facts import Facts
from rule_export.planner.merge_loop import Draft
from rule_export.planner.merge_order import PHASES, run_phases
from rule_export.planner.plan import Parts, nodes_of
from rule_export.planner.rule_policy import RulePolicy

_PHASES = [phase for phase in PHASES if phase.name != "cuts"]
"""Which cuts come up depends on the real rules, so active learning finds them."""
_FOLD = MergePattern("conv", "pointwise")
_CHEAP = (Condition("recompute_per_byte", "<=", 0.2),)
"""About what measured rules allow."""
_PAIRS = (Condition("launches_saved", "==", 1),)
"""Refusing larger sets brings up their halves."""


def decisions_in(graph: Graph, limits: Limits) -> list[Parts]:
    """Each legal decision once, as its parts in run order, but for edges between two plain groups."""
    facts = _FewFacts(graph, limits)
    met: dict[Parts, None] = {}
    for rules in _stand_ins():
        draft = _SharedDraft(facts, RulePolicy(rules, DEFAULT_TARGET))
        run_phases(draft, _PHASES)
        met |= {parts: None for parts in draft.verdicts if not _is_plain_edge(facts.pattern(parts))}
    return [parts for parts in met if not facts.why_illegal(nodes_of(parts))]


class _FewFacts(Facts):
    """Works out only the features that the stand-ins and their rewrites ask for."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        super().__init__(graph, limits)
        self._repeats = Repeats(graph)
        self._few: dict[Parts, Features] = {}

    def features(self, parts: Parts) -> Features:
        if parts not in self._few:
            nodes, pattern = nodes_of(parts), self.pattern(parts)
            is_edge = isinstance(pattern, MergePattern) and not pattern.siblings
            may_fold = pattern == _FOLD and not self.why_illegal(nodes)
            self._few[parts] = {
                "recompute_per_byte": self._repeats.per_byte(parts) if is_edge else 0,
                "launches_saved": len(parts) - 1,
                "foldable": int(may_fold and is_foldable(cut(self.graph, nodes).group)),
                "family": family_of(self.graph, nodes) if pattern == SIBLING_MATMULS else "",
            }
        return self._few[parts]


class _SharedDraft(Draft):
    """Shares what it finds out about legality with the other stand-ins."""

    def why_not(self, nodes: Collection[int], rewrite: str = "fuse") -> str:
        if self.planner.would_cycle(nodes):
            return "it would make a cycle"
        return self.facts.why_illegal(self.planner.nodes_with(nodes))


def _is_plain_edge(pattern: Pattern | None) -> bool:
    return (
        isinstance(pattern, MergePattern)
        and not pattern.siblings
        and {pattern.first, pattern.second} <= {*PLAIN}
    )


def _stand_ins() -> Iterator[list[Rule]]:
    """A set of rules for each way that measuring may come out."""

    def rule(pattern: Pattern, guard: tuple[Condition, ...] = (), rewrite: str = "fuse") -> Rule:
        return Rule("stand_in", DEFAULT_TARGET, pattern, guard, rewrite, 100 if rewrite == "fold" else 50)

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
