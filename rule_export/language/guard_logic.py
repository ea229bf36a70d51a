"""Reasoning about guards without a sample: whether one can hold, and whether one implies another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from featurize.features import FEATURES, Feature, Value
from featurize.group_class import GROUP_CLASSES, PLAIN
from opgraph.fusion.families import FAMILIES
from opgraph.ops.table import OPS
from rule_export.language.ast import NEEDS, AttentionPattern, Condition, MergePattern, Pattern, Rule

_MATMUL_FAMILIES = ("matmul_epilogue", "batched_matmul", "attention")
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def can_hold(conditions: Sequence[Condition]) -> bool:
    """False is certain. True takes the features to be independent of each other."""
    for name in {condition.feature for condition in conditions}:
        own = [condition for condition in conditions if condition.feature == name]
        values = _telling_values(FEATURES[name], own)
        if not any(all(condition.holds({name: value}) for condition in own) for value in values):
            return False
    return True


def implies(given: Sequence[Condition], wanted: Iterable[Condition]) -> bool:
    return not any(can_hold([*given, replace(c, comparison=_OPPOSITES[c.comparison])]) for c in wanted)


def demands_of(rule: Rule) -> list[Condition]:
    """Its guard, and what its rewrite needs."""
    return [*rule.guard, *_needs(rule.rewrite)]


def facts_of(pattern: Pattern, rewrite: str = "fuse") -> list[Condition]:
    """What holds of every match that can take the rewrite."""
    if isinstance(pattern, AttentionPattern):
        facts = [Condition("family", "==", "attention"), Condition("launches_saved", "==", 2)]
        facts.append(Condition("matmuls", "==", 2))
    elif isinstance(pattern, MergePattern):
        facts = _of_merge(pattern)
    else:
        classes = [OPS[step.op].kind if step.op in OPS else step.op for step in pattern.steps]
        facts = [Condition("ops", "==", len(classes)), Condition("launches_saved", "<", len(classes))]
        if len(classes) == 1:
            facts.append(Condition("bytes_saved", "==", 0))
        made = {name for step in pattern.steps for name in step.results}
        linked = len(classes) == 1 or (len(classes) == 2 and not made.isdisjoint(pattern.steps[1].operands))
        facts += _of_family(classes, maybe_horizontal=not linked)
        if "any" not in classes:
            facts.append(Condition("matmuls", "==", classes.count("matmul")))
            facts += [Condition("matmuls", ">=", 2)] if rewrite == "batch" else []
    return [*facts, *_needs(rewrite)]


def _needs(rewrite: str) -> list[Condition]:
    return [NEEDS[rewrite][0]] if rewrite in NEEDS else []


def _of_merge(pattern: MergePattern) -> list[Condition]:
    classes = [pattern.first, pattern.second]
    facts = [Condition("ops", ">=", 2), *_of_family(classes, maybe_horizontal=pattern.siblings)]
    if pattern.siblings:
        # The epilogue of one matmul of a batch may read another's result.
        apart = [] if set(classes) <= {"matmul", "any"} else [Condition("edge_bytes", "==", 0)]
        return [*facts, *apart, Condition("launches_saved", ">=", 1)]
    roles = zip(("producer_class", "consumer_class"), classes, strict=True)
    facts += [Condition(role, "==", word) for role, word in roles if word != "any"]
    return [*facts, Condition("launches_saved", "==", 1), Condition("edge_bytes", ">", 0)]


def _of_family(classes: Sequence[str], maybe_horizontal: bool) -> list[Condition]:
    """The families that a group of these classes cannot have."""
    if "any" in classes:
        return []
    heaviest = max(classes, key=GROUP_CLASSES.index)
    possible = set(_MATMUL_FAMILIES if heaviest == "matmul" else [heaviest])
    if maybe_horizontal and heaviest in PLAIN:
        possible.add("horizontal")
    facts = [] if heaviest == "conv" else [Condition("foldable", "==", 0)]
    if len(possible) == 1:
        return [*facts, Condition("family", "==", heaviest)]
    return [*facts, *(Condition("family", "!=", family) for family in FAMILIES if family not in possible)]


def _telling_values(feature: Feature, conditions: Sequence[Condition]) -> Sequence[Value]:
    """If any value of the feature meets the conditions, one of these does."""
    if feature.choices:
        return feature.choices
    bounds = [feature.least, *(float(condition.value) for condition in conditions), feature.most]
    marks = sorted(set(filter(math.isfinite, bounds)))
    values: list[float]
    if feature.is_whole:
        values = [math.floor(mark) + step for mark in marks for step in (0, 1)]
    else:
        values = [*marks, *((low + high) / 2 for low, high in pairwise(marks)), 2 * marks[-1] + 1]
    return [value for value in values if feature.least <= value <= feature.most]
