"""Puts nodes in an order that only their wiring decides, and leaves out those that nothing needs.

ONNX Runtime saves nodes in an order that varies from run to run, and plans follow the order. onnx-ir's
sort is stable, so it would keep that variation. The walk that removes it finds the dead nodes too, where
onnx-ir's pass would need a conversion each way for every model that is tried.
"""

from __future__ import annotations

from onnx import GraphProto, NodeProto

from opgraph.files.protos import refill, subgraphs
from opgraph.files.unique_names import defined_names


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, then what its subgraphs capture."""
    captured = (name for graph in subgraphs(node) for name in captured_names(graph))
    return [name for name in (*node.input, *captured) if name]


def captured_names(graph: GraphProto) -> list[str]:
    own = set(defined_names(graph))
    read = (*(name for node in graph.node for name in names_read(node)), *(v.name for v in graph.output))
    return [name for name in dict.fromkeys(read) if name not in own]


def drop_unneeded(graph: GraphProto, keep_order: bool = False) -> None:
    """Sort the nodes, and remove those and the constants that no output depends on, in subgraphs too."""
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        drop_unneeded(inner, keep_order)
    needed = _needed_positions(graph)
    refill(graph.node, (graph.node[at] for at in (sorted(needed) if keep_order else needed)))
    used = {name for node in graph.node for name in (*names_read(node), *node.output)}
    used.update(value.name for value in (*graph.input, *graph.output))
    for field in (graph.initializer, graph.value_info):
        for at in reversed(range(len(field))):
            if field[at].name not in used:
                del field[at]


def _needed_positions(graph: GraphProto) -> list[int]:
    """Depth first from the outputs, producers first. Where two nodes make one value, the later one counts."""
    producer = {name: at for at, node in enumerate(graph.node) for name in node.output}
    order: list[int] = []
    seen: set[int] = set()
    stack = [(producer[value.name], False) for value in reversed(graph.output) if value.name in producer]
    while stack:
        at, operands_done = stack.pop()
        if operands_done:
            order.append(at)
        elif at not in seen:
            seen.add(at)
            stack.append((at, True))
            operands = reversed(names_read(graph.node[at]))
            stack += [(producer[name], False) for name in operands if name in producer]
    return order
