"""Where each layout op and view finds its elements, and the shape that it gives them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from opgraph.ops.dims import Dim, Shape, exact_quotient, product, row_major_strides, total

Ints = tuple[int, ...]


class ShapeError(ValueError):
    """The operands' shapes do not fit the op, or might not at run time."""


@dataclass(frozen=True)
class Walk:
    """A result of `shape`, whose elements in order are those that `extents` and `strides` visit."""

    shape: Shape
    extents: Shape
    strides: Shape
    offset: Dim = 0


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
        dims = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(dims) > 1:
            raise ShapeError(f"extents {' and '.join(sorted(map(str, dims)))} are not known to broadcast")
        result.append(dims.pop() if dims else 1)
    return tuple(result)


def broadcast(source: Shape, shape: Shape) -> Walk:
    padded = (1,) * (len(shape) - len(source)) + source
    strides = (0 if dim == 1 else step for dim, step in zip(padded, row_major_strides(padded), strict=True))
    return Walk(shape, shape, tuple(strides))


def expand(source: Shape, shape: Ints) -> list[Walk]:
    return [broadcast(source, broadcast_shape([source, shape]))]


def _permuted(source: Shape, perm: Ints, shape: Shape | None = None) -> list[Walk]:
    strides = row_major_strides(source)
    extents = tuple(source[axis] for axis in perm)
    return [Walk(extents if shape is None else shape, extents, tuple(strides[axis] for axis in perm))]


def transpose(source: Shape, perm: Ints) -> list[Walk]:
    if sorted(perm) != list(range(len(source))):
        raise ShapeError(f"perm {list(perm)} does not order {len(source)} axes")
    return _permuted(source, perm)


def slice_(source: Shape, axes: Ints, starts: Ints, ends: Ints, steps: Ints) -> list[Walk]:
    """Each axis keeps `range(start, end, step)`: the bounds are already clamped."""
    shape, strides = list(source), list(row_major_strides(source))
    offset: Dim = 0
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        kept = range(start, end, step)
        if not kept or not all(0 <= at < number(source[axis]) for at in (kept[0], kept[-1])):
            raise ShapeError(f"{start}:{end}:{step} is not inside an axis of {source[axis]}")
        offset += strides[axis] * start
        shape[axis], strides[axis] = len(kept), strides[axis] * step
    return [Walk(tuple(shape), tuple(shape), tuple(strides), offset)]


def split(source: Shape, axis: int, sizes: Ints) -> list[Walk]:
    if sum(sizes) != number(source[axis]):
        raise ShapeError(f"sizes {list(sizes)} do not add up to {source[axis]}")
    bounds = zip(accumulate(sizes), sizes, strict=True)
    return [slice_(source, (axis,), (end - size,), (end,), (1,))[0] for end, size in bounds]


def gather_at(source: Shape, axis: int, index: int) -> list[Walk]:
    [walk] = slice_(source, (axis,), (index,), (index + 1,), (1,))
    return [Walk(_replaced(source, axis), walk.extents, walk.strides, walk.offset)]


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
    if len({_replaced(source, axis, 1) for source in sources}) > 1:
        raise ShapeError("the operands are not known to agree outside the joined axis")
    return _replaced(sources[0], axis, total(source[axis] for source in sources))


def pad(source: Shape, pads: Ints, value: float) -> Shape:
    if len(pads) != 2 * len(source) or any(width < 0 for width in pads):
        raise ShapeError(f"pads {list(pads)} do not widen {len(source)} axes")
    return tuple(dim + pads[axis] + pads[axis + len(source)] for axis, dim in enumerate(source))


def reshape(source: Shape, shape: Ints) -> Shape:
    """As in ONNX, 0 copies the source's extent and -1 takes what is left."""
    dims = tuple(source[axis] if dim == 0 else dim for axis, dim in enumerate(shape))
    if -1 in shape:
        axis = shape.index(-1)
        dims = _replaced(dims, axis, whole(product(source), product(_replaced(dims, axis))))
    if product(dims) != product(source):
        raise ShapeError(f"{product(source)} elements do not fill shape {list(shape)}")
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
