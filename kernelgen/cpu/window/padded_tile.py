"""A window's operand, computed once for each element into a tile that holds its padding too.

Without the tile, a producer would be computed again for every row of taps that reads it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from kernelgen.cpu.loops.emit_loops import Lanes, Loops
from kernelgen.cpu.loops.loads_stores import pitch
from kernelgen.cpu.loops.schedule import evenly, guess
from kernelgen.cpu.loops.vector_values import address, leaf_text
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, load, operands_first
from kernelgen.ir.render import render_guards
from kernelgen.ir.simplify_guards import guards_under, simplified
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, exact_quotient, symbol

_TILE_SIZE = 16384
"""In elements. It has to fit the stack, and the second-level cache."""
_WIDEST_TILE = 1100
_TILE = "staged"


@dataclass(frozen=True)
class Slide:
    """The operand depends on `row` and `tap` only through `row * stride + tap * dilation`.

    One of the two factors is 1.
    """

    row: Var
    tap: Var
    stride: int
    dilation: int

    @property
    def halo(self) -> int:
        return (guess(self.tap.extent) - 1) * self.dilation + 1 - self.stride

    def length(self, steps: int) -> int:
        """The elements that so many outputs read."""
        return steps * self.stride + self.halo


@dataclass(frozen=True)
class Staging:
    operand: Expr
    slides: tuple[Slide, ...]
    """The tile's axes, outermost first."""
    vector: Var
    """The last slide's row, or else each element of the tile is a vector along it."""
    steps: Mapping[Var, int]
    """How many outputs a tile serves, along each slide's row."""
    pitches: tuple[int, ...]
    size: int

    @property
    def read(self) -> Expr:
        """What stands for the operand once the tile is filled."""
        coordinates = [_from_base(s.row) * s.stride + Index.of(s.tap) * s.dilation for s in self.slides]
        return load(self._element(coordinates))

    @property
    def elements_per_output(self) -> float:
        return math.prod(s.length(self.steps[s.row]) / self.steps[s.row] for s in self.slides)

    def at(self, places: Sequence[Var]) -> tuple[Access, Expr]:
        """An element of the tile, and its value."""
        values = {}
        for slide, place in zip(self.slides, map(Index.of, places), strict=True):
            base = Index.of(_base(slide.row))
            values[slide.row], values[slide.tap] = (
                (base, place) if slide.stride > 1 else (base + place, Index())
            )
        return self._element([Index.of(place) for place in places]), substituted(self.operand, values)

    def _element(self, coordinates: Sequence[Index]) -> Access:
        index = Index() if self.vector in self.steps else _from_base(self.vector)
        for coordinate, step in zip(coordinates, self.pitches, strict=True):
            index += coordinate * step
        return Access(_TILE, "f32", index)


def slides_of(operand: Expr, rows: Sequence[Var], taps: Sequence[Var]) -> list[Slide]:
    """In the order of `rows`. None at all unless each of the operand's taps slides along some row."""
    indices: list[Index] = []
    for detail in (expr.detail for expr in operands_first([operand])):
        indices += [detail.index, *detail.guards] if isinstance(detail, Access) else []
        indices += [detail] if isinstance(detail, Index) else []
    found: dict[Var, Slide] = {}
    for tap in (tap for tap in taps if tap in operand.vars):
        options = [slide for row in rows if row not in found and (slide := _slide(indices, row, tap))]
        if not options:
            return []
        best = min(options, key=lambda slide: slide.stride * slide.dilation)
        found[best.row] = best
    return [found[row] for row in rows if row in found]


