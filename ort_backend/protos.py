"""Walks ONNX's protobuf messages, in which ONNX Runtime's models are edited."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

_Item = TypeVar("_Item")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for attr in node.attribute for g in ([attr.g] if attr.HasField("g") else attr.graphs)]


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for holder in (model.graph, *model.functions):
        yield from nested_nodes(holder.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        for attr in node.attribute:
            yield from [attr.t] if attr.HasField("t") else attr.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, then every name that its subgraphs use, which includes what they capture."""
    inner = list(nested_nodes([node]))
    returned = (value.name for each in inner for graph in subgraphs(each) for value in graph.output)
    return [name for name in (*(name for each in inner for name in each.input), *returned) if name]


def refill(field: Any, items: Iterable[_Item]) -> None:
    """Make `items`, which may come from the repeated `field` itself, its whole content."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def needed_nodes(nodes: Iterable[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on, producers first, in an order that only the wiring decides.

    Where two nodes make one value, the later one counts.
    """
    listed = list(nodes)
    producer = {name: at for at, node in enumerate(listed) for name in node.output}
    order: list[NodeProto] = []
    seen: set[int] = set()
    stack = [(producer[name], False) for name in reversed(list(outputs)) if name in producer]
    while stack:
        at, operands_done = stack.pop()
        if operands_done:
            order.append(listed[at])
        elif at not in seen:
            seen.add(at)
            stack.append((at, True))
            stack += [
                (producer[name], False) for name in reversed(names_read(listed[at])) if name in producer
            ]
    return order


def drop_unneeded(graph: GraphProto) -> None:
    """Sort the nodes, and remove those and the constants that no output depends on."""
    outputs = [value.name for value in graph.output]
    refill(graph.node, needed_nodes(graph.node, outputs))
    used = {name for node in graph.node for name in (*names_read(node), *node.output)}
    used.update(outputs, (value.name for value in graph.input))
    for field in (graph.initializer, graph.value_info):
        for at in reversed(range(len(field))):
            if field[at].name not in used:
                del field[at]
