"""A scheduled stage's loads and stores, as C, and the tiles that transposed ones go through."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernelgen.cpu.loops.emit_loops import Lanes, Loops
from kernelgen.cpu.loops.gather_indices import with_named_lookups
from kernelgen.cpu.loops.schedule import Schedule, interleaved, is_bare_transpose
from kernelgen.cpu.loops.vector_values import address, leaf_text, load_text, strided_load, strided_store
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Access, Expr, Pass, Store
from kernelgen.ir.render import render_index
from opgraph.ops.dims import Dim
from opgraph.ops.tensors import DTYPES, FLOATS

_FLOATS_PER_LINE = 16

_Matrix = tuple[str, Dim | None]
"""The address of a corner, and the pitch."""


def pitch(extent: int) -> int:
    """An odd number of cache lines, so that the rows of a scratch do not compete for one cache set."""
    return (-(-extent // _FLOATS_PER_LINE) | 1) * _FLOATS_PER_LINE


class Accesses:
    def __init__(self, loops: Loops, plan: Schedule) -> None:
        self.loops, self.out, self.plan = loops, loops.out, plan
        self._tiles = {
            access: (f"tile{at}", pitch(loops.most_steps(var)))
            for at, (access, var) in enumerate(plan.tiles.items())
        }

    def load(self, expr: Expr, lanes: Lanes) -> str | None:
        """A `load`, `below` or `index`; None for any other expression."""
        if expr.op != "load":
            return leaf_text(expr, lanes)
        if expr.detail in self._tiles:
            return strided_load(expr.detail.dtype, *self._in_tile(expr.detail, lanes), lanes)
        return load_text(with_named_lookups(self.out, expr.detail), lanes)

    def store(self, one: Pass, lanes: Lanes) -> None:
        pairs = interleaved(one, lanes.var)
        pairs = {a: b for a, b in pairs.items() if self._tiles.keys().isdisjoint((a.access, b.access))}
        for store in one.stores:
            if odd := pairs.get(store):
                values = f"{self.out.names[store.value]}, {self.out.names[odd.value]}"
                self.out.line(
                    f"fm_store_pairs({address(store.access)}, {lanes.count or 'FM_LANES'}, {values});"
                )
            elif store not in pairs.values():
                self._store(store, lanes)

    def _store(self, store: Store, lanes: Lanes) -> None:
        access, value = store.access, self.out.names[store.value]
        if store.value.op == f"round_{access.dtype}" and access.dtype in FLOATS:
            # The store rounds in the same way.
            value = self.out.names.get(store.value.args[0], value)
        start, stride = self._locate(access, lanes)
        assert stride is not None, "a store's index is a plain sum of strides"
        if stride == 1 and (source := self._narrow_source(store, lanes)):
            self.out.line(
                f"memcpy({start}, {source}, {lanes.count or 'FM_LANES'} * sizeof *{access.buffer});"
            )
        else:
            self.out.line(strided_store(access.dtype, start, stride, value, lanes))

    def _narrow_source(self, store: Store, lanes: Lanes) -> str | None:
        """Where the elements lie, if they are only moved and widening them would be wasted."""
        dtype, value = store.access.dtype, store.value
        if value.op != "load" or value.detail.dtype != dtype or DTYPES[dtype].itemsize >= 4:
            return None
        start, stride = self._locate(with_named_lookups(self.out, value.detail), lanes)
        return start if stride == 1 and not value.detail.guards else None

    def _locate(self, access: Access, lanes: Lanes) -> tuple[str, Dim | None]:
        if access in self._tiles:
            return self._in_tile(access, lanes)
        return address(access), access.index.stride(lanes.var) if lanes.var else 0

    def _in_tile(self, access: Access, lanes: Lanes) -> tuple[str, int]:
        """A later pass may read the tile with its lanes along another loop, as under a broadcast."""
        (name, row_pitch), taken = self._tiles[access], self.loops.steps_taken
        row, var = self.plan.rows[-1], self.plan.tiles[access]
        stride = 1 if lanes.var == var else row_pitch if lanes.var == row else 0
        return f"&{name}[{taken(row)} * {row_pitch} + {taken(var)}]", stride

    @contextmanager
    def tiles(self) -> Iterator[None]:
        """Fill the tiles that the last row's loop reads, and afterwards empty those that it wrote."""
        written = [store.access for one in self.plan.passes for store in one.stores]
        for access, var in self.plan.tiles.items():
            name, row_pitch = self._tiles[access]
            self.out.line(f"FM_SCRATCH({name}, {self.loops.most_steps(self.plan.rows[-1]) * row_pitch});")
            if access not in written:
                self._transpose(self._tiles[access], self._corner(access, var, var), var, self.plan.rows[-1])
        yield
        for access, var in self.plan.tiles.items():
            if access in written:
                self._transpose(self._corner(access, var, var), self._tiles[access], self.plan.rows[-1], var)

    def transpose_directly(self) -> bool:
        """Write the stage as a bare transpose, which needs no tile, if that is all it is."""
        if not is_bare_transpose(self.plan):
            return False
        [store], row = self.plan.passes[0].stores, self.plan.rows[-1]
        source, var = store.value.detail, self.plan.tiles[store.value.detail]
        self._transpose(self._corner(store.access, var, row), self._corner(source, var, var), var, row)
        return True

    def _corner(self, access: Access, var: Var, strided: Var) -> _Matrix:
        starts = {v: self.loops.span(v)[0] for v in (var, self.plan.rows[-1])}
        return f"&{access.buffer}[{render_index(access.index, starts)}]", access.index.stride(strided)

    def _transpose(self, to: _Matrix, source: _Matrix, rows: Var, columns: Var) -> None:
        arguments = (*to, *source, self.loops.length(rows), self.loops.length(columns))
        self.out.line(f"fm_transpose({', '.join(map(str, arguments))});")
