"""Builds small graphs and groups for tests, without going through ONNX."""

import numpy as np

from opgraph.fusion.group import cut
from opgraph.graph import Graph, Node
from opgraph.ops.dims import symbol, symbols_in
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, TensorType
from opgraph.type_inference import result_types


class Builder:
    """`b.op("Add", b.input(4, "N"), 1.5)` adds a node. A plain number becomes a literal."""

    def __init__(self):
        self.nodes, self.inputs, self.types, self.literals = [], [], {}, {}
        self.constants = set()

    def _value(self, tensor):
        name = f"t{len(self.types)}"
        self.types[name] = tensor
        return name

    def input(self, *shape, dtype="f32"):
        dims = tuple(symbol(dim) if isinstance(dim, str) else dim for dim in shape)
        self.inputs.append(self._value(TensorType(dtype, dims)))
        return self.inputs[-1]

    def weight(self, *shape, dtype="f32"):
        """A constant. It is listed among the inputs too, so that tests draw its contents."""
        self.constants.add(self.input(*shape, dtype=dtype))
        return self.inputs[-1]

    def literal(self, number, dtype="f32"):
        name = self._value(TensorType(dtype, ()))
        self.literals[name] = np.asarray(number).astype(DTYPES[dtype])
        return name

    def op(self, op, *operands, results=1, **attrs):
        named = [self.types[x].dtype for x in operands if isinstance(x, str) and x]
        dtype = next((d for d in named if d != "bool"), "f32")
        inputs = tuple(x if isinstance(x, str) else self.literal(x, dtype) for x in operands)
        count = len(attrs["sizes"]) if op == "Split" else results
        attrs = {**OPS[op].attrs, **self._unit_steps(op, inputs), **attrs}
        outputs = tuple(map(self._value, result_types(Node(op, inputs, ("",) * count, attrs), self.types)))
        self.nodes.append(Node(op, inputs, outputs, attrs))
        return outputs[0] if count == 1 and op != "Split" else outputs

    def _unit_steps(self, op, inputs):
        """A window moves by one pixel and has no padding, and a resize does not shrink."""
        rank = len(self.types[inputs[0]].shape)
        if "dilations" in OPS[op].attrs:
            return {"strides": (1,) * (rank - 2), "dilations": (1,) * (rank - 2), "pads": (0, 0) * (rank - 2)}
        return {"down": (1,) * rank} if "down" in OPS[op].attrs else {}

    def opaque(self, op, *operands, like):
        """A node that is never fused, whose result has the type of `like`."""
        self.nodes.append(Node(op, operands, (self._value(self.types[like]),), opaque="unknown op"))
        return self.nodes[-1].outputs[0]

    def graph(self, *outputs, **sizes):
        """With no outputs given, every result that nothing reads is one."""
        read = {value for node in self.nodes for value in node.inputs}
        outputs = outputs or [v for node in self.nodes for v in node.outputs if v not in read]
        symbols = symbols_in(dim for tensor in self.types.values() for dim in tensor.shape)
        sizes = dict.fromkeys(symbols, 16) | sizes
        constants = frozenset(self.constants.intersection(self.inputs))
        return Graph(
            tuple(self.nodes), tuple(self.inputs), tuple(outputs), self.types, self.literals, sizes, constants
        )

    def group(self, *outputs, **sizes):
        graph = self.graph(*outputs, **sizes)
        return cut(graph, graph.working_nodes).group
