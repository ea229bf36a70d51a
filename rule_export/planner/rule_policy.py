"""Rules as a policy: what they say of one proposed fusion. Nothing here changes a plan."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from weakref import WeakKeyDictionary

from featurize.features import FEATURES
from featurize.group_class import class_of
from opgraph.graph import Graph
from rule_export.language.ast import (
    NEEDS,
    AttentionPattern,
    ClassPattern,
    Condition,
    MergePattern,
    OpPattern,
    Rule,
)
from rule_export.language.guard_logic import demands_of
from rule_export.language.printer import format_guard, format_value
from rule_export.match.pattern_search import Search
from rule_export.match.rule_match import (
    Features,
    distance,
    expected_gain_us,
    failed_conditions,
    fires,
    has_edge,
    match_cost,
    measured_types,
    speaks_for,
    tensors_read,
)
from rule_export.planner.facts import Facts
from rule_export.planner.plan import Nodes, Parts, Refusal, nodes_of
from rule_export.planner.policy import Offer, Policy, outweighs


@dataclass(frozen=True)
class _Found:
    """What the patterns of ops match in one graph."""

    matches: Mapping[Nodes, list[Rule]]
    """By the rules other than vetoes."""
    kept: Mapping[int, Rule]
    """The ops that a veto keeps as they are."""


class RulePolicy(Policy):
    def __init__(self, rules: Iterable[Rule], target: str, starter: Iterable[Rule] = ()) -> None:
        """`rules` go before `starter`, whatever the priorities. A veto wins from either."""
        self._rules: list[Rule] = []
        self._layer: dict[str, int] = {}
        for layer, own in enumerate((rules, starter)):
            for rule in own:
                if rule.target == target and self._layer.setdefault(rule.id, layer) == layer:
                    self._rules.append(rule)
        self._class_rules: dict[tuple[ClassPattern | None, bool], list[Rule]] = {}
        self._has_vetoes = any(rule.rewrite == "keep" for rule in self._rules)
        self._found: WeakKeyDictionary[Facts, _Found] = WeakKeyDictionary()

    def merge(self, facts: Facts, parts: Parts) -> Offer | Refusal:
        return self._best(facts, self._rules_for(facts.pattern(parts), vetoes=False), parts)

    def considers(self, pattern: ClassPattern) -> bool:
        return bool(self._rules_for(pattern, vetoes=False))

    def veto(self, facts: Facts, parts: Parts) -> Refusal | None:
        """The `keep` rule that holds one of the parts' ops, or forbids them, or two of them, to merge."""
        if not self._has_vetoes:
            return None
        kept = self._found_in(facts).kept
        for at in (at for part in parts for at in part if at in kept):
            return Refusal(parts, "veto", f"a veto keeps {facts.graph.nodes[at].op} as it is", kept[at])
        for some in (parts, *_pairs_in(facts.graph, parts)):
            for rule in self._rules_for(facts.pattern(some), vetoes=True):
                if _holds_veto(facts, rule, some):
                    return Refusal(parts, "veto", "a veto keeps them apart", rule)
        return None

    def matches(self, facts: Facts, rewrite: str = "") -> Collection[Nodes]:
        found = self._found_in(facts).matches
        return [nodes for nodes in found if any(rewrite in ("", rule.rewrite) for rule in found[nodes])]

    def match(self, facts: Facts, parts: Parts) -> Offer | Refusal:
        return self._best(facts, self._found_in(facts).matches[nodes_of(parts)], parts)

    def _best(self, facts: Facts, rules: Sequence[Rule], parts: Parts) -> Offer | Refusal:
        """The best offer among rules whose patterns match, or else why the nearest does not fire."""
        if not rules:
            return Refusal(parts, "uncovered", "no rule matches")
        features = facts.features(parts) if any(demands_of(rule) or rule.evidence for rule in rules) else {}
        if features is None:
            return Refusal(parts, "legality", "its shapes cannot be resolved")
        possible = [r for r in rules if r.rewrite not in NEEDS or NEEDS[r.rewrite][0].holds(features)]
        if not possible:
            return Refusal(
                parts, "legality", f"'{rules[0].rewrite}' needs {NEEDS[rules[0].rewrite][1]}", rules[0]
            )
        offers = [
            Offer(parts, r.rewrite, expected_gain_us(r, features), (self._layer[r.id], -r.priority), r)
            for r in possible
            if fires(r, features)
        ]
        if offers:
            return _without_conflict(offers)
        misses = [(miss, at) for at, rule in enumerate(possible) if (miss := _miss(rule, features))]
        if not misses:
            return Refusal(parts, "uncovered", "no rule matches")
        return _refusal(possible[min(misses)[1]], parts, features)

    def _rules_for(self, pattern: ClassPattern | None, vetoes: bool) -> list[Rule]:
        if (rules := self._class_rules.get((pattern, vetoes))) is None:
            rules = [r for r in self._rules if (r.rewrite == "keep") == vetoes and speaks_for(r, pattern)]
            self._class_rules[pattern, vetoes] = rules
        return rules

    def _found_in(self, facts: Facts) -> _Found:
        if facts not in self._found:
            search = Search(facts.graph)
            matches: dict[Nodes, list[Rule]] = {}
            vetoes: dict[Nodes, list[Rule]] = {}
            for rule in self._rules:
                for nodes in search.matches(rule.pattern) if isinstance(rule.pattern, OpPattern) else ():
                    (vetoes if rule.rewrite == "keep" else matches).setdefault(nodes, []).append(rule)
            kept = {
                at: rule
                for nodes, rules in vetoes.items()
                for rule in rules
                if _holds_veto(facts, rule, tuple((at,) for at in nodes))
                for at in nodes
            }
            self._found[facts] = _Found(matches, kept)
        return self._found[facts]


