"""Gives an ONNX node the one meaning of its row in the op table, whatever its opset or domain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgraph.graph import Node
from opgraph.onnx_call import MALFORMED, MICROSOFT, NCHWC, Call, Opaque
from opgraph.onnx_parameters import TO_THE_END, clamped, pad_widths, slice_bounds
from opgraph.onnx_types import DTYPE_NAMES
from opgraph.ops import OPS
from opgraph.tensors import DTYPES, FLOATS, Array

DOMAINS = {
    "QuickGelu": MICROSOFT,
    "BiasGelu": MICROSOFT,
    "FastGelu": MICROSOFT,
    "SkipLayerNormalization": MICROSOFT,
    "SkipSimplifiedLayerNormalization": MICROSOFT,
    "ReorderInput": NCHWC,
    "ReorderOutput": NCHWC,
}
"""The rows of the op table that are not in the default domain."""

SUM_OUTPUT = 3
"""Where the skip normalisations give the sum that they normalise."""


@dataclass(frozen=True)
class Settled:
    node: Node
    literals: dict[str, Array] = field(default_factory=dict)
    """Operands that were attributes in the file, and so are none of its values."""


@dataclass(frozen=True)
class _Form:
    row: str
    read: Callable[[Call, str], Settled]
    known_attrs: frozenset[str]


def settle(call: Call) -> Settled:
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


def _node(call: Call, row: str, operands: int | None = None, **attrs: Any) -> Settled:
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
    return Settled(Node(row, call.inputs[:operands], outputs, floats | attrs))


def _require(call: Call, name: str, *allowed: Any) -> Any:
    """The attribute `name`, whose default is the first value allowed."""
    value = call.attrs.get(name, allowed[0])
    if value not in allowed:
        raise Opaque(f"unknown attribute value: {name} = {value!r}")
    return allowed[allowed.index(value)]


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


def _gelu(call: Call, row: str) -> Settled:
    return _node(call, row, approximate=_require(call, "approximate", "none", "tanh"))


def _clip(call: Call, row: str) -> Settled:
    node = _node(call, row).node
    if not call.attrs:
        return Settled(node)
    if call.dtype() not in FLOATS:
        raise Opaque(f"unknown type {call.dtype()}")
    # The NUL keeps these names apart from the model's own.
    names = {side: f"{node.outputs[0]}\0{side}" for side in call.attrs}
    with np.errstate(over="ignore"):
        literals = {names[side]: np.asarray(v + 0.0, DTYPES[call.dtype()]) for side, v in call.attrs.items()}
    inputs = (call.inputs[0], names.get("min", ""), *([names["max"]] if "max" in names else []))
    return Settled(Node(row, inputs, node.outputs), literals)


def _cast(call: Call, row: str) -> Settled:
    return _node(call, row, 1, to=call.dtype(1) if call.op == "CastLike" else DTYPE_NAMES[call.attrs["to"]])


def _dropout(call: Call, row: str) -> Settled:
    if call.has(2) and call.content(2).any():
        raise Opaque("it is random")
    return _node(call, row, 1)


def _batch_norm(call: Call, row: str) -> Settled:
    _require(call, "spatial", 1)
    if _require(call, "training_mode", 0) or any(call.outputs[1:]):
        raise Opaque("it is in training mode")
    return _node(call, row)


def _reduction(call: Call, row: str) -> Settled:
    axes = call.axes(call.ints("axes", 1))
    if not axes and not _require(call, "noop_with_empty_axes", 0, 1):
        axes = tuple(range(call.rank))
    if axes:
        return _node(call, row, 1, axes=tuple(sorted(axes)), keepdims=_require(call, "keepdims", 1, 0))
    if row not in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
        raise Opaque("runtimes disagree on what it does with no axes")
    return _node(call, "Identity", 1)


def _axes_from(call: Call, axis: int) -> tuple[int, ...]:
    return tuple(range(call.axis(axis), call.rank))


def _softmax(call: Call, row: str) -> Settled:
    if call.opset < 13:
        return _node(call, row, axes=_axes_from(call, call.attrs.get("axis", 1)))
    return _node(call, row, axes=(call.axis(call.attrs.get("axis", -1)),))


def _norm(call: Call, row: str) -> Settled:
    _require(call, "stash_type", 1)
    return _node(call, row, axes=_axes_from(call, call.attrs.get("axis", -1)))


def _instance_norm(call: Call, row: str) -> Settled:
    return _node(call, row, axes=_axes_from(call, 2))


def _global_pool(call: Call, row: str) -> Settled:
    return _node(call, row, axes=_axes_from(call, 2), keepdims=1)


def _transpose(call: Call, row: str) -> Settled:
    return _node(call, row, perm=_numbers(tuple(call.attrs.get("perm", range(call.rank)[::-1]))))


def _slice(call: Call, row: str) -> Settled:
    cuts = []
    for axis, bounds in slice_bounds(call).items():
        start, end, step = _numbers(bounds)
        if isinstance(call.shape()[axis], int) or (start, step) != (0, 1) or end < TO_THE_END:
            kept = clamped(start, end, step, _extent(call, axis))
            cuts.append((axis, kept.start, kept.stop, kept.step))
    if not cuts:
        return _node(call, "Identity", 1)
    axes, starts, ends, steps = zip(*cuts, strict=True)
    return _node(call, row, 1, axes=axes, starts=starts, ends=ends, steps=steps)


def _split(call: Call, row: str) -> Settled:
    axis, count = call.axis(call.attrs.get("axis", 0)), len(call.outputs)
    _require(call, "num_outputs", count)
    extent = _extent(call, axis)
    share = -(-extent // count)
    sizes = call.ints("split", 1) or (*[share] * (count - 1), extent - share * (count - 1))
    return _node(call, row, 1, axis=axis, sizes=_numbers(sizes, 0))


def _gather(call: Call, row: str) -> Settled:
    if call.shape(1) or call.inputs[1] not in call.contents:
        raise Opaque("unknown op: its index is not one constant scalar")
    axis, [index] = call.axis(call.attrs.get("axis", 0)), call.ints("", 1)
    return _node(call, row, 1, axis=axis, index=range(_extent(call, axis))[index])


def _pad(call: Call, row: str) -> Settled:
    _require(call, "mode", "constant")
    value = call.content(2).item() if call.has(2) else call.attrs.get("value", 0)
    if call.dtype() in FLOATS:
        value = float(np.asarray(value, DTYPES[call.dtype()]))
    return _node(
        call, row, 1, pads=_numbers(pad_widths(call)), value=value if call.dtype() in FLOATS else int(value)
    )


def _reorder(call: Call, row: str) -> Settled:
    if call.nchwc_block is None:
        raise Opaque("unknown op: its block size is that of the CPU that saved the model")
    _require(call, "channels", call.shape()[1])
    return _node(call, row, block=call.nchwc_block, channels_last=_require(call, "channels_last", 0, 1))


def _reshape(call: Call, row: str) -> Settled:
    shape = _numbers(tuple(call.content(1).tolist()), -1)
    if _require(call, "allowzero", 0, 1) and 0 in shape:
        raise Opaque("a tensor is empty")
    if shape.count(-1) > 1:
        raise Opaque(f"unknown attribute value: {list(shape)}")
    return _node(call, row, 1, shape=shape)


def _expand(call: Call, row: str) -> Settled:
    return _node(call, row, 1, shape=_numbers(tuple(call.content(1).tolist()), 0))


def _tile(call: Call, row: str) -> Settled:
    return _node(call, row, 1, repeats=_numbers(call.ints("", 1), 0))


def _concat(call: Call, row: str) -> Settled:
    return _node(call, row, axis=call.axis(call.attrs["axis"]))


def _flatten(call: Call, row: str) -> Settled:
    axis = call.attrs.get("axis", 1)
    return _node(call, row, axis=call.rank if axis == call.rank else call.axis(axis))


def _squeeze(call: Call, row: str) -> Settled:
    axes = call.axes(call.ints("axes", 1)) or [axis for axis in range(call.rank) if _extent(call, axis) == 1]
    return _node(call, row, 1, axes=tuple(sorted(axes)))


def _unsqueeze(call: Call, row: str) -> Settled:
    axes = call.ints("axes", 1)
    return _node(call, row, 1, axes=tuple(sorted(call.axes(axes, call.rank + len(axes)))))


def _form(row: str, read: Callable[[Call, str], Settled], attrs: str = "") -> _Form:
    floats = (name for name, default in OPS[row].attrs.items() if isinstance(default, float))
    return _Form(row, read, frozenset([*attrs.split(), *floats]))


_READERS: dict[str, tuple[Callable[[Call, str], Settled], str]] = {
    **{row: (_reduction, "axes keepdims noop_with_empty_axes") for row in OPS if row.startswith("Reduce")},
    "Gelu": (_gelu, "approximate"),
    "Clip": (_clip, "min max"),
    "Cast": (_cast, "to saturate round_mode"),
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
    "Reshape": (_reshape, "allowzero"),
    "Flatten": (_flatten, "axis"),
    "Squeeze": (_squeeze, "axes"),
    "Unsqueeze": (_unsqueeze, "axes"),
}
"""The rows that ONNX spells otherwise: how to read each, and the attributes that the reader knows."""

_FORMS = {
    f"{DOMAINS[row]}:{row}" if row in DOMAINS else row: _form(row, *_READERS.get(row, (_node, "")))
    for row in OPS.keys() - {"GatherAt"}
} | {
    f"{MICROSOFT}:Gelu": _form("Gelu", _gelu),
    "Gather": _form("GatherAt", _gather, "axis"),
    "CastLike": _form("Cast", _cast, "saturate round_mode"),
    "Dropout": _form("Identity", _dropout, "ratio seed"),
}
