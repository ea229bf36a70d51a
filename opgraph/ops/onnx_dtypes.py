"""Tensor types to and from ONNX's."""

from __future__ import annotations

from collections.abc import Callable

import onnx
from onnx import TensorProto

from opgraph.ops.dims import Dim
from opgraph.ops.tensors import TensorType

_SHORT_NAMES = {
    "FLOAT": "f32",
    "FLOAT16": "f16",
    "BFLOAT16": "bf16",
    "DOUBLE": "f64",
    "INT64": "i64",
    "INT32": "i32",
    "INT8": "i8",
    "UINT8": "u8",
}

DTYPE_NAMES: dict[int, str] = {
    code: _SHORT_NAMES.get(name, name.lower()) for name, code in TensorProto.DataType.items() if code
}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


def type_proto(tensor: TensorType, spell: Callable[[Dim], int | str] = str) -> onnx.TypeProto:
    """`spell` gives what stands for each run-time extent."""
    shape = [dim if isinstance(dim, int) else spell(dim) for dim in tensor.shape]
    return onnx.helper.make_tensor_type_proto(DTYPE_CODES[tensor.dtype], shape)
