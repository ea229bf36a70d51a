"""The contents of small values: constants, and arithmetic on them and on shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opgraph.files.external_data import MAX_ELEMENTS, is_small, read_part
from opgraph.graph import Node
from opgraph.onnx_io.node_view import MALFORMED, Call
from opgraph.onnx_io.symbolic_extents import Extents
from opgraph.ops.dims import Dim, Symbolic, is_tractable, never_negative, product
from opgraph.ops.onnx_dtypes import DTYPE_CODES
from opgraph.ops.table import OPS
from opgraph.ops.tensors import FLOATS, Array, TensorType
from opgraph.type_inference import aligned_shapes, operand_names

READS_ONLY_SHAPE = frozenset({"Shape", "Size"})

_RANDOM = frozenset(
    {
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        "Bernoulli",
        "Multinomial",
        "Dropout",
    }
)
_INDEX_DTYPES = frozenset({"i32", "i64"})


def is_deterministic(call: Call) -> bool:
    """An op that onnx does not define might be random."""
    return call.op not in _RANDOM and onnx.defs.has(call.op)


def stored_content(tensor: ir.TensorProtocol) -> Array | None:
    """None for a weight, and for data that is missing or damaged."""
    try:
        if not is_small(tensor.dtype, tensor.size):
            return None
        if isinstance(tensor, ir.ExternalTensor):
            # onnx-ir would follow neither hard links nor those of a model cache.
            data = read_part(Path(tensor.path), tensor.offset or 0, tensor.nbytes) if tensor.base_dir else b""
            stored = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=tensor.dtype.value, raw_data=data)
            tensor = ir.serde.TensorProtoTensor(stored)
        return np.array(tensor.numpy())
    except (AssertionError, *MALFORMED):
        return None


def computed_contents(call: Call, normalized: Node | None, extents: Extents) -> dict[str, Array]:
    """The node's results, if they are small and follow from what is known. Their types are in `call`."""
    operands = () if call.op in READS_ONLY_SHAPE else (normalized or call).inputs
    if any(name and name not in call.contents for name in operands):
        return {}
    outputs = (normalized or call).outputs
    try:
        # NumPy may build an empty result by way of its other axes.
        if any(math.prod(filter(None, call.types[name].extents)) > MAX_ELEMENTS for name in outputs):
            return {}
        with np.errstate(all="ignore"):
            results = _results(call, normalized, extents)
            pairs = zip(outputs, results if isinstance(results, tuple) else [results], strict=False)
            return {name: _typed(result, call.types[name]) for name, result in pairs}
    except MALFORMED:
        return {}


def _results(call: Call, normalized: Node | None, extents: Extents) -> Any:
    arrays = [call.contents.get(name) for name in (normalized or call).inputs]
    if call.op in _FOLDERS:
        return _FOLDERS[call.op](call)
    symbolic_or_empty = any(a is not None and (a.dtype == object or not a.size) for a in arrays)
    if call.op in _ON_EXTENTS and call.dtype() in _INDEX_DTYPES:
        each = np.frompyfunc(lambda a, b: _ON_EXTENTS[call.op](extents, a, b), 2, 1)
        return reduce(each, (call.content(at).astype(object) for at in range(len(arrays))))
    if normalized is None or (
        symbolic_or_empty and OPS[normalized.op].kind not in ("layout", "view") and call.op not in _EXACT
    ):
        raise ValueError("the op is not folded")
    if normalized.kind in ("conv", "window"):
        raise ValueError("its padding may be of any size, and no shape depends on its result")
    if normalized.op == "Cast":
        return arrays[0]
    shapes = aligned_shapes(normalized, call.types)
    operands = [
        _widened(call, at).reshape([extents.size(dim) for dim in shapes[at]])
        if at < len(arrays) and normalized.inputs[at]
        else OPS[normalized.op].stand_in(operand, call.dtype())
        for at, operand in enumerate(operand_names(normalized))
    ]
    return OPS[normalized.op].reference(*operands, **normalized.attrs)


def _widened(call: Call, at: int) -> Array:
    return call.content(at).astype(np.float64) if call.dtype(at) in FLOATS else call.content(at)


def _typed(result: Any, tensor: TensorType) -> Array:
    array = np.asarray(result).reshape(tensor.extents)
    if array.dtype == object and any(isinstance(item, Symbolic) for item in array.flat):
        if tensor.dtype not in _INDEX_DTYPES:
            raise ValueError("only integers hold run-time extents")
        if not is_tractable(array.ravel().tolist()):
            raise ValueError("its extents are too involved to follow")
        return array
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(DTYPE_CODES[tensor.dtype]))


def _range(call: Call) -> Array:
    start, _, step = (call.content(at).item() for at in range(3))
    return np.array([start + step * at for at in range(call.types[call.outputs[0]].elements)], object)


def _filled(call: Call) -> Array:
    value = stored_content(call.attrs["value"]) if "value" in call.attrs else np.zeros(1)
    if value is None:
        raise ValueError("its value cannot be read")
    return np.full(call.types[call.outputs[0]].extents, value.reshape(()))


def _remainder(call: Call) -> Any:
    return (np.fmod if call.attrs.get("fmod") else np.mod)(call.content(0), call.content(1))


def _quotient(extents: Extents, a: Dim, b: Dim) -> Dim:
    """Integer Div rounds towards zero."""
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    _require_extents([a, b])
    return extents.floor_quotient(a, b)


def _minimum(extents: Extents, a: Dim, b: Dim) -> Dim:
    if not isinstance(a - b, int):
        _require_extents([a, b])
        return extents.minimum(a, b)
    return b if never_negative(a - b) else a


def _require_extents(dims: Sequence[Dim]) -> None:
    if not all(map(never_negative, dims)):
        raise ValueError("a sign is not known")


def _is_less(a: Dim, b: Dim) -> bool:
    if never_negative(b - a - 1) == never_negative(a - b):
        raise ValueError("only the run can tell")
    return never_negative(b - a - 1)


def _is_equal(a: Dim, b: Dim) -> bool:
    if a != b and not (never_negative(a - b - 1) or never_negative(b - a - 1)):
        raise ValueError("only the run can tell")
    return a == b


_FOLDERS: dict[str, Callable[[Call], Any]] = {
    "Shape": lambda call: np.array(call.shape()[call.attrs.get("start", 0) : call.attrs.get("end")], object),
    "Size": lambda call: np.array(product(call.shape()), object),
    "Gather": lambda call: call.content(0).take(call.content(1), call.attrs.get("axis", 0)),
    "NonZero": lambda call: np.array(call.content(0).nonzero()),
    "ConstantOfShape": _filled,
    "Range": _range,
    "Mod": _remainder,
}
"""Ops outside the op table, and Gather, whose table may be a shape."""

_ON_EXTENTS: dict[str, Callable[[Extents, Dim, Dim], Dim]] = {
    "Div": _quotient,
    "Min": _minimum,
    "Max": lambda extents, a, b: a + b - _minimum(extents, a, b),
    "Equal": lambda _, a, b: _is_equal(a, b),
    "Less": lambda _, a, b: _is_less(a, b),
    "Greater": lambda _, a, b: _is_less(b, a),
}
"""Integer ops whose NumPy reference would be wrong, or fail, on run-time extents."""

_EXACT = frozenset({"Add", "Sub", "Mul", "Neg", "Sum", "Where", "Cast", "ReduceSum", "ReduceProd"})
"""Ops whose NumPy reference is right on run-time extents, and on empty tensors."""
