"""NumPy references for matmul, conv and window ops. They share no index arithmetic with the geometries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from opgraph.ops.conv_pool import slides, starts_finite
from opgraph.ops.layout import Ints, number
from opgraph.ops.numpy_pointwise import reorder_input, reorder_output
from opgraph.ops.resize import ROUNDINGS, SOURCES
from opgraph.ops.tensors import LARGEST, Array


def _as_multiplied(x: Array, trans: int, trans_batch: int) -> Array:
    x = np.moveaxis(x, 0, -2) if trans_batch else x
    return x.swapaxes(-1, -2) if trans and x.ndim > 1 else x


def matmul(
    a: Array,
    b: Array,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    a, b = _as_multiplied(a, transA, transBatchA), _as_multiplied(b, transB, transBatchB)
    # NumPy leaves BLAS for a slow loop when neither of a matrix's strides is one element.
    a, b = (x if x.flags.forc else np.ascontiguousarray(x) for x in (a, b))
    return a @ b if alpha == 1 else a @ b * alpha


def gemm(a: Array, b: Array, c: Array, alpha: float, beta: float, transA: int, transB: int) -> Any:
    product = matmul(a, b, alpha, transA, transB)
    return product + beta * c if beta else product


def _planes(x: Array, block: int) -> Any:
    return x if block == 1 else reorder_output(x, block, 0)


def _blocked(x: Array, block: int) -> Any:
    return x if block == 1 else reorder_input(x, block, 0)


def _taps(
    x: Array, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int, fill: float
) -> Iterator[Array]:
    """For each tap of the window in turn, the pixels that it meets."""
    ways = slides(x.shape[2:], kernel, strides, dilations, pads, ceil_mode)
    widths = [(0, 0), (0, 0), *((way.before, max(way.overrun, 0)) for way in ways)]
    padded = np.pad(x, widths, constant_values=fill)
    for tap in np.ndindex(*kernel):
        starts = ((at * way.dilation, way) for at, way in zip(tap, ways, strict=True))
        yield padded[
            :, :, *(slice(at, at + number(way.count) * way.stride, way.stride) for at, way in starts)
        ]


def plain_filter(w: Array, block: int) -> Array:
    """An NCHWc filter as [M, C, taps]."""
    filters, depth = w.shape[:2]
    lanes = block if depth >= block else 1
    stored = w.reshape(filters // block, depth // lanes, -1, lanes, block)
    return stored.transpose(0, 4, 1, 3, 2).reshape(filters, depth, -1)


def conv(
    image: Array,
    w: Array,
    bias: Array,
    residual: Array | float = -0.0,
    *,
    group: int,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    block: int = 1,
) -> Any:
    """One matrix product for each tap."""
    filters, depth = w.shape[:2]
    if depth >= block or (depth == 1 and filters == group):
        image = _planes(image, block)
    by_tap = np.ascontiguousarray(np.moveaxis(plain_filter(w, block), -1, 0))
    total: Any = -0.0
    for pixels, weights in zip(
        _taps(image, w.shape[2:], strides, dilations, pads, 0, 0.0), by_tap, strict=True
    ):
        grouped = np.ascontiguousarray(pixels).reshape(len(image), group, depth, -1)
        total += (np.multiply if depth == 1 else np.matmul)(weights.reshape(group, -1, depth), grouped)
    planes = total.reshape(len(image), filters, -1) + np.reshape(bias, (-1, 1))
    return _blocked(planes.reshape(len(image), filters, *pixels.shape[2:]), block) + residual


def conv_transpose(
    image: Array, w: Array, bias: Array, *, group: int, strides: Ints, pads: Ints, output_padding: Ints
) -> Any:
    """Each tap spreads the image over the result, which is then cropped."""
    batch, _, *extents = image.shape
    reach = [(extent - 1) * stride + 1 for extent, stride in zip(extents, strides, strict=True)]
    full = np.zeros((batch, group * w.shape[1], *(np.add(reach, w.shape[2:]) - 1 + output_padding)))
    grouped = image.reshape(batch, group, len(w) // group, -1)
    for tap in np.ndindex(*w.shape[2:]):
        weights = np.ascontiguousarray(w[:, :, *tap].reshape(group, -1, w.shape[1]).swapaxes(1, 2))
        places = map(slice, tap, np.add(tap, reach), strides)
        full[:, :, *places] += (weights @ grouped).reshape(batch, -1, *extents)
    kept = map(slice, pads, np.subtract(full.shape[2:], pads[len(extents) :]))
    return full[:, :, *kept] + np.reshape(bias, (-1, *(1,) * len(extents)))


def max_pool(
    x: Array, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int, block: int = 1
) -> Any:
    taps = _taps(_planes(x, block), kernel_shape, strides, dilations, pads, ceil_mode, -math.inf)
    start = np.asarray(-LARGEST["f32"] if starts_finite(strides, dilations, block) else -math.inf)
    return _blocked(reduce(np.maximum, taps, start), block)


def finite_max(x: Array, axes: Ints) -> Any:
    return x.max(axes, initial=-LARGEST["f32"])


def average_pool(
    x: Array,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    ceil_mode: int,
    count_include_pad: int,
    block: int = 1,
) -> Any:
    total = reduce(np.add, _taps(_planes(x, block), kernel_shape, strides, dilations, pads, ceil_mode, 0.0))
    counted, rank = np.ones((1, 1, *x.shape[2:])), len(kernel_shape)
    if count_include_pad:
        counted = np.pad(counted, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], "edge")
        pads = (0,) * len(pads)
    counts = reduce(np.add, _taps(counted, kernel_shape, strides, dilations, pads, ceil_mode, 0.0))
    return _blocked(total / counts[tuple(map(slice, total.shape))], block)


def global_pool(x: Array, block: int, average: bool) -> Any:
    return (np.mean if average else finite_max)(_planes(x, block), tuple(range(2, x.ndim)))


def resize(x: Array, mode: str, coordinates: str, rounding: str, up: Ints, down: Ints, block: int = 1) -> Any:
    x = _planes(x, block)
    for axis, (extent, grow, shrink) in enumerate(zip(x.shape, up, down, strict=True)):
        if grow == shrink:
            continue
        count = extent * grow // shrink
        # Runtimes choose the nearest pixel in float32.
        real = np.float32 if mode == "nearest" else np.float64
        source = SOURCES[coordinates](np.arange(count, dtype=real), real(grow / shrink), extent, count)
        if mode == "nearest":
            x = x.take(ROUNDINGS[rounding](source).astype(np.intp), axis, mode="clip")
        else:
            low = np.floor(source).astype(np.intp)
            past = (source - low).reshape(-1, *(1,) * (x.ndim - 1 - axis))
            x = x.take(low, axis, mode="clip") * (1 - past) + x.take(low + 1, axis, mode="clip") * past
    return _blocked(x, block)
