"""Result types of the opaque nodes that onnx's own inference does not follow.

Those are ONNX Runtime's ops, and standard ops that do arithmetic on run-time extents.
A rule raises one of `MALFORMED` when it cannot tell.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from opgraph.limits import MAX_RANK
from opgraph.onnx_io.node_view import MICROSOFT, NCHWC, Call, Opaque
from opgraph.onnx_io.slice_pad import pad_widths, slice_bounds, sliced_axes
from opgraph.onnx_io.symbolic_extents import Extents
from opgraph.ops.dims import Dim, Shape, never_negative, product, total
from opgraph.ops.layout import ShapeError
from opgraph.ops.onnx_dtypes import DTYPE_NAMES
from opgraph.ops.table import OPS
from opgraph.ops.tensors import TensorType

Rule = Callable[[Call, Extents], list[TensorType | None]]
"""Gives the types of the first results, or of all."""
ShapeRule = Callable[[Call, Extents], Shape]

_WIDEST_NCHWC_BLOCK = 16


def _one(shape: ShapeRule, dtype: int | str = 0) -> Rule:
    """A rule for the first result. `dtype` is a name, or the operand that has it."""
    return lambda call, extents: [
        TensorType(dtype if isinstance(dtype, str) else call.dtype(dtype), shape(call, extents))
    ]


def _same(call: Call, extents: Extents) -> Shape:
    return call.shape()


def _broadcast(call: Call, extents: Extents, operands: tuple[int, ...] = ()) -> Shape:
    return extents.broadcast([call.shape(at) for at in operands or range(len(call.inputs)) if call.has(at)])


def _shape_operand(call: Call, extents: Extents, at: int) -> Shape:
    if call.inputs[at] in call.contents:
        return tuple(call.content(at).tolist())
    [rank] = call.types[call.inputs[at]].extents
    if rank > MAX_RANK:
        raise ShapeError("no tensor has so many axes")
    return tuple(extents.unknown(call.outputs[0], axis) for axis in range(rank))


def _reshape(call: Call, extents: Extents) -> Shape:
    copies = not call.attrs.get("allowzero")
    dims = [
        call.shape()[at] if d == 0 and copies else d for at, d in enumerate(_shape_operand(call, extents, 1))
    ]
    if -1 in dims:
        dims[dims.index(-1)] = extents.floor_quotient(product(call.shape()), -product(dims))
    return tuple(dims)


def _expand(call: Call, extents: Extents) -> Shape:
    return extents.broadcast([call.shape(), _shape_operand(call, extents, 1)])


def _tile(call: Call, extents: Extents) -> Shape:
    return tuple(map(product, zip(call.shape(), _shape_operand(call, extents, 1), strict=True)))


def _constant_of_shape(call: Call, extents: Extents) -> list[TensorType | None]:
    dtype = DTYPE_NAMES[call.attrs["value"].dtype] if "value" in call.attrs else "f32"
    return [TensorType(dtype, _shape_operand(call, extents, 0))]


def _slice(call: Call, extents: Extents) -> Shape:
    shape = list(call.shape())
    for axis in sliced_axes(call):
        try:
            shape[axis] = extents.sliced(shape[axis], *slice_bounds(call)[axis])
        except (Opaque, ShapeError):
            shape[axis] = extents.unknown(call.outputs[0], axis)
    return tuple(shape)


def _split(call: Call, extents: Extents) -> list[TensorType | None]:
    shape, count, axis = call.shape(), len(call.outputs), call.axis(call.attrs.get("axis", 0))
    share = extents.floor_quotient(shape[axis] + count - 1, count)
    last = shape[axis] - share * (count - 1) if "num_outputs" in call.attrs else share
    sizes = call.dims("split", 1) or (*[share] * (count - 1), last)
    return [TensorType(call.dtype(), (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]


def _concat(call: Call, extents: Extents, operands: slice = slice(None)) -> Shape:
    """The model runs only if the other axes agree, so any operand's extent will do. A number is best."""
    shapes = [call.types[name].shape for name in call.inputs[operands]]
    axis = call.axis(call.attrs["axis"], len(shapes[0]))
    return tuple(
        total(dims) if at == axis else min(dims, key=lambda dim: not isinstance(dim, int))
        for at, dims in enumerate(zip(*shapes, strict=True))
    )


