"""The sizes of the tensors that a runtime would make for a model, found without making any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from opgraph.files.toposort import subgraphs
from opgraph.onnx_io.importer import fed_inputs
from opgraph.onnx_io.importer_walk import ModelWalk
from opgraph.onnx_io.input_sizes import choose_sizes
from opgraph.onnx_io.opaque_shapes import declared_type
from opgraph.onnx_io.symbolic_extents import Extents
from opgraph.ops.onnx_dtypes import DTYPE_CODES
from opgraph.ops.tensors import TensorType

_STRING_BITS = 256


@dataclass(frozen=True)
class Made:
    """An input, or a node's result."""

    name: str
    tensor: TensorType
    is_constant: bool
    """A runtime may compute it as it loads the model."""

    @property
    def size_bytes(self) -> int:
        code = ir.DataType(DTYPE_CODES[self.tensor.dtype])
        return self.tensor.elements * (_STRING_BITS if code == ir.DataType.STRING else code.bitwidth) // 8


def made_tensors(model: ir.Model, dims: Mapping[str, int] | None) -> list[Made]:
    """Those whose sizes are certain, in subgraphs and dead nodes too. Without `dims`, each symbol is 1."""
    fed, shapes = fed_inputs(model)
    sizes, _ = choose_sizes(shapes.values(), dims or {})
    if dims is None:
        sizes = dict.fromkeys(sizes, 1)
    walk = _EveryNode(model, Extents(sizes, sizes), symbolic=False, nchwc_block=None)
    walk.made = []
    walk.used.update(value for node in model.graph.all_nodes() for value in node.outputs)
    walk.run(fed, shapes)
    results, walk.made = walk.made, []
    walk.note([value for value in fed if value.const_value is None])
    return [*walk.made, *results]


class _EveryNode(ModelWalk):
    made: list[Made]

    def note(self, values: list[ir.Value]) -> None:
        for name in (str(value.name) for value in values):
            if (tensor := self.types.get(name)) and tensor.is_static:
                self.made.append(Made(name, tensor, name in self.constants))

    def _visit(self, origin: ir.Node) -> None:
        super()._visit(origin)
        if origin.op_type != "Constant":
            self.note(list(origin.outputs))
        for graph in subgraphs(origin):
            self._enter(graph)

    def _enter(self, graph: ir.Graph) -> None:
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                self._store(name, value.const_value)
                self.constants.add(name)
        for value in graph.inputs:
            if (tensor := declared_type(value, self.extents, dynamic=False)) and tensor.is_static:
                self.types[str(value.name)] = tensor
        for node in graph:
            self._visit(node)
        # Two branches may use the same names.
        for value in (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)):
            if value.name:
                self.types.pop(value.name, None)
                self.contents.pop(value.name, None)
                self.constants.discard(value.name)
