"""Rewrites a model for fusion: composite ops such as Attention become their parts, and Shape reads move."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import onnx
import onnx_ir as ir

from opgraph.graph import Graph
from opgraph.onnx_io.composites import COMPOSITES, Parts
from opgraph.onnx_io.node_view import MALFORMED
from opgraph.onnx_io.shape_reads import ShapeReads

_FIRST_OPSET_WITH_RANGE = 11


@dataclass(frozen=True)
class Composite:
    original: onnx.NodeProto
    body: str
    """As a node names it."""
    values: frozenset[str]
    """The results of the nodes that took its place."""


def decompose(
    model: ir.Model, graph: Graph, origins: Sequence[ir.Node], nchwc_block: int | None
) -> list[Composite]:
    """In place. `graph` is `model` as imported. A form that is not known stays as it is."""
    opset = _opset(model)
    pairs = [
        (node, origin)
        for node, origin in zip(graph.nodes, origins, strict=True)
        if node.opaque and (origin.domain, origin.op_type) in COMPOSITES
    ]
    if not pairs or opset < _FIRST_OPSET_WITH_RANGE:
        return []
    names, composites = _fresh_names(model), []
    shared: dict[str, dict[Hashable, ir.Value]] = {}
    for node, origin in pairs:
        parts = Parts(origin, graph.types, opset, nchwc_block, names, dict(shared.get(node.body, {})))
        try:
            results = COMPOSITES[origin.domain, origin.op_type](parts)
            if any(value.name for value in origin.outputs[len(results) :]):
                raise ValueError("it has further results")
        except MALFORMED:
            parts.discard()
            continue
        shared[node.body], original = parts.shared, ir.serde.serialize_node(origin)
        old, new = zip(
            *((a, b) for a, b in zip(origin.outputs, results, strict=False) if a.name), strict=True
        )
        assert origin.graph is not None
        ir.convenience.replace_nodes_and_values(origin.graph, origin, [origin], parts.nodes, old, new)
        values = frozenset(str(value.name) for each in parts.nodes for value in each.outputs)
        composites.append(Composite(original, node.body, values))
    return composites


def move_shape_reads(model: ir.Model, graph: Graph, origins: Sequence[ir.Node]) -> bool:
    """In place, frees the values that are read only for their extents. False if nothing changed."""
    pairs = list(zip(graph.nodes, origins, strict=True))
    if not any(node.size_operands for node in graph.nodes) or _opset(model) < _FIRST_OPSET_WITH_RANGE:
        return False
    reads = ShapeReads(graph, _fresh_names(model))
    changes = [
        reads.hoist(origin) for node, origin in pairs if node.opaque and node.op in ("Gather", "Slice")
    ]
    changes += [
        reads.copy_own(origin) for node, origin in pairs if node.op == "Reshape" and node.size_operands
    ]
    return any(changes)


def _opset(model: ir.Model) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))


def _fresh_names(model: ir.Model) -> Iterator[str]:
    graphs = list(model.graphs())
    taken = {value.name for graph in graphs for value in (*graph.inputs, *graph.initializers.values())}
    for node in (node for graph in graphs for node in graph):
        taken.update([node.name, *(value.name for value in node.outputs)])
    return (name for at in count() if (name := f"part.{at}") not in taken)
