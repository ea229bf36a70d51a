"""The patterns that a rule may have: the classes of a decision's parts, or those with one side left open."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from discovery.dataset.decision_kind import DecisionKind, class_pattern
from featurize.group_class import PLAIN
from rule_export.language.ast import Condition, MergePattern, Rule

_NOT_FOLDABLE = Condition("foldable", "==", 0)


def scopes_of(decision_kinds: Collection[DecisionKind], vetoes_for: str = "") -> list[Rule]:
    """Each as a rule with no learned condition yet. The first wins a draw: open patterns, and known types.

    `vetoes_for` is a target whose compiler fuses by default, where a rule to fuse would only repeat that.
    """
    if vetoes_for:
        return _veto_scopes(decision_kinds, vetoes_for)
    folds = any(decision_kind.rewrite == "fold" for decision_kind in decision_kinds)
    scopes = {scope.id: scope for decision_kind in decision_kinds for scope in _scopes(decision_kind)}
    return sorted(
        (_beside_folds(scope) if folds else scope for scope in scopes.values()),
        key=lambda scope: (-scope.pattern.key.count("any"), -len(scope.guard), scope.name),
    )


def _veto_scopes(decision_kinds: Collection[DecisionKind], target: str) -> list[Rule]:
    merges = [kind.pattern for kind in decision_kinds if isinstance(kind.pattern, MergePattern)]
    named = {f"store_{merge.first}": MergePattern(merge.first, "any") for merge in merges}
    named |= {f"store_for_{merge.second}": MergePattern("any", merge.second) for merge in merges}
    scopes = [("store", MergePattern("any", "any")), *sorted(named.items())]
    return [Rule(name, target, pattern, (), "keep") for name, pattern in scopes]


def _scopes(decision_kind: DecisionKind) -> Iterator[Rule]:
    pattern = decision_kind.pattern
    if decision_kind.rule_kind == "takeover":
        name, dtype = f"take_over_{decision_kind.op_class}", decision_kind.given[0]
        scope = Rule(name, "", class_pattern(decision_kind.op_class))
        yield replace(scope, name=name + f"_{dtype.value}" * (dtype.value != "f32"), guard=(dtype,))
        # A library's matmul or conv for one type says nothing of that for another.
        if not decision_kind.is_dense:
            yield scope
    elif not isinstance(pattern, MergePattern) or decision_kind.rewrite == "fold":
        yield Rule(decision_kind.name, "", pattern, (), decision_kind.rewrite)
    elif decision_kind.rewrite == "batch":
        yield Rule("matmul_beside_matmul", "", pattern, (), "batch")
    elif pattern.siblings:
        yield Rule("siblings_in_one_launch", "", MergePattern("any", "any", siblings=True))
    else:
        yield from _edge_scopes(pattern)


def _edge_scopes(pattern: MergePattern) -> Iterator[Rule]:
    first, second = pattern.first, pattern.second
    yield Rule(f"{first}_into_{second}", "", pattern)
    if first not in PLAIN:
        yield Rule(f"{first}_takes_epilogue", "", MergePattern(first, "any"))
    if second not in PLAIN:
        yield Rule(f"{second}_takes_prologue", "", MergePattern("any", second))
    family = max(first, second, key=lambda name: (name not in PLAIN, name in PLAIN and PLAIN.index(name)))
    if family in ("layout", "reduce", "gather", "attention"):
        yield Rule(
            f"merge_with_{family}", "", MergePattern("any", "any"), (Condition("family", "==", family),)
        )


def _beside_folds(scope: Rule) -> Rule:
    """A rule that fuses into a conv leaves alone what folds, or the two rewrites would conflict."""
    clashes = scope.rewrite == "fuse" and scope.pattern.key in ("conv->pointwise", "conv->any")
    return replace(scope, guard=(_NOT_FOLDABLE,)) if clashes else scope
