"""Writes one scheduled stage as C. Every value is a vector; one that no lane differs in is a splat."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from kernelgen.c_schedule import Schedule, kept_rows, work_cost
from kernelgen.expressions import Writer, render_dim, render_index
from kernelgen.indices import Index, Var
from kernelgen.nest import TOTALS, Access, Expr, Pass, Store, constant, operands_first
from opgraph.dims import Dim

_RUN_LENGTH = 16384
"""A long sum is folded after this many elements, so that its rounding error stays small."""
_FLOATS_PER_LINE = 16


@dataclass(frozen=True)
class _Lanes:
    """What the lanes hold in the code being written."""

    var: Var | None = None
    count: str = ""
    """How many are in use, or "" for all."""


class StageWriter:
    def __init__(self, out: Writer, plan: Schedule, lanes: int) -> None:
        self.out, self.plan, self.lanes = out, plan, lanes
        self.bound: set[Var] = set()
        self.kept: dict[Expr, str] = {}
        """The address of each value that lies in scratch, valid inside a vector loop."""
        self.rows_to_keep = {} if plan.columns else kept_rows(plan.passes)
        self.row_scratch = {expr: f"row{at}" for at, expr in enumerate(self.rows_to_keep)}
        self.tile_scratch = {access: f"tile{at}" for at, access in enumerate(plan.tiles)}

    def write(self) -> None:
        roots = [root for one in self.plan.passes for root in one.roots]
        with self.out.block(), self._scratch(), self._tasks():
            if self.plan.tiles:
                with self._loops(self.plan.rows[:-1], roots):
                    self._tiled_rows(roots)
            else:
                with self._loops(self.plan.rows, roots):
                    self._passes()

    # Tasks and loops

    @contextmanager
    def _tasks(self) -> Iterator[None]:
        counts = {var: _ceil_div(var.extent, steps) for var, steps in self.plan.blocks.items()}
        self.out.line(f"const int64_t tasks = {' * '.join(['(int64_t)1', *counts.values()])};")
        self.out.line("const int64_t first = tasks * part / parts, end = tasks * (part + 1) / parts;")
        with self.out.block("for (int64_t task = first; task < end; task++)"):
            for at, (var, steps) in enumerate(self.plan.blocks.items()):
                inner = "".join(f" / {count}" for count in list(counts.values())[at + 1 :])
                number = f"task{inner}" + (f" % {counts[var]}" if at else "")
                if steps == 1:
                    self.out.line(f"const int64_t {var.name} = {number};")
                else:
                    self.out.line(f"const int64_t {var.name}_start = {number} * {steps};")
                    whole = isinstance(var.extent, int) and var.extent % steps == 0
                    stop = f"{var.name}_start + {steps}"
                    self.out.line(
                        f"const int64_t {var.name}_stop = {stop if whole else f'fm_least({stop}, {var.extent})'};"
                    )
            yield

    def _span(self, var: Var) -> tuple[str, str]:
        return (
            (f"{var.name}_start", f"{var.name}_stop")
            if var in self.plan.blocks
            else ("0", render_dim(var.extent))
        )

    def _steps_in(self, var: Var) -> str:
        return f"({var.name} - {var.name}_start)" if var in self.plan.blocks else var.name

    def _most_steps(self, var: Var) -> int:
        steps = self.plan.blocks.get(var, var.extent)
        assert isinstance(steps, int), "a schedule bounds every loop that it gives scratch to"
        return steps

    @contextmanager
    def _loops(self, loops: Sequence[Var], roots: list[Expr]) -> Iterator[None]:
        """Open `loops`, computing each part of `roots` in the outermost that it can stand in."""
        with ExitStack() as stack:
            self._hoist(roots)
            for var in loops:
                if self.plan.blocks.get(var) != 1:
                    start, stop = self._span(var)
                    stack.enter_context(
                        self.out.block(
                            f"for (int64_t {var.name} = {start}; {var.name} < {stop}; {var.name}++)"
                        )
                    )
                self.bound.add(var)
                self._hoist(roots)
            yield
        self.bound -= set(loops)

    def _hoist(self, roots: list[Expr]) -> None:
        by_column = self.plan.columns is not None
        self.out.compute(
            roots,
            partial(self._read, _Lanes()),
            lambda e: e.vars <= self.bound and not (by_column and e.depth),
        )

    def _vector_loop(
        self, var: Var, body: Callable[[_Lanes], None], unroll: int = 1, span: tuple[str, str] | None = None
    ) -> None:
        (start, stop), name = span or self._span(var), var.name
        left = var.extent % self.lanes if isinstance(var.extent, int) else None
        if left is not None and start == "0":
            whole_stop, count = str(var.extent - left), str(left)
        else:
            count = f"{stop} % {self.lanes}"  # every start is a whole number of vectors
            whole_stop = stop if left == 0 else f"{stop} - {count}"
        if whole_stop != "0":
            if unroll > 1:
                self.out.line(f"#pragma GCC unroll {unroll}")
            with self.out.block(
                f"for (int64_t {name} = {start}; {name} < {whole_stop}; {name} += {self.lanes})"
            ):
                body(_Lanes(var))
        if left != 0:
            with self.out.block("" if count == str(left) else f"if ({count})"):
                self.out.line(f"const int64_t {name} = {whole_stop}, left = {left or count};")
                body(_Lanes(var, "left"))

    # Scratch

    @contextmanager
    def _scratch(self) -> Iterator[None]:
        for access, name in self.tile_scratch.items():
            size = self._most_steps(self.plan.rows[-1]) * self._pitch(self.plan.tiles[access])
            self.out.line(f"FM_SCRATCH({name}, {size});")
        on_heap: list[str] = []
        for expr, name in self.row_scratch.items():
            extent = self.rows_to_keep[expr].extent
            if isinstance(extent, int):
                self.out.line(f"FM_SCRATCH({name}, {extent + self.lanes});")
            else:
                self.out.line(f"float *const {name} = fm_allocate({extent});")
                on_heap.append(name)
        if not on_heap:
            yield
            return
        with self.out.block(f"if ({' && '.join(on_heap)})"):
            yield
        self.out.line("else status = 1;")
        self.out.line(" ".join(f"free({name});" for name in on_heap))

    def _pitch(self, var: Var) -> int:
        """An odd number of cache lines, so that a tile's rows do not compete for one cache set."""
        return (-(-self._most_steps(var) // _FLOATS_PER_LINE) | 1) * _FLOATS_PER_LINE

    def _tiled_rows(self, roots: list[Expr]) -> None:
        row = self.plan.rows[-1]
        stores = [store for one in self.plan.passes for store in one.stores]
        if len(roots) == 1 and stores and self._copy_directly(stores[0]):
            return
        written = [store.access for store in stores]
        for access, var in self.plan.tiles.items():
            if access not in written:
                self._transpose(
                    (self.tile_scratch[access], self._pitch(var)), self._corner(access, var, var), var, row
                )
        with self._loops([row], roots):
            self._passes()
        for access, var in self.plan.tiles.items():
            if access in written:
                self._transpose(
                    self._corner(access, var, var), (self.tile_scratch[access], self._pitch(var)), row, var
                )

    def _copy_directly(self, store: Store) -> bool:
        """A bare transpose needs no tile."""
        source, row = store.value.detail, self.plan.rows[-1]
        var = (
            self.plan.tiles.get(source) if store.value.op == "load" and store.access.dtype == "f32" else None
        )
        if var is None or store.access.index.stride(var) != 1:
            return False
        self._transpose(self._corner(store.access, var, row), self._corner(source, var, var), var, row)
        return True

    def _corner(self, access: Access, var: Var, strided: Var) -> tuple[str, object]:
        starts = {v: self._span(v)[0] for v in (var, self.plan.rows[-1])}
        return f"&{access.buffer}[{render_index(access.index, starts)}]", access.index.stride(strided)

    def _transpose(self, to: tuple[str, object], source: tuple[str, object], rows: Var, columns: Var) -> None:
        counts = ("{1} - {0}".format(*self._span(var)).removesuffix(" - 0") for var in (rows, columns))
        self.out.line(f"fm_transpose({', '.join(map(str, (*to, *source, *counts)))});")

    # Loads and stores

    def _read(self, lanes: _Lanes, expr: Expr) -> str | None:
        if expr in self.kept:
            return f"fm_load_f32({self.kept[expr]})"
        if expr.op == "below":
            return _each_lane("bool", lanes, expr.detail, "{} < 0")
        if expr.op != "load":
            return None
        access = expr.detail
        address, stride = self._locate(access, lanes)
        if stride is None:
            return _each_lane(access.dtype, lanes, access.index, access.buffer + "[{}]")
        if stride == 0:
            return f"fm_splat_{access.dtype}({address})"
        if stride != 1:
            return f"fm_gather_{access.dtype}({address}, {stride}, {lanes.count or self.lanes})"
        return (
            f"fm_load_first_{access.dtype}({address}, {lanes.count})"
            if lanes.count
            else f"fm_load_{access.dtype}({address})"
        )

    def _store(self, store: Store, lanes: _Lanes) -> None:
        dtype, value = store.access.dtype, self.out.names[store.value]
        address, stride = self._locate(store.access, lanes)
        if stride != 1:
            self.out.line(f"fm_scatter_{dtype}({address}, {stride}, {lanes.count or self.lanes}, {value});")
        elif lanes.count:
            self.out.line(f"fm_store_first_{dtype}({address}, {lanes.count}, {value});")
        else:
            self.out.line(f"fm_store_{dtype}({address}, {value});")

    def _locate(self, access: Access, lanes: _Lanes) -> tuple[str, object]:
        if var := self.plan.tiles.get(access):
            at = f"{self._steps_in(self.plan.rows[-1])} * {self._pitch(var)} + {self._steps_in(var)}"
            return f"&{self.tile_scratch[access]}[{at}]", 1
        return f"&{access.buffer}[{render_index(access.index)}]", access.index.stride(
            lanes.var
        ) if lanes.var else 0

    # Passes

    def _passes(self) -> None:
        for one in self.plan.passes:
            if self.plan.columns:
                self._pass_across(one, self.plan.columns)
            elif one.loops:
                self._pass_along(one, self.plan.vectors[one.loops])
            else:
                self._turn(one, {}, _Lanes(count="1"))

    def _turn(self, one: Pass, keep: Mapping[Expr, str], lanes: _Lanes) -> None:
        self.out.compute(one.roots + list(keep), partial(self._read, lanes))
        for expr, address in keep.items():
            self.out.line(f"fm_store_f32({address}, {self.out.names[expr]});")
        for store in one.stores:
            self._store(store, lanes)

    def _neutral(self, total: Expr) -> str:
        return self.out.dialect.constant(constant(TOTALS[total.op][1], "float"))

    def _combine(self, total: Expr, a: str, b: str) -> str:
        return self.out.dialect.call(TOTALS[total.op][0], "float", a, b)

    def _pass_along(self, one: Pass, var: Var) -> None:
        filled_by = {expr: first for expr, first in self.rows_to_keep.items() if first.loops == one.loops}
        addresses = {expr: f"&{self.row_scratch[expr]}[{var.name}]" for expr in filled_by}
        keep = {expr: address for expr, address in addresses.items() if filled_by[expr] is one}
        earlier = self.plan.passes[: self.plan.passes.index(one)]
        self.kept = {expr: address for expr, address in addresses.items() if filled_by[expr] in earlier}
        totals = {total: self.out.fresh("total") for total in one.totals}
        for total, name in totals.items():
            self.out.line(f"fm_float {name} = {self._neutral(total)};")
        with self._loops([loop for loop in one.loops if loop != var], one.roots):
            if not totals:
                self._vector_loop(var, partial(self._turn, one, keep), self._unroll(one, var))
            elif isinstance(var.extent, int) and var.extent <= _RUN_LENGTH:
                self._run(one, var, keep, totals, None)
            else:
                with self.out.block(f"for (int64_t run = 0; run < {var.extent}; run += {_RUN_LENGTH})"):
                    self.out.line(f"const int64_t run_stop = fm_least(run + {_RUN_LENGTH}, {var.extent});")
                    self._run(one, var, keep, totals, ("run", "run_stop"))
        for total, name in totals.items():
            self.out.line(f"FM_FOLD_LANES({name}, fm_{TOTALS[total.op][0]});")
        self.out.names.update(totals)

    def _unroll(self, one: Pass, var: Var) -> int:
        """Light turns are unrolled: they would otherwise wait on the loop, or on one accumulator."""
        cost = work_cost(one.roots, (var,), self.kept)
        most = var.extent // (2 * self.lanes) if isinstance(var.extent, int) else 2
        return max(min(4 if cost <= 4 else 2 if cost <= 10 else 1, most), 1)

    def _run(
        self,
        one: Pass,
        var: Var,
        keep: Mapping[Expr, str],
        totals: Mapping[Expr, str],
        span: tuple[str, str] | None,
    ) -> None:
        """Accumulators take turns, so that no addition waits for the one before it."""
        ways = self._unroll(one, var)
        partials = {total: [f"{name}_{way}" for way in range(ways)] for total, name in totals.items()}

        def turn(lanes: _Lanes) -> None:
            self._turn(one, keep, lanes)
            for total, names in partials.items():
                value = self.out.names[total.args[0]]
                if lanes.count:
                    value = f"fm_first({lanes.count}, {value}, {self._neutral(total)})"
                self.out.line(
                    f"FM_TAKE_TURNS_{ways}({', '.join(names)}, {self._combine(total, value, names[0])});"
                )

        for total, names in partials.items():
            self.out.line(f"fm_float {', '.join(f'{name} = {self._neutral(total)}' for name in names)};")
        self._vector_loop(var, turn, ways, span)
        for total, names in partials.items():
            while len(names) > 1:
                names = [*names[2:], f"({self._combine(total, *names[:2])})"]
            self.out.line(f"{totals[total]} = {self._combine(total, totals[total], names[0])};")

    def _pass_across(self, one: Pass, var: Var) -> None:
        """Each lane is a row of its own, so totals, and what follows from them alone, lie in scratch."""

        def fixed(expr: Expr) -> bool:
            return expr.vars.isdisjoint(one.loops) and expr.kind == "float"

        def scratch() -> str:
            name = self.out.fresh("column")
            self.out.line(f"FM_SCRATCH({name}, {self._most_steps(var) + self.lanes});")
            return f"&{name}[{self._steps_in(var)}]"

        self._hoist(one.roots)
        if one.loops:
            found = operands_first(one.roots, lambda e: e.is_total or fixed(e))
            keep = {
                e: scratch()
                for e in found
                if fixed(e) and e.args and e not in self.kept and e not in self.out.names
            }
            totals = {total: scratch() for total in one.totals}

            def prepare(lanes: _Lanes) -> None:
                self._turn(Pass((), (), ()), keep, lanes)
                for total, address in totals.items():
                    self.out.line(f"fm_store_f32({address}, {self._neutral(total)});")

            if keep or totals:
                self._vector_loop(var, prepare)
            self.kept |= keep | totals

        def turn(lanes: _Lanes) -> None:
            self._turn(one, {}, lanes)
            for total in one.totals:
                value = self._combine(
                    total, self.out.names[total.args[0]], f"fm_load_f32({self.kept[total]})"
                )
                self.out.line(f"fm_store_f32({self.kept[total]}, {value});")

        with self._loops(one.loops, one.roots):
            self._vector_loop(var, turn, self._unroll(one, var))


def _each_lane(dtype: str, lanes: _Lanes, index: Index, form: str) -> str:
    at = render_index(index, {lanes.var: f"({lanes.var.name} + lane)"} if lanes.var else None)
    return f"FM_EACH_LANE({dtype}, {lanes.count or 'FM_LANES'}, {form.format(at)})"


def _ceil_div(extent: Dim, steps: int) -> str:
    if isinstance(extent, int):
        return str(-(-extent // steps))
    return f"({extent})" if steps == 1 else f"(({extent} + {steps - 1}) / {steps})"
