"""Has onnx-ir sort a model's nodes, or says why it is not a graph, which onnx-ir does not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from hostutil.errors import ModelError


def put_in_order(model: ir.Model) -> None:
    """Sorts the nodes, in place."""
    graph = model.graph
    graphs = [graph, *(inner for node in graph.all_nodes() for inner in subgraphs(node))]
    defined = [_defined_values(each) for each in graphs]
    for value in (*(value for node in graph for value in values_read(node)), *graph.outputs):
        if value not in defined[0]:
            raise ModelError(f"the value {value.name!r} is read, but nothing produces it")
    if not all(map(_is_sorted, graphs)):
        try:
            graph.sort()
        except ValueError:
            raise ModelError("its nodes form a cycle") from None


def values_read(node: ir.Node) -> list[ir.Value]:
    return [*(value for value in node.inputs if value is not None), *captures(node)]


def captures(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs read."""
    found: list[ir.Value] = []
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values(), *(v for inner in graph for v in inner.outputs)}
        read = (*(value for inner in graph for value in values_read(inner)), *graph.outputs)
        found += (value for value in read if value not in own)
    return list(dict.fromkeys(found))


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH and not attr.is_ref():
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS and not attr.is_ref():
            yield from attr.as_graphs()


def _defined_values(graph: ir.Graph) -> set[ir.Value]:
    given = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    made = [value for node in graph for value in node.outputs if value.name]
    _check_names(graph, [*given, *made])
    return {*given, *made}


def _check_names(graph: ir.Graph, values: list[ir.Value]) -> None:
    texts = [text for node in graph for text in (node.op_type, node.domain, node.name or "")]
    # Protobuf hands over bytes where a string is not UTF-8.
    if not all(isinstance(text, str) for text in (*texts, *(value.name or None for value in values))):
        raise ModelError("it is corrupt: a name is missing or is not text")
    for name, count in Counter(value.name for value in values).items():
        if count > 1:
            raise ModelError(f"the value {name!r} is defined {count} times")


def _is_sorted(graph: ir.Graph) -> bool:
    """`sort` links every node anew, and onnxscript, which imports as it walks, would meet some twice."""
    pending = set(graph)
    for node in graph:
        if any(value.producer() in pending for value in values_read(node)):
            return False
        pending.remove(node)
    return True
