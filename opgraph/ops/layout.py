"""Where each layout op and view finds its elements, and the shape that it gives them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from opgraph.ops.dims import (
    Dim,
    Shape,
    exact_quotient,
    floor_quotient,
    never_negative,
    product,
    row_major_strides,
    terms_of,
    total,
)

Ints = tuple[int, ...]

TO_THE_END = 2**31 - 1
"""Exporters spell an open bound as the largest int32 or int64."""


class ShapeError(ValueError):
    """The operands' shapes do not fit the op, or might not at run time."""


class Unequal(ShapeError):
    """The op needs two extents to be equal. A kernel may assume it, and check it when it is called."""

    def __init__(self, message: str, first: Dim = 0, second: Dim = 0) -> None:
        super().__init__(message)
        self.first, self.second = first, second


def require_equal(firsts: Shape, seconds: Shape, message: str) -> None:
    if len(firsts) != len(seconds):
        raise ShapeError(message)
    for first, second in zip(firsts, seconds, strict=True):
        if first != second:
            raise Unequal(message, first, second)


@dataclass(frozen=True)
class Walk:
    """A result of `shape`, whose elements in order are those that `extents` and `strides` visit."""

    shape: Shape
    extents: Shape
    strides: Shape
    offset: Dim = 0
    needs: Shape = ()
    """What must not be negative at run time, for the walk to stay inside its operand."""


