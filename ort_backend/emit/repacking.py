"""The strided copies that turn one packing of a weight into another. repacking.h makes them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from kernelgen.ir.packing import Extents, Packing


@dataclass(frozen=True)
class Copy:
    elements: int
    """Of the result, which is zero wherever nothing is copied."""
    axes: tuple[tuple[int, int, int], ...]
    """Each extent, with its stride in the source and in the result."""


def copies(stored: Packing | None, wanted: Packing | None) -> list[Copy]:
    """None stands for the weight as it is."""
    if stored == wanted or not (either := stored or wanted):
        return []
    undone, done = (packing.steps if packing else () for packing in (stored, wanted))
    shape = either.shape
    while undone and done and undone[0] == done[0]:
        shape, undone, done = done[0].shape_after(shape), undone[1:], done[1:]
    back = Packing(shape, undone)
    shape, result = back.packed_shape, []
    for step in (*back.undoing, *done):
        after, sources = step.shape_after(shape), _strides(shape)
        if step.op == "transpose":
            result.append(_copy(after, tuple(sources[axis] for axis in step.values), after))
        elif step.op == "resize":
            result.append(_copy(tuple(map(min, shape, after)), sources, after))
        shape = after
    return result


def _copy(extents: Extents, sources: Extents, shape: Extents) -> Copy:
    return Copy(prod(shape), tuple(zip(extents, sources, _strides(shape), strict=True)))


def _strides(shape: Extents) -> Extents:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
