"""The geometry of Resize. Each axis grows by a ratio of integers, so that no position is rounded."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from opgraph.ops.dims import Dim, Shape, exact_quotient, floor_quotient, never_negative
from opgraph.ops.geometry import Affine, Axis, Geometry, along
from opgraph.ops.layout import Ints, ShapeError, number, whole
from opgraph.ops.tensors import Array

LARGEST_EXACT_DENOMINATOR = 256
"""Runtimes multiply an extent by a float32 scale, which is exact only for short binary fractions."""
_LARGEST_EXACT_FLOAT = 1 << 23
_PIXELS_AT_ONCE = 1 << 14

SOURCES: dict[str, Callable[[Array, Any, int, int], Array]] = {
    "half_pixel": lambda at, scale, extent, count: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, extent, count: (at + 0.5) / scale - 0.5 if count > 1 else at * 0,
    "asymmetric": lambda at, scale, extent, count: at / scale,
    "align_corners": lambda at, scale, extent, count: at * (extent - 1) / max(count - 1, 1),
}
"""For each coordinate mode, where the result's pixel `at` lies in the operand."""

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def is_exact_scale(down: int) -> bool:
    return LARGEST_EXACT_DENOMINATOR % down == 0


def resized(extent: Dim, up: int, down: int) -> Dim:
    if min(up, down) < 1:
        raise ShapeError("a scale is not positive")
    if down == 1 or not is_exact_scale(down):
        return whole(extent * up, down)
    count = floor_quotient(extent * up, down)
    if count == extent:
        raise ShapeError("runtimes disagree on a scale that keeps the extent")
    return count


def _source(extent: Dim, count: Dim, up: int, down: int, coordinates: str) -> tuple[int, int, int]:
    """`SOURCES` in integers: the pixel `at` lies at `(step * at + offset) / divisor`."""
    if coordinates == "asymmetric":
        return down, 0, up
    if coordinates == "align_corners":
        return (number(extent) - 1, 0, number(count) - 1) if count != 1 else (0, 0, 1)
    if coordinates == "pytorch_half_pixel" and count == 1:
        return 0, 0, 1
    return 2 * down, down - up, 2 * up


@lru_cache(maxsize=256)
def _nearest(extent: Dim, up: int, down: int, coordinates: str, rounding: str) -> tuple[int, int, int]:
    """As `_source`, for the pixel that is read: the quotient is rounded down."""
    count = resized(extent, up, down)
    step, offset, divisor = (2 * n for n in _source(extent, count, up, down, coordinates))
    shifts = {"floor": 0, "ceil": divisor - 1, "round_prefer_ceil": divisor // 2}
    offset += shifts.get(rounding, divisor // 2 - 1)
    common = math.gcd(step, divisor)
    step, offset, divisor = step // common, offset // common, divisor // common
    if not isinstance(count, int) or count >= _LARGEST_EXACT_FLOAT:
        return step, offset, divisor
    for first in range(0, count, _PIXELS_AT_ONCE):
        at, last = np.arange(first, min(first + _PIXELS_AT_ONCE, count)), number(extent) - 1
        source = SOURCES[coordinates](at.astype(np.float32), np.float32(up / down), last + 1, count)
        if (
            ROUNDINGS[rounding](source).clip(0, last) != ((step * at + offset) // divisor).clip(0, last)
        ).any():
            raise ShapeError("the pixel that it reads depends on rounding")
    return step, offset, divisor


def resize(
    x: Shape, mode: str, coordinates: str, rounding: str, up: Ints, down: Ints, block: int = 1
) -> Geometry:
    """Axis i grows by `up[i] / down[i]`. A linear resize sums over two taps on each axis that it changes."""
    if not len(x) == len(up) == len(down) or mode not in ("nearest", "linear"):
        raise ShapeError("its scales or its mode do not fit")
    shape = tuple(map(resized, x, up, down))
    exact = all(map(is_exact_scale, down))
    if not exact and any(
        n * u != c * d or (u != d and not isinstance(n, int))
        for n, c, u, d in zip(x, shape, up, down, strict=True)
    ):
        raise ShapeError("neither scales nor sizes spell it")
    if block > 1:
        if shape[:2] != x[:2] or max(down) > 1:
            raise ShapeError("blocked images only grow, by whole factors")
        x, up, down = (x[0], whole(x[1], block), *x[2:], block), (*up, 1), (*down, 1)
    kept: list[Dim] = []
    axes: list[Axis] = []
    linear: list[int] = []
    needs: list[Dim] = []
    for extent, grow, shrink in zip(x, up, down, strict=True):
        count, loop = resized(extent, grow, shrink), len(kept)
        if grow == shrink:
            step, offset, divisor = 1, 0, 1
        elif mode == "nearest":
            step, offset, divisor = _nearest(extent, grow, shrink, coordinates, rounding)
        else:
            step, offset, divisor = _source(extent, count, grow, shrink, coordinates)
            linear.append(len(axes))
        if len(axes) not in linear and (step, offset) == (1, 0) and exact_quotient(count, divisor) == extent:
            # Each pixel is repeated, which takes two loops and no division.
            kept += [extent, divisor]
            axes += along(tuple(kept), loop)
        else:
            headroom = _LARGEST_EXACT_FLOAT - 1 - (step + 1) * count
            if isinstance(headroom, int) and headroom < 0:
                raise ShapeError("its positions are too large for float32")
            if not isinstance(count, int):
                # Runtimes treat an axis apart if it keeps its extent, or shrinks to one pixel.
                needs += [headroom, count - extent - 1 if grow > shrink else count - 2]
            last = floor_quotient(step * (count - 1) + offset, divisor)
            inside = offset >= 0 and never_negative(extent - 1 - last)
            kept.append(count)
            axes.append(
                Axis(extent, Affine(((loop, step),), offset), "never" if inside else "clamp", divisor)
            )
    if not linear:
        return Geometry(shape, tuple(kept), (), {"x": tuple(axes)}, "x", needs=tuple(needs))
    return replace(_interpolated(shape, tuple(kept), axes, linear), needs=tuple(needs))


def _interpolated(shape: Shape, kept: Shape, axes: list[Axis], linear: list[int]) -> Geometry:
    counters: dict[str, Affine] = {}
    steps = []
    for at, place in enumerate(linear):
        axis, tap = axes[place], len(kept) + at
        counters |= {f"place{at}": axis.at, f"tap{at}": Affine(((tap, 1),))}
        steps.append(
            f"past{at} = (place{at} - floor(place{at} / {axis.divisor}) * {axis.divisor}) / {axis.divisor}; "
        )
        tapped = Affine((*axis.at.steps, (tap, axis.divisor)), axis.at.offset)
        axes[place] = replace(axis, at=tapped, outside="clamp")
    weights = "".join(f" * abs(1 - tap{at} - past{at})" for at in range(len(linear)))
    formula = f"{''.join(steps)}row_sum(x{weights})"
    return Geometry(shape, kept, (2,) * len(linear), {"x": tuple(axes)}, formula, {}, counters)
