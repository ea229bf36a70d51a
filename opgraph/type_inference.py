"""The types of a fusable node's results, from the types of its operands."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from opgraph.graph import Node
from opgraph.ops.dims import Dim, Shape, never_negative
from opgraph.ops.geometry import Geometry
from opgraph.ops.layout import ShapeError, broadcast_shape, padding_margins, require_equal
from opgraph.ops.table import OPS
from opgraph.ops.tensors import ANY_DTYPE, FLOATS, NUMBERS, TensorType

OWN_DTYPES = {
    "condition": frozenset({"bool"}),
    "exponent": NUMBERS,
    "indices": NUMBERS - FLOATS,
    **dict.fromkeys(("quantized", "zero_point"), frozenset({"i8", "u8", "i32"})),
}


def operand_names(node: Node) -> tuple[str, ...]:
    """The op table's name for each position that the node could fill."""
    operands = OPS[node.op].operands
    return ("xs",) * len(node.inputs) if operands == ("*xs",) else operands


def aligned_shapes(node: Node, types: Mapping[str, TensorType]) -> list[Shape]:
    """The operands' shapes as they broadcast against each other; () for an omitted one."""
    shapes = [types[name].shape if name else () for name in node.inputs]
    if OPS[node.op].per_channel:
        first, *vectors = shapes
        if len(first) < 2:
            raise ShapeError("it needs one value for each channel")
        for vector in vectors:
            require_equal(vector, first[1:2], "it needs one value for each channel")
        return [first, *(vector + (1,) * (len(first) - 2) for vector in vectors)]
    if "zero_point" in OPS[node.op].operands:
        first, axis = shapes[0], node.attrs["axis"]
        if any(shape not in ((), (1,), first[axis : axis + 1]) for shape in shapes[1:]):
            raise ShapeError("it needs one scale in all, or one for each place along its axis")
        along = (1,) * (len(first) - 1 - axis)
        return [first, *(() if shape in ((), (1,)) else shape + along for shape in shapes[1:])]
    return shapes


def loop_shape(node: Node, types: Mapping[str, TensorType]) -> Shape:
    """The shape that a pointwise or reduce node runs over."""
    return broadcast_shape(aligned_shapes(node, types))


def geometry_of(node: Node, types: Mapping[str, TensorType]) -> Geometry:
    """Of a matmul, conv, window or gather node."""
    shapes = [types[name].shape if name else None for name in node.inputs]
    shapes += [None] * (len(OPS[node.op].operands) - len(shapes))
    return _geometry(node.op, tuple(shapes), tuple(node.attrs.items()))


@lru_cache(maxsize=4096)
def _geometry(op: str, shapes: tuple[Shape | None, ...], attrs: tuple[tuple[str, Any], ...]) -> Geometry:
    geometry = OPS[op].geometry
    assert geometry
    return geometry(*shapes, **dict(attrs))


def result_types(node: Node, types: Mapping[str, TensorType]) -> list[TensorType]:
    """One type for each of the node's outputs. `ShapeError` says why no kernel could run the node."""
    dtype = _result_dtype(node, types)
    try:
        shapes = _result_shapes(node, types)
    except IndexError:
        raise ShapeError("an axis is out of range") from None
    if len(shapes) != len(node.outputs):
        raise ShapeError(f"it has {len(node.outputs)} results, not {len(shapes)}")
    if any(0 in shape for shape in [*shapes, *(types[name].shape for name in node.inputs if name)]):
        raise ShapeError("a tensor is empty")
    return [TensorType(dtype, shape) for shape in shapes]


def size_needs(node: Node, types: Mapping[str, TensorType]) -> list[Dim]:
    """What must not be negative at run time, for the node to mean what its row says."""
    op = OPS[node.op]
    parts = op.walks(*aligned_shapes(node, types), **node.attrs) if op.walks else []
    needs = geometry_of(node, types).needs if op.geometry else [dim for walk in parts for dim in walk.needs]
    if node.op == "MirrorPad":
        needs = padding_margins(types[node.inputs[0]].shape, **node.attrs)
    return [dim for dim in needs if not never_negative(dim)]


def _result_dtype(node: Node, types: Mapping[str, TensorType]) -> str:
    op, operands = OPS[node.op], operand_names(node)
    given = {at: types[name].dtype for at, name in enumerate(node.inputs) if name}
    needed = {at for at, operand in enumerate(operands) if operand not in op.omitted}
    if not given or len(node.inputs) > len(operands) or needed - given.keys():
        raise ShapeError("it has the wrong number of operands")
    for at, dtype in given.items():
        if dtype not in OWN_DTYPES.get(operands[at], op.dtypes):
            raise ShapeError(f"no kernel runs it on {dtype}")
    dtypes = {dtype for at, dtype in given.items() if operands[at] not in OWN_DTYPES}
    if len(dtypes) > 1:
        raise ShapeError(f"its operands mix {' and '.join(sorted(dtypes))}")
    result: str = "bool" if op.gives_bool else node.attrs.get("to", dtypes.pop())
    if result not in ANY_DTYPE:
        raise ShapeError(f"no kernel gives {result}")
    return result


def _result_shapes(node: Node, types: Mapping[str, TensorType]) -> list[Shape]:
    op, shapes = OPS[node.op], aligned_shapes(node, types)
    if op.geometry:
        return [geometry_of(node, types).shape]
    if op.walks:
        return [walk.shape for walk in op.walks(*shapes, **node.attrs)]
    if op.shape:
        return [op.shape(*shapes, **node.attrs)]
    shape = broadcast_shape(shapes)
    if op.kind == "pointwise":
        return [shape]
    axes = node.attrs["axes"]
    if shape != shapes[0] or not all(0 <= axis < len(shape) for axis in axes):
        raise ShapeError("its axes or operands do not fit its first operand")
    if "keepdims" not in node.attrs:
        return [shape] * min(len(node.outputs), 2 if "skip" in op.operands else 1)
    if node.attrs["keepdims"]:
        return [tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))]
    return [tuple(dim for axis, dim in enumerate(shape) if axis not in axes)]
