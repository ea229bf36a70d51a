"""`recompute_per_byte` for many merges in one graph, at a fraction of the cost of making their samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from featurize.loop_sizes import loops_of
from featurize.op_counts import Work, cost_of, work_of
from featurize.strides import Access, accesses_of, looped_accesses
from opgraph.fusion.find_attention import attention_cores
from opgraph.graph import Graph, with_sizes
from opgraph.ops.kinds import VENDORED


class Repeats:
    """Unlike a sample, it takes two views of one input for one tensor, so guards do not use it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        if not graph.is_static:
            types = {value: tensor.with_sizes(graph.sizes) for value, tensor in graph.types.items()}
            nodes = tuple(with_sizes(node, graph.sizes) for node in graph.nodes)
            self._graph = replace(graph, nodes=nodes, types=types)
        self._in_attention = {at for core in attention_cores(graph) for at in core.nodes}
        self._accesses: dict[int, list[Access]] = {}
        self._costs: dict[int, int] = {}
        self._works: dict[tuple[int, ...], Work] = {}

    def per_byte(self, parts: Sequence[tuple[int, ...]]) -> float:
        fused = self._work(tuple(sorted(at for part in parts for at in part)))
        works = list(map(self._work, parts))
        repeated = sum(
            max(fused.evaluations[at] - count, 0) * max(self._costs[at], 1)
            for work in works
            for at, count in work.evaluations.items()
        )
        return round(repeated) / max(sum(work.bytes_moved for work in works) - fused.bytes_moved, 1)

    def _work(self, nodes: tuple[int, ...]) -> Work:
        if nodes not in self._works:
            for at in (at for at in nodes if at not in self._costs):
                self._analyse(at)
            self._works[nodes] = work_of(self._graph, nodes, self._accesses, self._costs)
        return self._works[nodes]

    def _analyse(self, at: int) -> None:
        graph, node = self._graph, self._graph.nodes[at]
        loops = loops_of(graph, node) if node.kind in VENDORED else None
        self._costs[at] = cost_of(node, loops)
        if loops:
            self._accesses[at] = list(looped_accesses(graph, node, loops, at in self._in_attention))
        else:
            self._accesses[at] = accesses_of(graph, node)
