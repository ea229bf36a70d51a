"""The geometry of a matmul, conv, window or gather op: its loops, and how each operand is walked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from opgraph.ops.dims import Dim, Shape


@dataclass(frozen=True)
class Affine:
    """`offset`, plus a multiple of each of some loops' counters."""

    steps: tuple[tuple[int, int], ...] = ()
    """Each loop, by its place in `Geometry.loops`, with its multiple."""
    offset: Dim = 0


@dataclass(frozen=True)
class Axis:
    """One axis of an operand as it is stored, and the coordinate that the loops read along it."""

    extent: Dim
    at: Affine = Affine()
    outside: Literal["never", "pad", "clamp"] = "never"
    """Beyond `range(extent)`, `pad` reads `Geometry.fill` and `clamp` reads the nearest end."""
    divisor: int = 1
    """The coordinate is `at // divisor`, rounded down. Only a resize has another divisor than 1."""
    lookup: str = ""
    """An operand whose element is the coordinate instead. A negative one counts from the end, and
    one outside the axis is an error."""


@dataclass(frozen=True)
class Geometry:
    shape: Shape
    """The result's."""
    kept: Shape
    """Loops that visit the result's elements in the order in which they are stored."""
    reduced: Shape
    """Loops that the formula's totals (`dot`, `row_sum`, `row_max`) run over."""
    reads: Mapping[str, tuple[Axis, ...]]
    """By name, each operand that is not omitted: it is stored row-major over these axes."""
    formula: str
    """As in the op table. `dot(a, b)` is the sum of `a * b`."""
    numbers: Mapping[str, float] = field(default_factory=dict)
    """Names that the formula uses for constants."""
    counters: Mapping[str, Affine] = field(default_factory=dict)
    """Names that the formula uses for positions in the loops, as floats."""
    fill: float = 0.0
    needs: Shape = ()
    """What must not be negative at run time, for the geometry to hold."""

    @property
    def loops(self) -> Shape:
        """Any of them may have extent 1."""
        return self.kept + self.reduced


def along(loops: Shape, *places: int) -> tuple[Axis, ...]:
    """Axes that each follow one loop from end to end."""
    return tuple(Axis(loops[place], Affine(((place, 1),))) for place in places)


def broadcast_along(loops: Shape, shape: Shape, end: int) -> tuple[Axis, ...]:
    """The axes of `shape`, as it broadcasts against the loops before `end`."""
    return along(loops, *(place for place, dim in enumerate(shape, end - len(shape)) if dim != 1))


def gather(x: Shape, indices: Shape, axis: int) -> Geometry:
    """The loops are the result's axes."""
    shape, after = (*x[:axis], *indices, *x[axis + 1 :]), axis + len(indices)
    table = (
        *along(shape, *range(axis)),
        Axis(x[axis], lookup="indices"),
        *along(shape, *range(after, len(shape))),
    )
    return Geometry(shape, shape, (), {"x": table, "indices": along(shape, *range(axis, after))}, "x")
