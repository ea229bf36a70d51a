"""Verifies a group that is too large for the float64 reference, by giving it inputs that repeat.

Along an axis that no op works across, such as a batch, repeating inputs give repeating outputs. So the
reference is computed for one period, and every element of the outputs is still compared with it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpu_profiler.measure.flop_estimate import work_of
from gpu_profiler.measure.tied_axes import Axis, common_extent, tied_axes, with_extent
from gpu_profiler.measure.verify import Verifier
from opgraph.fusion.group import Group
from opgraph.graph import Node
from opgraph.ops.dims import size_of
from opgraph.ops.layout import ShapeError
from opgraph.ops.tensors import Array

_QUICK_ELEMENTS, _QUICK_WORK = 1 << 20, 2e8
"""The reference for so many elements in all, or so much work, takes a few hundredths of a second."""
_SHORTEST = 3


@dataclass(frozen=True)
class Period:
    group: Group
    """The same ops on one period. That is a prime, so that no wrong stride lands on the right value."""
    axes: Mapping[str, int]
    """For each value that repeats, along which axis."""


@lru_cache(maxsize=16)
def period_of(group: Group) -> Period | None:
    """For a static group. None if it is small, or has no axis to repeat along."""
    excess, periods = _excess(group), []
    if excess > 2:
        for axes in dict.fromkeys(tied_axes(group).values()):
            if common_extent(group, axes) > _SHORTEST:
                periods.append(period_along(group, axes, _prime_below(common_extent(group, axes) / excess)))
    return min(filter(None, periods), key=lambda period: _excess(period.group), default=None)


def period_along(group: Group, axes: frozenset[Axis], extent: int) -> Period | None:
    along = dict(axes)
    is_whole = len(along) == len(axes) and along.keys() >= {*group.outputs}
    if is_whole and all(_works_apart(group, node, along) for node in group.nodes):
        with suppress(ShapeError):
            return Period(with_extent(group, axes, extent), along)
    return None


class PeriodicVerifier:
    """As `Verifier`."""

    def __init__(self, group: Group, period: Period) -> None:
        self._group, self._period, self._verifier = group, period, Verifier(period.group)
        self.feeds = {name: self._repeated(name, array) for name, array in self._verifier.feeds.items()}

    def mismatch(self, outputs: Sequence[Array], inexact: bool = False) -> str:
        """A period is compared with the reference, unless its bits are those of the first."""
        names, types = self._group.outputs, self._period.group.types
        periods = zip(*map(self._periods, names, outputs), strict=True)
        firsts = [np.ascontiguousarray(part) for part in next(periods)]

        def problem(parts: Sequence[Array]) -> str:
            # The last period may be cut short.
            wholes = (np.hstack([x, first[:, x.shape[1] :]]) for x, first in zip(parts, firsts, strict=True))
            shaped = [x.reshape(types[name].extents) for name, x in zip(names, wholes, strict=True)]
            return self._verifier.mismatch(shaped, inexact)

        if message := problem(firsts):
            return f"in the first period, {message}"
        for at, parts in enumerate(periods, 2):
            if not all(map(_begins, parts, firsts)) and (message := problem(parts)):
                return f"in period {at}, {message}"
        return ""

    def _repeated(self, name: str, one: Array) -> Array:
        if name not in self._period.axes:
            return one
        whole = np.empty(self._group.types[name].extents, one.dtype)
        for part in self._periods(name, whole):
            part[...] = one.reshape(len(part), -1)[:, : part.shape[1]]
        return whole

    def _periods(self, name: str, whole: Array) -> Iterator[Array]:
        """Views, with a row for each place along the axes before the one that repeats."""
        length = math.prod(self._period.group.types[name].extents[self._period.axes[name] :])
        rows = whole.reshape(math.prod(whole.shape[: self._period.axes[name]]), -1)
        return (rows[:, start : start + length] for start in range(0, rows.shape[1], length))


def verifier_of(group: Group, period: Period | None) -> Verifier | PeriodicVerifier:
    return PeriodicVerifier(group, period) if period else Verifier(group)


def _begins(part: Array, first: Array) -> bool:
    bits = f"u{part.itemsize}"
    return np.array_equal(part.view(bits), first[:, : part.shape[1]].view(bits))


def _works_apart(group: Group, node: Node, along: Mapping[str, int]) -> bool:
    """Whether each place along the axis gets what the node would make of that place alone."""
    repeating = [slot for slot, value in enumerate(node.inputs) if value in along]
    if not repeating:
        # A result that gains the axis is a broadcast. Any other op would lay a pattern of its own along it.
        return node.op == "Expand" or along.keys().isdisjoint(node.outputs)
    if not along.keys() >= {*node.outputs}:
        return False
    operand, result = node.inputs[repeating[0]], node.outputs[0]
    axis, attrs, extents = along[operand], node.attrs, group.types[operand].extents
    if node.kind in ("pointwise", "view", "matmul") or node.op in ("Transpose", "Expand"):
        return True
    if "block" in attrs or repeating[0] or extents[axis] != group.types[result].extents[along[result]]:
        return False
    if node.kind in ("reduce", "layout"):
        is_padded = "pads" in attrs and any(attrs["pads"][axis :: len(extents)])
        return axis not in (*attrs.get("axes", ()), attrs.get("axis")) and not is_padded
    return (node.kind, axis) in (("conv", 0), ("window", 0), ("window", 1))


def _excess(group: Group) -> float:
    elements = sum(tensor.elements for tensor in group.types.values())
    return max(elements / _QUICK_ELEMENTS, size_of(work_of(group), {}) / _QUICK_WORK)


def _prime_below(most: float) -> int:
    primes = (n for n in range(int(most), _SHORTEST, -1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(primes, _SHORTEST)
