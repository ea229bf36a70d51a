"""The merges of plain groups that the rule engine will meet in a graph, early and late in its fixpoint."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from featurize.group_class import PLAIN
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.graph import Graph
from opgraph.targets import Limits

MAX_OPS = 32
SHUFFLED_ORDERS = 2

Part = tuple[int, ...]
Place = tuple[Part, ...]
"""Where a sample lies in its graph: the nodes of each of its parts."""
Edge = tuple[int, int]


def fusable_nodes(graph: Graph) -> list[int]:
    return [at for at in graph.working_nodes if not graph.nodes[at].opaque]


def plain_edges(graph: Graph) -> list[Edge]:
    """Each producer and consumer that are pointwise, layout or reduce ops, with views passed over."""
    plain = {at for at in graph.working_nodes if graph.nodes[at].kind in PLAIN}
    pairs = ((graph.producer.get(value), at) for value, readers in graph.readers.items() for at in readers)
    return sorted({(a, b) for a, b in pairs if a is not None and a in plain and b in plain})


def walk(graph: Graph, limits: Limits) -> tuple[list[Place], list[Part]]:
    """The legal merges met in a few merge orders, each once, and the groups that the first order ends in."""
    edges = plain_edges(graph)
    untouched = Planner(graph)
    merges: dict[Place, None] = {
        ((a,), (b,)): None for a, b in edges if not why_illegal(untouched, (a, b), limits)
    }
    plans = []
    for order in _merge_orders(graph, edges):
        plans.append(Planner(graph))
        _merge_to_fixpoint(plans[-1], order, limits, merges)
    return list(merges), [group for group in plans[0].groups() if len(group) > 1]


def _merge_orders(graph: Graph, edges: list[Edge]) -> Iterator[list[Edge]]:
    """Shuffles go by the ops and not by position, so that a model's repeated blocks merge alike."""
    yield sorted(edges, key=lambda edge: edge[::-1])
    yield edges[::-1]
    for seed in range(SHUFFLED_ORDERS):
        yield sorted(
            edges, key=lambda e: zlib.crc32(f"{graph.nodes[e[0]].op} {seed} {graph.nodes[e[1]].op}".encode())
        )


def _merge_to_fixpoint(planner: Planner, order: list[Edge], limits: Limits, met: dict[Place, None]) -> None:
    """Makes every legal merge, and adds it to `met`. One that would cycle now may not later."""
    merged = True
    while merged:
        merged = False
        for edge in order:
            place = producer, consumer = tuple(map(planner.group_of, edge))
            if producer == consumer or len(producer) + len(consumer) > MAX_OPS or planner.would_cycle(edge):
                continue
            if place in met or not why_illegal(planner, edge, limits):
                met[place] = None
                planner.merge(edge)
                merged = True
