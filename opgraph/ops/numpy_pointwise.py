"""The NumPy references that are too long for their row in the op table."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from opgraph.ops.tensors import DTYPES, FLOATS, Array

Ints = tuple[int, ...]

_KNOTS_PER_UNIT = 1024
_KNOTS = np.arange(6 * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
_ERF_AT_KNOTS = np.array([math.erf(x) for x in _KNOTS])
_SLOPE_AT_KNOTS = 2 / math.sqrt(math.pi) * np.exp(-(_KNOTS**2))


def erf(x: Array) -> Any:
    """Good to 1e-10, by a Taylor step from the nearest knot. NumPy has no erf, and a GPU host no SciPy."""
    size = np.minimum(np.abs(x), _KNOTS[-1])
    knot = np.rint(np.fmin(size, _KNOTS[-1]) * _KNOTS_PER_UNIT).astype(np.intp)
    step = size - _KNOTS[knot]
    return np.copysign(_ERF_AT_KNOTS[knot] + _SLOPE_AT_KNOTS[knot] * step * (1 - _KNOTS[knot] * step), x)


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def gelu(x: Array, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def cast(x: Array, to: str) -> Any:
    """Floats are carried as float64, so a cast to one rounds and widens again."""
    if to in FLOATS:
        return x.astype(np.float32).astype(DTYPES[to]).astype(np.float64)
    return x.astype(DTYPES[to])


def log_softmax(x: Array, axes: Ints) -> Any:
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def softmax(x: Array, axes: Ints) -> Any:
    weights = np.exp(x - x.max(axes, keepdims=True))
    return weights / weights.sum(axes, keepdims=True)


def log_sum_exp(x: Array, axes: Ints) -> Any:
    peak = x.max(axes, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    return peak + np.log(np.exp(x - peak).sum(axes, keepdims=True))


def layer_norm(x: Array, scale: Array, bias: Array, axes: Ints, epsilon: float) -> Any:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * scale + bias


def rms_norm(x: Array, scale: Array, axes: Ints, epsilon: float) -> Any:
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * scale


def slice_(x: Array, axes: Ints, starts: Ints, ends: Ints, steps: Ints) -> Any:
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = x[(slice(None),) * axis + (slice(start, None if end < 0 and step < 0 else end, step),)]
    return x


def pad(x: Array, pads: Ints, value: float) -> Any:
    return np.pad(x, list(zip(pads[: x.ndim], pads[x.ndim :], strict=True)), constant_values=value)


def pad_from_itself(x: Array, pads: Ints, mode: Literal["reflect", "edge"]) -> Any:
    return np.pad(x, list(zip(pads[: x.ndim], pads[x.ndim :], strict=True)), mode)


def reorder_input(x: Array, block: int, channels_last: int) -> Any:
    planes = np.moveaxis(x, -1, 1) if channels_last else x
    blocks = planes.reshape(len(x), planes.shape[1] // block, block, -1)
    return blocks.swapaxes(2, 3).reshape(planes.shape)


def reorder_output(x: Array, block: int, channels_last: int) -> Any:
    planes = x.reshape(len(x), x.shape[1] // block, -1, block).swapaxes(2, 3).reshape(x.shape)
    return np.moveaxis(planes, 1, -1) if channels_last else planes


def quantize(x: Array, scale: Array, zero_point: Array, axis: int, to: str) -> Any:
    """Runtimes divide in float32, round half to even, and give NaN the lowest level."""
    levels, limits = np.rint(np.float32(x) / np.float32(scale)) + zero_point, np.iinfo(DTYPES[to])
    return np.fmin(np.fmax(levels, limits.min), limits.max)


def dequantize(quantized: Array, scale: Array, zero_point: Array, axis: int, to: str) -> Any:
    return (np.asarray(quantized, np.float64) - zero_point) * scale
