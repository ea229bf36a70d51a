"""Finds the rules that can fire on the same ops: overlapping, conflicting and shadowed ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from opgraph.ops.tensors import Array, TensorType
from rule_export.language.ast import (
    ANYTHING,
    CLASS_PATTERNS,
    CONSTANT,
    OMITTED,
    OP_CLASSES,
    Condition,
    OpPattern,
    Pattern,
    Rule,
)
from rule_export.language.guard_logic import can_hold, demands_of, facts_of, implies
from rule_export.match.pattern_search import Search
from rule_export.match.rule_match import covers, speaks_for


def overlaps(rules: Sequence[Rule]) -> Iterator[tuple[Rule, str]]:
    """For each pair of rules that meet, the rule to look at and what to know about it."""
    for pair in combinations([rule for rule in rules if can_hold(_known(rule))], 2):
        strong, weak = sorted(pair, key=lambda rule: (rule.rewrite != "keep", -rule.priority))
        if strong.target != weak.target or not _meet(strong, weak):
            continue
        other = f"{strong.name!r} (line {strong.at.line})"
        if _shadows(strong, weak):
            yield (
                weak,
                f"{weak.name!r} is shadowed by {other}, which always decides first; narrow or drop one",
            )
        elif strong.rewrite != weak.rewrite:
            winner = "'keep'" if strong.rewrite == "keep" else "a clearly larger gain, or else priority,"
            yield weak, f"{weak.name!r} conflicts with {other}; where both hold, {winner} wins"
        elif strong.rewrite != "keep":
            first = "larger expected gain" if strong.priority == weak.priority else "higher priority"
            yield weak, f"{weak.name!r} overlaps {other}; where both hold, the {first} goes first"


def _known(rule: Rule) -> list[Condition]:
    return [*facts_of(rule.pattern, rule.rewrite), *rule.guard]


def _meet(a: Rule, b: Rule) -> bool:
    if isinstance(a.pattern, OpPattern) and isinstance(b.pattern, OpPattern):
        # Each guard then describes its own ops, and says nothing of the other's.
        differ = len(a.pattern.steps) != len(b.pattern.steps)
        nested = _found_in(a.pattern, b.pattern) or _found_in(b.pattern, a.pattern)
        return nested and (differ or can_hold([*_known(a), *_known(b)]))
    shared = any(speaks_for(a, merge) and speaks_for(b, merge) for merge in CLASS_PATTERNS)
    return shared and can_hold([*_known(a), *_known(b)])


def _shadows(strong: Rule, weak: Rule) -> bool:
    may_abstain = (
        strong.rewrite != "keep" and strong.evidence and (strong.evidence.ranges or strong.evidence.types)
    )
    tied = strong.priority == weak.priority
    if strong.rewrite == weak.rewrite:
        gain_decides = strong.rewrite != "keep" and tied and bool(weak.evidence)
    else:
        gain_decides = strong.rewrite != "keep" and (tied or bool(strong.evidence and weak.evidence))
    if may_abstain or gain_decides:
        return False
    return _generalises(strong.pattern, weak.pattern) and implies(_known(weak), demands_of(strong))


def _generalises(general: Pattern, particular: Pattern) -> bool:
    if isinstance(general, OpPattern) and isinstance(particular, OpPattern):
        return len(general.steps) == len(particular.steps) and _found_in(general, particular)
    return not isinstance(particular, OpPattern) and covers(general, particular)


def _found_in(inner: OpPattern, outer: OpPattern) -> bool:
    """Whether every match of `outer` holds a match of `inner`."""
    if any(step.op in OP_CLASSES for step in outer.steps):
        return inner.key == outer.key
    return any(Search(_plainest_match(outer)).matches(inner))


def _plainest_match(pattern: OpPattern) -> Graph:
    """A graph that has what the pattern asks for, and NaN, which equals nothing, where it does not ask."""
    nodes = []
    literals: dict[str, Array] = {}
    for step in pattern.steps:
        inputs = []
        for slot, operand in enumerate(step.operands):
            name = f"{step.results[0]}.{slot}"
            if isinstance(operand, float) or operand == CONSTANT:
                literals[name] = np.asarray(operand if isinstance(operand, float) else math.nan)
            elif operand != ANYTHING:
                name = "" if operand == OMITTED else str(operand)
            inputs.append(name)
        attrs = dict.fromkeys(OPS[step.op].attrs, math.nan) | dict(step.attrs)
        nodes.append(Node(step.op, tuple(inputs), step.results, attrs))
    types = {value: TensorType("f32", ()) for node in nodes for value in node.inputs}
    return Graph(tuple(nodes), (), (), types, literals)
