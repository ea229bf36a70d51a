"""An order for a set of nodes that depends on neither their names nor their order in the file."""

from __future__ import annotations

import zlib
from collections import defaultdict

from opgraph.graph import Graph

_ROUNDS = 3


def canonical_order(graph: Graph, members: set[int]) -> list[int]:
    """Depth first from the last ops, through operands in their order. Producers come first."""
    read = {graph.producer.get(value) for at in members for value in graph.nodes[at].inputs}
    sinks = sorted(members - read)
    if len(sinks) > 1:
        sinks.sort(key=_colours(graph, members).__getitem__)
    order: list[int] = []
    seen: set[int] = set()
    stack = [(at, False) for at in reversed(sinks)]
    while stack:
        at, operands_done = stack.pop()
        if operands_done:
            order.append(at)
        elif at not in seen:
            seen.add(at)
            stack.append((at, True))
            producers = (graph.producer.get(value) for value in reversed(graph.nodes[at].inputs))
            stack.extend((p, False) for p in producers if p is not None and p in members)
    return order


def _colours(graph: Graph, members: set[int]) -> dict[int, int]:
    """A hash of each node's surroundings. Nodes of one colour are, as a rule, interchangeable.

    Where they are not, one group gets two keys. Two groups never get one.
    """
    uses: dict[str, list[tuple[int, int]]] = {}
    colours: dict[int, int] = {}
    for _ in range(_ROUNDS):
        values: dict[str, int] = {}
        next_uses: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for at in sorted(members):
            node = graph.nodes[at]
            operands = [values.get(v) or _leaf_colour(graph, v, uses.get(v, [])) for v in node.inputs]
            results = [
                (
                    sorted(uses.get(v, [])),
                    v in graph.stored_outputs or not graph.readers.get(v, set()) <= members,
                )
                for v in node.outputs
            ]
            attrs = sorted(item for item in node.attrs.items() if item[0] != "shape")
            colours[at] = _hash((node.op, attrs, _extents(graph, node.outputs[0]), operands, results))
            values |= {v: _hash((colours[at], slot)) for slot, v in enumerate(node.outputs)}
            for slot, value in enumerate(node.inputs):
                next_uses[value].append((colours[at], slot))
        uses = next_uses
    return colours


def _leaf_colour(graph: Graph, value: str, uses: list[tuple[int, int]]) -> int:
    if not value:
        return 0
    detail = graph.literals[value].tobytes() if value in graph.literals else sorted(uses)
    return _hash((graph.types[value].dtype, _extents(graph, value), detail))


def _extents(graph: Graph, value: str) -> list[int]:
    return [dim if isinstance(dim, int) else -1 for dim in graph.types[value].shape]


def _hash(value: object) -> int:
    return zlib.crc32(repr(value).encode())
