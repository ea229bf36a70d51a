"""Gives an ONNX node the one meaning of its row in the op table, whatever its opset or domain."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgraph.graph import Node
from opgraph.onnx_io import normalize_conv_matmul
from opgraph.onnx_io.node_view import MALFORMED, MICROSOFT, NCHWC, Call, Opaque
from opgraph.onnx_io.slice_pad import clamped, pad_widths, slice_bounds
from opgraph.ops.dims import Dim, Shape, Symbolic, size_of
from opgraph.ops.layout import TO_THE_END, ShapeError, reshape, slice_range
from opgraph.ops.onnx_dtypes import DTYPE_CODES, DTYPE_NAMES
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, FLOATS, Array

DOMAINS = {
    "QuickGelu": MICROSOFT,
    "BiasGelu": MICROSOFT,
    "FastGelu": MICROSOFT,
    "SkipLayerNormalization": MICROSOFT,
    "SkipSimplifiedLayerNormalization": MICROSOFT,
    "ReorderInput": NCHWC,
    "ReorderOutput": NCHWC,
    "FusedMatMul": MICROSOFT,
    "FusedGemm": MICROSOFT,
    "FusedConv": MICROSOFT,
    **{row: NCHWC for row in OPS if row.startswith("Nchwc")},
}
"""The rows of the op table that are not in the default domain."""

SUM_OUTPUT = 3
"""Where the skip normalisations give the sum that they normalise."""


@dataclass(frozen=True)
class Normalized:
    node: Node
    literals: dict[str, Array] = field(default_factory=dict)
    """Operands that were attributes in the file, and so are none of its values."""


_Reader = Callable[[Call, str], Normalized]


@dataclass(frozen=True)
class _Form:
    row: str
    read: _Reader
    known_attrs: frozenset[str]


def op_type(row: str) -> str:
    """The row's name in its domain."""
    return row.removeprefix("Nchwc")


def normalize(call: Call) -> Normalized:
    """Raises `Opaque`. Whether the operands' types suit a kernel is for `result_types` to say."""
    form = _FORMS.get(call.op)
    if form is None:
        raise Opaque("unknown op")
    if any(name not in call.types for name in call.inputs if name):
        raise Opaque("unknown shape")
    if unknown := call.attrs.keys() - form.known_attrs:
        raise Opaque(f"unknown attribute {min(map(repr, unknown))}")
    try:
        return form.read(call, form.row)
    except Opaque:
        raise
    except MALFORMED:
        raise Opaque("unknown attribute value or operand") from None


def _node(call: Call, row: str, operands: int | None = None, **attrs: Any) -> Normalized:
    """The row's float attributes come from the call; the caller gives the others."""
    floats = {
        name: float(np.float32(call.attrs.get(name, default) + 0.0))
        for name, default in OPS[row].attrs.items()
        if isinstance(default, float)
    }
    kept = range(len(call.outputs)) if row == "Split" else [0]
    if "skip" in OPS[row].operands and any(call.used[SUM_OUTPUT:]):
        kept = [0, SUM_OUTPUT]
    if any(used for at, used in enumerate(call.used) if at not in kept):
        raise Opaque("its extra outputs are read")
    outputs = tuple(call.outputs[at] for at in kept)
    if not all(outputs):
        raise Opaque("a result is omitted")
    return Normalized(Node(row, call.inputs[:operands], outputs, floats | attrs))


def _numbers(dims: tuple[Any, ...], least: int | None = None) -> tuple[int, ...]:
    if not all(isinstance(dim, int) for dim in dims):
        raise Opaque("run-time parameter")
    if least is not None and any(dim < least for dim in dims):
        raise Opaque(f"unknown attribute value: {list(dims)}")
    return dims


def _extent(call: Call, axis: int) -> int:
    extent = call.shape()[axis]
    if not isinstance(extent, int):
        raise Opaque("it cuts an axis whose size is known only at run time")
    return extent


def _gelu(call: Call, row: str) -> Normalized:
    return _node(call, row, approximate=call.require("approximate", "none", "tanh"))


