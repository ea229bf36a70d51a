"""What the rules say of one proposed fusion in a graph. Nothing here changes a plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from featurize import features_of
from opgraph.graph import Graph
from opgraph.layouts import ShapeError
from opgraph.sample import sample_of
from rule_export.matching import (
    Features,
    covers,
    distance,
    expected_gain_us,
    failed_conditions,
    fires,
    match_cost,
    merge_pattern_of,
)
from rule_export.plans import Nodes, Refusal
from rule_export.printer import format_guard, format_value
from rule_export.rules import MergePattern, OpPattern, Rule
from rule_export.search import Search

Parts = tuple[Nodes, ...]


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


class Judge:
    def __init__(self, graph: Graph, layers: Sequence[Iterable[Rule]], target: str) -> None:
        """Each of `layers` goes before the next, whatever the priorities. A veto wins from any."""
        self.graph = graph
        self._rules: list[Rule] = []
        self._layer: dict[str, int] = {}
        for layer, rules in enumerate(layers):
            for rule in rules:
                applies = rule.target == target and rule.rewrite in ("fuse", "keep")
                if applies and self._layer.setdefault(rule.id, layer) == layer:
                    self._rules.append(rule)
        self.has_sibling_rules = any(
            isinstance(r.pattern, MergePattern) and r.pattern.siblings for r in self._rules
        )
        self._merge_rules: dict[MergePattern | None, list[Rule]] = {None: []}
        self._by_parts: dict[Parts, Features | None] = {}
        self._by_key: dict[str, Features] = {}
        self.matches = self._search("fuse")
        """For each set of nodes, the `fuse` rules whose op pattern it matches."""
        self._kept = self._find_kept()

    def features(self, parts: Parts) -> Features | None:
        """None if the parts' shapes cannot be resolved together."""
        if parts not in self._by_parts:
            try:
                sample = sample_of(self.graph, parts)
            except ShapeError:
                self._by_parts[parts] = None
            else:
                # The key leaves out the order of siblings, which the features of each part depend on.
                self._by_parts[parts] = self._by_key.setdefault(
                    f"{sample.key}{sample.parts}", features_of(sample)
                )
        return self._by_parts[parts]

    def merge(self, parts: Parts) -> Offer | Refusal:
        """The merge rules' word on two groups, given in run order."""
        merge = merge_pattern_of(self.graph, parts)
        if merge and merge.siblings:
            # Their run order may change with other merges, and the verdict must not.
            parts = tuple(sorted(parts))
        return self.veto(parts) or self.best(self._rules_for(parts, "fuse"), parts)

    def veto(self, parts: Parts) -> Refusal | None:
        """The `keep` rule that holds one of the parts' ops, or that forbids two parts to merge."""
        for at in (at for part in parts for at in part if at in self._kept):
            return Refusal(parts, "veto", f"a veto keeps {self.graph.nodes[at].op} as it is", self._kept[at])
        for rule in self._rules_for(parts, "keep"):
            if self._holds_veto(rule, parts):
                return Refusal(parts, "veto", "a veto keeps them apart", rule)
        return None

    def best(self, rules: Sequence[Rule], parts: Parts) -> Offer | Refusal:
        """The best offer among `fuse` rules whose patterns match, or else why the nearest does not fire."""
        if not rules:
            return Refusal(parts, "uncovered", "no rule matches")
        features = self.features(parts) if any(rule.guard or rule.evidence for rule in rules) else {}
        if features is None:
            return Refusal(parts, "legality", "its shapes cannot be resolved")
        offers = [
            Offer(parts, rule, (self._layer[rule.id], -rule.priority), expected_gain_us(rule, features))
            for rule in rules
            if fires(rule, features)
        ]
        if offers:
            return min(offers)
        nearest = min(rules, key=lambda rule: (len(failed_conditions(rule, features)), -rule.priority))
        return _refusal(nearest, parts, features)

    def _rules_for(self, parts: Parts, rewrite: str) -> list[Rule]:
        merge = merge_pattern_of(self.graph, parts)
        if merge is not None and merge not in self._merge_rules:
            self._merge_rules[merge] = [
                rule
                for rule in self._rules
                if isinstance(rule.pattern, MergePattern) and covers(rule.pattern, merge)
            ]
        return [rule for rule in self._merge_rules[merge] if rule.rewrite == rewrite]

    def _holds_veto(self, rule: Rule, parts: Parts) -> bool:
        features = self.features(parts) if rule.guard else {}
        return features is None or fires(rule, features)

    def _find_kept(self) -> dict[int, Rule]:
        return {
            at: rule
            for nodes, rules in self._search("keep").items()
            for rule in rules
            if self._holds_veto(rule, tuple((at,) for at in nodes))
            for at in nodes
        }

    def _search(self, rewrite: str) -> dict[Nodes, list[Rule]]:
        search = Search(self.graph)
        found: dict[Nodes, list[Rule]] = {}
        for rule in self._rules:
            if isinstance(rule.pattern, OpPattern) and rule.rewrite == rewrite:
                for nodes in search.matches(rule.pattern):
                    found.setdefault(nodes, []).append(rule)
        return found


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
