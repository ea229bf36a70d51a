"""A rough count of a group's work. It shares kernels out over threads and bounds samples, and is no label."""

from __future__ import annotations

from opgraph.graph import Graph, Node
from opgraph.ops.dims import Dim, product, total
from opgraph.ops.kinds import CONTRACTIONS, VENDORED
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES
from opgraph.type_inference import geometry_of

WORK_A_CYCLE = 16

_WINDOW_COST = 4
"""For each element read. A multiply-add in a register tile costs 1, since it needs no load of its own."""


def work_of(graph: Graph) -> Dim:
    """Bytes moved, plus vector instructions for each element: the two take about equally long."""
    tables = tables_of(graph)
    edge = (graph.types[value] for value in (*graph.inputs, *graph.outputs) if value not in tables)
    moved = (product(tensor.shape) * DTYPES[tensor.dtype].itemsize for tensor in edge)
    return total([*moved, *(_computed(graph, node) for node in graph.nodes)])


def tables_of(graph: Graph) -> set[str]:
    """The values that only gathers read, and so only in part."""
    return {
        graph.storage(node.inputs[0])
        for node in graph.nodes
        if node.kind == "gather"
        and all(graph.nodes[at].kind == "gather" for at in graph.readers[graph.storage(node.inputs[0])])
    }


def terms_of(graph: Graph, node: Node) -> Dim:
    """How many products each result of a matmul or convolution sums."""
    return product(geometry_of(node, graph.types).reduced)


def _computed(graph: Graph, node: Node) -> Dim:
    if node.kind in VENDORED:
        cost = 1 if node.kind in CONTRACTIONS else _WINDOW_COST
        return product(geometry_of(node, graph.types).loops) * cost
    looped = node.inputs[0] if node.kind == "reduce" else node.outputs[0]
    return product(graph.types[looped].shape) * OPS[node.op].cost
