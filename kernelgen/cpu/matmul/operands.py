"""Where a CPU tile finds the operands of a product: in place, in a staged copy, or in packed weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kernelgen.cpu.loops.loads_stores import pitch
from kernelgen.cpu.loops.schedule import guess
from kernelgen.cpu.matmul.margins import Margins, margins_of
from kernelgen.cpu.matmul.rows import Cut
from kernelgen.ir.contraction import Loops, indices_in, runs_of
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Pass, Stage, Store, operands_first
from kernelgen.ir.packing import Packing, panels
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, product, size_of, symbol, symbols_in
from opgraph.ops.tensors import FLOATS, TensorType

_RUNS = (8, 7, 6, 5, 4, 3)
"""How many neighbouring elements of a row a tile may take for each offset that it looks up."""
_FEWEST_CHANNELS = 8
"""With fewer, putting the channels innermost in a staged image would cost a scatter and gain nothing."""
_LONG_PIECE = 64
_PAGE = 1024
"""In floats."""
_SET_PERIOD = 128
"""Rows that lie a multiple of this many floats apart compete for a few cache sets."""


@dataclass(frozen=True)
class Left:
    """A block of rows of a left operand. Element (row, k) is `buffer[row_index + depth_index]`."""

    buffer: str
    row_index: Index
    depth_index: Index
    k: Loops
    """In the order that the tiles take them."""
    run: int
    staging: Stage | None = None
    """What fills `buffer`, unless that is an input."""
    size: Dim = 0
    """Of the staged copy, in floats."""
    margins: tuple[Margins, ...] = ()
    """What `staging` leaves out."""

    @property
    def depth(self) -> Dim:
        return product(loop.extent for loop in self.k)

    @property
    def has_long_rows(self) -> bool:
        """Whether a row's elements lie side by side for many cache lines, or all in one piece."""
        runs = runs_of(self.k, [self.depth_index])
        piece = product(guess(loop.extent) for loop in runs[-1])
        return self.depth_index.stride(self.k[-1]) == 1 and (len(runs) == 1 or guess(piece) >= _LONG_PIECE)

    @property
    def is_straight(self) -> bool:
        """Whether each row lies in one piece."""
        return len(runs_of(self.k, [self.depth_index])) == 1 and self.depth_index.stride(self.k[-1]) == 1

    @property
    def is_scattered(self) -> bool:
        """Whether a tile would use little of each cache line that it reads, or few of the cache's sets."""
        runs = runs_of(self.k, [self.depth_index])
        jumps = [self.depth_index.stride(run[-1]) for run in runs]
        if self.is_straight:
            return False
        piece = product(loop.extent for loop in runs[-1])
        rows_adjoin = self.run == _RUNS[0] and any(stride == piece for _, stride in self.row_index.terms)
        return not rows_adjoin or any(isinstance(n, int) and n % _PAGE == 0 for n in jumps)


@dataclass(frozen=True)
class Packed:
    """A right operand in a packed weight."""

    buffer: str
    dtype: str
    packing: Packing
    first_panel: Index
    """Counted through the whole weight. It may depend on the batch."""


def merged(loops: Loops, indices: list[Index], prefix: str) -> tuple[Loops, dict[Var, Index]]:
    """The fewest loops, at least one, that walk `indices` as `loops` do, and what to put for `loops`."""
    fewer, values = [], dict.fromkeys(loops, Index())
    for at, run in enumerate(runs_of(loops, indices)):
        fewer.append(Var(f"{prefix}{at}", product(loop.extent for loop in run)))
        values[run[-1]] = Index.of(fewer[-1])
    return tuple(fewer) or (Var(f"{prefix}0", 1),), values


def fixed(loops: Iterable[Var]) -> dict[Var, Index]:
    """Loops that are open around a stage are, to that stage, run-time sizes."""
    return {loop: Index(offset=symbol(loop.name)) for loop in loops}


def copying(value: Expr, buffer: str, index: Index, loops: Iterable[Var]) -> Stage:
    """A stage that stores `value` in a float32 scratch, going through `loops` as the source lies."""
    rows = tuple(loop for loop in as_stored(loops, _main_index(value)) if loop.extent != 1)
    return Stage(rows, (Pass((), (), (Store(Access(buffer, "f32", index), value),)),))