def _pad(call: Call, extents: Extents) -> Shape:
    widths = pad_widths(call)
    return tuple(dim + total(widths[axis :: call.rank]) for axis, dim in enumerate(call.shape()))


def _range(call: Call, extents: Extents) -> Shape:
    start, limit, step = (call.content(at).item() for at in range(3))
    if not isinstance(step, int) or step < 1 or not never_negative(limit - start):
        raise ShapeError("it may be empty")
    return (extents.floor_quotient(limit - start + step - 1, step),)


def _non_zero(call: Call, extents: Extents) -> Shape:
    if call.content(0).dtype == object or not call.rank:
        raise ShapeError("its elements may be zero")
    return (call.rank, int(np.count_nonzero(call.content(0))))


def _scaled(shape: Shape, scales: list[float], extents: Extents) -> Shape:
    """Runtimes multiply in float32, which is exact only for short fractions."""
    ratios = [Fraction(scale) for scale in scales]
    if any(ratio.denominator > 256 for ratio in ratios):
        raise ShapeError("its extents depend on rounding")
    pairs = zip(shape, ratios, strict=True)
    return tuple(extents.floor_quotient(dim * ratio.numerator, ratio.denominator) for dim, ratio in pairs)


def _resize(call: Call, extents: Extents) -> Shape:
    if "axes" in call.attrs or call.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise ShapeError("onnx knows these forms")
    if call.has(3):
        return _shape_operand(call, extents, 3)
    return _scaled(call.shape(), call.attrs.get("scales") or call.content(-1).tolist(), extents)


