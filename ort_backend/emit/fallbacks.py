"""The ops that a kernel replaces, which run without the library, and where the kernel cannot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, helper, numpy_helper

from kernelgen.ir.packing import Packing
from opgraph.files.protos import all_initializers, producers
from opgraph.fusion.group import Cut
from opgraph.graph import Graph
from opgraph.ops.onnx_dtypes import DTYPE_CODES
from opgraph.ops.tensors import Array
from ort_backend.emit.custom_op_library import FusedOp
from ort_backend.load.weights import read_tensor

FIRST_IR_WITH_FUNCTIONS = 8
_FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9
_FIRST_OPSET_WITH_SLICE_INPUTS = 10
_FIRST_OPSET_WITH_PAD_INPUTS = 11
_SPELLED_DEFAULTS = {
    op: {"axis": -1, "stash_type": 1} for op in ("LayerNormalization", "SimplifiedLayerNormalization")
}
"""Inside a function, ONNX Runtime crashes on its own versions of these ops if an attribute is left out."""


def as_model(op: FusedOp, function: FunctionProto) -> bytes:
    """It takes tensors of any shape."""
    inputs, outputs = (
        [helper.make_tensor_value_info(v, DTYPE_CODES[op.group.types[v].dtype], None) for v in side]
        for side in (function.input, function.output)
    )
    graph = helper.make_graph(function.node, op.name, inputs, outputs)
    model = helper.make_model(graph, opset_imports=function.opset_import, ir_version=FIRST_IR_WITH_FUNCTIONS)
    return bytes(model.SerializeToString(deterministic=True))


def constant_nodes(value: Array, name: str, opset: int) -> list[NodeProto]:
    if opset >= _FIRST_OPSET_WITH_INTEGER_CONSTANTS or value.dtype.kind == "f":
        return [helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))]
    cast = helper.make_node(
        "Cast", [f"{name}_float"], [name], to=helper.np_dtype_to_tensor_dtype(value.dtype)
    )
    return [*constant_nodes(value.astype(np.float64), cast.input[0], opset), cast]


def unpacking(name: str, packing: Packing, opset: int, stem: str) -> list[NodeProto]:
    """Nodes that give a packed weight back. ONNX Runtime folds them into a constant as it loads the model."""
    nodes: list[NodeProto] = []
    value, shape = name, packing.packed_shape

    def constant(values: Sequence[int]) -> str:
        nodes.extend(constant_nodes(np.array(values, np.int64), f"{stem}_k{len(nodes)}", opset))
        return str(nodes[-1].output[0])

    def then(op: str, as_inputs: bool, **operands: Any) -> None:
        nonlocal value
        inputs = [value, *map(constant, operands.values())] if as_inputs else [value]
        value = f"{stem}_step{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [value], **({} if as_inputs else operands)))

    for step in packing.undoing:
        if step.op == "transpose":
            then("Transpose", False, perm=step.values)
        elif step.op == "reshape":
            then("Reshape", True, shape=step.values)
        else:
            zeros = [0] * len(shape)
            then("Slice", opset >= _FIRST_OPSET_WITH_SLICE_INPUTS, starts=zeros, ends=step.values)
            if any(added := [max(new - old, 0) for new, old in zip(step.values, shape, strict=True)]):
                then("Pad", opset >= _FIRST_OPSET_WITH_PAD_INPUTS, pads=[*zeros, *added])
        shape = step.shape_after(shape)
    return nodes or [helper.make_node("Identity", [name], [f"{stem}_step0"])]


class Originals:
    """Copies a group's nodes as the model spells them, so that a fallback does what the model did."""

    def __init__(self, model: ModelProto, graph: Graph, folder: Path) -> None:
        """`graph` is `model` as imported, and its weights lie in `folder`."""
        self._graph, self._folder = graph, folder
        self._opsets = model.opset_import
        self._version = max((o.version for o in self._opsets if o.domain in ("", "ai.onnx")), default=1)
        self._producers = producers(model.graph)
        self._initializers = all_initializers(model.graph)

    def function(self, op: FusedOp, cut: Cut, domain: str = "") -> FunctionProto:
        """Its values are renamed, and all that the kernel does not take as an input is made inside."""
        group = cut.group
        own = {value: name for name, value in cut.values.items() if name not in group.literals}
        names = {"": ""} | dict(zip(cut.inputs, group.inputs, strict=True))
        body: list[NodeProto] = []
        for name, packing in op.packings.items():
            body += unpacking(name, packing, self._version, name)
            names[cut.values[name]] = body[-1].output[0]
        for at in cut.nodes:
            self._copy(self._producers[self._graph.nodes[at].outputs[0]], own, names, body)
        domains = {"", "ai.onnx", *(node.domain for node in body)}
        opsets = sorted((o for o in self._opsets if o.domain in domains), key=lambda opset: opset.domain)
        return helper.make_function(domain, op.name, group.inputs, group.outputs, body, opsets)

    def _copy(
        self, node: NodeProto, own: Mapping[str, str], names: dict[str, str], body: list[NodeProto]
    ) -> None:
        for value in node.input:
            if value in names:
                continue
            if (array := self._constant(value)) is not None:
                names[value] = f"k{len(names)}"
                body += constant_nodes(array, names[value], self._version)
            else:
                self._copy(self._producers[value], own, names, body)
        for value in node.output:
            names.setdefault(value, own.get(value, f"k{len(names)}"))
        inputs, outputs = ([names[value] for value in side] for side in (node.input, node.output))
        given = {attr.name for attr in node.attribute}
        defaults: dict[str, Any] = {
            k: v for k, v in _SPELLED_DEFAULTS.get(node.op_type, {}).items() if k not in given
        }
        body.append(helper.make_node(node.op_type, inputs, outputs, domain=node.domain, **defaults))
        body[-1].attribute.extend(node.attribute)

    def _constant(self, value: str) -> Array | None:
        if value in self._graph.literals:
            return self._graph.literals[value]
        return read_tensor(self._initializers[value], self._folder) if value in self._initializers else None
