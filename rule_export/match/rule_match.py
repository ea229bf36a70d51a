"""Whether a rule speaks for a sample: its pattern, then its guard, then its measured types and range."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from featurize import features_of
from featurize.family_features import is_foldable
from featurize.features import Value
from featurize.group_class import class_of
from opgraph.fusion.families import family_of
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from opgraph.graph import Graph
from opgraph.ops.tensors import DTYPES
from rule_export.language.ast import (
    ANYTHING,
    CONSTANT,
    OMITTED,
    SIBLING_MATMULS,
    AttentionPattern,
    Call,
    ClassPattern,
    Condition,
    MergePattern,
    OpPattern,
    Pattern,
    Range,
    Rule,
)
from rule_export.language.guard_logic import demands_of
from rule_export.match.pattern_search import Search

Features = Mapping[str, Value]

MAX_MATCH_COST = 2.0
"""In doublings: a rule abstains beyond four times its measured range."""


def matches(rule: Rule, sample: Sample, features: Features | None = None) -> bool:
    """Whether the rule fires on exactly this sample. Pass `features` to save computing them again."""
    if not pattern_matches(rule.pattern, sample):
        return False
    if not isinstance(rule.pattern, OpPattern) and not takes(rule.rewrite, sample):
        return False
    return fires(rule, features_of(sample) if features is None else features)


def fires(rule: Rule, features: Features) -> bool:
    """Whether a rule whose pattern matches has its say."""
    return all(condition.holds(features) for condition in demands_of(rule)) and not abstains(rule, features)


def pattern_matches(pattern: Pattern, sample: Sample) -> bool:
    if not isinstance(pattern, OpPattern):
        return covers(pattern, class_pattern_of(sample))
    whole = len(pattern.steps) == len(sample.group.working_nodes)
    return whole and any(Search(sample.group).matches(pattern))


def rewrite_of(sample: Sample) -> str:
    """The rewrite that the sample's label measures."""
    if class_pattern_of(sample) == SIBLING_MATMULS:
        return "batch"
    return "fold" if not sample.is_single_op and is_foldable(sample.group) else "fuse"


def takes(rewrite: str, sample: Sample) -> bool:
    """Whether a rule that names classes can give the sample this rewrite."""
    own = rewrite_of(sample)
    return rewrite in (own, "keep") or (rewrite, own) == ("fuse", "fold")


def speaks_for(rule: Rule, particular: ClassPattern | None) -> bool:
    """Whether the rule's pattern covers those classes, and its rewrite is one for them."""
    if not covers(rule.pattern, particular):
        return False
    if rule.rewrite == "fold":
        return particular == MergePattern("conv", "pointwise")
    return rule.rewrite == "keep" or (rule.rewrite == "batch") == (particular == SIBLING_MATMULS)


def covers(general: Pattern, particular: ClassPattern | None) -> bool:
    """Whether `general` matches every merge that `particular` does."""
    if not isinstance(general, MergePattern) or not isinstance(particular, MergePattern):
        return general == particular
    classes = (particular.first, particular.second)
    orders = (classes, classes[::-1]) if general.siblings else (classes,)
    return general.siblings == particular.siblings and any(
        general.first in (first, "any") and general.second in (second, "any") for first, second in orders
    )


def class_pattern_of(sample: Sample) -> ClassPattern | None:
    """The pattern without `any` that matches the sample. None if only a pattern of ops can."""
    return classes_of(sample.group, sample.parts)


def classes_of(graph: Graph, parts: Sequence[Sequence[int]]) -> ClassPattern | None:
    """The pattern without `any` that matches parts, given in run order."""
    if merge := merge_pattern_of(graph, parts):
        return merge
    ends = [graph.nodes[at].kind for part in parts[::2] for at in part]
    is_core = len(parts) == 3 and ends == ["matmul", "matmul"]
    return AttentionPattern() if is_core and _family(graph, parts) == "attention" else None


