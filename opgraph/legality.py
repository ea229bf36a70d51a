"""What one kernel may run. Rules decide what pays; only this decides what is allowed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from opgraph.dims import Dim
from opgraph.graph import Graph, Node
from opgraph.group import cut
from opgraph.layouts import ShapeError
from opgraph.plan import Planner


@dataclass(frozen=True)
class Limits:
    max_ops: int
    max_buffers: int
    """Inputs and outputs together. On CUDA each is a kernel parameter, and those hold 4 KB in all."""


LIMITS = {"cpu": Limits(max_ops=64, max_buffers=128), "cuda": Limits(max_ops=64, max_buffers=128)}


def why_illegal(planner: Planner, members: Collection[int], limits: Limits) -> str:
    """Why the groups that hold the nodes `members` cannot become one, or "" if they can."""
    graph = planner.graph
    nodes = planner.nodes_with(members)
    for at in nodes:
        if reason := graph.nodes[at].opaque:
            return f"{graph.nodes[at].op} is opaque: {reason}"
    if len(nodes) > limits.max_ops:
        return f"it would hold {len(nodes)} ops, and a kernel holds {limits.max_ops}"
    if len({_rows(graph, graph.nodes[at]) for at in nodes if graph.nodes[at].kind == "reduce"}) > 1:
        return "its reductions run over different rows"
    if planner.would_cycle(nodes):
        return "it would make a cycle: an op outside it lies between its ops"
    try:
        group = cut(graph, nodes).group
    except ShapeError as error:
        return f"its shapes cannot be resolved: {error}"
    if not group.outputs:
        return "nothing reads its results"
    if (buffers := len(group.inputs) + len(group.outputs)) > limits.max_buffers:
        return f"it would take {buffers} tensors, and a kernel takes {limits.max_buffers}"
    return ""


def _rows(graph: Graph, node: Node) -> tuple[tuple[bool, Dim], ...]:
    """The reduced and kept extents in turn, with neighbours of one sort multiplied together."""
    runs: list[tuple[bool, Dim]] = []
    for axis, dim in enumerate(graph.types[node.inputs[0]].shape):
        reduced = axis in node.attrs["axes"]
        if runs and runs[-1][0] == reduced:
            runs[-1] = (reduced, runs[-1][1] * dim)
        elif dim != 1:
            runs.append((reduced, dim))
    return tuple(runs)
