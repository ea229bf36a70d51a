"""The fixed patterns that rules form on some models, and how much of the rules' gain those keep."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opgraph.fusion.group import cut
from opgraph.graph import Graph
from rule_export.exporters.patterns.choose_matches import Decider, Match, cover, excerpt, whole_pattern
from rule_export.exporters.patterns.read_tables import Fixed
from rule_export.language.ast import OpPattern, Rule
from rule_export.match.rule_match import pattern_of
from rule_export.planner.plan import PlannedGroup

_OPS_IN_A_NAME = 4


@dataclass(frozen=True)
class Formed:
    """What a format makes of one target's rules."""

    patterns: list[Fixed]
    """In the order in which they take ops."""
    written: list[Fixed]
    """Those of them that a rule names."""
    planned: Mapping[str, Sequence[PlannedGroup]]
    """By model, what the engine fuses."""
    matches: Mapping[str, Sequence[Match]]
    """By model, what the export does."""
    limits: list[str] = field(default_factory=list)
    """A sentence for each thing that the format could not express."""

    @property
    def ops_planned(self) -> int:
        return sum(len(group.nodes) for own in self.planned.values() for group in own)

    @property
    def ops_matched(self) -> int:
        """Those of the engine's that a match holds."""
        planned = {(name, at) for name, own in self.planned.items() for group in own for at in group.nodes}
        return len(
            planned & {(name, at) for name, own in self.matches.items() for m in own for at in m.group.nodes}
        )

    @property
    def gain_kept(self) -> float | None:
        """The export's share of the gain that the rules' evidence expects, or None if it expects none.

        Evidence can rate the parts of a group above the whole, so no model counts for more than its plan.
        """
        whole = {name: sum(group.gain_us for group in own) for name, own in self.planned.items()}
        kept = sum(min(sum(m.group.gain_us for m in own), whole[name]) for name, own in self.matches.items())
        return kept / sum(whole.values()) if sum(whole.values()) > 0 else None


Former = Callable[[Sequence[Rule], str, Mapping[str, Graph]], Formed]


def form_for_onnxscript(rules: Sequence[Rule], target: str, graphs: Mapping[str, Graph]) -> Formed:
    decider = Decider(rules, target)
    planned = {name: decider.plan(graph) for name, graph in graphs.items()}
    written = written_patterns(decider.rules)
    patterns = in_order(written, formed_patterns(written, graphs, planned))
    matches = {name: cover(graph, planned[name], patterns, decider) for name, graph in graphs.items()}
    return Formed(_used(patterns, written, matches), written, planned, matches)


def written_patterns(rules: Iterable[Rule]) -> list[Fixed]:
    """By priority. A pattern that several rules share has the name of the first."""
    by_key: dict[str, Fixed] = {}
    for rule in sorted(rules, key=lambda rule: -rule.priority):
        if isinstance(rule.pattern, OpPattern) and rule.rewrite != "keep":
            by_key.setdefault(rule.pattern.key, Fixed(written_name(rule), rule.pattern))
    return list(by_key.values())


def formed_patterns(
    written: Sequence[Fixed], graphs: Mapping[str, Graph], groups: Mapping[str, Sequence[PlannedGroup]]
) -> list[Fixed]:
    """The ops and wiring of each group that no written pattern matches whole."""
    by_key: dict[str, Fixed] = {}
    for name, graph in graphs.items():
        for group in groups[name]:
            if not whole_pattern(excerpt(graph, group.nodes)[0], group, written):
                pattern = pattern_of(cut(graph, group.nodes).group)
                by_key.setdefault(pattern.key, Fixed(_formed_name(pattern), pattern))
    return list(by_key.values())


def in_order(written: Sequence[Fixed], formed: Sequence[Fixed]) -> list[Fixed]:
    """Written patterns go by priority, and formed ones by size. Single ops come last, as in the engine."""
    largest = max((fixed.size for fixed in written), default=0)
    by_size = sorted(
        formed, key=lambda f: (-f.size, -sum(len(step.operands) for step in f.pattern.steps), f.name)
    )
    order = [*(f for f in by_size if f.size > largest), *written, *(f for f in by_size if f.size <= largest)]
    return sorted(order, key=lambda fixed: fixed.size == 1)


def _used(
    patterns: Sequence[Fixed], written: Sequence[Fixed], matches: Mapping[str, Sequence[Match]]
) -> list[Fixed]:
    """Without the formed patterns whose every match a more general one takes."""
    names = {fixed.name for fixed in written} | {m.fixed.name for own in matches.values() for m in own}
    return [fixed for fixed in patterns if fixed.name in names]


def sightings(formed: Formed) -> dict[str, tuple[Counter[str], dict[str, Rule]]]:
    """For each pattern's name, its matches in each model, and by id the rules that fused them."""
    seen: defaultdict[str, tuple[Counter[str], dict[str, Rule]]] = defaultdict(lambda: (Counter(), {}))
    for model, matches in formed.matches.items():
        for match in matches:
            counts, rules = seen[match.fixed.name]
            counts[model] += 1
            rules.update({rule.id: rule for rule in match.group.rules})
    return dict(seen)


def written_name(rule: Rule) -> str:
    """An identifier, whatever the rule's name holds."""
    word = "_".join(re.findall("[A-Za-z0-9]+", rule.name))[:60]
    return f"{word if word[:1].isalpha() else f'rule_{word}'}_{rule.pattern.key[:6]}"


def _formed_name(pattern: OpPattern) -> str:
    """It depends on the pattern alone, so that a backend may dispatch on it from export to export."""
    ops = list(dict.fromkeys(step.op.lower() for step in pattern.steps))
    return "_".join([*ops[:_OPS_IN_A_NAME], *["etc"] * (len(ops) > _OPS_IN_A_NAME), pattern.key[:6]])
