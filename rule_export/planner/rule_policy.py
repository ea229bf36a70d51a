"""What the rules say of one proposed fusion in a graph. Nothing here changes a plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise

from featurize import features_of
from featurize.group_class import class_of
from opgraph.fusion.sampler import KEPT_GROUPS, Sampler
from opgraph.graph import Graph
from opgraph.ops.layout import ShapeError
from rule_export.language.ast import NEEDS, ClassPattern, OpPattern, Rule
from rule_export.language.guard_logic import demands_of
from rule_export.language.printer import format_guard, format_value
from rule_export.match.pattern_search import Search
from rule_export.match.rule_match import (
    Features,
    classes_of,
    distance,
    expected_gain_us,
    failed_conditions,
    fires,
    has_edge,
    match_cost,
    speaks_for,
    tensors_read,
)
from rule_export.planner.plan import Nodes, Refusal

Parts = tuple[Nodes, ...]

_CLEARLY_LARGER = 1.25
"""How many times the gain of what it displaces an offer must bring."""


@dataclass(frozen=True)
class Offer:
    """A rule's wish to run `parts` as one kernel."""

    parts: Parts
    rule: Rule
    precedence: tuple[int, int]
    """The rule's layer, then its priority. Lower goes first."""
    gain_us: float

    def __lt__(self, other: Offer) -> bool:
        return (self.precedence, -self.gain_us, self.parts) < (other.precedence, -other.gain_us, other.parts)


def outweighs(offer: Offer, others: Sequence[Offer]) -> bool:
    """Gain decides where both sides were measured, and otherwise priority. In doubt nothing changes."""
    if all(side.rule.evidence for side in (offer, *others)):
        return offer.gain_us > _CLEARLY_LARGER * sum(other.gain_us for other in others)
    return all(offer.precedence < other.precedence for other in others)


