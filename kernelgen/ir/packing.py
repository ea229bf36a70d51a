"""How a constant weight is laid out ahead of time, so that a kernel reads it front to back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opgraph.ops.tensors import Array

Extents = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    op: Literal["reshape", "transpose", "resize"]
    """`resize` adds zeros at the end of each axis, or cuts its end off."""
    values: Extents
    """The order of the axes for `transpose`, and else the new shape."""

    def shape_after(self, shape: Extents) -> Extents:
        return tuple(shape[axis] for axis in self.values) if self.op == "transpose" else self.values


@dataclass(frozen=True)
class Packing:
    """Moves elements and adds zeros. It keeps the element type, and loses nothing."""

    shape: Extents
    """Of the weight as the group has it."""
    steps: tuple[Step, ...]

    @property
    def packed_shape(self) -> Extents:
        shape = self.shape
        for step in self.steps:
            shape = step.shape_after(shape)
        return shape

    @property
    def undoing(self) -> tuple[Step, ...]:
        """The steps that give the weight back. Their `resize` only cuts."""
        steps, shape = [], self.shape
        for step in self.steps:
            back = tuple(map(step.values.index, range(len(shape)))) if step.op == "transpose" else shape
            steps.append(Step(step.op, back))
            shape = step.shape_after(shape)
        return tuple(reversed(steps))

    def pack(self, weight: Array) -> Array:
        return _take(self.steps, weight.reshape(self.shape))

    def unpack(self, packed: Array) -> Array:
        return _take(self.undoing, packed.reshape(self.packed_shape))


def panels(shape: Extents, axes: Extents, order: Extents, depth: int, columns: int, width: int) -> Packing:
    """Matrices of `depth` rows and `columns`, each cut into panels of `width` columns.

    The weight is those matrices once it is reshaped to `axes` and transposed by `order`.
    """
    matrices, count = int(np.prod(shape)) // (depth * columns), -(-columns // width)
    steps = [Step("reshape", axes), Step("transpose", order)] if order != tuple(sorted(order)) else []
    if columns % width:
        steps += [
            Step("reshape", (matrices, depth, columns)),
            Step("resize", (matrices, depth, count * width)),
        ]
    steps += [Step("reshape", (matrices, depth, count, width)), Step("transpose", (0, 2, 1, 3))]
    return Packing(shape, tuple(steps))


def _take(steps: Iterable[Step], array: Array) -> Array:
    for step in steps:
        if step.op == "resize":
            shared = tuple(slice(min(pair)) for pair in zip(array.shape, step.values, strict=True))
            resized = np.zeros(step.values, array.dtype)
            resized[shared] = array[shared]
            array = resized
        else:
            array = array.reshape(step.values) if step.op == "reshape" else array.transpose(step.values)
    return np.ascontiguousarray(array)