def staging(
    operand: Expr, slides: Sequence[Slide], vector: Var, units: Mapping[Var, int], lanes: int
) -> Staging | None:
    """The largest tile that fits, of whole `units` of outputs. Inner axes are served first."""
    ordered = sorted(slides, key=lambda slide: slide.row == vector)
    size, steps, pitches = 1 if ordered[-1].row == vector else lanes, {}, []
    for slide in reversed(ordered):
        room = (_TILE_SIZE if slide is ordered[0] else _WIDEST_TILE) // size
        unit = units.get(slide.row, 1)
        if (most := (room - slide.halo) // slide.stride // unit) < 1:
            return None
        steps[slide.row] = most * unit
        if isinstance(extent := slide.row.extent, int):
            needed = -(-extent // unit)
            steps[slide.row] = min(evenly(needed, most) * unit, extent)
        pitches.append(size)
        size *= slide.length(steps[slide.row])
        size = pitch(size) if slide.row == vector else size
    return Staging(operand, tuple(ordered), vector, steps, tuple(reversed(pitches)), size)


def write_tile(loops: Loops, plan: Staging, spans: Mapping[Var, int], lanes: Lanes) -> None:
    """Fill the tile for this task's outputs. `spans` says how far the last strip of a row may back up."""
    out, places = loops.out, []
    out.line(f"FM_SCRATCH({_TILE}, {plan.size});")
    if plan.vector not in plan.steps:
        out.line(f"const int64_t {_base(plan.vector).name} = {plan.vector.name};")
    for at, slide in enumerate(plan.slides):
        row, base = slide.row, _base(slide.row).name
        start, stop = loops.span(row)
        if row in spans and row in loops.blocks and isinstance(row.extent, int):
            start = f"fm_least({start}, {row.extent - spans[row]})"
        out.line(f"const int64_t {base} = {start};")
        length: Dim = slide.length(plan.steps[row])
        if row in loops.blocks:
            length = symbol(f"u{at}_count")
            out.line(f"const int64_t {length} = ({stop} - {base}) * {slide.stride} + {slide.halo};")
        places.append(Var(f"u{at}", length))
    with ExitStack() as stack:
        for place in places[:-1] if plan.vector in plan.steps else places:
            stack.enter_context(loops.scalar(place))
        fill = partial(_write_element, loops, *plan.at(places))
        if plan.vector in plan.steps:
            loops.vector(places[-1], fill)
        else:
            fill(lanes)


def _write_element(loops: Loops, element: Access, value: Expr, lanes: Lanes) -> None:
    """Where all the lanes lie in the padding, nothing is computed."""

    def store(expr: Expr) -> None:
        loops.out.compute([expr], partial(leaf_text, lanes=lanes))
        loops.out.line(f"fm_store_f32({address(element)}, {loops.out.names[expr]});")

    outside = {g: simplified(value, {g: False}.get) for g in guards_under([value]) if lanes.var not in g.vars}
    padding = next((expr for expr in outside.values() if expr.op == "const"), None)
    if padding is None:
        store(value)
        return
    guards = [guard for guard in outside if outside[guard] is padding]
    with loops.out.block(f"if ({render_guards(guards)})"):
        store(simplified(value, dict.fromkeys(guards, True).get))
    with loops.out.block("else"):
        store(padding)


def _slide(indices: Sequence[Index], row: Var, tap: Var) -> Slide | None:
    steps = [(index.stride(row), index.stride(tap)) for index in indices]
    known = [(a, b) for a, b in steps if a is not None and b is not None]
    by_row, by_tap = next((pair for pair in known if pair != (0, 0)), (0, 0))
    if len(known) < len(steps) or 0 in (by_row, by_tap) or not isinstance(tap.extent, int):
        return None
    for stride, dilation in ((exact_quotient(by_row, by_tap), 1), (1, exact_quotient(by_tap, by_row))):
        if not (isinstance(stride, int) and isinstance(dilation, int)):
            continue
        if min(stride, dilation) > 0 and all(a * dilation == b * stride for a, b in known):
            return Slide(row, tap, stride, dilation)
    return None


def _base(row: Var) -> Var:
    """The first output that the tile serves."""
    return Var(f"{row.name}_base", row.extent)


def _from_base(row: Var) -> Index:
    return Index.of(row) + Index.of(_base(row)) * -1
