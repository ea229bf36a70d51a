"""Gives each value of a model a name of its own. ONNX lets sibling bodies repeat names, and shadow others."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping
from itertools import count

from onnx import GraphProto

from opgraph.files.protos import all_graphs, subgraphs


def make_names_unique(main: GraphProto) -> None:
    """In place. The main graph keeps its names, and elsewhere the first graph to define a name does."""
    graphs = list(all_graphs(main))
    if len(graphs) == 1:
        return
    taken = {name for graph in graphs for name in defined_names(graph)}
    taken.update(name for graph in graphs for node in graph.node for name in node.input)
    seen: set[str] = set()
    numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(1))

    def visit(graph: GraphProto, outer: ChainMap[str, str]) -> None:
        own = dict.fromkeys(defined_names(graph))
        fresh = {
            name: next(new for number in numbers[name] if (new := f"{name}~{number}") not in taken)
            for name in own
            if name in seen
        }
        seen.update(own)
        names = outer.new_child(fresh)
        rename_values(graph, names)
        for node in graph.node:
            for inner in subgraphs(node):
                visit(inner, names)

    visit(main, ChainMap())


def defined_names(graph: GraphProto) -> Iterator[str]:
    """Without those of its subgraphs."""
    yield from (value.name for value in (*graph.input, *graph.initializer))
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)


def rename_values(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Not in its subgraphs."""
    sparse = (each.values for each in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        if value.name in names:
            value.name = names[value.name]
    for side in (side for node in graph.node for side in (node.input, node.output)):
        for at, name in enumerate(side):
            if name in names:
                side[at] = names[name]
