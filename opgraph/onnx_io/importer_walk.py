"""One pass over a model's nodes, which settles and types each."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from opgraph.files.toposort import captures, subgraphs, values_read
from opgraph.graph import Graph, Node, with_sizes
from opgraph.limits import MAX_OPERANDS
from opgraph.onnx_io.constant_folding import (
    READS_ONLY_SHAPE,
    computed_contents,
    is_deterministic,
    stored_content,
)
from opgraph.onnx_io.node_view import MALFORMED, Call, Opaque
from opgraph.onnx_io.normalize_ops import normalize
from opgraph.onnx_io.opaque_shapes import declared_type, inferred_types, is_followed
from opgraph.onnx_io.symbolic_extents import Extents
from opgraph.ops.dims import Shape, symbols_in
from opgraph.ops.layout import ShapeError, Unequal
from opgraph.ops.onnx_dtypes import DTYPE_NAMES
from opgraph.ops.tensors import DTYPES, Array, TensorType
from opgraph.type_inference import result_types, size_needs

_MAX_ASSUMPTIONS = 16
_CONSTANT_DTYPES = {
    "value_float": ir.DataType.FLOAT,
    "value_floats": ir.DataType.FLOAT,
    "value_int": ir.DataType.INT64,
    "value_ints": ir.DataType.INT64,
}


class ModelWalk:
    """What is known of each value, as the nodes go by in run order."""

    def __init__(self, model: ir.Model, extents: Extents, symbolic: bool, nchwc_block: int | None) -> None:
        self.graph, self.extents, self.symbolic, self.nchwc_block = (
            model.graph,
            extents,
            symbolic,
            nchwc_block,
        )
        self.dynamic = symbolic and bool(extents.sizes)
        self.opsets = {"" if domain == "ai.onnx" else domain: v for domain, v in model.opset_imports.items()}
        self.types: dict[str, TensorType] = {}
        self.contents: dict[str, Array] = {}
        self.constants = {""}
        self.nodes: list[tuple[Node, ir.Node]] = []
        self.used = set(self.graph.outputs)

    def run(self, fed: list[ir.Value], shapes: Mapping[ir.Value, Shape]) -> None:
        defaults = set(fed)
        for name, value in self.graph.initializers.items():
            if value not in defaults:
                self.constants.add(name)
            if value.const_value is not None and not (self.symbolic and value in defaults):
                self._store(name, value.const_value)
        for value in shapes:
            if str(value.name) not in self.types and (tensor := declared_type(value, self.extents, False)):
                self.types[str(value.name)] = tensor
        live = []
        for origin in reversed(self.graph):
            if not self.used.isdisjoint(origin.outputs):
                live.append(origin)
                self.used.update(values_read(origin))
        for origin in reversed(live):
            self._visit(origin)

    def _store(self, name: str, tensor: ir.TensorProtocol) -> None:
        try:
            stored = TensorType(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape.numpy()))
        except MALFORMED:
            return
        if is_followed(stored.shape):
            self.types[name] = stored
            if (content := stored_content(tensor)) is not None:
                self.contents[name] = content

    def _call(self, origin: ir.Node) -> Call:
        inputs = [value.name or "" if value is not None else "" for value in origin.inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        return Call(
            f"{origin.domain}:{origin.op_type}" if origin.domain else origin.op_type,
            self.opsets.get("", 0),
            tuple(inputs),
            tuple(value.name or "" for value in origin.outputs),
            tuple(value in self.used for value in origin.outputs),
            {name: _plain(attr.value) for name, attr in origin.attributes.items()},
            self.types,
            self.contents,
            self.nchwc_block,
            self.extents.sizes,
        )

    def _visit(self, origin: ir.Node) -> None:
        call = self._call(origin)
        if call.op == "Constant" and (tensor := _constant_tensor(call)) is not None:
            self._store(call.outputs[0], tensor)
            self.constants.add(call.outputs[0])
            return
        normalized, reason = self._normalize(call)
        if reason:
            self._type_opaque(origin, call)
        contents = computed_contents(call, normalized, self.extents)
        self.contents |= contents
        if self._is_constant(origin, call, normalized if not reason else None):
            self.constants.update(call.outputs)
        elif normalized and not reason and not (contents and self.symbolic):
            self.nodes.append((replace(normalized, name=origin.name or ""), origin))
        else:
            inputs = (*call.inputs, *(str(value.name) for value in captures(origin)))
            reason = "shape arithmetic" if contents and self.symbolic else reason
            self.nodes.append(
                (Node(origin.op_type, inputs, call.outputs, {}, origin.name or "", reason), origin)
            )

    def _normalize(self, call: Call) -> tuple[Node | None, str]:
        """The node as its row has it, and why no kernel can run it. If one can, its results are typed."""
        try:
            normalized = normalize(call)
        except Opaque as error:
            return None, str(error)
        node = normalized.node
        for name, literal in normalized.literals.items():
            self.types[name], self.contents[name] = TensorType(call.dtype(), ()), literal
            self.constants.add(name)
        computed = self._computed_parameters(call, node)
        is_checkable = self.symbolic and all(self._holds_extents(name) for name in computed)
        if is_checkable:
            checked = tuple((name, tuple(self.contents[name].ravel().tolist())) for name in computed)
            node = replace(node, size_operands=checked)
        if len(node.inputs) > MAX_OPERANDS:
            return node, f"it has more than {MAX_OPERANDS:,} operands"
        operands = [self.types[name] for name in node.inputs if name]
        if unknown := {tensor.dtype for tensor in operands} - DTYPES.keys():
            return node, f"unknown type {min(unknown)}"
        try:
            results, fits = self._result_types(node)
        except ShapeError as error:
            return node, str(error)
        except MALFORMED:
            return None, "unknown attribute value or operand"
        if any(not 0 < self.extents.size(dim) < 2**63 for t in (*operands, *results) for dim in t.shape):
            return node, "a tensor is empty, or too large, at the sizes to decide for"
        if not all(is_followed(tensor.shape) for tensor in results):
            return node, "a result has too many axes, or extents too involved to follow"
        self.types.update(zip(node.outputs, results, strict=True))
        if computed and not is_checkable:
            return node, "run-time parameter"
        return node, "" if fits else "its operands do not fit it at the sizes to decide for"

    def _result_types(self, node: Node) -> tuple[list[TensorType], bool]:
        """Extents that the op pairs are taken to be equal. Also says if it fits the sizes to decide for."""
        types, fits = {name: self.types[name] for name in node.inputs if name}, True
        for _ in range(_MAX_ASSUMPTIONS):
            try:
                results = result_types(node, types)
            except Unequal as unequal:
                if not (values := self.extents.assume_equal(unequal.first, unequal.second)):
                    raise
                fits = fits and self.extents.size(unequal.first - unequal.second) == 0
                node, types = with_sizes(node, values), {x: t.with_sizes(values) for x, t in types.items()}
                continue
            is_static = not node.size_operands and all(tensor.is_static for tensor in types.values())
            if not is_static and any(self.extents.size(dim) < 0 for dim in size_needs(node, types)):
                raise ShapeError("no kernel suits it at the sizes to decide for")
            return results, fits
        raise ShapeError("its extents are too involved to follow")

    def _type_opaque(self, origin: ir.Node, call: Call) -> None:
        inferred = inferred_types(origin, call, self.opsets, self.extents)
        for name, value in zip(call.outputs, origin.outputs, strict=True):
            for tensor in (inferred.get(name), declared_type(value, self.extents, self.dynamic)):
                if name and tensor and (self.symbolic or tensor.is_static):
                    self.types.setdefault(name, tensor)

    def _computed_parameters(self, call: Call, normalized: Node) -> list[str]:
        """The operands that became attributes, and are computed or fed when the model runs."""
        if call.op == "CastLike" and not self.symbolic:
            return []
        return [
            x for x in dict.fromkeys(call.inputs) if x not in normalized.inputs and x not in self.constants
        ]

    def _holds_extents(self, name: str) -> bool:
        return name in self.contents and self.types[name].dtype in ("i32", "i64")

    def _is_constant(self, origin: ir.Node, call: Call, fusable: Node | None) -> bool:
        if fusable:
            return self.constants.issuperset(fusable.inputs) and not fusable.size_operands
        if call.op in READS_ONLY_SHAPE and not self.symbolic:
            return call.outputs[0] in self.contents
        return (
            self.constants.issuperset(call.inputs)
            and all(name in self.types and self.types[name].is_static for name in call.outputs if name)
            and is_deterministic(call)
            and not list(subgraphs(origin))
        )

    def live_graph(self, fed: list[ir.Value]) -> tuple[Graph, tuple[ir.Node, ...]]:
        inputs, outputs = (tuple(str(value.name) for value in side) for side in (fed, self.graph.outputs))
        needed, live = {*inputs, *outputs}, []
        for node, origin in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.outputs)):
                live.append((node, origin))
                needed.update(node.inputs, node.outputs, (name for name, _ in node.size_operands))
        live.reverse()
        types = {name: tensor for name, tensor in self.types.items() if name in needed}
        literals = {
            name: content
            for name, content in self.contents.items()
            if name in types and name in self.constants and content.size == 1 and types[name].dtype in DTYPES
        }
        shapes = [tensor.shape for tensor in types.values()]
        shapes += (dims for node, _ in live for _, dims in node.size_operands)
        symbols = symbols_in(dim for shape in shapes for dim in shape)
        sizes = {name: self.extents.sizes[name] for name in symbols}
        weights = self.constants.intersection(types) - literals.keys()
        if self.symbolic:
            # Whoever rewrites the model needs their bytes, and a computed constant has none.
            weights.intersection_update(self.graph.initializers)
        graph = Graph(
            tuple(node for node, _ in live), inputs, outputs, types, literals, sizes, frozenset(weights)
        )
        return graph, tuple(origin for _, origin in live)


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _constant_tensor(call: Call) -> ir.TensorProtocol | None:
    for name, value in call.attrs.items():
        if name == "value" and hasattr(value, "numpy"):  # `isinstance` would raise on a damaged tensor.
            return cast(ir.TensorProtocol, value)
        if name in _CONSTANT_DTYPES:
            with suppress(*MALFORMED):
                return ir.Tensor(np.array(value, _CONSTANT_DTYPES[name].numpy()))
    return None