def as_stored(loops: Iterable[Var], index: Index) -> Loops:
    """Longest stride first."""

    def length(loop: Var) -> int:
        stride = index.stride(loop) or 0
        return abs(size_of(stride, {name: guess(symbol(name)) for name in symbols_in([stride])}))

    return tuple(sorted(loops, key=length, reverse=True))


def is_plain(value: Expr) -> bool:
    """Whether it is an input's elements as they are, at a sum of strides."""
    if value.op != "load" or value.detail.guards or value.detail.dtype not in FLOATS:
        return False
    return all(isinstance(atom, Var) for atom, _ in value.detail.index.terms)


def left_in_place(value: Expr, k: Loops) -> Left | None:
    if not is_plain(value) or value.detail.dtype != "f32":
        return None
    return _left(value.detail.buffer, value.detail.index, k)


def left_staged(value: Expr, cuts: Sequence[Cut], k: Loops, buffer: str) -> Left:
    """A copy of one block. Where windows overlap, each element is staged once."""
    rows = {cut.var: cut for cut in cuts if cut.most != 1}
    places = {loop: Index.of(loop) for loop in (*rows, *k)}
    reach = {loop: rows[loop].steps if loop in rows else loop.extent for loop in places}
    for row, cut in rows.items():
        for tap in k:
            if tap in places and row in places and (steps := _sliding(value, cut, tap)):
                place = Index.of(row) * steps[0] + Index.of(tap) * steps[1]
                axis = Var(f"{row.name}_{tap.name}", place.bounds()[1] + 1)
                unit, other = (tap, row) if steps[1] == 1 else (row, tap)
                value = substituted(value, {unit: Index.of(axis), other: Index()})
                places = {
                    (axis if loop == row else loop): (place if loop == row else index)
                    for loop, index in places.items()
                    if loop != tap
                }
                reach[axis] = (reach[row] - 1) * steps[0] + (tap.extent - 1) * steps[1] + 1
    source = _main_index(value)
    channels = as_stored([loop for loop in places if loop in k], source)
    depth = product(loop.extent for loop in channels)
    if guess(depth) >= _FEWEST_CHANNELS:
        order = (*(loop for loop in places if loop not in k), *channels)
    else:
        order = as_stored(places, source)
    size: Dim = 1
    read = written = Index()
    loops = {axis: Var(f"copy_{axis.name}", reach[axis]) for axis in order}
    layout: dict[Var, tuple[Dim, Dim]] = {}
    for axis in reversed(order):
        step = size
        read, written = read + places[axis] * step, written + Index.of(loops[axis]) * step
        size *= axis.extent
        if channels[:1] == (axis,) and isinstance(size, int) and size % _SET_PERIOD == 0:
            # The lines of the axes inside it no longer follow one another evenly.
            size, layout = pitch(size), {}
        layout[loops[axis]] = step, size
    margins, value = margins_of(substituted(value, {a: Index.of(loop) for a, loop in loops.items()}), layout)
    inner = {one.axis: replace(one.axis, extent=one.bounds[1]) for one in margins}
    moved = {one.axis: Index.of(inner[one.axis]) + one.bounds[0] for one in margins}
    copied = (inner.get(loop, loop) for loop in loops.values())
    staging = copying(substituted(value, moved), buffer, written.substitute(moved), copied)
    return replace(_left(buffer, read, k), staging=staging, size=size, margins=tuple(margins))


def _left(buffer: str, index: Index, k: Loops) -> Left:
    k = as_stored(k, index)
    depth_index = Index.sum(term for term in index.terms if term[0] in k)
    row_index = Index.sum((term for term in index.terms if term[0] not in k), index.offset)
    innermost = runs_of(k, [index])[-1]
    together = product(loop.extent for loop in innermost) if index.stride(k[-1]) == 1 else 1
    run = next((run for run in _RUNS if isinstance(together, int) and together % run == 0), 1)
    return Left(buffer, row_index, depth_index, k, run)


