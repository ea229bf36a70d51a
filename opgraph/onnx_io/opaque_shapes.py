"""The result types of opaque nodes: by our rules, else by onnx's inference, else as the file declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

import onnx
import onnx_ir as ir

from opgraph.files.toposort import values_read
from opgraph.limits import MAX_RANK
from opgraph.onnx_io.input_sizes import declared_shape
from opgraph.onnx_io.node_view import MALFORMED, Call
from opgraph.onnx_io.shape_rules import SHAPE_RULES
from opgraph.onnx_io.symbolic_extents import DEFAULT_SIZE, Extents
from opgraph.ops.dims import Dim, Shape, is_tractable, symbols_in
from opgraph.ops.onnx_dtypes import DTYPE_NAMES, type_proto
from opgraph.ops.tensors import TensorType


def inferred_types(
    origin: ir.Node, call: Call, opsets: Mapping[str, int], extents: Extents
) -> dict[str, TensorType]:
    """For those of the node's results that follow from its operands."""
    types: dict[str, TensorType] = {}
    if rule := SHAPE_RULES.get(call.op):
        with suppress(*MALFORMED):
            types = {
                name: t for name, t in zip(call.outputs, rule(call, extents), strict=False) if name and t
            }
    if any(used and name not in types for name, used in zip(call.outputs, call.used, strict=True)):
        types = _by_onnx(origin, call, opsets, extents) | types
    return {name: tensor for name, tensor in types.items() if is_followed(tensor.shape)}


def declared_type(value: ir.Value, extents: Extents, dynamic: bool) -> TensorType | None:
    """The last resort, for the results of unknown ops.

    Where a model has been made `dynamic`, a shape without symbols is often left from its first export.
    """
    shape = declared_shape(value)
    if shape is None or len(shape) > MAX_RANK or value.dtype not in DTYPE_NAMES:
        return None
    if dynamic and not symbols_in(shape):
        shape = tuple(
            extents.unknown(str(value.name), axis, extents.size(dim)) for axis, dim in enumerate(shape)
        )
    dims = (dim if isinstance(dim, int) else extents.named(str(dim)) for dim in shape)
    return TensorType(DTYPE_NAMES[value.dtype], tuple(dims))


def is_followed(shape: Shape) -> bool:
    """Whether a value may have this shape in a graph. If not, its shape is unknown."""
    return len(shape) <= MAX_RANK and all(map(_is_extent, shape)) and is_tractable(shape)


def _is_extent(dim: object) -> bool:
    return 0 <= dim < 2**63 if isinstance(dim, int) else isinstance(dim, Dim)


def _by_onnx(
    origin: ir.Node, call: Call, opsets: Mapping[str, int], extents: Extents
) -> dict[str, TensorType]:
    tokens: dict[Dim, str] = {}
    inferred = _infer(origin, call, opsets, lambda dim: tokens.setdefault(dim, f"extent #{len(tokens)}"))
    dims = {token: dim for dim, token in tokens.items()}

    def extent(name: str, axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value"):
            return dim.dim_value
        if dim.dim_param in dims:
            return dims[dim.dim_param]
        sized = _infer(origin, call, opsets, extents.size).get(name) if dims else None
        sizes = [each.dim_value for each in sized.shape.dim] if sized else []
        return extents.unknown(name, axis, sum(sizes[axis : axis + 1]) or DEFAULT_SIZE)

    def shape(name: str) -> Shape:
        return tuple(extent(name, axis, dim) for axis, dim in enumerate(inferred[name].shape.dim))

    return {name: TensorType(DTYPE_NAMES[tensor.elem_type], shape(name)) for name, tensor in inferred.items()}


def _infer(
    origin: ir.Node, call: Call, opsets: Mapping[str, int], spell: Callable[[Dim], int | str]
) -> dict[str, onnx.TypeProto.Tensor]:
    """The results to which onnx gives an element type and a rank."""
    read = [str(value.name) for value in values_read(origin)]
    if any(name not in call.types for name in read):
        return {}
    try:
        results = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(origin.op_type, opsets[origin.domain], origin.domain),
            ir.serde.serialize_node(origin),
            {name: type_proto(call.types[name], spell) for name in read},
            {
                name: onnx.numpy_helper.from_array(call.contents[name])
                for name in read
                if name in call.contents and call.contents[name].dtype != object
            },
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets.items()],
        )
    except Exception:  # An unknown op or an invalid node, under any of the types that C++ raises.
        return {}
    tensors = {name: result.tensor_type for name, result in results.items() if name and name in call.outputs}
    return {
        name: t
        for name, t in tensors.items()
        if t.HasField("shape") and len(t.shape.dim) <= MAX_RANK and t.elem_type in DTYPE_NAMES
    }
