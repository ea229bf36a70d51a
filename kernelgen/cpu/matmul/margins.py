"""The padding of a staged image. It is cleared apart, so that the copy of the rest has nothing to test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Expr, constant
from kernelgen.ir.render import Writer
from kernelgen.ir.simplify_guards import guards_under, simplified
from opgraph.ops.dims import Dim, size_of, symbol, symbols_in


@dataclass(frozen=True)
class Margins:
    """The two ends of one axis of a staged copy, where it holds zeros."""

    axis: Var
    guards: tuple[Index, ...]
    """Each holds on one side of some place along the axis."""
    pitch: Dim
    period: Dim
    """From one line along the axis to the next."""

    @property
    def bounds(self) -> tuple[Dim, Dim]:
        """The first step between the margins, and how many there are."""
        extent, (starts, stops) = self.axis.extent, self._limits
        if symbols_in([extent, *starts, *stops]):
            return symbol(f"{self.axis.name}_first"), symbol(f"{self.axis.name}_count")
        stop = min(size_of(limit, {}) for limit in (extent, *stops))
        first = min(max(size_of(limit, {}) for limit in (0, *starts)), size_of(extent, {}))
        return first, max(stop - first, 0)

    @property
    def _limits(self) -> tuple[list[Dim], list[Dim]]:
        starts = [guard.offset + 1 for guard in self.guards if guard.stride(self.axis) == -1]
        return starts, [-guard.offset for guard in self.guards if guard.stride(self.axis) == 1]

    def write(self, out: Writer, buffer: str, size: Dim) -> None:
        """Declare the `bounds`, and clear what lies outside them."""
        (first, count), (starts, stops), extent = self.bounds, self._limits, self.axis.extent
        if not isinstance(first, int):
            start, stop = "0", str(extent)
            for limit in starts:
                start = f"fm_most({start}, {limit})"
            for limit in stops:
                stop = f"fm_least({stop}, {limit})"
            out.line(f"const int64_t {first} = fm_least({start}, {extent});")
            out.line(f"const int64_t {count} = fm_most({stop} - {first}, 0);")
        ends = (first * self.pitch, (first + count) * self.pitch, extent * self.pitch)
        out.line(f"fm_clear_margins({buffer}, {size}, {self.period}, {', '.join(map(str, ends))});")


def margins_of(value: Expr, layout: Mapping[Var, tuple[Dim, Dim]]) -> tuple[list[Margins], Expr]:
    """`layout` has each axis's pitch and period. Also gives what `value` is between the margins."""
    zero = constant(0, "float")
    clearing = [guard for guard in guards_under([value]) if simplified(value, {guard: False}.get) is zero]
    found = []
    for axis, (pitch, period) in layout.items():
        if own := tuple(guard for guard in clearing if guard.terms in (((axis, 1),), ((axis, -1),))):
            found.append(Margins(axis, own, pitch, period))
    return found, simplified(value, {guard: True for margins in found for guard in margins.guards}.get)