def _clip(call: Call, row: str) -> Normalized:
    node = _node(call, row).node
    if not call.attrs:
        return Normalized(node)
    if call.dtype() not in FLOATS:
        raise Opaque(f"unknown type {call.dtype()}")
    # The NUL keeps these names apart from the model's own.
    names = {side: f"{node.outputs[0]}\0{side}" for side in call.attrs}
    with np.errstate(over="ignore"):
        literals = {names[side]: np.asarray(v + 0.0, DTYPES[call.dtype()]) for side, v in call.attrs.items()}
    inputs = (call.inputs[0], names.get("min", ""), *([names["max"]] if "max" in names else []))
    return Normalized(Node(row, inputs, node.outputs), literals)


def _cast(call: Call, row: str) -> Normalized:
    return _node(call, row, 1, to=call.dtype(1) if call.op == "CastLike" else DTYPE_NAMES[call.attrs["to"]])


def _dropout(call: Call, row: str) -> Normalized:
    if call.has(2) and call.content(2).any():
        raise Opaque("it is random")
    return _node(call, row, 1)


def _batch_norm(call: Call, row: str) -> Normalized:
    call.require("spatial", 1)
    if call.require("training_mode", 0) or any(call.outputs[1:]):
        raise Opaque("it is in training mode")
    return _node(call, row)


def _reduction(call: Call, row: str) -> Normalized:
    axes = call.axes(call.ints("axes", 1))
    if not axes and not call.require("noop_with_empty_axes", 0, 1):
        axes = tuple(range(call.rank))
    if axes:
        return _node(call, row, 1, axes=tuple(sorted(axes)), keepdims=call.require("keepdims", 1, 0))
    if row not in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
        raise Opaque("runtimes disagree on what it does with no axes")
    return _node(call, "Identity", 1)


def _axes_from(call: Call, axis: int) -> tuple[int, ...]:
    return tuple(range(call.axis(axis), call.rank))


def _softmax(call: Call, row: str) -> Normalized:
    if call.opset < 13:
        return _node(call, row, axes=_axes_from(call, call.attrs.get("axis", 1)))
    return _node(call, row, axes=(call.axis(call.attrs.get("axis", -1)),))


def _norm(call: Call, row: str) -> Normalized:
    call.require("stash_type", 1)
    return _node(call, row, axes=_axes_from(call, call.attrs.get("axis", -1)))


def _instance_norm(call: Call, row: str) -> Normalized:
    return _node(call, row, axes=_axes_from(call, 2))


def _global_pool(call: Call, row: str) -> Normalized:
    return _node(call, row, axes=_axes_from(call, 2), keepdims=1)


def _transpose(call: Call, row: str) -> Normalized:
    return _node(call, row, perm=_numbers(tuple(call.attrs.get("perm", range(call.rank)[::-1]))))


def _slice(call: Call, row: str) -> Normalized:
    cuts: list[tuple[int, Dim, Dim, int]] = []
    for axis, (start, end, step) in slice_bounds(call).items():
        extent = call.shape()[axis]
        if isinstance(start, int) and isinstance(end, int) and isinstance(extent, int):
            kept = clamped(start, end, step, extent)
            cuts.append((axis, kept.start, kept.stop, kept.step))
        elif (bounds := _unclamped(call, extent, start, end, step)) != (0, TO_THE_END, 1):
            cuts.append((axis, *bounds))
    if not cuts:
        return _node(call, "Identity", 1)
    axes, starts, ends, steps = zip(*cuts, strict=True)
    return _node(call, row, 1, axes=axes, starts=starts, ends=ends, steps=steps)


def _unclamped(call: Call, extent: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim, int]:
    """Where a bound or the axis is known only at run time. A kernel checks that the bounds lie inside."""
    end = min(end, TO_THE_END) if isinstance(end, int) else end
    first, last = slice_range(extent, start, end, step)
    # `x[:64]` is shorter on a short axis, so no number is right for its extent.
    is_fixed = isinstance(length := last - first, int) and length > 1
    computed = (bound for bound in (start, end) if not isinstance(bound, int))
    if not 0 < step < TO_THE_END or is_fixed or any(size_of(bound, call.sizes) < 0 for bound in computed):
        raise Opaque("it cuts an axis whose size is known only at run time")
    return start, end, step


