"""Sorts and prunes graphs as protobuf messages, in which ONNX Runtime's models are edited."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import GraphProto, NodeProto

from opgraph.files.protos import nested_nodes, refill, subgraphs


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, then every name that its subgraphs use, which includes what they capture."""
    inner = list(nested_nodes([node]))
    returned = (value.name for each in inner for graph in subgraphs(each) for value in graph.output)
    return [name for name in (*(name for each in inner for name in each.input), *returned) if name]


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
