"""Spells ONNX Runtime's NCHWc ops in plain ones, so that a model for another block size can be verified.

A blocked image is declared as [N, C, H, W], and stored as [N, C / block, H, W, block]. All shapes are
computed by nodes, so nothing needs to be inferred here, and ONNX Runtime folds those that are constant.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from opgraph.files.protos import all_graphs, refill
from opgraph.onnx_io.node_view import MICROSOFT
from ort_backend.load.sample_inputs import Unchecked
from ort_backend.portable.node_writer import NodeWriter, attributes
from ort_backend.sessions import NCHWC_DOMAIN

_FIRST_OPSET_WITH_SCALES_INPUT, _FIRST_OPSET_WITH_RESIZE, _FIRST_OPSET_WITH_ROI = 9, 10, 11
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


def in_plain_ops(model: ModelProto, block: int) -> ModelProto:
    """A copy. Raises `Unchecked` for an op of a later ONNX Runtime."""
    result, names = ModelProto(), NodeWriter.of(model, "plain")
    result.CopyFrom(model)
    holders: list[GraphProto | FunctionProto] = [*all_graphs(result.graph), *result.functions]
    for holder in reversed(holders):
        out = names.empty()
        for node in holder.node:
            if node.domain == NCHWC_DOMAIN:
                out.op("Identity", _write_plain(out, node, block), output=node.output[0])
            else:
                out.nodes.append(node)
        refill(holder.node, out.nodes)
    for imports in (result.opset_import, *(function.opset_import for function in result.functions)):
        if all(entry.domain != MICROSOFT for entry in imports):
            imports.append(helper.make_opsetid(MICROSOFT, 1))
    return result


def _write_plain(out: NodeWriter, node: NodeProto, block: int) -> str:
    attrs = attributes(node)
    image, size = node.input[0], out.constant([block])
    if node.op_type == "ReorderInput":
        image = out.op("Transpose", image, perm=(0, 3, 1, 2)) if attrs.get("channels_last") else image
        return _blocked(out, _padded(out, image, size), size)
    if node.op_type == "ReorderOutput":
        image = out.op("Gather", _planar(out, image, size), out.constant(range(attrs["channels"])), axis=1)
        return out.op("Transpose", image, perm=(0, 2, 3, 1)) if attrs.get("channels_last") else image
    if node.op_type == "Conv":
        result = _convolved(out, node, attrs, block)
    elif node.op_type == "Upsample":
        result = _upsampled(out, _planar(out, image, size), attrs)
    elif node.op_type in _POOLS:
        # Those that the opset lacks are at their defaults, since the op came from that opset.
        known = defs.get_schema(node.op_type, out.opset).attributes
        given = {name: value for name, value in attrs.items() if name in known}
        result = out.op(node.op_type, _planar(out, image, size), **given)
    else:
        raise Unchecked(f"ONNX Runtime gives it a blocked {node.op_type}, which cannot be made portable")
    return _blocked(out, result, size)


def _planar(out: NodeWriter, image: str, block: str) -> str:
    blocks = out.op("Div", out.extents(image, 1), block)
    stored = out.reshaped(image, out.extents(image, 0), blocks, out.extents(image, 2, 3), block)
    return out.op("Reshape", out.op("Transpose", stored, perm=(0, 1, 4, 2, 3)), out.op("Shape", image))


def _blocked(out: NodeWriter, image: str, block: str) -> str:
    blocks = out.op("Div", out.extents(image, 1), block)
    split = out.reshaped(image, out.extents(image, 0), blocks, block, out.extents(image, 2, 3))
    return out.op("Reshape", out.op("Transpose", split, perm=(0, 1, 3, 4, 2)), out.op("Shape", image))


def _padded(out: NodeWriter, image: str, block: str) -> str:
    """With zeros, to whole blocks. Pad takes computed amounts only from opset 11."""
    channels = out.extents(image, 1)
    last = out.op("Sub", out.op("Add", channels, block), out.constant([1]))
    missing = out.op("Sub", out.op("Mul", out.op("Div", last, block), block), channels)
    shape = out.op("Concat", out.extents(image, 0), missing, out.extents(image, 2, 3), axis=0)
    return out.op("Concat", image, out.op("Tile", out.constant([[[[0]]]], np.float32), shape), axis=1)


def _convolved(out: NodeWriter, node: NodeProto, attrs: dict[str, Any], block: int) -> str:
    """A filter is stored as [M / block, C / depth, H, W, depth, block].

    `depth` is 1 for a filter with less than a block of channels. Unless it is depthwise, its image is planar.
    """
    image, filters, bias, addend = [*node.input, "", ""][:4]
    size, channels = out.constant([block]), out.extents(filters, 1)
    as_float = out.op("Cast", channels, to=TensorProto.FLOAT)  # Before opset 9, Less takes no integers.
    is_thin = out.op(
        "Cast", out.op("Less", as_float, out.constant([block], np.float32)), to=TensorProto.INT64
    )
    depth = out.op("Sub", size, out.op("Mul", is_thin, out.constant([block - 1])))
    blocks = out.op("Div", out.extents(filters, 0), size), out.op("Div", channels, depth)
    stored = out.reshaped(filters, *blocks, out.extents(filters, 2, 3), depth, size)
    plain = out.op("Reshape", out.op("Transpose", stored, perm=(0, 5, 1, 4, 2, 3)), out.op("Shape", filters))
    operands = [_planar(out, image, size if attrs.get("group", 1) > 1 else depth), plain, bias]
    operands += [_planar(out, addend, size)] if addend else []
    return out.op("FusedConv", *operands, domain=MICROSOFT, **attrs)


def _upsampled(out: NodeWriter, image: str, attrs: dict[str, Any]) -> str:
    scales, mode = [float(scale) for scale in attrs["scales"]], attrs.get("mode", b"nearest")
    if out.opset < _FIRST_OPSET_WITH_SCALES_INPUT:
        return out.op("Upsample", image, scales=scales, mode=mode)
    factors = out.constant(scales, np.float32)
    if out.opset < _FIRST_OPSET_WITH_ROI:
        return out.op(
            "Upsample" if out.opset < _FIRST_OPSET_WITH_RESIZE else "Resize", image, factors, mode=mode
        )
    coordinates = attrs.get("coordinate_transformation_mode", b"asymmetric")
    return out.op(
        "Resize",
        image,
        out.constant([], np.float32),
        factors,
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode=b"asymmetric" if mode == b"nearest" else coordinates,
    )