def _sliding(value: Expr, row: Cut, tap: Var) -> tuple[int, int] | None:
    """(a, b), one of them 1, if `value` depends on the two loops only through a * row + b * tap."""
    steps = set()
    for index in indices_in([value]):
        by_row, by_tap = index.stride(row.var), index.stride(tap)
        if by_row is None or by_tap is None:
            return None
        if by_row != 0 or by_tap != 0:
            sizes = dict.fromkeys(symbols_in([by_row, by_tap]), 1009)
            a, b = abs(size_of(by_row, sizes)), abs(size_of(by_tap, sizes))
            a, b = a // math.gcd(a, b), b // math.gcd(a, b)
            steps.add((a, b) if by_row * b == by_tap * a else (0, 0))
    if len(steps) != 1 or not isinstance(tap.extent, int):
        return None
    [(a, b)] = steps
    # The copy lies between the first element that a window reads and the last.
    overlap = (b == 1 and 0 < a < tap.extent) or (a == 1 and 0 < b < row.typical)
    return (a, b) if overlap else None


def _main_index(value: Expr) -> Index:
    loads = [expr.detail.index for expr in operands_first([value]) if expr.op == "load"]
    return max(loads, key=lambda index: len(index.vars), default=Index())


def packed(value: Expr, weight: TensorType, k: Loops, n: Loops, width: int, widened: bool) -> Packed | None:
    """`value` as panels of its weight, if it reads whole matrices of it.

    A Split leaves each of its parts some of the weight's columns. Either each part is a matrix of its own,
    or, if `widened`, the matrix has all the columns and a part starts at one of its panels.
    """
    index = value.detail.index
    numbers = [index.offset, *(stride for _, stride in index.terms), *(loop.extent for loop in index.vars)]
    if not weight.is_static or symbols_in(numbers) or not index.vars >= {*k, *n}:
        return None
    n, values = merged(n, [index], "n")
    # The matrices may be taken last to first, as a transposed convolution takes its phases.
    backwards = [loop for loop in index.vars - {*k, *values} if size_of(index.stride(loop) or 0, {}) < 0]
    turned = {loop: Index.of(loop) * -1 + (loop.extent - 1) for loop in backwards}
    values |= turned
    index, own_columns = index.substitute(values), size_of(n[0].extent, {})
    if widened:
        strides = [size_of(stride, {}) for _, stride in index.terms]
        step = size_of(index.stride(n[0]) or 0, {})
        if len(n) > 1 or step <= 0:
            return None
        whole = Var("n", min(stride for stride in (*strides, weight.elements) if stride > step) // step)
        index, n = index.substitute({n[0]: Index.of(whole)}), (whole,)
    if not (axes := _axes(index, weight.elements)) or not index.vars.issuperset(n):
        return None
    loops, extents = [loop for loop, _ in axes], tuple(extent for _, extent in axes)
    starts = [
        size_of(index.offset, {}) // math.prod(extents[at + 1 :]) % extents[at] for at in range(len(axes))
    ]
    depth, columns = (math.prod(extents[loops.index(loop)] for loop in side) for side in (k, n))
    first_column = starts[loops.index(n[0])] if widened else 0
    outer = [at for at, loop in enumerate(loops) if loop not in (*k, *n)]
    matrix = Index()
    for at, (loop, start) in enumerate(zip(loops, starts, strict=True)):
        if loop and start and not (widened and loop == n[0]):
            return None
        if at in outer:
            matrix = matrix * extents[at] + (Index.of(loop) if loop else start)
    if first_column % width or (widened and first_column + own_columns > columns):
        return None
    order = (*outer, *map(loops.index, (*k, *n)))
    packing = panels(weight.extents, extents, order, depth, columns, width)
    first_panel = matrix * -(-columns // width) + first_column // width
    return Packed(value.detail.buffer, value.detail.dtype, packing, first_panel.substitute(turned))


def _axes(index: Index, elements: int) -> list[tuple[Var | None, int]] | None:
    """The weight as an array that has an axis for each loop, and one for each gap between their strides."""
    axes: list[tuple[Var | None, int]] = []
    covered = 1
    ends: Sequence[tuple[Var | None, Dim | None]] = [
        *((loop, index.stride(loop)) for loop in reversed(as_stored(index.vars, index))),
        (None, elements),
    ]
    for loop, stride in ends:
        extent = loop.extent if loop else 1
        if not isinstance(stride, int) or not isinstance(extent, int) or stride < covered or stride % covered:
            return None
        axes += [(None, stride // covered)] * (stride > covered) + [(loop, extent)] * bool(loop)
        covered = stride * extent
    return axes[::-1]
