"""A plan under construction: groups that start as single ops and grow by merging."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from opgraph.graph import Graph


class Planner:
    """Holds every node but the views, which edges pass through. A group is known by any of its nodes.

    The groups are kept in a run order, so that a search for a cycle stays between its ends.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._leader = {at: at for at in graph.working_nodes}
        self._members: dict[int, tuple[int, ...]] = {at: (at,) for at in graph.working_nodes}
        self._rank = dict(self._leader)
        self._after: dict[int, set[int]] = {at: set() for at in graph.working_nodes}
        self._before: dict[int, set[int]] = {at: set() for at in graph.working_nodes}
        for value, readers in graph.readers.items():
            if (producer := graph.producer.get(value)) is not None:
                self._after[producer] |= readers
                for reader in readers:
                    self._before[reader].add(producer)

    def group_of(self, node: int) -> tuple[int, ...]:
        """The nodes that run in one kernel with `node`, in graph order."""
        return self._members[self._leader[node]]

    def groups(self, nodes: Iterable[int] | None = None) -> list[tuple[int, ...]]:
        """The groups that hold `nodes`, or else all, in an order that they can run in."""
        leaders = self._members.keys() if nodes is None else self._leaders(nodes)
        return [self._members[leader] for leader in sorted(leaders, key=self._rank.__getitem__)]

    def nodes_with(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """All the nodes of the groups that hold `nodes`."""
        return tuple(sorted(at for leader in self._leaders(nodes) for at in self._members[leader]))

    def consumers(self, node: int) -> list[tuple[int, ...]]:
        return sorted(self._members[leader] for leader in self._after[self._leader[node]])

    def producers(self, node: int) -> list[tuple[int, ...]]:
        return sorted(self._members[leader] for leader in self._before[self._leader[node]])

    def would_cycle(self, nodes: Iterable[int]) -> bool:
        leaders = self._leaders(nodes)
        return any(self._after[other] & leaders for other in self._between(leaders, self._after))

    def merge(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """Make one group of those that hold `nodes`. The caller has asked `why_illegal`."""
        leaders = self._leaders(nodes)
        kept, members = min(leaders), self.nodes_with(leaders)
        earlier, later = (
            sorted(self._between(leaders, edges), key=self._rank.__getitem__)
            for edges in (self._before, self._after)
        )
        ranks = sorted(self._rank[leader] for leader in (*earlier, *leaders, *later))
        self._rank.update(zip([*earlier, kept], ranks, strict=False))
        self._rank.update(zip(reversed(later), reversed(ranks), strict=False))
        for edges, reverse in ((self._after, self._before), (self._before, self._after)):
            edges[kept] = {other for leader in leaders for other in edges.pop(leader)} - leaders
            for other in edges[kept]:
                reverse[other] -= leaders
                reverse[other].add(kept)
        for leader in leaders:
            del self._members[leader]
        self._members[kept] = members
        self._leader.update(dict.fromkeys(members, kept))
        return members

    def _leaders(self, nodes: Iterable[int]) -> set[int]:
        return {self._leader[at] for at in nodes if at in self._leader}

    def _between(self, leaders: set[int], edges: Mapping[int, set[int]]) -> set[int]:
        """The other groups that `edges` lead to from `leaders`, without leaving their span of ranks."""
        ranks = [self._rank[leader] for leader in leaders]
        low, high = min(ranks, default=0), max(ranks, default=0)
        found, stack = set(leaders), list(leaders)
        while stack:
            for other in edges[stack.pop()]:
                if other not in found and low < self._rank[other] < high:
                    found.add(other)
                    stack.append(other)
        return found - leaders
