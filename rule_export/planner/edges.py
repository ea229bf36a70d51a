"""What the order of merges asks of a producer and its consumer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from featurize.group_class import PLAIN
from opgraph.graph import Graph
from opgraph.ops.kinds import VENDORED
from rule_export.language.ast import MergePattern
from rule_export.match.rule_match import tensors_read
from rule_export.planner.facts import Facts
from rule_export.planner.plan import Parts, nodes_of
from rule_export.planner.policy import Offer, Policy


class Edges:
    def __init__(self, facts: Facts, policy: Policy) -> None:
        self.facts = facts
        graph, proposed = facts.graph, set(policy.matches(facts))
        heads = [at for at, node in enumerate(graph.nodes) if node.kind in VENDORED]
        ours = {at for at in heads if (at,) in proposed and isinstance(policy.match(facts, ((at,),)), Offer)}
        bound = {at for at in heads if graph.nodes[at].kind in ("conv", "window")}
        self.epilogues = {
            True: _chains_after(graph, ours | bound, multi_use=True),
            False: _chains_after(graph, ours, multi_use=False),
        }
        """By whether the edge is multi-use, the ops that a reduction gets only after an epilogue was asked.

        The library's kernel is not given up for a chain that a reduction would take for nothing. So these
        follow an op that the policy replaces anyway, or they are multi-use and follow a conv or window.
        """

    def is_among(self, kinds: Iterable[Callable[[Edge], bool]], parts: Parts) -> bool:
        merge = self.facts.pattern(parts)
        if not isinstance(merge, MergePattern):
            return False
        edge = Edge(self, parts, (merge.first, merge.second), merge.siblings)
        return any(takes(edge) for takes in kinds)


@dataclass
class Edge:
    edges: Edges
    parts: Parts
    classes: tuple[str, str]
    is_siblings: bool
    """The matmuls of a gate are, although the epilogue of one reads the other."""

    @property
    def is_plain(self) -> bool:
        """Whether both are pointwise, layout or reduce groups."""
        return self.classes[0] in PLAIN and self.classes[1] in PLAIN

    @cached_property
    def is_multi_use(self) -> bool:
        """Whether a value that passes between the two is read elsewhere too."""
        graph, (producer, consumer) = self.edges.facts.graph, self.parts
        members = set(nodes_of(self.parts))
        passed = (value for value in tensors_read(graph, consumer) if graph.producer.get(value) in producer)
        return any(value in graph.stored_outputs or not graph.readers[value] <= members for value in passed)

    @property
    def is_unclaimed_epilogue(self) -> bool:
        """Whether a reduction would take what could still become an epilogue."""
        into_reduction = self.classes[0] != "reduce" and self.classes[1] == "reduce"
        return into_reduction and not self.edges.epilogues[self.is_multi_use].isdisjoint(self.parts[0])


def _chains_after(graph: Graph, heads: set[int], multi_use: bool) -> set[int]:
    def is_passed_on(value: str) -> bool:
        return multi_use or (value not in graph.stored_outputs and len(graph.readers[value]) == 1)

    reached = set(heads)
    for at in graph.working_nodes if heads else ():
        if graph.nodes[at].kind in ("pointwise", "layout") and any(
            graph.producer.get(value) in reached and is_passed_on(value)
            for value in tensors_read(graph, [at])
        ):
            reached.add(at)
    return reached - heads
