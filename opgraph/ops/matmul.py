"""The geometry of matrix products. An omitted operand's shape is None."""

from __future__ import annotations

from opgraph.ops.dims import Shape
from opgraph.ops.geometry import Geometry, along, broadcast_along
from opgraph.ops.layout import ShapeError, Unequal, broadcast_shape


def axes_as_multiplied(rank: int, trans: int, trans_batch: int) -> list[int]:
    """The stored axis for each of an operand's batch axes, then for its rows and its columns."""
    axes = [*range(1, rank - 1), 0, rank - 1] if trans_batch else list(range(rank))
    return axes[:-2] + axes[-2:][::-1] if trans else axes


def matmul(
    a: Shape,
    b: Shape,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Geometry:
    """The loops are the batch axes, rows, columns and depth. A vector has no rows, or no columns."""
    if not a or not b or ((transBatchA or transBatchB) and not len(a) == len(b) > 2):
        raise ShapeError(f"it cannot multiply tensors of {len(a)} and {len(b)} axes")
    a_axes = axes_as_multiplied(len(a), transA, transBatchA)
    b_axes = axes_as_multiplied(len(b), transB, transBatchB)
    left, right = tuple(a[axis] for axis in a_axes), tuple(b[axis] for axis in b_axes)
    if left[-1] != right[-2:][0]:
        depths = left[-1], right[-2:][0]
        raise Unequal(f"depths {depths[0]} and {depths[1]} are not known to be equal", *depths)
    batch = broadcast_shape([left[:-2], right[:-2]])
    kept = (*batch, *left[-2:-1], *right[1:][-1:])
    loops, depth = (*kept, left[-1]), len(kept)
    reads = {}
    for name, shape, axes, matrix in (
        ("a", a, a_axes, (len(batch), depth)),
        ("b", b, b_axes, (depth, depth - 1)),
    ):
        places = (*range(len(batch) - len(shape) + 2, len(batch)), *matrix) if len(shape) > 1 else (depth,)
        stored = sorted(zip(axes, places, strict=True))
        reads[name] = along(loops, *(place for axis, place in stored if shape[axis] != 1))
    formula = "dot(a, b)" if alpha == 1 else "dot(a, b) * ab_scale"
    return Geometry(kept, kept, left[-1:], reads, formula, {"ab_scale": alpha})


def gemm(
    a: Shape, b: Shape, c: Shape | None, alpha: float, beta: float, transA: int, transB: int
) -> Geometry:
    if not len(a) == len(b) == 2:
        raise ShapeError("its operands are not matrices")
    plain = matmul(a, b, alpha, transA, transB)
    if c is None:
        return plain
    if broadcast_shape([plain.shape, c]) != plain.shape:
        raise ShapeError("its third operand is larger than the product")
    # As in BLAS, a `beta` of 0 hides even an infinite `c`.
    added = {0.0: "", 1.0: " + c"}.get(beta, " + c * c_scale")
    reads = {**plain.reads, "c": broadcast_along(plain.loops, c, 2)}
    numbers = {**plain.numbers, "c_scale": beta}
    return Geometry(plain.shape, plain.kept, plain.reduced, reads, plain.formula + added, numbers)
