"""The stores of a contraction, as C, made from a strip of sums while that is in the first-level cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kernelgen.cpu.loops.emit_loops import Lanes
from kernelgen.cpu.loops.loads_stores import pitch
from kernelgen.cpu.loops.schedule import work_cost
from kernelgen.cpu.loops.vector_values import address, leaf_text, store_line
from kernelgen.cpu.matmul.operands import is_plain, merged
from kernelgen.cpu.matmul.tiling import Tile, count, stores_along
from kernelgen.ir.contraction import Contraction, Loops, indices_in
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr, Store, operands_first
from kernelgen.ir.render import Writer, render_dim
from kernelgen.ir.substitute import substituted, substituted_access
from opgraph.ops.dims import product

_AHEAD_STEPS = 768
"""The tensors of the stores are fetched about this many steps of the depth, times rows, ahead of time."""
_AHEAD_ROWS = (16, 48)
"""The least and the most."""
_BLOCKS = (4, 8, 16)
"""Channels that a blocked layout keeps side by side."""


def write_positions(out: Writer, loops: Loops, flat: str) -> None:
    """Declare where each of `loops` stands at their step number `flat`."""
    for at, loop in enumerate(loops):
        inside = product(inner.extent for inner in loops[at + 1 :])
        text = flat if inside == 1 else f"(uint64_t){flat} / ({inside})"
        if at:
            text = f"(uint64_t){text.removeprefix('(uint64_t)')} % ({loop.extent})"
        out.line(f"const int64_t {loop.name} __attribute__((unused)) = {text};")


def is_turned(contraction: Contraction) -> bool:
    """Whether the stores run along the rows, so that the sums must be transposed first."""
    return stores_along(contraction.m, contraction) > stores_along(contraction.n, contraction)


class Epilogue:
    """It covers `height` rows from `row` of the block, and the columns from `column` to `column_stop`."""

    def __init__(self, out: Writer, contraction: Contraction, tile: Tile) -> None:
        self.out, self.tile, self.turned = out, tile, is_turned(contraction)
        self.totals = [one.total for one in contraction.products]
        values = [store.value for store in contraction.stores]
        indices = indices_in(values) + [store.access.index for store in contraction.stores]
        self.m, m_values = merged(contraction.m, indices, "out_m")
        self.n, n_values = merged(contraction.n, indices, "out_n")
        places, done = m_values | n_values, {total: total for total in self.totals}
        self.stores = [
            Store(substituted_access(store.access, places), substituted(store.value, places, done))
            for store in contraction.stores
        ]
        loads = [e.detail for e in operands_first(store.value for store in self.stores) if is_plain(e)]
        written = [store.access for store in self.stores]
        # The hardware keeps up with stores that follow one another.
        self.streams = loads + [
            a for a in written if self.turned or a.index.stride(self.m[-1]) not in _BLOCKS
        ]
        depth = sum(count(one.k) for one in contraction.products)
        fewest, most = _AHEAD_ROWS
        self.ahead = most if self.turned else min(max(_AHEAD_STEPS // depth, fewest), most)
        self.moving = {*contraction.m, *contraction.n, *self.m, *self.n}
        self.sums: dict[Expr, str] = {}
        """The address of each total's vector."""

    def write(self, strips: Sequence[str], most_rows: int, counts: set[int] | None) -> None:
        """`strips` has each product's sums, and `counts` the sizes of the blocks, if they are known.

        A turned strip has at most `most_rows`. Only a block's last may end within a vector, and that one
        is not shorter than a vector unless the block is.
        """
        width, lane_count = self.tile.width, self.tile.lanes
        rows, columns = ("first_row + row", "first_row + row + height"), ("column", "column_stop")
        if self.turned:
            for at, (total, strip) in enumerate(zip(self.totals, strips, strict=True)):
                name, row_pitch = f"turned{at}", pitch(most_rows)
                self.out.line(f"FM_SCRATCH({name}, {width} * {row_pitch});")
                self.out.line(
                    f"fm_transpose({name}, {row_pitch}, {strip}, {width}, height, column_stop - column);"
                )
                self.sums[total] = f"{name} + (n - column) * {row_pitch} + (m - first_row - row)"
            with self._scalars("n", self.n, *columns):
                self._hoist(Lanes(), self.n)
                is_whole = all(size % lane_count == 0 for size in counts or [1])
                backs_up = len(self.m) == 1 and min(counts or [0]) >= lane_count and not is_whole
                for lanes in (
                    self._backing_up(*rows) if backs_up else self._vectors("m", self.m, *rows, is_whole)
                ):
                    self._turn(lanes)
            return
        for total, strip in zip(self.totals, strips, strict=True):
            self.sums[total] = f"{strip} + (m - first_row - row) * {width} + (n - column)"
        for lanes in self._vectors("n", self.n, *columns, True):
            self._hoist(lanes, self.n)
            with self._scalars("m", self.m, *rows):
                self._turn(lanes)

    @property
    def cost(self) -> int:
        """Instructions for each vector."""
        return work_cost([store.value for store in self.stores], tuple(self.moving))

    @property
    def fits_tiles(self) -> bool:
        """Whether every panel is whole, and each of its vectors lies in one piece."""
        columns, last = product(loop.extent for loop in self.n), self.n[-1].extent
        if self.turned or not isinstance(columns, int) or not isinstance(last, int):
            return False
        return columns % self.tile.width == 0 and last % self.tile.lanes == 0

    def write_from_registers(self, sums: str) -> None:
        """For one whole tile, of one product."""
        lanes = Lanes(self.n[-1])
        with self.out.block(f"FM_EACH(r, {self.tile.height})"):
            self.out.line("const int64_t m = first_row + row + r;")
            write_positions(self.out, self.m, "m")
            with self.out.block(f"FM_EACH(v, {self.tile.vectors})"):
                self.out.line(f"const int64_t n = column + v * {self.tile.lanes};")
                write_positions(self.out, self.n, "n")
                self.out.names[self.totals[0]] = f"{sums}[r][v]"
                self._turn(lanes)

    @contextmanager
    def _scalars(self, flat: str, loops: Loops, start: str, stop: str) -> Iterator[None]:
        with self.out.block(f"for (int64_t {flat} = {start}; {flat} < {stop}; {flat}++)"):
            write_positions(self.out, loops, flat)
            yield

    def _backing_up(self, start: str, stop: str) -> Iterator[Lanes]:
        """Whole vectors along m, of which the last overlaps the one before it."""
        with self.out.block(f"for (int64_t step = {start}; step < {stop}; step += {self.tile.lanes})"):
            self.out.line(f"const int64_t m = fm_least(step, {stop} - {self.tile.lanes});")
            write_positions(self.out, self.m, "m")
            yield Lanes(self.m[0])

    def _vectors(self, flat: str, loops: Loops, start: str, stop: str, is_whole: bool) -> Iterator[Lanes]:
        """Opens a body for whole vectors, and if need be one for those that a loop's end cuts short."""
        last, lanes = loops[-1], self.tile.lanes
        if is_whole and isinstance(last.extent, int) and last.extent % lanes == 0:
            with self.out.block(f"for (int64_t {flat} = {start}; {flat} < {stop}; {flat} += {lanes})"):
                write_positions(self.out, loops, flat)
                yield Lanes(last)
            return
        with self.out.block(f"for (int64_t {flat} = {start}, used; {flat} < {stop}; {flat} += used)"):
            write_positions(self.out, loops, flat)
            in_loop = f"fm_least({render_dim(last.extent)} - {last.name}, {lanes})"
            self.out.line(f"used = fm_least({stop} - {flat}, {in_loop});")
            if not isinstance(last.extent, int) or last.extent >= lanes:
                with self.out.block(f"if (used == {lanes})"):
                    yield Lanes(last)
                    self.out.line("continue;")
            yield Lanes(last, "used")

    def _hoist(self, lanes: Lanes, bound: Sequence[Var]) -> None:
        unbound = self.moving - set(bound)
        roots = [store.value for store in self.stores]
        self.out.compute(
            roots, partial(self._read, lanes), lambda e: not e.depth and e.vars.isdisjoint(unbound)
        )

    def _turn(self, lanes: Lanes) -> None:
        self.out.compute([store.value for store in self.stores], partial(self._read, lanes))
        for store in self.stores:
            self.out.line(store_line(store.access, self.out.names[store.value], lanes))
        for access in self.streams:
            if access.index.stride(lanes.var or self.n[-1]) == 1 and (
                stride := access.index.stride(self.m[-1])
            ):
                self.out.line(f"__builtin_prefetch({address(access)} + {render_dim(stride * self.ahead)});")

    def _read(self, lanes: Lanes, expr: Expr) -> str | None:
        if expr in self.sums:
            address = self.sums[expr]
            return (
                f"fm_load_first_f32({address}, {lanes.count})" if lanes.count else f"fm_load_f32({address})"
            )
        return leaf_text(expr, lanes)
