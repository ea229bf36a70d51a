"""One ONNX node as plain values, with what is known of its operands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opgraph.ops.dims import Dim, Shape
from opgraph.ops.tensors import Array, TensorType

MICROSOFT = "com.microsoft"
NCHWC = "com.microsoft.nchwc"

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What a rule raises on a node whose operands or attributes are not as its op's schema says."""


class Opaque(ValueError):
    """The node cannot be given its row's meaning. The message is the reason that reports show."""


@dataclass(frozen=True)
class Call:
    op: str
    """Outside the default domain, the domain comes first: `com.microsoft:Gelu`."""
    opset: int
    """Of the default domain."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    used: tuple[bool, ...]
    """For each output, whether anything reads it."""
    attrs: Mapping[str, Any]
    types: Mapping[str, TensorType]
    contents: Mapping[str, Array]
    """Of the small values that are known. An array of objects holds run-time extents."""
    nchwc_block: int | None
    sizes: Mapping[str, int]
    """The size to decide for, for each symbol."""

    def has(self, at: int) -> bool:
        return at < len(self.inputs) and bool(self.inputs[at])

    def dtype(self, at: int = 0) -> str:
        return self.types[self.inputs[at]].dtype

    def shape(self, at: int = 0) -> Shape:
        return self.types[self.inputs[at]].shape

    @property
    def rank(self) -> int:
        return len(self.shape())

    def require(self, name: str, *allowed: Any) -> Any:
        """The attribute `name`, whose default is the first value allowed."""
        value = self.attrs.get(name, allowed[0])
        if value not in allowed:
            raise Opaque(f"unknown attribute value: {name} = {value!r}")
        return allowed[allowed.index(value)]

    def content(self, at: int) -> Array:
        if self.inputs[at] not in self.contents:
            raise Opaque("run-time parameter")
        return self.contents[self.inputs[at]]

    def dims(self, name: str, at: int) -> tuple[Dim, ...] | None:
        """A list that is the attribute `name` in early opsets and the operand `at` in later ones."""
        if name in self.attrs:
            return tuple(self.attrs[name])
        return tuple(self.content(at).ravel().tolist()) if self.has(at) else None

    def ints(self, name: str, at: int) -> tuple[int, ...]:
        """As `dims`, for a list that must be numbers. An absent list is empty."""
        dims = self.dims(name, at) or ()
        numbers = tuple(dim for dim in dims if isinstance(dim, int))
        if len(numbers) != len(dims):
            raise Opaque("run-time parameter")
        return numbers

    def axis(self, axis: int, rank: int | None = None) -> int:
        """`axis` counted from the front, of the first operand unless `rank` is given."""
        return range(self.rank if rank is None else rank)[axis]

    def axes(self, axes: tuple[int, ...], rank: int | None = None) -> tuple[int, ...]:
        counted = tuple(self.axis(axis, rank) for axis in axes)
        if len(set(counted)) != len(counted):
            raise ValueError("an axis is named twice")
        return counted
