"""Walks ONNX's protobuf messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

_Item = TypeVar("_Item")

BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
"""The control-flow ops, and the attributes that hold their bodies."""


def body_name(outputs: Iterable[str], attr: str) -> str:
    """A body is known by the first result of the node that runs it."""
    return f"{attr} of {next(filter(None, outputs), '')}"


def bodies_of(node: NodeProto) -> dict[str, GraphProto]:
    """By name, in the order of `BODIES`."""
    graphs = {attr.name: attr.g for attr in node.attribute if attr.HasField("g")}
    attrs = BODIES.get(node.op_type, ()) if node.domain in ("", "ai.onnx") else ()
    return {body_name(node.output, attr): graphs[attr] for attr in attrs if attr in graphs}


def named_graphs(main: GraphProto) -> dict[str, GraphProto]:
    """The main graph, whose name is "", and the bodies at any depth."""
    return {"": main} | {name: g for node in nested_nodes(main.node) for name, g in bodies_of(node).items()}


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph`, and its subgraphs at any depth. Each comes before those inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_initializers(main: GraphProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for graph in all_graphs(main) for tensor in graph.initializer}


def producers(main: GraphProto) -> dict[str, NodeProto]:
    """The node that makes each value, in any subgraph."""
    return {name: node for node in nested_nodes(main.node) for name in node.output}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for attr in node.attribute for graph in graphs_in(attr)]


def graphs_in(attr: AttributeProto) -> Iterable[GraphProto]:
    return [attr.g, *attr.graphs] if attr.HasField("g") else attr.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for holder in (model.graph, *model.functions):
        yield from nested_nodes(holder.node)


def node_count(model: ModelProto) -> int:
    """With the nodes of subgraphs, and without those of functions."""
    return sum(1 for _ in nested_nodes(model.graph.node))


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The main graph's initializers come first."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        yield from _attribute_tensors(attr for node in function.node for attr in node.attribute)


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _attribute_tensors(attr for node in graph.node for attr in node.attribute)


def _attribute_tensors(attrs: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attr in attrs:
        if attr.HasField("t"):
            yield attr.t
        yield from attr.tensors
        for graph in graphs_in(attr):
            yield from _graph_tensors(graph)


def refill(field: Any, items: Iterable[_Item]) -> None:
    """Make `items`, which may come from the repeated `field` itself, its whole content."""
    kept = list(items)
    del field[:]
    field.extend(kept)
