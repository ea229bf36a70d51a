"""Reasoning about guards without a sample: whether one can hold, and whether one implies another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from featurize.registry import FEATURES, Feature, Value
from opgraph.group import family_of
from opgraph.ops import OPS
from rule_export.rules import Condition, MergePattern, Pattern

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


def facts_of(pattern: Pattern) -> list[Condition]:
    """What holds of every match."""
    if isinstance(pattern, MergePattern):
        classes = [pattern.first, pattern.second]
        facts = [Condition("ops", ">=", 2), Condition("launches_saved", "==", 1)]
        facts.append(Condition("edge_bytes", "==" if pattern.siblings else ">", 0))
        if not pattern.siblings:
            roles = zip(("producer_class", "consumer_class"), classes, strict=True)
            facts += [Condition(role, "==", word) for role, word in roles if word != "any"]
    else:
        classes = [OPS[step.op].kind if step.op in OPS else step.op for step in pattern.steps]
        facts = [Condition("ops", "==", len(classes)), Condition("launches_saved", "<", len(classes))]
        if len(classes) == 1:
            facts.append(Condition("bytes_saved", "==", 0))
    if "any" not in classes:
        facts.append(Condition("family", "==", family_of(classes)))
    return facts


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
