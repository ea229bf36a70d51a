"""Which indices a graph's gathers accept."""

from __future__ import annotations

from collections.abc import Mapping

from opgraph.graph import Graph
from opgraph.ops.dims import size_of


def index_limits(graph: Graph, sizes: Mapping[str, int] | None = None) -> dict[str, int]:
    """For each value that is fed as indices, perhaps through layout ops, the shortest axis that it indexes.

    An index is valid from minus that extent up to one below it.
    """
    limits: dict[str, int] = {}
    for node in graph.nodes:
        if node.kind != "gather":
            continue
        extent = size_of(graph.types[node.inputs[0]].shape[node.attrs["axis"]], sizes or graph.sizes)
        values = [node.inputs[1]]
        while values:
            value = values.pop()
            if value not in graph.producer:
                limits[value] = min(extent, limits.get(value, extent))
            elif (producer := graph.nodes[graph.producer[value]]).kind in ("layout", "view"):
                values += producer.inputs
    return {value: limit for value, limit in limits.items() if value not in graph.literals}
