"""The family of a set of ops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from opgraph.graph import Graph

FAMILIES = (
    "attention",
    "batched_matmul",
    "matmul_epilogue",
    "conv",
    "window",
    "gather",
    "horizontal",
    "reduce",
    "layout",
    "pointwise",
)
"""A group's family is the first that fits it."""


def family_of(graph: Graph, nodes: Iterable[int]) -> str:
    members = sorted(at for at in nodes if graph.nodes[at].kind != "view")
    kinds = [graph.nodes[at].kind for at in members]
    if kinds.count("matmul") > 1:
        after = reached_from(graph, members, ("matmul",))
        return "attention" if any(graph.nodes[at].kind == "matmul" for at in after) else "batched_matmul"
    if "matmul" in kinds:
        return "matmul_epilogue"
    for kind in ("conv", "window", "gather"):
        if kind in kinds:
            return kind
    if len(members) > 1 and len(connected_parts(graph, members)) > 1:
        return "horizontal"
    return next((kind for kind in ("reduce", "layout") if kind in kinds), "pointwise")


def producers_of(graph: Graph, at: int) -> Iterator[int]:
    """The nodes whose results the node reads, directly or through views."""
    for value in graph.nodes[at].inputs:
        if (producer := graph.producer.get(graph.storage(value))) is not None:
            yield producer


def connected_parts(graph: Graph, nodes: Iterable[int]) -> list[tuple[int, ...]]:
    """The nodes, without views, in sets with no edge between them. A shared input is no edge."""
    members = {at for at in nodes if graph.nodes[at].kind != "view"}
    part_of: dict[int, list[int]] = {}
    for at in sorted(members):
        part_of[at] = own = [at]
        for producer in graph.predecessors[at] & members:
            if (joined := part_of[producer]) is not own:
                smaller, own = (own, joined) if len(own) <= len(joined) else (joined, own)
                own += smaller
                for member in smaller:
                    part_of[member] = own
    parts = {id(part): part for part in part_of.values()}
    return [tuple(sorted(part)) for part in parts.values()]


def reached_from(graph: Graph, nodes: Collection[int], kinds: Collection[str]) -> set[int]:
    """Those of `nodes` that depend, inside the set, on a node of one of `kinds`."""
    sources: set[int] = set()
    reached: set[int] = set()
    for at in sorted(nodes):
        if not sources.isdisjoint(graph.predecessors[at]):
            reached.add(at)
        if at in reached or graph.nodes[at].kind in kinds:
            sources.add(at)
    return reached