def _matmul(call: Call, extents: Extents) -> Shape:
    a, b = (_as_multiplied(call.shape(at), call, side) for at, side in enumerate("AB"))
    return (*extents.broadcast([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _as_multiplied(shape: Shape, call: Call, side: str) -> Shape:
    if call.attrs.get(f"transBatch{side}"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], *shape[-2:][::-1]) if call.attrs.get(f"trans{side}") else shape


def _quantised_gemm(call: Call, extents: Extents) -> list[TensorType | None]:
    a, b = _as_multiplied(call.shape(0), call, "A"), _as_multiplied(call.shape(3), call, "B")
    return [TensorType(call.dtype(8) if call.has(8) else "f32", (a[0], b[1]))]


def _packed_matmul(call: Call, extents: Extents) -> Shape:
    return (*call.shape()[:-1], call.attrs["N"])


def _spatial(
    call: Call,
    extents: Extents,
    weights: int | None = None,
    pooled: bool = False,
    channels_last: bool = False,
) -> Shape:
    """A convolution, whose filter is the operand `weights`, or a pool. `pooled` leaves one pixel."""
    last = channels_last or call.attrs.get("channels_last")
    batch, channels, *image = _channels_first(call.shape()) if last else call.shape()
    if pooled:
        image = [1] * len(image)
    elif weights is None:
        image = _windows(call, extents, image, call.attrs["kernel_shape"])
    else:
        channels, image = call.shape(weights)[0], _windows(call, extents, image, call.shape(weights)[2:])
    return (batch, *image, channels) if last else (batch, channels, *image)


def _channels_first(shape: Shape) -> Shape:
    return (shape[0], shape[-1], *shape[1:-1])


def _windows(call: Call, extents: Extents, image: list[Dim], kernel: Shape) -> list[Dim]:
    rank, auto_pad = len(image), call.attrs.get("auto_pad", "NOTSET")
    pads = call.attrs.get("pads", (0,) * 2 * rank)
    strides, dilations = (call.attrs.get(name, (1,) * rank) for name in ("strides", "dilations"))
    counts = []
    for axis, (dim, width, stride, dilation) in enumerate(
        zip(image, kernel, strides, dilations, strict=True)
    ):
        # The last position, in the padded image, at which a window may start.
        reach = dim + pads[axis] + pads[axis + rank] - (width - 1) * dilation - 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            reach = dim - 1
        elif call.attrs.get("ceil_mode"):
            reach = extents.minimum(reach + stride - 1, dim + pads[axis] - 1)
        counts.append(extents.floor_quotient(reach, stride) + 1)
    return counts


def _conv_transpose(call: Call, extents: Extents) -> Shape:
    (batch, _, *image), (_, filters, *kernel) = call.shape(), call.shape(1)
    rank, attrs = len(image), call.attrs
    pads, extras = attrs.get("pads", (0, 0) * rank), attrs.get("output_padding", (0,) * rank)
    strides, dilations = (attrs.get(name, (1,) * rank) for name in ("strides", "dilations"))
    if "output_shape" in attrs:
        counts = list(attrs["output_shape"][-rank:])
    elif attrs.get("auto_pad", "").startswith("SAME"):
        counts = [dim * stride for dim, stride in zip(image, strides, strict=True)]
    else:
        counts = [
            (dim - 1) * strides[at] + (kernel[at] - 1) * dilations[at] + 1 + extras[at] - sum(pads[at::rank])
            for at, dim in enumerate(image)
        ]
    return (batch, filters * attrs.get("group", 1), *counts)


def _stft(call: Call, extents: Extents) -> Shape:
    batch, samples = call.shape()[:2]
    length = call.shape(2)[0] if call.has(2) else call.content(3).item()
    frames = extents.floor_quotient(samples - length, call.content(1).item()) + 1
    return (
        batch,
        frames,
        extents.floor_quotient(length, 2) + 1 if call.attrs.get("onesided", 1) else length,
        2,
    )


def _max_pool(call: Call, extents: Extents) -> list[TensorType | None]:
    shape = _spatial(call, extents)
    return [TensorType(call.dtype(), shape), TensorType("i64", shape)]


def _reorder_input(call: Call, extents: Extents) -> Shape:
    batch, channels, *image = (
        _channels_first(call.shape()) if call.attrs.get("channels_last") else call.shape()
    )
    block = call.nchwc_block or _WIDEST_NCHWC_BLOCK
    padded = extents.floor_quotient(channels + block - 1, block) * block
    if padded != channels and not call.nchwc_block:
        raise ShapeError("its padding depends on the CPU")
    return (batch, padded, *image)


def _reorder_output(call: Call, extents: Extents) -> Shape:
    (batch, _, *image), channels = call.shape(), call.attrs["channels"]
    return (batch, *image, channels) if call.attrs.get("channels_last") else (batch, channels, *image)


def _attention(call: Call, extents: Extents) -> Shape:
    widths = call.attrs.get("qkv_hidden_sizes")
    return (*call.shape()[:2], widths[2] if widths else extents.floor_quotient(call.shape(1)[1], 3))


def _standard_attention(call: Call, extents: Extents) -> list[TensorType | None]:
    q, v = call.shape(), call.shape(2)
    width = v[-1]
    if len(q) == 3:
        width = extents.floor_quotient(width, call.attrs["kv_num_heads"]) * call.attrs["q_num_heads"]
    present = [
        TensorType(call.dtype(at), (*call.shape(at)[:2], call.shape(at)[2] + v[-2], call.shape(at)[3]))
        for at in (4, 5)
        if call.has(at)
    ]
    return [TensorType(call.dtype(), (*q[:-1], width)), *present]


def _multi_head_attention(call: Call, extents: Extents) -> Shape:
    value = call.shape(2)
    return (*call.shape()[:2], value[2] if len(value) == 3 else value[1] * value[3])


def _group_query_attention(call: Call, extents: Extents) -> Shape:
    if call.has(1):
        return call.shape()
    heads = call.attrs["num_heads"]
    head_width = extents.floor_quotient(call.shape()[2], heads + 2 * call.attrs["kv_num_heads"])
    return (*call.shape()[:2], head_width * heads)


def _embed_layer_norm(call: Call, extents: Extents) -> list[TensorType | None]:
    embedded = TensorType(call.dtype(2), (*call.shape(), call.shape(2)[1]))
    return [embedded, TensorType("i32", call.shape()[:1]), embedded]


def _skip_norm(call: Call, extents: Extents) -> list[TensorType | None]:
    return [call.types[call.inputs[0]], None, None, call.types[call.inputs[0]]]


def _each(domain: str, ops: str, rule: Rule) -> dict[str, Rule]:
    return {f"{domain}:{op}" if domain else op: rule for op in ops.split()}


SHAPE_RULES: dict[str, Rule] = {
    **{
        name: _one(_broadcast, "bool" if op.gives_bool else int(name == "Where"))
        for name, op in OPS.items()
        if op.kind == "pointwise" and len(op.operands) + (op.operands == ("*xs",)) > 1 and not op.per_channel
    },
    "Reshape": _one(_reshape),
    "Expand": _one(_expand),
    "Tile": _one(_tile),
    "Slice": _one(_slice),
    "Split": _split,
    "Concat": _one(_concat),
    "Pad": _one(_pad),
    "Range": _one(_range),
    "NonZero": _one(_non_zero, "i64"),
    "ConstantOfShape": _constant_of_shape,
    "MatMul": _one(_matmul),
    "Conv": _one(partial(_spatial, weights=1)),
    "ConvInteger": _one(partial(_spatial, weights=1), "i32"),
    "QLinearConv": _one(partial(_spatial, weights=3), 7),
    "ConvTranspose": _one(_conv_transpose),
    "STFT": _one(_stft),
    "Attention": _standard_attention,
    "RotaryEmbedding": _one(_same),
    "MaxPool": _max_pool,
    "AveragePool": _one(_spatial),
    **_each("", "Resize Upsample", _one(_resize)),
    **_each("", "LayerNormalization SimplifiedLayerNormalization GroupNormalization", _one(_same)),
    **_each(MICROSOFT, "Gelu BiasGelu FastGelu QuickGelu BiasSoftmax BiasAdd GroupNorm", _one(_same)),
    **_each(MICROSOFT, "RotaryEmbedding QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", _one(_same)),
    **_each(MICROSOFT, "SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_norm),
    **_each(MICROSOFT, "FusedMatMul TransposeMatMul FusedGemm GemmFastGelu", _one(_matmul)),
    **_each(MICROSOFT, "DynamicQuantizeMatMul MatMulIntegerToFloat", _one(_matmul, 2)),
    **_each(MICROSOFT, "MatMulNBits MatMulBnb4", _one(_packed_matmul)),
    **_each(MICROSOFT, "QLinearAdd QLinearMul", _one(partial(_broadcast, operands=(0, 3)))),
    **_each(MICROSOFT, "QLinearConcat", _one(partial(_concat, operands=slice(2, None, 3)), 1)),
    **_each(MICROSOFT, "QGemm", _quantised_gemm),
    **_each(MICROSOFT, "QuantizeLinear", _one(_same, 2)),
    **_each(MICROSOFT, "DequantizeLinear", _one(_same, 1)),
    **_each(MICROSOFT, "FusedConv", _one(partial(_spatial, weights=1))),
    **_each(MICROSOFT, "QLinearConv", _one(partial(_spatial, weights=3), 7)),
    **_each(MICROSOFT, "QLinearAveragePool", _one(_spatial)),
    **_each(MICROSOFT, "NhwcMaxPool", _one(partial(_spatial, channels_last=True))),
    **_each(MICROSOFT, "QLinearGlobalAveragePool", _one(partial(_spatial, pooled=True))),
    **_each(MICROSOFT, "Attention", _one(_attention)),
    **_each(MICROSOFT, "QAttention", _one(_attention, 2)),
    **_each(MICROSOFT, "MultiHeadAttention", _one(_multi_head_attention)),
    **_each(MICROSOFT, "GroupQueryAttention", _one(_group_query_attention)),
    **_each(MICROSOFT, "EmbedLayerNormalization", _embed_layer_norm),
    **_each(NCHWC, "Conv", _one(partial(_spatial, weights=1))),
    **_each(NCHWC, "MaxPool AveragePool", _one(_spatial)),
    **_each(NCHWC, "GlobalMaxPool GlobalAveragePool", _one(partial(_spatial, pooled=True))),
    **_each(NCHWC, "Upsample", _one(_resize)),
    **_each(NCHWC, "ReorderInput", _one(_reorder_input)),
    **_each(NCHWC, "ReorderOutput", _one(_reorder_output)),
}
