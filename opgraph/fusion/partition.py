"""A plan under construction: groups that start as single ops, and merge or split."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, count, islice, product

from opgraph.graph import Graph

_SHORT_SEARCH = 32
"""In edges. Most searches end within it."""
_LONG_SEARCH = 128
"""In edges. Beyond it, only the shorter side of a search is put in another order."""

_Rank = tuple[float, ...]
"""Compared as tuples, and ending in 0, so that there is room on both sides of each."""
_Edges = Mapping[int, set[int]]


class Planner:
    """Holds every node but the views, which edges pass through. A group is known by any of its nodes.

    The groups are kept in a run order, so that a search for a cycle stays between its ends. A long search
    runs from both ends, and so costs what the shorter side does: a much-read value does not slow it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._leader = {at: at for at in graph.working_nodes}
        self._members: dict[int, tuple[int, ...]] = {at: (at,) for at in graph.working_nodes}
        self._rank: dict[int, _Rank] = {at: (at, 0) for at in graph.working_nodes}
        self._after = {at: set(graph.successors[at]) for at in graph.working_nodes}
        self._before = {at: set(graph.predecessors[at]) for at in graph.working_nodes}
        self._moves = count(1)

    def group_of(self, node: int) -> tuple[int, ...]:
        """The nodes that run in one kernel with `node`, in graph order."""
        return self._members[self._leader[node]]

    def groups(self, nodes: Iterable[int] | None = None) -> list[tuple[int, ...]]:
        """The groups that hold `nodes`, or else all, in an order that they can run in."""
        leaders = self._members.keys() if nodes is None else self._leaders(nodes)
        return [self._members[leader] for leader in sorted(leaders, key=self._rank.__getitem__)]

    def nodes_with(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """All the nodes of the groups that hold `nodes`."""
        return tuple(sorted([at for leader in self._leaders(nodes) for at in self._members[leader]]))

    def consumers(self, node: int) -> list[tuple[int, ...]]:
        return sorted(map(self._members.__getitem__, self._after[self._leader[node]]))

    def producers(self, node: int) -> list[tuple[int, ...]]:
        return sorted(map(self._members.__getitem__, self._before[self._leader[node]]))

    def degree(self, node: int) -> int:
        """How many producers and consumers the node's group has."""
        leader = self._leader[node]
        return len(self._after[leader]) + len(self._before[leader])

    def would_cycle(self, nodes: Iterable[int]) -> bool:
        leaders = self._leaders(nodes)
        if len(leaders) < 2 or self._are_adjacent(leaders):
            return False
        ahead, behind = self._between(leaders, self._after), self._between(leaders, self._before)
        # The earliest node of each chain that the leaders lead to, and the latest that leads to them.
        earliest: dict[int, int] = {}
        latest: dict[int, int] = {}
        step = 0
        for step, (later, earlier) in enumerate(zip(ahead, behind, strict=False)):
            if later is not None and not self._after[later].isdisjoint(leaders):
                return True
            if earlier is not None and not self._before[earlier].isdisjoint(leaders):
                return True
            if step < _SHORT_SEARCH:
                continue
            for at in () if later is None else self._members[later]:
                head = self._chains[at]
                earliest[head] = min(at, earliest.get(head, at))
                if at <= latest.get(head, -1):
                    return True
            for at in () if earlier is None else self._members[earlier]:
                head = self._chains[at]
                latest[head] = max(at, latest.get(head, at))
                if at >= earliest.get(head, at + 1):
                    return True
        if step >= _LONG_SEARCH:
            # Two towers that the file holds one after the other. The next rung need not search them again.
            self._move_aside(leaders, *self._sides(leaders))
        return False

    def merge(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """Make one group of those that hold `nodes`. The caller has asked `why_illegal`."""
        leaders = self._leaders(nodes)
        # The leader with the most edges stays, so that they need not be touched.
        kept, members = max(leaders, key=self.degree), self.nodes_with(leaders)
        self._reorder(leaders, kept)
        for gone in leaders - {kept}:
            for edges, reverse in ((self._after, self._before), (self._before, self._after)):
                for other in edges.pop(gone):
                    reverse[other].remove(gone)
                    if other not in leaders:
                        reverse[other].add(kept)
                        edges[kept].add(other)
            self._leader.update(dict.fromkeys(self._members.pop(gone), kept))
        self._members[kept] = members
        return members

    def split(self, pieces: Sequence[tuple[int, ...]]) -> None:
        """One group becomes `pieces`, which come in an order that they can run in."""
        whole = self._leader[pieces[0][0]]
        beside = (*self._rank[whole][:-1], 1 / next(self._moves))
        for other in self._after.pop(whole):
            self._before[other].remove(whole)
        for other in self._before.pop(whole):
            self._after[other].remove(whole)
        del self._members[whole]
        for position, piece in enumerate(pieces):
            leader = piece[0]
            self._members[leader], self._rank[leader] = piece, (*beside, position, 0)
            self._after[leader], self._before[leader] = set(), set()
            self._leader.update(dict.fromkeys(piece, leader))
        for at in chain(*pieces):
            edges = chain(
                product(self.graph.predecessors[at], [at]), product([at], self.graph.successors[at])
            )
            for producer, consumer in (map(self._leader.__getitem__, edge) for edge in edges):
                if producer != consumer:
                    self._after[producer].add(consumer)
                    self._before[consumer].add(producer)

    def _leaders(self, nodes: Iterable[int]) -> set[int]:
        leader = self._leader
        return {leader[at] for at in nodes if at in leader}

    def _are_adjacent(self, leaders: set[int]) -> bool:
        """Whether they are two, and one has the other for its only consumer or producer."""
        if len(leaders) != 2:
            return False
        first, second = leaders
        if first in self._after[second]:
            first, second = second, first
        return second in self._after[first] and 1 in (len(self._after[first]), len(self._before[second]))

    def _between(self, leaders: set[int], edges: _Edges) -> Iterator[int | None]:
        """The other groups that `edges` lead to from `leaders`, without leaving their span of ranks.

        It gives one item for each edge, and None for one that leads to nothing new.
        """
        rank = self._rank
        queue = sorted(leaders, key=rank.__getitem__)
        low, high = rank[queue[0]], rank[queue[-1]]
        queue.pop(-1 if edges is self._after else 0)
        found = set(leaders)
        # Depth first, so that the edges of a much-read value wait until all that lies near is seen.
        stack = [iter(edges[leader]) for leader in queue]
        while stack:
            for other in stack[-1]:
                if other not in found and low < rank[other] < high:
                    found.add(other)
                    stack.append(iter(edges[other]))
                    yield other
                    break
                yield None
            else:
                stack.pop()

    def _reorder(self, leaders: set[int], kept: int) -> None:
        """Ranks `kept` after all that `leaders` depend on, and before all that depends on them."""
        rank, (earlier, later) = self._rank, self._sides(leaders)
        if earlier is None or later is None:
            rank[kept] = self._move_aside(leaders, earlier, later)
            return
        ranks = sorted(rank[leader] for leader in (*earlier, *leaders, *later))
        rank.update(zip([*earlier, kept], ranks, strict=False))
        rank.update(zip(reversed(later), reversed(ranks), strict=False))

    def _sides(self, leaders: set[int]) -> tuple[list[int] | None, list[int] | None]:
        """What lies between them and leads to them, and what they lead to. None for a much longer side."""
        searches = [self._between(leaders, edges) for edges in (self._before, self._after)]
        found: list[list[int]] = [[], []]
        ended = [False, False]
        while not any(ended):
            for side, search in enumerate(searches):
                steps = list(islice(search, _LONG_SEARCH))
                found[side] += (other for other in steps if other is not None)
                ended[side] = len(steps) < _LONG_SEARCH
        earlier, later = (
            sorted(side, key=self._rank.__getitem__) if is_whole else None
            for side, is_whole in zip(found, ended, strict=True)
        )
        return earlier, later

    def _move_aside(self, leaders: set[int], earlier: list[int] | None, later: list[int] | None) -> _Rank:
        """Puts one side just outside the leaders' span, and gives the rank at that end."""
        moved, end, direction = (later or [], max, 1) if earlier is None else (earlier, min, -1)
        anchor = end(self._rank[leader] for leader in leaders)
        # Each move lands nearer to its anchor than all before it did.
        beside = (*anchor[:-1], direction / next(self._moves))
        self._rank.update((other, (*beside, position, 0)) for position, other in enumerate(moved))
        return anchor

    @cached_property
    def _chains(self) -> dict[int, int]:
        """Each node's chain. A chain is a path, the longest first, so each node on it leads to all later."""
        nodes, successors = self.graph.working_nodes, self.graph.successors
        height: dict[int, int] = {}
        for at in reversed(nodes):
            height[at] = 1 + max(map(height.__getitem__, successors[at]), default=0)
        chains: dict[int, int] = {}
        for head in sorted(nodes, key=height.__getitem__, reverse=True):
            free = [] if head in chains else [head]
            while free:
                last = max(free, key=height.__getitem__)
                chains[last] = head
                free = [at for at in successors[last] if at not in chains]
        return chains
