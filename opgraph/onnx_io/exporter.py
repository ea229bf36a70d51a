"""A graph or group without opaque nodes becomes an ONNX model that ONNX Runtime loads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opgraph.graph import Graph, Node
from opgraph.onnx_io.normalize_ops import DOMAINS, SUM_OUTPUT, op_type
from opgraph.ops.onnx_dtypes import DTYPE_CODES, type_proto
from opgraph.ops.resize import is_exact_scale
from opgraph.ops.table import OPS, activation_parameters
from opgraph.ops.tensors import DTYPES, Array

_OPSET = 21
_LATER_OPSETS = {"MaxPool": 22, "AveragePool": 22, "RMSNormalization": 23, "Swish": 24}
"""Before 22, onnx's inference gives a pool with `ceil_mode` a window that starts in the padding."""
_BEFORE_THE_START = np.iinfo(np.int64).min


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.types = graph.types
        self.nodes: list[onnx.NodeProto] = []
        self.constants = dict(graph.literals)
        self._names = (name for at in count() if (name := f"p{at}") not in graph.types)

    def new_name(self) -> str:
        return next(self._names)

    def constant(self, content: Any, dtype: str = "i64") -> str:
        name = self.new_name()
        self.constants[name] = np.asarray(content, DTYPES[dtype])
        return name

    def add(self, op: str, inputs: tuple[str, ...], outputs: tuple[str, ...], **attrs: Any) -> None:
        node = helper.make_node(op_type(op), inputs, outputs, domain=DOMAINS.get(op, ""))
        for name, value in attrs.items():
            kind = onnx.AttributeProto.INTS if isinstance(value, tuple) else None
            is_float = op in OPS and isinstance(OPS[op].attrs.get(name), float)
            node.attribute.append(
                helper.make_attribute(name, float(value) if is_float else value, attr_type=kind)
            )
        self.nodes.append(node)

    def spell(self, node: Node, *parameters: Any, **attrs: Any) -> None:
        """The node, with lists of integers as further operands."""
        self.add(node.op, (*node.inputs, *map(self.constant, parameters)), node.outputs, **attrs)


def to_onnx(graph: Graph, weights: Mapping[str, Array] | None = None) -> onnx.ModelProto:
    """Values keep their names. `weights` become initializers; other weights, inputs after the graph's own."""
    writer = _Writer(graph)
    writer.constants.update(weights or {})
    for node in graph.nodes:
        if node.opaque:
            raise ValueError(f"{node.op} is opaque: {node.opaque}")
        if node.size_operands:
            raise ValueError(f"{node.op} reads run-time sizes; give the group's `sized` form")
        _SPELLINGS.get(node.op, _as_it_is)(writer, node)
    read = dict.fromkeys([*graph.inputs, *graph.consumers])
    fed = [name for name in read if name not in graph.producer and name not in writer.constants]
    inputs, outputs = (
        [helper.make_value_info(name, type_proto(graph.types[name])) for name in names]
        for names in (fed, graph.outputs)
    )
    constants = [onnx.numpy_helper.from_array(content, name) for name, content in writer.constants.items()]
    standard = helper.make_opsetid("", max([_OPSET, *(_LATER_OPSETS.get(n.op, 0) for n in graph.nodes)]))
    others = [helper.make_opsetid(domain, 1) for domain in sorted({n.domain for n in writer.nodes} - {""})]
    return helper.make_model(
        helper.make_graph(writer.nodes, "graph", inputs, outputs, constants),
        opset_imports=[standard, *others],
        ir_version=helper.find_min_ir_version_for([standard]),
    )


def _as_it_is(writer: _Writer, node: Node) -> None:
    writer.spell(node, **node.attrs)


def _operand(name: str) -> Callable[[_Writer, Node], None]:
    """For an op that takes its attribute `name` as an operand."""
    return lambda writer, node: writer.spell(
        node, node.attrs[name], **{key: value for key, value in node.attrs.items() if key != name}
    )


def _reduction(writer: _Writer, node: Node) -> None:
    writer.spell(node, node.attrs["axes"], keepdims=node.attrs["keepdims"], noop_with_empty_axes=1)


def _softmax(writer: _Writer, node: Node) -> None:
    """Since opset 13 ONNX has no Softmax over several axes, so those are flattened into one and back."""
    first, *more = node.attrs["axes"]
    if not more:
        writer.spell(node, axis=first)
        return
    rows, result, shape = (writer.new_name() for _ in range(3))
    writer.add("Flatten", node.inputs, (rows,), axis=_trailing_from(writer, node))
    writer.add(node.op, (rows,), (result,), axis=1)
    writer.add("Shape", node.inputs, (shape,))
    writer.add("Reshape", (result, shape), node.outputs, allowzero=1)


def _trailing_from(writer: _Writer, node: Node) -> int:
    first: int = node.attrs["axes"][0]
    if node.attrs["axes"] != tuple(range(first, len(writer.types[node.inputs[0]].shape))):
        raise ValueError(f"ONNX has no {node.op} over axes {node.attrs['axes']}")
    return first


