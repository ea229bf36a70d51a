"""Element types and tensor types."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opgraph.ops.dims import Dim, Shape, substituted

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i64": np.dtype(np.int64),
    "i32": np.dtype(np.int32),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "bool": np.dtype(np.bool_),
}
"""The element types that kernels handle. An op on any other type is opaque."""

FLOATS = frozenset({"f32", "f16", "bf16"})
LARGEST = {dtype: float(ml_dtypes.finfo(DTYPES[dtype]).max) for dtype in FLOATS}  # type: ignore[no-untyped-call]
NUMBERS = FLOATS | {"i32", "i64"}
ANY_DTYPE = frozenset(DTYPES)


@dataclass(frozen=True)
class TensorType:
    dtype: str
    """A key of `DTYPES`, or any other name for a type that only opaque ops touch."""
    shape: Shape

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape as numbers. Only a static type has them."""
        numbers = tuple(dim for dim in self.shape if isinstance(dim, int))
        if len(numbers) != len(self.shape):
            raise ValueError(f"{self} has no fixed size")
        return numbers

    @property
    def elements(self) -> int:
        return math.prod(self.extents)

    @property
    def nbytes(self) -> int:
        return self.elements * DTYPES[self.dtype].itemsize

    def with_sizes(self, values: Mapping[str, Dim]) -> TensorType:
        if self.is_static:
            return self
        return TensorType(self.dtype, tuple(substituted(dim, values) for dim in self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