def number(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise ShapeError("it cuts an axis whose size is known only at run time")
    return dim


def whole(dividend: Dim, divisor: Dim) -> Dim:
    quotient = exact_quotient(dividend, divisor)
    if quotient is None:
        raise ShapeError(f"{dividend} is not a multiple of {divisor}")
    return quotient


def _replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result: list[Dim] = []
    for back in range(max(map(len, shapes)), 0, -1):
        dims = sorted({shape[-back] for shape in shapes if len(shape) >= back} - {1}, key=str)
        if len(dims) > 1:
            raise Unequal(f"extents {' and '.join(map(str, dims))} are not known to broadcast", *dims[:2])
        result.append(dims.pop() if dims else 1)
    return tuple(result)


def broadcast(source: Shape, shape: Shape) -> Walk:
    padded = (1,) * (len(shape) - len(source)) + source
    strides = (0 if dim == 1 else step for dim, step in zip(padded, row_major_strides(padded), strict=True))
    return Walk(shape, shape, tuple(strides))


def expand(source: Shape, shape: Shape) -> list[Walk]:
    return [broadcast(source, broadcast_shape([source, shape]))]


def _permuted(source: Shape, perm: Ints, shape: Shape | None = None) -> list[Walk]:
    strides = row_major_strides(source)
    extents = tuple(source[axis] for axis in perm)
    return [Walk(extents if shape is None else shape, extents, tuple(strides[axis] for axis in perm))]


def transpose(source: Shape, perm: Ints) -> list[Walk]:
    if sorted(perm) != list(range(len(source))):
        raise ShapeError(f"perm {list(perm)} does not order {len(source)} axes")
    return _permuted(source, perm)


def slice_(source: Shape, axes: Ints, starts: Shape, ends: Shape, steps: Ints) -> list[Walk]:
    """Each axis keeps `range(start, end, step)`, as `slice_range` reads the bounds. None is clamped."""
    shape, strides = list(source), list(row_major_strides(source))
    offset: Dim = 0
    needs: list[Dim] = []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        start, end = slice_range(source[axis], start, end, step)
        count = floor_quotient(end - start + step - 1, step) if step > 0 else -(number(end - start) // -step)
        last = start + (count - 1) * step
        margins = [count - 1, start, last, source[axis] - 1 - start, source[axis] - 1 - last]
        if any(isinstance(margin, int) and margin < 0 for margin in margins):
            raise ShapeError(f"{start}:{end}:{step} is not inside an axis of {source[axis]}")
        needs += (margin for margin in margins if not never_negative(margin))
        offset += strides[axis] * start
        shape[axis], strides[axis] = count, strides[axis] * step
    return [Walk(tuple(shape), tuple(shape), tuple(strides), offset, tuple(needs))]


def slice_range(extent: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """Going forwards, a negative bound counts from the end, and `TO_THE_END` is the end."""
    if step < 0:
        return start, end
    first, last = (extent + at if isinstance(at, int) and at < 0 else at for at in (start, end))
    return first, extent if end == TO_THE_END else last


def split(source: Shape, axis: int, sizes: Ints) -> list[Walk]:
    require_equal((sum(sizes),), (source[axis],), f"sizes {list(sizes)} do not add up to {source[axis]}")
    bounds = zip(accumulate(sizes), sizes, strict=True)
    return [slice_(source, (axis,), (end - size,), (end,), (1,))[0] for end, size in bounds]


def gather_at(source: Shape, axis: int, index: int) -> list[Walk]:
    [walk] = slice_(source, (axis,), (index,), (index + 1 or TO_THE_END,), (1,))
    return [replace(walk, shape=_replaced(source, axis))]


def tile(source: Shape, repeats: Ints) -> list[Walk]:
    if len(repeats) != len(source):
        raise ShapeError(f"{len(repeats)} repeats for {len(source)} axes")
    pairs = list(zip(repeats, source, strict=True))
    extents = tuple(dim for pair in pairs for dim in pair)
    strides = tuple(step for stride in row_major_strides(source) for step in (0, stride))
    return [Walk(tuple(map(product, pairs)), extents, strides)]


def reorder_input(source: Shape, block: int, channels_last: int) -> list[Walk]:
    """ONNX Runtime's NCHWc layout: declared as [N, C, H, W], stored as [N, C / block, H, W, block]."""
    if channels_last:
        batch, *image, channels = source
        grouped = (batch, product(image), whole(channels, block), block)
        return _permuted(grouped, (0, 2, 1, 3), (batch, channels, *image))
    batch, channels, *image = source
    return _permuted((batch, whole(channels, block), block, product(image)), (0, 1, 3, 2), source)


def reorder_output(source: Shape, block: int, channels_last: int) -> list[Walk]:
    batch, channels, *image = source
    stored = (batch, whole(channels, block), product(image), block)
    if channels_last:
        return _permuted(stored, (0, 2, 1, 3), (batch, *image, channels))
    return _permuted(stored, (0, 1, 3, 2), source)


def concat(*sources: Shape, axis: int) -> Shape:
    first, *others = (_replaced(source, axis, 1) for source in sources)
    for other in others:
        require_equal(first, other, "the operands are not known to agree outside the joined axis")
    return _replaced(sources[0], axis, total(source[axis] for source in sources))


def pad(source: Shape, pads: Ints, value: float = 0.0) -> Shape:
    if len(pads) != 2 * len(source) or any(width < 0 for width in pads):
        raise ShapeError(f"pads {list(pads)} do not widen {len(source)} axes")
    return tuple(dim + pads[axis] + pads[axis + len(source)] for axis, dim in enumerate(source))


def pad_from_itself(source: Shape, pads: Ints, mode: str) -> Shape:
    shape = pad(source, pads)
    if mode not in ("reflect", "edge") or any(
        isinstance(margin, int) and margin < 0 for margin in padding_margins(source, pads, mode)
    ):
        raise ShapeError("it repeats more than its operand holds")
    return shape


def padding_margins(source: Shape, pads: Ints, mode: str) -> list[Dim]:
    """By how much each padded axis is longer than it has to be, and shorter than lanes of 32 bits count."""
    widest = (max(pads[axis :: len(source)]) for axis in range(len(source)))
    padded = [(dim, width) for dim, width in zip(source, widest, strict=True) if width]
    shortest = (dim - 1 - width * (mode == "reflect") for dim, width in padded)
    return [*shortest, *((1 << 29) - dim for dim, _ in padded)]


def reshape(source: Shape, shape: Shape) -> Shape:
    """As in ONNX, 0 copies the source's extent and -1 takes what is left."""
    dims = tuple(source[axis] if dim == 0 else dim for axis, dim in enumerate(shape))
    elements = product(source)
    if -1 in shape:
        axis = shape.index(-1)
        rest = product(_replaced(dims, axis))
        factor = math.gcd(*(factor for _, factor in terms_of(rest)))
        dims = _replaced(dims, axis, floor_quotient(whole(elements * factor, rest), factor))
    if product(dims) != elements:
        spelled = ", ".join(map(str, shape))
        raise Unequal(f"{elements} elements do not fill shape [{spelled}]", elements, product(dims))
    return dims


def squeeze(source: Shape, axes: Ints) -> Shape:
    if any(source[axis] != 1 for axis in axes):
        raise ShapeError("a squeezed axis is not known to have extent 1")
    return tuple(dim for axis, dim in enumerate(source) if axis not in axes)


def unsqueeze(source: Shape, axes: Ints) -> Shape:
    dims = list(source)
    for axis in sorted(axes):
        dims.insert(axis, 1)
    return tuple(dims)


def flatten(source: Shape, axis: int) -> Shape:
    return (product(source[:axis]), product(source[axis:]))
