"""Chooses the matches of fixed patterns that the rules would fuse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from opgraph.fusion.partition import Planner
from opgraph.graph import Graph
from rule_export.exporters.patterns.read_tables import Fixed
from rule_export.language.ast import Rule
from rule_export.match.pattern_search import Search
from rule_export.planner.plan import Nodes, PlannedGroup
from rule_export.planner.plan_graph import plan_by_rules


@dataclass(frozen=True)
class Match:
    fixed: Fixed
    group: PlannedGroup


class Decider:
    """Asks the rules, with their guards, ranges, priorities and vetoes, about a few ops at a time."""

    def __init__(self, rules: Sequence[Rule], target: str) -> None:
        self.rules, self.target = [rule for rule in rules if rule.target == target], target
        self._known: dict[Hashable, tuple[PlannedGroup, ...]] = {}

    def plan(self, graph: Graph) -> tuple[PlannedGroup, ...]:
        return plan_by_rules(graph, self.rules, self.target, explained=False).groups

    def plan_alone(self, graph: Graph, nodes: Collection[int]) -> list[PlannedGroup]:
        """The groups that `nodes` form if no other op may join them."""
        alone, places = excerpt(graph, nodes)
        if (key := _key(alone)) not in self._known:
            self._known[key] = self.plan(alone)
        return [_moved(group, places) for group in self._known[key]]

    def fused(self, graph: Graph, nodes: Collection[int]) -> PlannedGroup | None:
        """The one kernel that the rules make of `nodes`, if they do. It may still close a cycle."""
        return next((g for g in self.plan_alone(graph, nodes) if len(g.nodes) == len(nodes)), None)


def cover(
    graph: Graph, groups: Sequence[PlannedGroup], patterns: Sequence[Fixed], decider: Decider
) -> list[Match]:
    """Each of the plan's `groups` that is a pattern, and of any other group the parts that are."""
    matches = []
    for group in groups:
        alone, places = excerpt(graph, group.nodes)
        if fixed := whole_pattern(alone, group, patterns):
            matches.append(Match(fixed, group))
        else:
            parts = first_come(alone, patterns, decider)
            matches += (Match(part.fixed, _moved(part.group, places)) for part in parts)
    return matches


def whole_pattern(alone: Graph, group: PlannedGroup, patterns: Sequence[Fixed]) -> Fixed | None:
    """The pattern that matches all of the group's excerpt. That of one of its own rules goes first."""
    own, search = {rule.pattern.key for rule in group.rules}, Search(alone)
    ops = Counter(node.op for node in alone.nodes)
    alike = [fixed for fixed in patterns if fixed.size == len(group.nodes) and fixed.ops <= ops]
    alike.sort(key=lambda fixed: fixed.pattern.key not in own)
    return next((fixed for fixed in alike if any(places_of(search, fixed, set(alone.working_nodes)))), None)


def first_come(graph: Graph, patterns: Sequence[Fixed], decider: Decider) -> Iterator[Match]:
    """Each pattern in turn takes the ops that are still free."""
    search, planner, free = Search(graph), Planner(graph), set(graph.working_nodes)
    ops = Counter(node.op for node in graph.nodes)
    for fixed in (fixed for fixed in patterns if fixed.ops <= ops):
        for nodes in places_of(search, fixed, free):
            if not planner.would_cycle(nodes) and (group := decider.fused(graph, nodes)):
                planner.merge(nodes)
                free.difference_update(nodes)
                yield Match(fixed, group)


def places_of(search: Search, fixed: Fixed, free: set[int]) -> Iterator[Nodes]:
    """The matches among the nodes `free`, which may shrink meanwhile. Of siblings, only the first."""
    if len(fixed.pieces) == 1:
        yield from (nodes for nodes in list(search.matches(fixed.pattern)) if free.issuperset(nodes))
        return
    left = set(free)
    for piece in fixed.pieces:
        if (nodes := next(filter(left.issuperset, search.matches(piece)), None)) is None:
            return
        left.difference_update(nodes)
    yield tuple(sorted(free - left))


def excerpt(graph: Graph, nodes: Collection[int]) -> tuple[Graph, list[int]]:
    """`nodes` and the views that they read through, as a graph; and the place of each in `graph`."""
    members, views = set(nodes), set()
    for value in (value for at in members for value in graph.nodes[at].inputs):
        while value != graph.storage(value):
            views.add(graph.producer[value])
            value = graph.nodes[graph.producer[value]].inputs[0]
    places = sorted(members | views)
    own = tuple(graph.nodes[at] for at in places)
    values = dict.fromkeys(value for node in own for value in (*node.inputs, *node.outputs) if value)
    values |= dict.fromkeys(value for node in own for value, _ in node.size_operands)
    made = {value for node in own for value in node.outputs}
    outputs = (
        value
        for at in sorted(members)
        for value in graph.nodes[at].outputs
        if value in graph.stored_outputs or not members.issuperset(graph.readers.get(value, ()))
    )
    literals = {value: graph.literals[value] for value in values if value in graph.literals}
    constants = graph.constants.intersection(values)
    inputs = (value for value in values if not (value in made or value in literals or value in constants))
    types = {value: graph.types[value] for value in values}
    return Graph(own, tuple(inputs), tuple(outputs), types, literals, graph.sizes, constants), places


def _key(alone: Graph) -> Hashable:
    """Equal for excerpts that differ only in their names."""
    number = {value: at for at, value in enumerate(alone.types)}
    return (
        tuple((n.op, *map(number.get, (*n.inputs, *n.outputs)), *n.attrs.items()) for n in alone.nodes),
        tuple(tuple(dims for _, dims in node.size_operands) for node in alone.nodes),
        tuple((t, value in alone.constants, value in alone.outputs) for value, t in alone.types.items()),
        tuple((number[value], content.tobytes()) for value, content in alone.literals.items()),
        tuple(alone.sizes.items()),
    )


def _moved(group: PlannedGroup, places: Sequence[int]) -> PlannedGroup:
    return replace(group, nodes=tuple(places[at] for at in group.nodes))
