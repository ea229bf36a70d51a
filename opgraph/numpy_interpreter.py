"""Runs a group in NumPy at float64: what every kernel is checked against."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, FLOATS, Array
from opgraph.type_inference import aligned_shapes, operand_names

Disturbance = Callable[[Node, Sequence[Array], Array], Array]
"""Takes a node, its operands and one of its results."""


def evaluate(graph: Graph, feeds: Mapping[str, Array], disturb: Disturbance | None = None) -> list[Array]:
    """The outputs of a static graph without opaque nodes. Floats of every width come back as float64.

    `disturb` may alter each float result on its way, to show how far rounding could move the outputs.
    """
    values = {
        name: _widened(array, graph.types[name].dtype) for name, array in {**graph.literals, **feeds}.items()
    }
    with np.errstate(all="ignore"):
        for at, node in enumerate(graph.nodes):
            operands = _operands(graph, node, values)
            results = OPS[node.op].reference(*operands, **node.attrs)
            for name, result in zip(
                node.outputs, results if isinstance(results, tuple) else [results], strict=False
            ):
                tensor = graph.types[name]
                values[name] = _widened(result, tensor.dtype).reshape(tensor.extents)
                if disturb and tensor.dtype in FLOATS:
                    values[name] = disturb(node, operands, values[name])
            for name in filter(None, set(node.inputs)):
                if graph.consumers[name][-1] == at and name not in graph.outputs:
                    del values[name]
    return [values[name] for name in graph.outputs]


def _widened(array: Array, dtype: str) -> Array:
    return np.asarray(array, np.float64 if dtype in FLOATS else DTYPES[dtype])


def _operands(graph: Graph, node: Node, values: Mapping[str, Array]) -> list[Array]:
    shapes = aligned_shapes(node, graph.types)
    return [
        values[node.inputs[at]].reshape([dim for dim in shapes[at] if isinstance(dim, int)])
        if at < len(node.inputs) and node.inputs[at]
        else np.asarray(OPS[node.op].stand_in(operand, graph.types[node.inputs[0]].dtype))
        for at, operand in enumerate(operand_names(node))
    ]
