"""Cuts models into regions, by their structure alone: no policy and no timing has a say.

A region never has a path that leaves it and comes back, so any plan for it is legal in its model. The
largest connected set would be nearly the whole model, so each model is cut twice: see `pieces_of`.

A decision across a cut is never judged: a prologue that follows one matmul or conv and leads into the next,
siblings that share no tensor, or a copy of an op into a later layer, such as a mask into a second attention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from discovery.mining.mine import Model
from opgraph.fusion.families import reached_from
from opgraph.fusion.find_attention import attention_cores
from opgraph.fusion.group import Group, cut
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import Sample, key_of
from opgraph.graph import Graph
from opgraph.ops.dims import product, size_of
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.layout import ShapeError
from opgraph.ops.tensors import DTYPES

MAX_OPS = 128
"""Twice what a kernel holds. It bounds the time that planning takes."""

Nodes = tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """Equal pieces of one model, of two ops or more: a lone op leaves nothing to decide."""

    group: Group
    """At the model's own shapes. It need not be legal as one kernel."""
    model: Model
    places: tuple[Nodes, ...]
    free: Group | None = None
    """As `Sample.free`."""

    @property
    def key(self) -> str:
        return key_of(self.group, self.free)

    @property
    def count(self) -> int:
        return len(self.places)


def graph_of(model: Model) -> Graph:
    """The one that `apply` fuses."""
    return model.optimised or model.graph


def regions_in(models: Iterable[Model], dense: bool = False) -> list[Region]:
    """Without `dense`, what lies between the matmuls and convs. With it, the same joined round them."""
    regions = []
    for model in models:
        graph = graph_of(model)
        places: defaultdict[Sample, list[Nodes]] = defaultdict(list)
        for nodes in pieces_of(graph, dense):
            with suppress(ShapeError):
                if len(nodes) > 1 and (group := cut(graph, nodes).group).outputs:
                    places[Sample.of(group, ())].append(nodes)
        regions += [Region(each.group, model, tuple(found), each.free) for each, found in places.items()]
    return regions


def pieces_of(graph: Graph, dense: bool) -> list[Nodes]:
    """Each op is in one piece. The edges that carry most are joined first, so the lightest are cut.

    Ops other than matmuls and convs join along an edge, or by a tensor that both read. With `dense`, these
    joins follow in turn: each attention, matmuls and convs with what they feed, matmuls that share an
    operand, attention with what feeds it, and a piece that is left with a matmul or conv that reads it.
    """
    planner = Planner(graph)
    fusable = {at for at in graph.working_nodes if not graph.nodes[at].opaque}
    heavy = {at for at in fusable if graph.nodes[at].kind in CONTRACTIONS}
    plain = fusable - heavy
    cores = attention_cores(graph)
    ends = {at for core in cores for at in (core.scores, core.mix)}

    def join(nodes: Sequence[int]) -> None:
        whole = planner.nodes_with(nodes)
        # Or a region would grow from each layer into the next.
        is_chain = (reached_from(graph, whole, CONTRACTIONS) & heavy) - ends
        is_in_one_body = len({graph.nodes[at].body for at in nodes}) == 1
        if len(whole) <= MAX_OPS and is_in_one_body and not is_chain and not planner.would_cycle(nodes):
            planner.merge(nodes)

    values = _largest_first(graph, fusable)
    edges = [
        (graph.producer[v], at) for v in values if v in graph.producer for at in sorted(graph.readers[v])
    ]
    for link in (*_between(edges, plain, plain), *_sharing(graph, values, plain)):
        join(link)
    if dense:
        matmuls = {at for at in heavy if graph.nodes[at].kind == "matmul"}
        for nodes in (
            *(core.nodes for core in cores),
            *_between(edges, heavy, plain),
            *_sharing(graph, values, matmuls),
            *_between(edges, plain, ends),
        ):
            join(nodes)
        for producer, reader in _between(edges, plain, heavy):
            if heavy.isdisjoint(planner.group_of(producer)):
                join((producer, reader))
    return planner.groups()


def _largest_first(graph: Graph, fusable: set[int]) -> list[str]:
    def nbytes(value: str) -> int:
        tensor = graph.types[value]
        return size_of(product(tensor.shape), graph.sizes) * DTYPES[tensor.dtype].itemsize

    read = (graph.storage(value) for at in sorted(fusable) for value in graph.nodes[at].inputs if value)
    known = (value for value in dict.fromkeys(read) if value in graph.types and value not in graph.literals)
    return sorted(known, key=nbytes, reverse=True)


def _between(
    edges: Iterable[tuple[int, int]], producers: set[int], readers: set[int]
) -> list[tuple[int, int]]:
    return [(a, b) for a, b in edges if a in producers and b in readers]


def _sharing(graph: Graph, values: Iterable[str], among: set[int]) -> Iterator[tuple[int, int]]:
    """Neighbours among the readers of each value."""
    for value in values:
        yield from pairwise(sorted(graph.readers[value] & among))
