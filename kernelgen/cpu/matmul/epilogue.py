"""The stores of a contraction, as C, made from a strip of sums while that is in the first-level cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kernelgen.cpu.loops.emit_loops import Lanes
from kernelgen.cpu.loops.loads_stores import pitch
from kernelgen.cpu.loops.positions import Positions
from kernelgen.cpu.loops.schedule import work_cost
from kernelgen.cpu.loops.vector_values import address, leaf_text, store_line
from kernelgen.cpu.matmul.operands import is_plain, merged
from kernelgen.cpu.matmul.tiling import Tile, count, stores_along
from kernelgen.ir.contraction import Contraction, indices_in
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
        self.in_m, self.in_n = Positions(out, self.m), Positions(out, self.n)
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
        if self.turned:
            for at, (total, strip) in enumerate(zip(self.totals, strips, strict=True)):
                name, row_pitch = f"turned{at}", pitch(most_rows)
                self.out.line(f"FM_SCRATCH({name}, {width} * {row_pitch});")
                self.out.line(
                    f"fm_transpose({name}, {row_pitch}, {strip}, {width}, height, column_stop - column);"
                )
                self.sums[total] = f"{name} + (n - column) * {row_pitch} + (m - first_row - row)"
            last = self.m[-1].extent if self.m[1:] else 0
            is_whole = all(isinstance(n, int) and n % lane_count == 0 for n in (last, *(counts or [1])))
            is_long = is_whole or (len(self.m) == 1 and min(counts or [0]) >= lane_count)
            with self._lines():
                for lanes in self._along_line(is_long):
                    with self.out.block("for (int64_t n = column; n < column_stop; n++)"):
                        self.in_n.write("n")
                        self._hoist(Lanes(), self.n)
                        with self._rows(lanes, is_whole):
                            self._turn(lanes)
            return
        for total, strip in zip(self.totals, strips, strict=True):
            self.sums[total] = f"{strip} + (m - first_row - row) * {width} + (n - column)"
        with self._lines():
            for lanes in self._across_columns():
                self._hoist(lanes, self.n)
                with self.out.block("for (int64_t m = line; m < line_stop; m++)"):
                    self._name_row()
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

    def write_origin(self) -> str:
        """Declare where the block starts. Gives a test that only the last of the m loops moves in it."""
        self.in_m.write("first_row")
        self.out.line(f"const int64_t origin = first_row - {self.m[-1].name};")
        return f"{self.m[-1].name} + row_count <= {self.m[-1].extent}"

    def write_from_registers(self, sums: str, has_origin: bool) -> None:
        """For one whole tile, of one product."""
        lanes = Lanes(self.n[-1])
        with self.out.block(f"FM_EACH(r, {self.tile.height})"):
            self.out.line("const int64_t m = first_row + row + r;")
            if has_origin:
                self._name_row()
            else:
                self.in_m.write("m")
            with self.out.block(f"FM_EACH(v, {self.tile.vectors})"):
                self.out.line(f"const int64_t n = column + v * {self.tile.lanes};")
                self.in_n.write("n")
                self.out.names[self.totals[0]] = f"{sums}[r][v]"
                self._turn(lanes)

    @contextmanager
    def _lines(self) -> Iterator[None]:
        """The strip in pieces, from `line` to `line_stop`, in which only the last of the m loops moves."""
        out, last, stop = self.out, self.m[-1], "first_row + row + height"
        if len(self.m) == 1:
            out.line(f"const int64_t line = first_row + row, line_stop = {stop}, origin = 0;")
            yield
            return
        with out.block(f"for (int64_t line = first_row + row, line_stop; line < {stop}; line = line_stop)"):
            self.in_m.write("line")
            out.line(f"const int64_t origin = line - {last.name};")
            out.line(f"line_stop = fm_least({stop}, origin + {last.extent});")
            yield

    def _name_row(self) -> None:
        self.out.line(f"const int64_t {self.m[-1].name} __attribute__((unused)) = m - origin;")

    def _along_line(self, is_long: bool) -> Iterator[Lanes]:
        """Opens a body for lines that fill a vector, and unless all do, one for the others."""
        last, lanes = self.m[-1], self.tile.lanes
        if is_long:
            yield Lanes(last)
            return
        if not isinstance(last.extent, int) or last.extent >= lanes:
            with self.out.block(f"if (line_stop - line >= {lanes})"):
                yield Lanes(last)
        with self.out.block(f"if (line_stop - line < {lanes})"):
            yield Lanes(last, "(line_stop - line)")

    @contextmanager
    def _rows(self, lanes: Lanes, is_whole: bool) -> Iterator[None]:
        """The vectors of a line, of which the last overlaps the one before it."""
        count = self.tile.lanes
        with self.out.block(
            "" if lanes.count else f"for (int64_t step = line; step < line_stop; step += {count})"
        ):
            row = "line" if lanes.count else "step" if is_whole else f"fm_least(step, line_stop - {count})"
            self.out.line(f"const int64_t m = {row};")
            self._name_row()
            yield

    def _across_columns(self) -> Iterator[Lanes]:
        """Opens a body for whole vectors, and if need be one for those that a loop's end cuts short."""
        last, lanes = self.n[-1], self.tile.lanes
        if isinstance(last.extent, int) and last.extent % lanes == 0:
            with self.out.block(f"for (int64_t n = column; n < column_stop; n += {lanes})"):
                self.in_n.write("n")
                yield Lanes(last)
            return
        with self.out.block("for (int64_t n = column, used; n < column_stop; n += used)"):
            self.in_n.write("n")
            in_loop = f"fm_least({render_dim(last.extent)} - {last.name}, {lanes})"
            self.out.line(f"used = fm_least(column_stop - n, {in_loop});")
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