def _split(call: Call, row: str) -> Normalized:
    axis, count = call.axis(call.attrs.get("axis", 0)), len(call.outputs)
    call.require("num_outputs", count)
    if not (sizes := call.ints("split", 1)):
        share = -(-_extent(call, axis) // count)
        sizes = (*[share] * (count - 1), _extent(call, axis) - share * (count - 1))
    return _node(call, row, 1, axis=axis, sizes=_numbers(sizes, 0))


def _gather(call: Call, row: str) -> Normalized:
    axis, known = call.axis(call.attrs.get("axis", 0)), call.contents.get(call.inputs[1])
    if known is None or known.dtype == object:
        return _node(call, row, axis=axis)
    extent = call.shape()[axis]
    if not call.shape(1):
        index = range(extent)[known.item()] if isinstance(extent, int) else operator.index(known.item())
        return _node(call, "GatherAt", 1, axis=axis, index=index)
    if isinstance(extent, int) and ((known < -extent) | (known >= extent)).any():
        raise Opaque("a constant index is out of range")
    return _node(call, row, axis=axis)


def _with(read: Callable[[Call, str], dict[str, Any]], operands: int | None = None) -> _Reader:
    """For a row of which only the attributes need reading."""
    return lambda call, row: _node(call, row, operands, **read(call, row))


def _pad(call: Call, row: str) -> Normalized:
    if (mode := call.require("mode", "constant", "reflect", "edge")) != "constant":
        return _node(call, "MirrorPad", 1, pads=_numbers(pad_widths(call)), mode=mode)
    value = call.content(2).item() if call.has(2) else call.attrs.get("value", 0)
    if call.dtype() in FLOATS:
        value = float(np.asarray(value, DTYPES[call.dtype()]))
    return _node(
        call, row, 1, pads=_numbers(pad_widths(call)), value=value if call.dtype() in FLOATS else int(value)
    )


def _quantization(call: Call, row: str) -> Normalized:
    call.require("block_size", 0)
    call.require("precision", 0)
    to = "f32" if row == "DequantizeLinear" else call.dtype(2) if call.has(2) else "u8"
    call.require("output_dtype", 0, DTYPE_CODES[to])
    if to not in ("f32", "i8", "u8") or (call.has(2) and call.dtype(2) == "i32"):
        raise Opaque(f"unknown type {call.dtype(2)}")
    is_per_axis = call.shape(1) not in ((), (1,))
    return _node(call, row, axis=call.axis(call.attrs.get("axis", 1)) if is_per_axis else 0, to=to)


def _reorder(call: Call, row: str) -> Normalized:
    block = normalize_conv_matmul.block(call, row)
    call.require("channels", call.shape()[1])
    return _node(call, row, **block, channels_last=call.require("channels_last", 0, 1))


def _reshape(call: Call, row: str) -> Normalized:
    shape = _shape(call, -1)
    if call.require("allowzero", 0, 1) and 0 in shape:
        raise Opaque("a tensor is empty")
    if shape.count(-1) > 1:
        raise Opaque(f"unknown attribute value: [{', '.join(map(str, shape))}]")
    if -1 in shape and call.content(1).dtype == object:
        # A group's own symbols may not show that one run-time extent divides another.
        with suppress(ShapeError):
            left = reshape(call.shape(), shape)[shape.index(-1)]
            shape = tuple(left if dim == -1 else dim for dim in shape)
    return _node(call, row, 1, shape=shape)


def _shape(call: Call, least: int) -> Shape:
    shape = tuple(call.content(1).tolist())
    _numbers(tuple(dim for dim in shape if not isinstance(dim, Symbolic)), least)
    if any(isinstance(dim, Symbolic) and size_of(dim, call.sizes) < 1 for dim in shape):
        raise Opaque("run-time parameter")
    return shape


def _expand(call: Call, row: str) -> Normalized:
    return _node(call, row, 1, shape=_shape(call, 0))


def _tile(call: Call, row: str) -> Normalized:
    return _node(call, row, 1, repeats=_numbers(call.ints("", 1), 0))


def _concat(call: Call, row: str) -> Normalized:
    return _node(call, row, axis=call.axis(call.attrs["axis"]))


def _flatten(call: Call, row: str) -> Normalized:
    axis = call.attrs.get("axis", 1)
    return _node(call, row, axis=call.rank if axis == call.rank else call.axis(axis))


def _squeeze(call: Call, row: str) -> Normalized:
    axes = call.axes(call.ints("axes", 1)) or [axis for axis in range(call.rank) if _extent(call, axis) == 1]
    return _node(call, row, 1, axes=tuple(sorted(axes)))


def _unsqueeze(call: Call, row: str) -> Normalized:
    axes = call.ints("axes", 1)
    return _node(call, row, 1, axes=tuple(sorted(call.axes(axes, call.rank + len(axes)))))


def _form(row: str, read: _Reader, attrs: str = "") -> _Form:
    floats = (name for name, default in OPS[row].attrs.items() if isinstance(default, float))
    return _Form(row, read, frozenset([*attrs.split(), *floats]))


_SLIDING = "kernel_shape strides dilations pads auto_pad"
_CONV = (_with(normalize_conv_matmul.conv), f"{_SLIDING} group activation activation_params")
_POOL = (_with(normalize_conv_matmul.pool), f"{_SLIDING} ceil_mode count_include_pad storage_order")
_UPSAMPLE = (_with(normalize_conv_matmul.resize, 1), "mode scales coordinate_transformation_mode")

_READERS: dict[str, tuple[_Reader, str]] = {
    **{row: (_reduction, "axes keepdims noop_with_empty_axes") for row in OPS if row.startswith("Reduce")},
    "Gelu": (_gelu, "approximate"),
    "Clip": (_clip, "min max"),
    "Cast": (_cast, "to saturate round_mode"),
    "QuantizeLinear": (_quantization, "axis block_size output_dtype precision saturate"),
    "DequantizeLinear": (_quantization, "axis block_size output_dtype"),
    "BatchNormalization": (_batch_norm, "momentum spatial training_mode"),
    "GlobalAveragePool": (_global_pool, ""),
    "GlobalMaxPool": (_global_pool, ""),
    "Softmax": (_softmax, "axis"),
    "LogSoftmax": (_softmax, "axis"),
    "InstanceNormalization": (_instance_norm, ""),
    "LayerNormalization": (_norm, "axis stash_type"),
    "RMSNormalization": (_norm, "axis stash_type"),
    "SimplifiedLayerNormalization": (_norm, "axis stash_type"),
    "SkipLayerNormalization": (_norm, ""),
    "SkipSimplifiedLayerNormalization": (_norm, ""),
    "Transpose": (_transpose, "perm"),
    "Slice": (_slice, "axes starts ends"),
    "Split": (_split, "axis split num_outputs"),
    "Expand": (_expand, ""),
    "Tile": (_tile, ""),
    "ReorderInput": (_reorder, "channels_last"),
    "ReorderOutput": (_reorder, "channels_last channels"),
    "Concat": (_concat, "axis"),
    "Pad": (_pad, "mode pads value"),
    "FusedMatMul": (_with(normalize_conv_matmul.product), "transA transB transBatchA transBatchB"),
    "Gemm": (_with(normalize_conv_matmul.product), "transA transB"),
    "FusedGemm": (_with(normalize_conv_matmul.product), "transA transB activation activation_gamma"),
    "Conv": (_with(normalize_conv_matmul.conv), f"{_SLIDING} group"),
    "ConvTranspose": (_with(normalize_conv_matmul.conv_transpose), f"{_SLIDING} group output_padding"),
    **dict.fromkeys(("FusedConv", "NchwcConv"), _CONV),
    **dict.fromkeys(("MaxPool", "AveragePool", "NchwcMaxPool", "NchwcAveragePool"), _POOL),
    **dict.fromkeys(
        ("NchwcGlobalMaxPool", "NchwcGlobalAveragePool"), (_with(normalize_conv_matmul.block), "")
    ),
    "Resize": (
        _with(normalize_conv_matmul.resize, 1),
        "mode coordinate_transformation_mode nearest_mode axes antialias keep_aspect_ratio_policy "
        "cubic_coeff_a exclude_outside extrapolation_value",
    ),
    "NchwcUpsample": _UPSAMPLE,
    "Gather": (_gather, "axis"),
    "Reshape": (_reshape, "allowzero"),
    "Flatten": (_flatten, "axis"),
    "Squeeze": (_squeeze, "axes"),
    "Unsqueeze": (_unsqueeze, "axes"),
}
"""The rows that ONNX spells otherwise: how to read each, and the attributes that the reader knows."""

_FORMS = {
    f"{DOMAINS[row]}:{op_type(row)}" if row in DOMAINS else row: _form(row, *_READERS.get(row, (_node, "")))
    for row in OPS.keys() - {"GatherAt", "MirrorPad"}
} | {
    f"{MICROSOFT}:Gelu": _form("Gelu", _gelu),
    "Upsample": _form("Resize", *_UPSAMPLE),
    "CastLike": _form("Cast", _cast, "saturate round_mode"),
    "Dropout": _form("Identity", _dropout, "ratio seed"),
}