class Judge:
    def __init__(self, graph: Graph, layers: Sequence[Iterable[Rule]], target: str) -> None:
        """Each of `layers` goes before the next, whatever the priorities. A veto wins from any."""
        self.graph = graph
        self._rules: list[Rule] = []
        self._layer: dict[str, int] = {}
        for layer, rules in enumerate(layers):
            for rule in rules:
                if rule.target == target and self._layer.setdefault(rule.id, layer) == layer:
                    self._rules.append(rule)
        self.verdicts: dict[Parts, Offer | Refusal] = {}
        """All that `merge` has said."""
        self._class_rules: dict[tuple[ClassPattern | None, bool], list[Rule]] = {}
        self._has_vetoes = any(rule.rewrite == "keep" for rule in self._rules)
        self._patterns: dict[Parts, ClassPattern | None] = {}
        self._sampler = Sampler(graph)
        # By equality and not by key, which leaves out the order of siblings that some features depend on.
        self._features_of = lru_cache(KEPT_GROUPS)(features_of)
        self.matches = self._search(vetoes=False)
        """For each set of nodes, the rules other than vetoes whose op pattern it matches."""
        self._kept = self._find_kept()

    def pattern(self, parts: Parts) -> ClassPattern | None:
        if parts not in self._patterns:
            self._patterns[parts] = classes_of(self.graph, parts)
        return self._patterns[parts]

    def has_rules_for(self, pattern: ClassPattern) -> bool:
        return bool(self._rules_for(pattern, vetoes=False))

    def features(self, parts: Parts) -> Features | None:
        """None if the parts' shapes cannot be resolved together."""
        try:
            return self._features_of(self._sampler.sample(parts))
        except ShapeError:
            return None

    def merge(self, parts: Parts) -> Offer | Refusal:
        """The word of the rules that name classes on some groups, given in run order."""
        if parts not in self.verdicts:
            rules = self._rules_for(self.pattern(parts), vetoes=False)
            self.verdicts[parts] = self.veto(parts) or self.best(rules, parts)
        return self.verdicts[parts]

    def veto(self, parts: Parts) -> Refusal | None:
        """The `keep` rule that holds one of the parts' ops, or forbids them, or two of them, to merge."""
        if not self._has_vetoes:
            return None
        for at in (at for part in parts for at in part if at in self._kept):
            return Refusal(parts, "veto", f"a veto keeps {self.graph.nodes[at].op} as it is", self._kept[at])
        for some in (parts, *self._pairs_in(parts)):
            for rule in self._rules_for(self.pattern(some), vetoes=True):
                if self._holds_veto(rule, some):
                    return Refusal(parts, "veto", "a veto keeps them apart", rule)
        return None

    def best(self, rules: Sequence[Rule], parts: Parts) -> Offer | Refusal:
        """The best offer among rules whose patterns match, or else why the nearest does not fire."""
        if not rules:
            return Refusal(parts, "uncovered", "no rule matches")
        features = self.features(parts) if any(demands_of(rule) or rule.evidence for rule in rules) else {}
        if features is None:
            return Refusal(parts, "legality", "its shapes cannot be resolved")
        possible = [r for r in rules if r.rewrite not in NEEDS or NEEDS[r.rewrite][0].holds(features)]
        if not possible:
            return Refusal(
                parts, "legality", f"'{rules[0].rewrite}' needs {NEEDS[rules[0].rewrite][1]}", rules[0]
            )
        offers = [
            Offer(parts, rule, (self._layer[rule.id], -rule.priority), expected_gain_us(rule, features))
            for rule in possible
            if fires(rule, features)
        ]
        if offers:
            return _settled(offers)
        nearest = min(possible, key=lambda rule: (len(failed_conditions(rule, features)), -rule.priority))
        return _refusal(nearest, parts, features)

    def _rules_for(self, pattern: ClassPattern | None, vetoes: bool) -> list[Rule]:
        if (rules := self._class_rules.get((pattern, vetoes))) is None:
            rules = [r for r in self._rules if (r.rewrite == "keep") == vetoes and speaks_for(r, pattern)]
            self._class_rules[pattern, vetoes] = rules
        return rules

    def _pairs_in(self, parts: Parts) -> list[Parts]:
        """Those of several parts that a veto of two classes may speak for."""
        if len(parts) < 3:
            return []
        if not has_edge(self.graph, parts):
            return list(pairwise(sorted(parts, key=lambda part: class_of(self.graph, part))))
        reads = {part: tensors_read(self.graph, part) for part in parts}
        return [
            (a, b) for a, b in combinations(parts, 2) if reads[a] & reads[b] or has_edge(self.graph, (a, b))
        ]

    def _holds_veto(self, rule: Rule, parts: Parts) -> bool:
        features = self.features(parts) if rule.guard else {}
        return features is None or fires(rule, features)

    def _find_kept(self) -> dict[int, Rule]:
        return {
            at: rule
            for nodes, rules in self._search(vetoes=True).items()
            for rule in rules
            if self._holds_veto(rule, tuple((at,) for at in nodes))
            for at in nodes
        }

    def _search(self, vetoes: bool) -> dict[Nodes, list[Rule]]:
        search = Search(self.graph)
        found: dict[Nodes, list[Rule]] = {}
        for rule in self._rules:
            if isinstance(rule.pattern, OpPattern) and (rule.rewrite == "keep") == vetoes:
                for nodes in search.matches(rule.pattern):
                    found.setdefault(nodes, []).append(rule)
        return found


def _settled(offers: Sequence[Offer]) -> Offer | Refusal:
    """The first offer, unless its layer asks for different rewrites of the same ops."""
    first = min(offers)
    rivals: dict[str, Offer] = {}
    for offer in sorted(offers):
        if offer.precedence[0] == first.precedence[0]:
            rivals.setdefault(offer.rule.rewrite, offer)
    for offer in rivals.values():
        if all(outweighs(offer, [other]) for other in rivals.values() if other is not offer):
            return offer
    wishes = " and ".join(f"{offer.rule.name!r} would {rewrite} them" for rewrite, offer in rivals.items())
    return Refusal(first.parts, "conflict", f"{wishes}, and neither gains clearly more", first.rule)


def _refusal(rule: Rule, parts: Parts, features: Features) -> Refusal:
    def actual(name: str) -> str:
        value = features[name]
        return f"{name} is {format_value(name, value if isinstance(value, str) else round(value, 4))}"

    if failed := failed_conditions(rule, features):
        reason = "; ".join(f"the guard needs {format_guard([c])}, and {actual(c.feature)}" for c in failed)
        return Refusal(parts, "guard", reason, rule)
    ranges = rule.evidence.ranges if rule.evidence else ()
    worst = max(ranges, key=lambda measured: measured.weight * distance(measured, features))
    low, high = (format_value(worst.feature, end) for end in (worst.low, worst.high))
    cost = match_cost(rule, features)
    reason = f"{actual(worst.feature)}, far outside the measured {low} .. {high} (match cost {cost:.1f})"
    return Refusal(parts, "range", reason, rule)
