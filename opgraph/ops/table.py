"""The op table: all that the project knows about an op, in one row.

A formula gives one element of the result from one element of each operand, in Python's syntax.
It may use the operands, the attributes, and the primitives listed in `kernelgen.ir.op_formula`;
`row_sum` and its kin reduce over the attribute `axes`. Its last statement holds the results.
A matmul, conv, window or gather op has a geometry instead, which holds its formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from opgraph.ops import conv_pool, layout, matmul, numpy_conv_matmul, resize
from opgraph.ops import numpy_pointwise as ref
from opgraph.ops.dims import Shape
from opgraph.ops.geometry import Geometry, gather
from opgraph.ops.tensors import ANY_DTYPE, FLOATS, LARGEST, NUMBERS

REQUIRED = None
"""Stands for the default of an attribute that has none."""


@dataclass(frozen=True)
class Op:
    kind: str
    """`pointwise`, `reduce`, `layout`, `view`, `matmul`, `conv`, `window` or `gather`."""
    operands: tuple[str, ...]
    """A lone "*xs" takes any number."""
    cost: int
    """Rough count of vector instructions for each element; with a geometry, for each step of its loops."""
    formula: str
    reference: Callable[..., Any]
    """NumPy, on float64 for every float type; attributes come by keyword. Views have no use for one."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Each attribute's default. Axes are never negative, and `axes` is sorted."""
    omitted: Mapping[str, float] = field(default_factory=dict)
    """What stands for each optional operand: see `stand_in`."""
    dtypes: frozenset[str] = FLOATS
    """What the operands may be. Only those named in `OWN_DTYPES` may differ from the others."""
    gives_bool: bool = False
    commutative: bool = False
    per_channel: bool = False
    """The operands after the first are vectors that lie along its axis 1."""
    walks: Callable[..., list[layout.Walk]] | None = None
    """For a layout op that only moves elements of one operand: how each result walks that operand."""
    shape: Callable[..., Shape] | None = None
    """For other layout ops and views: the result's shape."""
    geometry: Callable[..., Geometry] | None = None
    """For a matmul, conv, window or gather op: from the operands' shapes and the attributes."""

    def __post_init__(self) -> None:
        # ONNX keeps float attributes as float32, and a default must give the same key as one spelled out.
        stored = {k: float(np.float32(v)) if isinstance(v, float) else v for k, v in self.attrs.items()}
        object.__setattr__(self, "attrs", stored)

    def stand_in(self, operand: str, dtype: str) -> float:
        """For an omitted operand. A bound that is left out is the type's last finite number."""
        value = self.omitted[operand]
        return math.copysign(LARGEST[dtype], value) if math.isinf(value) else value


def _pointwise(operands: str, cost: int, formula: str, reference: Callable[..., Any], **rest: Any) -> Op:
    return Op("pointwise", tuple(operands.split()), cost, formula, reference, **rest)


def _comparison(formula: str, reference: Callable[..., Any], **rest: Any) -> Op:
    return _pointwise("a b", 1, formula, reference, dtypes=ANY_DTYPE, gives_bool=True, **rest)


def _logical(formula: str, reference: Callable[..., Any]) -> Op:
    return _pointwise("a b", 1, formula, reference, dtypes=frozenset({"bool"}), commutative=True)


def _variadic(formula: str, ufunc: Callable[..., Any]) -> Op:
    return _pointwise("*xs", 1, formula, lambda *xs: reduce(ufunc, xs), dtypes=NUMBERS, commutative=True)


def _reduction(cost: int, formula: str, reference: Callable[..., Any]) -> Op:
    """The reference may keep or drop the reduced axes: results are given their shape afterwards."""
    attrs = {"axes": REQUIRED, "keepdims": 1}
    return Op("reduce", ("x",), cost, formula, lambda x, axes, keepdims: reference(x, axes), attrs)


def _row_op(operands: str, cost: int, formula: str, reference: Callable[..., Any], **rest: Any) -> Op:
    """A composite that reduces along `axes` and broadcasts back."""
    attrs = {"axes": REQUIRED} | rest.pop("attrs", {})
    return Op("reduce", tuple(operands.split()), cost, formula, reference, attrs, **rest)


def _layout(attrs: str, reference: Callable[..., Any], operands: str = "x", **rest: Any) -> Op:
    return Op("layout", (operands,), 0, "", reference, dict.fromkeys(attrs.split()), {}, ANY_DTYPE, **rest)


def _view(attrs: str, shape: Callable[..., Shape]) -> Op:
    required = dict.fromkeys(attrs.split())
    return Op("view", ("x",), 0, "", lambda x, **_: x, required, {}, ANY_DTYPE, shape=shape)