def merge_pattern_of(graph: Graph, parts: Sequence[Sequence[int]]) -> MergePattern | None:
    """A producer and its consumer, or else siblings of one class or two. Parts are given in run order."""
    classes = [class_of(graph, part) for part in parts]
    if len(parts) < 2 or len(set(classes)) > 2:
        return None
    # The matmuls of a gate are siblings, although the epilogue of one reads the other.
    if not has_edge(graph, parts) or (
        set(classes) == {"matmul"} and _family(graph, parts) == "batched_matmul"
    ):
        return MergePattern(min(classes), max(classes), siblings=True)
    return MergePattern(classes[0], classes[1]) if len(parts) == 2 else None


def has_edge(graph: Graph, parts: Sequence[Sequence[int]]) -> bool:
    """Whether a part reads a result of one before it."""
    earlier: set[int] = set()
    for part in parts:
        if earlier and not all(graph.predecessors[at].isdisjoint(earlier) for at in part):
            return True
        earlier.update(part)
    return False


def _family(graph: Graph, parts: Sequence[Sequence[int]]) -> str:
    return family_of(graph, sorted(at for part in parts for at in part))


def tensors_read(graph: Graph, nodes: Sequence[int]) -> set[str]:
    """The stored values that `nodes` read, literals apart."""
    values = (value for at in nodes for value in graph.nodes[at].inputs)
    return {graph.storage(value) for value in values if value and value not in graph.literals}


def pattern_of(group: Group) -> OpPattern:
    """The group's ops and wiring. It leaves out shapes, attributes and the values of constants."""
    uses = Counter(group.storage(v) for at in group.working_nodes for v in group.nodes[at].inputs)
    terms: dict[str, Call | str] = {"": OMITTED, **dict.fromkeys(group.literals, CONSTANT)}
    terms |= {name: name for name in group.inputs}
    calls: list[Call] = []
    named = 0
    for node in (group.nodes[at] for at in group.working_nodes):
        operands = [terms[group.storage(value)] for value in node.inputs]
        while operands[-1] == OMITTED:
            operands.pop()
        if len(node.outputs) == 1 and uses[node.outputs[0]] == 1:
            terms[node.outputs[0]] = Call(node.op, tuple(operands))
            continue
        results = []
        for value in node.outputs:
            terms[value] = name = f"t{named}" if uses[value] else ANYTHING
            results.append(name)
            named += name != ANYTHING
        while results and results[-1] == ANYTHING:
            results.pop()
        calls.append(Call(node.op, tuple(operands), results=tuple(results)))
    return OpPattern(tuple(calls))


def failed_conditions(rule: Rule, features: Features) -> list[Condition]:
    return [condition for condition in rule.guard if not condition.holds(features)]


def distance(measured: Range, features: Features) -> float:
    """How far a match lies outside a range, in doublings of one more than the feature."""
    value = float(features[measured.feature])
    nearest = min(max(value, measured.low), measured.high)
    return abs(math.log2((value + 1) / (nearest + 1)))


def match_cost(rule: Rule, features: Features) -> float:
    """The mean distance from the rule's measured ranges, weighted by importance. 0 without evidence."""
    ranges = [r for r in rule.evidence.ranges if r.weight] if rule.evidence else []
    return sum(r.weight * distance(r, features) for r in ranges) / (sum(r.weight for r in ranges) or 1)


def measured_types(rule: Rule) -> tuple[str, ...]:
    """The only types that it speaks for. Empty if it speaks for any."""
    return rule.evidence.types if rule.evidence and (rule.rewrite != "keep" or rule.overrules) else ()


def abstains(rule: Rule, features: Features) -> bool:
    """In doubt ops stay as they are, so a veto never does, unless it overrules a compiler on another type."""
    if (types := measured_types(rule)) and features["dtype"] not in types:
        return True
    return rule.rewrite != "keep" and match_cost(rule, features) > MAX_MATCH_COST


def types_among(dtypes: Iterable[Value]) -> tuple[str, ...]:
    """Each once, for a rule's evidence."""
    found = set(dtypes)
    return tuple(dtype for dtype in DTYPES if dtype in found)


def expected_gain_us(rule: Rule, features: Features) -> float:
    """The rule's median measured saving, scaled to the match's size. 0 without evidence."""
    if (evidence := rule.evidence) is None:
        return 0.0
    scale = float(features[evidence.scales_with]) / evidence.measured_at if evidence.scales_with else 1
    return evidence.gain_us * scale
