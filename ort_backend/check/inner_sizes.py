"""The extents that only a run shows, such as the length of what a model speaks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from onnx import ModelProto

from opgraph.files.protos import named_graphs
from opgraph.graph import Graph
from opgraph.onnx_io.symbolic_extents import place_of
from ort_backend.check.probe import Names, View
from ort_backend.load.sample_inputs import Sizes


@dataclass(frozen=True)
class Inner:
    sizes: Sizes = field(default_factory=dict)
    """By symbol, and by place for the symbols that the next import may add."""
    elements: int = 0
    """Of all the values of one run together."""


def tensors_of(model: ModelProto, graph: Graph) -> Names:
    """The inputs and results that are known to be tensors."""
    names = defaultdict(list)
    for body, own in named_graphs(model.graph).items():
        declared = {value.name for value in own.value_info if value.type.HasField("tensor_type")}
        results = (name for node in own.node for name in node.output if name)
        for name in (*(value.name for value in own.input), *results):
            if name in graph.types or name in declared:
                names[body].append(name)
    entered = {node.body for node in graph.nodes}
    return {body: own for body, own in names.items() if body in entered}


def inner_sizes(graph: Graph, tensors: Names, views: Iterable[View]) -> Inner:
    """The last iteration that was seen counts, and a branch that is taken goes before one that is not."""
    sizes: dict[str, int] = {}
    elements = 0
    for view in sorted(views, key=lambda view: view.is_taken):
        for name in tensors.get(view.body, ()):
            shape = view.shape(name)
            elements += math.prod(shape) * view.is_taken
            sizes.update((place_of(name, axis), n) for axis, n in enumerate(shape) if n)
            if name in graph.types and len(dims := graph.types[name].shape) == len(shape):
                named = zip(map(str, dims), shape, strict=True)
                sizes.update((symbol, n) for symbol, n in named if n and symbol in graph.sizes)
    return Inner(sizes, elements)