def _looped(
    kind: str, operands: str, geometry: Callable[..., Geometry], reference: Callable[..., Any], **attrs: Any
) -> Op:
    names = tuple(operands.split())
    omitted = dict.fromkeys(names[2:], -0.0)
    return Op(kind, names, 1, "", reference, attrs, omitted, geometry=geometry)


def activation_parameters(activation: str) -> tuple[str, ...]:
    """What `activation_alpha` and `activation_beta` stand for."""
    return (*OPS[activation].operands[1:], *OPS[activation].attrs) if activation else ()


def _activated(op: Op) -> Op:
    """The op as ONNX Runtime fuses it: followed by the pointwise op that its attribute `activation` names."""

    def split(attrs: dict[str, Any]) -> tuple[str, dict[str, float]]:
        activation, *numbers = (attrs.pop(name) for name in _NO_ACTIVATION)
        return activation, dict(zip(activation_parameters(activation), numbers, strict=False))

    def geometry(*shapes: Shape | None, **attrs: Any) -> Geometry:
        activation, numbers = split(attrs)
        assert op.geometry
        plain = op.geometry(*shapes, **attrs)
        if not activation:
            return plain
        formula = f"x = {plain.formula}; {OPS[activation].formula}"
        return replace(plain, formula=formula, numbers={**plain.numbers, **numbers})

    def reference(*arrays: Any, **attrs: Any) -> Any:
        activation, numbers = split(attrs)
        plain = op.reference(*arrays, **attrs)
        return OPS[activation].reference(plain, *numbers.values()) if activation else plain

    return replace(op, attrs={**op.attrs, **_NO_ACTIVATION}, geometry=geometry, reference=reference)


def _blocked(op: Op) -> Op:
    """The op's twin on ONNX Runtime's NCHWc layout."""
    return replace(op, attrs={**op.attrs, "block": REQUIRED}, dtypes=frozenset({"f32"}))


def _global_pool(average: bool) -> Op:
    geometry, reference = (
        partial(f, average=average) for f in (conv_pool.global_pool, numpy_conv_matmul.global_pool)
    )
    return _blocked(_looped("window", "x", geometry, reference))


ACTIVATIONS = (
    "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish",
    "Softplus", "Softsign", "Clip",
)  # fmt: skip
_NO_ACTIVATION = {"activation": "", "activation_alpha": 0.0, "activation_beta": 0.0}
_SLIDING = dict.fromkeys(("strides", "dilations", "pads"), REQUIRED)
_POOLING = {"kernel_shape": REQUIRED, **_SLIDING, "ceil_mode": 0}
_GEMM = _looped(
    "matmul", "a b c", matmul.gemm, numpy_conv_matmul.gemm, alpha=1.0, beta=1.0, transA=0, transB=0
)
_FUSED_CONV = _activated(
    _looped("conv", "image w bias residual", conv_pool.conv, numpy_conv_matmul.conv, group=1, **_SLIDING)
)
_MAX_POOL = _looped("window", "x", conv_pool.max_pool, numpy_conv_matmul.max_pool, **_POOLING)
_AVERAGE_POOL = _looped(
    "window", "x", conv_pool.average_pool, numpy_conv_matmul.average_pool, **_POOLING, count_include_pad=0
)
_RESIZE = _looped(
    "window", "x", resize.resize, numpy_conv_matmul.resize,
    mode="nearest", coordinates="asymmetric", rounding="floor", up=REQUIRED, down=REQUIRED,
)  # fmt: skip

_GELU_ERF = "0.5 * x * (1 + erf(x * 0.7071067811865476))"
_GELU_TANH = "0.5 * x * (1 + tanh(x * fma(x * x, 0.035677408136300125, 0.7978845608028654)))"
# The peak's own 1 stays out of the sum, where it would swallow the small terms that are the peak's result.
_LOG_SOFTMAX = (
    "d = x - row_peak(x); "
    "d - log1p(row_sum(where(d == 0, 0, exp_negative(d))) + (row_sum(where(d == 0, 1, 0)) - 1))"
)
_SOFTPLUS = "max(x, 0) + log1p(exp_negative(-abs(x)))"
_NORMED = "d = x - row_mean(x); y = d * (1 / sqrt(row_mean(d * d) + epsilon)) * scale + bias"
_RMS_NORMED = "y = x * (1 / sqrt(row_mean(x * x) + epsilon)) * scale"
_QUANTIZED = (
    "low = 0 if to == 'u8' else -128; level = rint(x / scale) + cast(zero_point, 'f32'); "
    "cast(where(level > low, min(level, 255 if to == 'u8' else 127), low), to)"
)
_LINEAR_QUANTIZATION: dict[str, Any] = {
    "attrs": {"axis": 0, "to": REQUIRED}, "omitted": {"zero_point": 0.0}, "dtypes": frozenset({"f32"}),
}  # fmt: skip
_EPSILON = {"epsilon": 1e-5}

