"""Replaces groups by single nodes. A kernel's has a local function, for when the library is not loaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kernelgen.packing import Packing
from opgraph.graph import Graph
from opgraph.group import Cut
from opgraph.onnx_types import DTYPE_CODES
from opgraph.protos import all_nodes, refill
from opgraph.tensors import TensorType
from ort_backend.block_check import block_check
from ort_backend.library import DOMAIN_PREFIX, FusedOp
from ort_backend.protos import drop_unneeded
from ort_backend.sessions import NCHWC_DOMAIN, nchwc_block

_FIRST_IR_WITH_FUNCTIONS = 8
_FIRST_OPSET_WITH_SLICE_INPUTS = 10
_SPELLED_DEFAULTS = {
    op: {"axis": -1, "stash_type": 1} for op in ("LayerNormalization", "SimplifiedLayerNormalization")
}
"""Inside a function, ONNX Runtime crashes on its own versions of these ops if an attribute is left out."""


@dataclass(frozen=True)
class Fusion:
    """A group, and the one node that takes its place."""

    nodes: tuple[int, ...]
    """As the plan names the group."""
    cut: Cut
    op: FusedOp | None
    """None for a fold, whose node is the runtime's own convolution."""
    inputs: tuple[str, ...]
    """Of the node, which reads new weights in place of the group's."""


def replacing_nodes(source: ModelProto, fusions: Sequence[Fusion], domain: str) -> list[NodeProto]:
    producers = {name: node for node in source.graph.node for name in node.output}
    nodes = []
    for fusion in fusions:
        cut = fusion.cut
        if fusion.op:
            nodes.append(helper.make_node(fusion.op.name, fusion.inputs, cut.outputs, domain=domain))
        else:
            conv = producers[cut.values[cut.group.nodes[0].outputs[0]]]
            nodes.append(helper.make_node("Conv", fusion.inputs, cut.outputs, conv.name))
            nodes[-1].attribute.extend(a for a in conv.attribute if not a.name.startswith("activation"))
    return nodes


def rewritten(
    source: ModelProto, graph: Graph, fusions: Sequence[Fusion], weights: Iterable[TensorProto], domain: str
) -> ModelProto:
    """`graph` is `source` as imported, and `weights` are the new ones."""
    model = ModelProto()
    model.CopyFrom(source)
    model.graph.initializer.extend(weights)
    first_of_op = {fusion.op: fusion.cut for fusion in reversed(fusions) if fusion.op}
    if first_of_op:
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    originals = _Originals(source, graph)
    for op in sorted(first_of_op, key=lambda op: op.name):
        model.functions.append(originals.function(op, first_of_op[op], domain))
    typed = {value.name for value in (*model.graph.value_info, *model.graph.output)}
    names = {node.name for node in model.graph.node}
    for at, node in enumerate(replacing_nodes(source, fusions, domain)):
        if node.domain and (name := f"{domain}.{at}") not in names:
            node.name = name
        model.graph.node.append(node)
        model.graph.value_info.extend(_value_info(v, graph.types[v]) for v in node.output if v not in typed)
    # The fused nodes come later, so they win over the nodes that they replace. Views still read stay.
    drop_unneeded(model.graph)
    if any(node.domain == NCHWC_DOMAIN for node in all_nodes(model)) and (block := nchwc_block()):
        model.graph.node.extend(block_check(block))
    used = {"", "ai.onnx", *(node.domain for node in all_nodes(model))}
    versions = {opset.domain: opset.version for opset in model.opset_import} | ({domain: 1} if domain else {})
    refill(model.opset_import, (helper.make_opsetid(d, versions[d]) for d in sorted(used & versions.keys())))
    return model


def without_fallbacks(model: ModelProto) -> ModelProto:
    """A copy that loads only with its library, so that only a kernel can answer."""
    bare = ModelProto()
    bare.CopyFrom(model)
    refill(bare.functions, (f for f in model.functions if not f.domain.startswith(DOMAIN_PREFIX)))
    return bare


def _value_info(name: str, tensor: TensorType) -> ValueInfoProto:
    """Run-time extents get no names: ONNX Runtime would take equal names as leave to share a buffer."""
    shape = [dim if isinstance(dim, int) else None for dim in tensor.shape]
    return helper.make_tensor_value_info(name, DTYPE_CODES[tensor.dtype], shape)


def _unpacking(name: str, packing: Packing, opset: int) -> list[NodeProto]:
    """Nodes that give a packed weight back. ONNX Runtime folds them into a constant as it loads the model."""
    nodes: list[NodeProto] = []

    def constant(values: Sequence[int]) -> str:
        tensor = numpy_helper.from_array(np.array(values, np.int64))
        nodes.append(helper.make_node("Constant", [], [f"{name}_k{len(nodes)}"], value=tensor))
        return str(nodes[-1].output[0])

    value = name
    for at, step in enumerate(packing.undoing):
        starts, result = [0] * len(step.values), f"{name}_step{at}"
        if step.op == "transpose":
            node = helper.make_node("Transpose", [value], [result], perm=step.values)
        elif step.op == "reshape":
            node = helper.make_node("Reshape", [value, constant(step.values)], [result])
        elif opset < _FIRST_OPSET_WITH_SLICE_INPUTS:
            node = helper.make_node("Slice", [value], [result], starts=starts, ends=step.values)
        else:
            node = helper.make_node("Slice", [value, constant(starts), constant(step.values)], [result])
        nodes.append(node)
        value = result
    return nodes or [helper.make_node("Identity", [name], [f"{name}_step0"])]


class _Originals:
    """Copies a group's nodes as the model spells them, so that a fallback does what the model did."""

    def __init__(self, model: ModelProto, graph: Graph) -> None:
        self._graph = graph
        self._opsets = model.opset_import
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def function(self, op: FusedOp, cut: Cut, domain: str) -> FunctionProto:
        """Its values are renamed, and all that the kernel does not take as an input is made inside."""
        group = cut.group
        own = {value: name for name, value in cut.values.items() if name not in group.literals}
        names = {"": ""} | dict(zip(cut.inputs, group.inputs, strict=True))
        version = max(opset.version for opset in self._opsets if opset.domain in ("", "ai.onnx"))
        body: list[NodeProto] = []
        for name, packing in op.kernel.packings.items():
            body += _unpacking(name, packing, version)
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
            if (tensor := self._constant(value)) is not None:
                names[value] = f"k{len(names)}"
                body.append(helper.make_node("Constant", [], [names[value]], value=tensor))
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

    def _constant(self, value: str) -> TensorProto | None:
        if value in self._graph.literals:
            return numpy_helper.from_array(self._graph.literals[value])
        return self._initializers.get(value)
