"""What a model does with an input, as far as that says which values it may take."""

from __future__ import annotations

import re

from onnx import GraphProto

from opgraph.files.protos import nested_nodes
from opgraph.graph import Graph
from opgraph.ops.dims import size_of

_KEEPS_VALUES = frozenset(
    {
        *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        *("Transpose", "Slice", "Split", "Expand", "Gather"),
    }
)
_SAMPLE_RATE = re.compile(r"sr|fs|.*sampl\w*rate", re.IGNORECASE)
_SAMPLE_RATES = (16000, 8000)
_LENGTH = re.compile(r"(?<![a-z])(len|lens|lengths?)(?![a-z])", re.IGNORECASE)
_TRIPS = 3


def table_rows(model: GraphProto, graph: Graph, name: str) -> int | None:
    """The length of the shortest table that the input indexes, or of its one-hot code."""
    copies, lengths = _copies(model, name), []
    for node in nested_nodes(model.node):
        if node.op_type == "Gather" and node.input[1] in copies and node.input[0] in graph.types:
            axis = next((attr.i for attr in node.attribute if attr.name == "axis"), 0)
            lengths.append(size_of(graph.types[node.input[0]].shape[axis], graph.sizes))
        elif node.op_type == "OneHot" and node.input[0] in copies and node.input[1] in graph.literals:
            lengths.append(int(graph.literals[node.input[1]].item()))
        elif node.op_type == "Equal" and copies.intersection(node.input):  # One-hot, spelled out.
            lengths += (graph.types[value].elements for value in graph.constants.intersection(node.input))
    return min(lengths, default=None)


def settings_of(model: GraphProto, graph: Graph, name: str) -> tuple[int, ...]:
    """The values of an input of one integer that the model tells apart, the likeliest first."""
    if is_sample_rate(name):
        return _SAMPLE_RATES
    copies = _copies(model, name)
    compared: list[int] = []
    for node in nested_nodes(model.node):
        if node.op_type == "Loop" and copies.intersection(node.input[:1]):
            return (_TRIPS, 1)
        if node.op_type == "Equal" and copies.intersection(node.input):
            constants = (graph.literals[value] for value in node.input if value in graph.literals)
            compared += (int(constant.item()) for constant in constants if constant.dtype.kind in "iu")
    # The last is for the branch that is taken when it equals none.
    return tuple(dict.fromkeys([*compared, 1 if 1 not in compared else 0])) if compared else ()


def is_sample_rate(name: str) -> bool:
    return bool(_SAMPLE_RATE.fullmatch(name))


def is_length(name: str) -> bool:
    return bool(_LENGTH.search(name))


def _copies(model: GraphProto, name: str) -> set[str]:
    """The values whose elements are all the input's."""
    copies = {name}
    for node in nested_nodes(model.node):
        if node.op_type in _KEEPS_VALUES and copies.intersection(node.input[:1]):
            copies.update(node.output)
    return copies