# fmt: off
OPS: dict[str, Op] = {
    "Add": _pointwise("a b", 1, "a + b", np.add, dtypes=NUMBERS, commutative=True),
    "Sub": _pointwise("a b", 1, "a - b", np.subtract, dtypes=NUMBERS),
    "Mul": _pointwise("a b", 1, "a * b", np.multiply, dtypes=NUMBERS, commutative=True),
    "Div": _pointwise("a b", 6, "a / b", np.divide),
    "Pow": _pointwise("x exponent", 4, "pow(x, exponent)", np.power),
    "Min": _variadic("min(*xs)", np.minimum),
    "Max": _variadic("max(*xs)", np.maximum),
    "Sum": _variadic("sum(*xs)", np.add),
    "Mean": _pointwise("*xs", 2, "sum(*xs) / count(*xs)", lambda *xs: sum(xs) / len(xs), commutative=True),
    "Neg": _pointwise("x", 1, "-x", np.negative, dtypes=NUMBERS),
    "Abs": _pointwise("x", 1, "abs(x)", np.abs, dtypes=NUMBERS),
    "Sign": _pointwise("x", 4, "where(x > 0, 1, where(x < 0, -1, x))", np.sign, dtypes=NUMBERS),
    "Floor": _pointwise("x", 1, "floor(x)", np.floor),
    "Ceil": _pointwise("x", 1, "ceil(x)", np.ceil),
    "Round": _pointwise("x", 1, "rint(x)", np.rint),
    "Reciprocal": _pointwise("x", 6, "1 / x", np.reciprocal),
    "Sqrt": _pointwise("x", 8, "sqrt(x)", np.sqrt),
    "Exp": _pointwise("x", 16, "exp(x)", np.exp),
    "Log": _pointwise("x", 24, "log(x)", np.log),
    "Sin": _pointwise("x", 20, "sin(x)", np.sin),
    "Cos": _pointwise("x", 20, "cos(x)", np.cos),
    "Erf": _pointwise("x", 20, "erf(x)", ref.erf),
    "Tanh": _pointwise("x", 18, "tanh(x)", np.tanh),
    "Sigmoid": _pointwise("x", 18, "sigmoid(x)", ref.sigmoid),
    "Softplus": _pointwise("x", 44, _SOFTPLUS, lambda x: np.logaddexp(x, 0)),
    "Softsign": _pointwise("x", 8, "x / (1 + abs(x))", lambda x: x / (1 + np.abs(x))),
    "Mish": _pointwise("x", 64, f"x * tanh({_SOFTPLUS})", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "Relu": _pointwise("x", 1, "max(x, 0)", lambda x: np.maximum(x, 0), dtypes=NUMBERS),
    "PRelu": _pointwise("x slope", 3, "where(x < 0, x * slope, x)", lambda x, s: np.where(x < 0, x * s, x)),
    "LeakyRelu": _pointwise(
        "x", 3, "where(x < 0, x * alpha, x)", lambda x, alpha: np.where(x < 0, x * alpha, x),
        attrs={"alpha": 0.01}),
    "ThresholdedRelu": _pointwise(
        "x", 2, "where(x > alpha, x, 0)", lambda x, alpha: np.where(x > alpha, x, 0), attrs={"alpha": 1.0}),
    "Elu": _pointwise(
        "x", 18, "where(x < 0, alpha * (exp_negative(min(x, 0)) - 1), x)",
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), attrs={"alpha": 1.0}),
    "Celu": _pointwise(
        "x", 26, "max(x, 0) + min(alpha * (exp(x / alpha) - 1), 0)",
        lambda x, alpha: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0), attrs={"alpha": 1.0}),
    "Selu": _pointwise(
        "x", 20, "gamma * where(x > 0, x, alpha * (exp_negative(min(x, 0)) - 1))",
        lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
        attrs={"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "HardSigmoid": _pointwise(
        "x", 4, "min(max(x * alpha + beta, 0), 1)", lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
        attrs={"alpha": 0.2, "beta": 0.5}),
    "HardSwish": _pointwise(
        "x", 5, "x * min(max(x * 0.16666666666666666 + 0.5, 0), 1)",
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "Swish": _pointwise(
        "x", 20, "x * sigmoid(x * alpha)", lambda x, alpha: x * ref.sigmoid(x * alpha), attrs={"alpha": 1.0}),
    "QuickGelu": _pointwise(
        "x", 20, "x * sigmoid(x * alpha)", lambda x, alpha: x * ref.sigmoid(x * alpha),
        attrs={"alpha": 1.702}),
    "Gelu": _pointwise(
        "x", 24, f"{_GELU_TANH} if approximate == 'tanh' else {_GELU_ERF}", ref.gelu,
        attrs={"approximate": "none"}),
    "BiasGelu": _pointwise("a bias", 25, f"x = a + bias; {_GELU_ERF}", lambda a, bias: ref.gelu(a + bias)),
    "FastGelu": _pointwise(
        "a bias", 25, f"x = a + bias; {_GELU_TANH}", lambda a, bias: ref.gelu(a + bias, "tanh"),
        omitted={"bias": -0.0}),
    "Clip": _pointwise(
        "x low high", 2, "min(max(x, low), high)", lambda x, low, high: np.minimum(np.maximum(x, low), high),
        omitted={"low": -math.inf, "high": math.inf}),
    "BatchNormalization": _pointwise(
        "x scale bias mean variance", 3, "fma(x - mean, scale / sqrt(variance + epsilon), bias)",
        lambda x, scale, bias, mean, var, epsilon: (x - mean) / np.sqrt(var + epsilon) * scale + bias,
        attrs=_EPSILON, per_channel=True),
    "QuantizeLinear": _pointwise(
        "x scale zero_point", 12, _QUANTIZED, ref.quantize, **_LINEAR_QUANTIZATION),
    "DequantizeLinear": _pointwise(
        "quantized scale zero_point", 3, "(cast(quantized, to) - cast(zero_point, to)) * scale",
        ref.dequantize, **_LINEAR_QUANTIZATION),
    "Cast": _pointwise("x", 1, "cast(x, to)", ref.cast, attrs={"to": REQUIRED}, dtypes=ANY_DTYPE),
    "Where": _pointwise("condition a b", 1, "where(condition, a, b)", np.where, dtypes=ANY_DTYPE),
    "Equal": _comparison("a == b", np.equal, commutative=True),
    "Less": _comparison("a < b", np.less),
    "LessOrEqual": _comparison("a <= b", np.less_equal),
    "Greater": _comparison("a > b", np.greater),
    "GreaterOrEqual": _comparison("a >= b", np.greater_equal),
    "IsNaN": _pointwise("x", 1, "x != x", np.isnan, gives_bool=True),
    "Not": _pointwise("x", 1, "~x", np.logical_not, dtypes=frozenset({"bool"})),
    "And": _logical("a & b", np.logical_and),
    "Or": _logical("a | b", np.logical_or),
    "Xor": _logical("a != b", np.logical_xor),

    "ReduceSum": _reduction(1, "row_sum(x)", np.sum),
    "ReduceMean": _reduction(1, "row_mean(x)", np.mean),
    "GlobalAveragePool": _reduction(1, "row_mean(x)", np.mean),
    "ReduceMax": _reduction(2, "row_max(x)", np.max),
    "GlobalMaxPool": _reduction(2, conv_pool.FINITE_MAX, numpy_conv_matmul.finite_max),
    "ReduceMin": _reduction(2, "row_min(x)", np.min),
    "ReduceProd": _reduction(1, "row_product(x)", np.prod),
    "ReduceL1": _reduction(2, "row_sum(abs(x))", lambda x, axes: np.abs(x).sum(axes)),
    "ReduceL2": _reduction(2, "sqrt(row_sum(x * x))", lambda x, axes: np.sqrt((x * x).sum(axes))),
    "ReduceSumSquare": _reduction(2, "row_sum(x * x)", lambda x, axes: (x * x).sum(axes)),
    "ReduceLogSum": _reduction(1, "log(row_sum(x))", lambda x, axes: np.log(x.sum(axes))),
    "ReduceLogSumExp": _reduction(
        18, "peak = min(max(row_peak(x), -3.4028235e38), 3.4028235e38); peak + log(row_sum(exp(x - peak)))",
        ref.log_sum_exp),
    "Softmax": _row_op("x", 18, "e = exp_negative(x - row_peak(x)); e * (1 / row_sum(e))", ref.softmax),
    "LogSoftmax": _row_op("x", 18, _LOG_SOFTMAX, ref.log_softmax),
    "LayerNormalization": _row_op(
        "x scale bias", 8, f"{_NORMED}; y", ref.layer_norm, attrs=_EPSILON, omitted={"bias": -0.0}),
    "InstanceNormalization": _row_op(
        "x scale bias", 8, f"{_NORMED}; y", ref.layer_norm, attrs=_EPSILON, per_channel=True),
    "RMSNormalization": _row_op("x scale", 4, f"{_RMS_NORMED}; y", ref.rms_norm, attrs=_EPSILON),
    "SimplifiedLayerNormalization": _row_op("x scale", 4, f"{_RMS_NORMED}; y", ref.rms_norm, attrs=_EPSILON),
    # The two below may have a second result: the sum that they normalise.
    "SkipLayerNormalization": _row_op(
        "a skip scale bias shift", 10, f"x = a + skip + shift; {_NORMED}; y, x",
        lambda a, skip, scale, bias, shift, **attrs: (
            ref.layer_norm(a + skip + shift, scale, bias, **attrs), a + skip + shift),
        attrs={"epsilon": 1e-12}, omitted={"bias": -0.0, "shift": -0.0}),
    "SkipSimplifiedLayerNormalization": _row_op(
        "a skip scale shift", 6, f"x = a + skip + shift; {_RMS_NORMED}; y, x",
        lambda a, skip, scale, shift, **attrs: (
            ref.rms_norm(a + skip + shift, scale, **attrs), a + skip + shift),
        attrs={"epsilon": 1e-12}, omitted={"shift": -0.0}),

    "Transpose": _layout("perm", lambda x, perm: x.transpose(perm), walks=layout.transpose),
    "Slice": _layout("axes starts ends steps", ref.slice_, walks=layout.slice_),
    "Split": _layout(
        "axis sizes", lambda x, axis, sizes: tuple(np.split(x, np.cumsum(sizes)[:-1], axis)),
        walks=layout.split),
    # ONNX's Gather, when its index is one constant scalar.
    "GatherAt": _layout("axis index", lambda x, axis, index: x.take(index, axis), walks=layout.gather_at),
    "Expand": _layout(
        "shape", lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
        walks=layout.expand),
    "Tile": _layout("repeats", lambda x, repeats: np.tile(x, repeats), walks=layout.tile),
    "ReorderInput": _layout("block channels_last", ref.reorder_input, walks=layout.reorder_input),
    "ReorderOutput": _layout("block channels_last", ref.reorder_output, walks=layout.reorder_output),
    "Concat": _layout("axis", lambda *xs, axis: np.concatenate(xs, axis), "*xs", shape=layout.concat),
    "Pad": _layout("pads value", ref.pad, shape=layout.pad),
    # ONNX's Pad, in the modes `reflect` and `edge`.
    "MirrorPad": _layout("pads mode", ref.pad_from_itself, shape=layout.pad_from_itself),

    "MatMul": _looped("matmul", "a b", matmul.matmul, numpy_conv_matmul.matmul),
    "FusedMatMul": _looped(
        "matmul", "a b", matmul.matmul, numpy_conv_matmul.matmul,
        alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0),
    "Gemm": _GEMM,
    "FusedGemm": _activated(_GEMM),

    "Conv": _looped("conv", "image w bias", conv_pool.conv, numpy_conv_matmul.conv, group=1, **_SLIDING),
    "ConvTranspose": _looped(
        "conv", "image w bias", conv_pool.conv_transpose, numpy_conv_matmul.conv_transpose,
        group=1, strides=REQUIRED, pads=REQUIRED, output_padding=REQUIRED),
    "FusedConv": _FUSED_CONV,
    "NchwcConv": _blocked(_FUSED_CONV),

    "MaxPool": _MAX_POOL,
    "NchwcMaxPool": _blocked(_MAX_POOL),
    "AveragePool": _AVERAGE_POOL,
    "NchwcAveragePool": _blocked(_AVERAGE_POOL),
    "NchwcGlobalMaxPool": _global_pool(average=False),
    "NchwcGlobalAveragePool": _global_pool(average=True),
    "Resize": _RESIZE,
    "NchwcUpsample": _blocked(_RESIZE),

    "Gather": replace(
        _looped("gather", "x indices", gather, lambda x, indices, axis: x.take(indices, axis), axis=0),
        dtypes=ANY_DTYPE),

    "Reshape": _view("shape", layout.reshape),
    "Flatten": _view("axis", layout.flatten),
    "Squeeze": _view("axes", layout.squeeze),
    "Unsqueeze": _view("axes", layout.unsqueeze),
    "Identity": _view("", lambda source: source),
}
# fmt: on