def fusing_all(target: str, *guard: Condition) -> list[Rule]:
    """Rules that fold, fuse and batch whatever meets `guard`."""
    edges, siblings = MergePattern("any", "any"), MergePattern("any", "any", siblings=True)
    return [
        *(Rule("fuse_all", target, pattern, guard) for pattern in (AttentionPattern(), edges, siblings)),
        Rule("batch_all", target, siblings, guard, "batch"),
        Rule("fold_all", target, edges, guard, "fold", priority=100),
    ]


def _pairs_in(graph: Graph, parts: Parts) -> list[Parts]:
    """Those of several parts that a veto of two classes may speak for."""
    if len(parts) < 3:
        return []
    if not has_edge(graph, parts):
        return list(pairwise(sorted(parts, key=lambda part: class_of(graph, part))))
    reads = {part: tensors_read(graph, part) for part in parts}
    return [(a, b) for a, b in combinations(parts, 2) if reads[a] & reads[b] or has_edge(graph, (a, b))]


def _holds_veto(facts: Facts, rule: Rule, parts: Parts) -> bool:
    features = facts.features(parts) if rule.guard else {}
    return features is None or fires(rule, features)


def _without_conflict(offers: Sequence[Offer]) -> Offer | Refusal:
    """The first offer, unless its layer asks for different rewrites of the same ops."""
    first = min(offers)
    rivals: dict[str, Offer] = {}
    for offer in sorted(offers):
        if offer.precedence[0] == first.precedence[0]:
            rivals.setdefault(offer.rewrite, offer)
    for offer in rivals.values():
        if all(outweighs(offer, [other]) for other in rivals.values() if other is not offer):
            return offer
    wishes = " and ".join(f"{offer.name!r} would {rewrite} them" for rewrite, offer in rivals.items())
    return Refusal(first.parts, "conflict", f"{wishes}, and neither gains clearly more", first.rule)


def _miss(rule: Rule, features: Features) -> tuple[int, float, int] | None:
    """How many thresholds fail, and by how much. None if the rule is about another kind of group."""
    failed = failed_conditions(rule, features)
    if not all(FEATURES[c.feature].has_thresholds for c in failed):
        return None
    ends = ((float(features[c.feature]), float(c.value)) for c in failed)
    return len(failed), sum(abs(x - end) / (abs(x) + abs(end) or 1) for x, end in ends), -rule.priority


def _refusal(rule: Rule, parts: Parts, features: Features) -> Refusal:
    def actual(name: str) -> str:
        value = features[name]
        return f"{name} is {format_value(name, value if isinstance(value, str) else round(value, 4))}"

    if failed := failed_conditions(rule, features):
        reason = "; ".join(f"the guard needs {format_guard([c])}, and {actual(c.feature)}" for c in failed)
        return Refusal(parts, "guard", reason, rule)
    if (types := measured_types(rule)) and features["dtype"] not in types:
        return Refusal(parts, "range", f"{actual('dtype')}, and it was measured on {', '.join(types)}", rule)
    ranges = rule.evidence.ranges if rule.evidence else ()
    worst = max(ranges, key=lambda measured: measured.weight * distance(measured, features))
    low, high = (format_value(worst.feature, end) for end in (worst.low, worst.high))
    cost = match_cost(rule, features)
    reason = f"{actual(worst.feature)}, far outside the measured {low} .. {high} (match cost {cost:.1f})"
    return Refusal(parts, "range", reason, rule)