def _norm(writer: _Writer, node: Node) -> None:
    writer.spell(node, axis=_trailing_from(writer, node), epsilon=node.attrs["epsilon"])


def _skip_norm(writer: _Writer, node: Node) -> None:
    first, *total = node.outputs
    outputs = (first, *[""] * (SUM_OUTPUT - 1), *total) if total else (first,)
    writer.add(node.op, node.inputs, outputs, epsilon=node.attrs["epsilon"])


def _slice(writer: _Writer, node: Node) -> None:
    bounds = zip(node.attrs["ends"], node.attrs["steps"], strict=True)
    ends = [_BEFORE_THE_START if end < 0 and step < 0 else end for end, step in bounds]
    writer.spell(node, node.attrs["starts"], ends, node.attrs["axes"], node.attrs["steps"])


def _gather(writer: _Writer, node: Node) -> None:
    index = writer.constant(node.attrs["index"])
    writer.add("Gather", (*node.inputs, index), node.outputs, axis=node.attrs["axis"])


def _pad(writer: _Writer, node: Node) -> None:
    value = writer.constant(node.attrs["value"], writer.types[node.inputs[0]].dtype)
    writer.add(node.op, (*node.inputs, writer.constant(node.attrs["pads"]), value), node.outputs)


def _squeeze(writer: _Writer, node: Node) -> None:
    if node.attrs["axes"]:
        writer.spell(node, node.attrs["axes"])
    else:
        writer.add("Identity", node.inputs, node.outputs)


def _reorder_output(writer: _Writer, node: Node) -> None:
    channels = writer.types[node.inputs[0]].shape[1]
    writer.spell(node, channels=channels, channels_last=node.attrs["channels_last"])


def _looped(writer: _Writer, node: Node) -> None:
    """A matmul, conv or pool. ONNX Runtime spells an activation's parameters in two ways."""
    attrs = {
        name: value for name, value in node.attrs.items() if not name.startswith(("activation", "block"))
    }
    if activation := node.attrs.get("activation"):
        numbers = (float(node.attrs["activation_alpha"]), float(node.attrs["activation_beta"]))
        parameters = dict(zip(activation_parameters(activation), numbers, strict=False))
        attrs["activation"] = activation
        if node.kind == "matmul":
            attrs |= {f"activation_{name}": value for name, value in parameters.items()}
        elif parameters:
            attrs["activation_params"] = list(parameters.values())
    writer.spell(node, **attrs)


def _resize(writer: _Writer, node: Node) -> None:
    up, down, shape = node.attrs["up"], node.attrs["down"], writer.types[node.outputs[0]].shape
    attrs = {"mode": node.attrs["mode"], "coordinate_transformation_mode": node.attrs["coordinates"]}
    if node.op == "NchwcUpsample":
        writer.spell(node, scales=up, **attrs)
        return
    if all(map(is_exact_scale, down)):
        operands: tuple[str, ...] = ("", writer.constant(np.divide(up, down), "f32"))
    else:
        axes = tuple(axis for axis, dim in enumerate(shape) if isinstance(dim, int))
        operands = ("", "", writer.constant([shape[axis] for axis in axes]))
        attrs |= {"axes": axes} if len(axes) < len(shape) else {}
    writer.add(node.op, (*node.inputs, *operands), node.outputs, nearest_mode=node.attrs["rounding"], **attrs)


_SPELLINGS: dict[str, Callable[[_Writer, Node], None]] = {
    **{op: _reduction for op in OPS if op.startswith("Reduce")},
    **{op: _looped for op in OPS if OPS[op].geometry},
    "Resize": _resize,
    "NchwcUpsample": _resize,
    "Cast": lambda writer, node: writer.spell(node, to=DTYPE_CODES[node.attrs["to"]]),
    "GlobalAveragePool": lambda writer, node: writer.spell(node),
    "GlobalMaxPool": lambda writer, node: writer.spell(node),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "InstanceNormalization": lambda writer, node: writer.spell(node, epsilon=node.attrs["epsilon"]),
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
    "SimplifiedLayerNormalization": _norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "Slice": _slice,
    "Split": _operand("sizes"),
    "GatherAt": _gather,
    "Expand": _operand("shape"),
    "Tile": _operand("repeats"),
    "ReorderInput": lambda writer, node: writer.spell(node, channels_last=node.attrs["channels_last"]),
    "ReorderOutput": _reorder_output,
    "Pad": _pad,
    "MirrorPad": lambda writer, node: writer.spell(
        replace(node, op="Pad"), node.attrs["pads"], mode=node.attrs["mode"]
    ),
    "QuantizeLinear": lambda writer, node: writer.spell(node, axis=node.attrs["axis"]),
    "DequantizeLinear": lambda writer, node: writer.spell(node, axis=node.attrs["axis"]),
    "Reshape": _operand("shape"),
    "Squeeze": _squeeze,
    "Unsqueeze": _operand("axes"),
}
"""The rows that ONNX spells otherwise."""
