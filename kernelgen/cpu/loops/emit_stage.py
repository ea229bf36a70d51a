"""The passes of a scheduled stage, as C. Every value is a vector, if only of equal lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile

from kernelgen.cpu.loops.emit_loops import Lanes, Loops, Share, Span
from kernelgen.cpu.loops.gather_indices import name_lookups, with_named_lookups
from kernelgen.cpu.loops.loads_stores import Accesses, pitch
from kernelgen.cpu.loops.prefetch import prefetches
from kernelgen.cpu.loops.schedule import (
    JAMMED_LINES,
    Schedule,
    accesses_of,
    common_rows,
    gains_from_jamming,
    jammed,
    kept_rows,
    per_row_values,
    piece_length,
    shares_a_vector,
    stored_rows,
    work_cost,
)
from kernelgen.cpu.loops.vector_values import address
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import TOTALS, Expr, Pass, constant, operands_first
from kernelgen.ir.render import Writer
from kernelgen.ir.substitute import substituted_total

_RUN_LENGTH = 16384
"""A long sum is folded after this many elements, so that its rounding error stays small."""
_SHORT_ROW = 16
"""In vectors. Below it, the next row hides the wait for one accumulator."""
_ROWS_TOGETHER = 4
_STACK_ROWS = 8448
"""Elements of kept rows of run-time length that need no allocation: a batch of rows of 512."""
_ALONE = Share()

Addresses = Mapping[Expr, str]


class StageWriter:
    def __init__(self, out: Writer, plan: Schedule, lanes: int, share: Share = _ALONE) -> None:
        self.out, self.plan = out, plan
        self.loops = Loops(out, plan.blocks, lanes, share, plan.weights, plan.spread)
        self.accesses = Accesses(self.loops, replace(plan, tiles={}) if plan.in_pieces else plan)
        self.prefetched = [access for one in plan.passes for access in prefetches(plan, one)]
        self.bound: set[Var] = set()
        self.kept = {} if plan.columns or plan.in_pieces else kept_rows(plan.passes)
        self.stored = stored_rows(self.kept, lanes)
        self.row_scratch: dict[Expr, str] = {}
        """For each kept row, its start."""
        self.from_rows: dict[Expr, str] = {}
        """The kept values that the current pass reads."""
        self.abreast = plan.columns or (plan.rows[-1] if plan.batched else None)
        """The row variable, if any, whose whole block goes through each pass together."""
        self.per_row: dict[Expr, str] = {}
        """Totals, and what follows from them, with one element of scratch for each row abreast."""
        self.common: dict[tuple[Expr, Var | None], str] = {}
        """What all the rows of a task share, by the variable that it runs along."""

    def write(self) -> None:
        rows, roots = self.plan.rows, [root for one in self.plan.passes for root in one.roots]
        tasks = self.loops.tasks(partial(self._prepare, roots))
        with self.out.block(), self._row_scratch(), tasks, self._scalar_loops(rows[:-1], roots):
            if not self.accesses.transpose_directly():
                for expr, var in common_rows(self.plan, self.loops.lanes).items():
                    self._keep_common(expr, var)
                with self.accesses.tiles(), self._scalar_loops(() if self.plan.batched else rows[-1:], roots):
                    for one in self.plan.passes:
                        self._pass(one)

    def _prepare(self, roots: list[Expr], is_common: Callable[[Expr], bool]) -> None:
        self.out.compute(roots, partial(self._read, Lanes()), lambda e: not e.vars and is_common(e))

    def _keep_common(self, expr: Expr, var: Var) -> None:
        name = self.out.fresh("common")
        place = f"&{name}[{self.loops.steps_taken(var)}]"

        def keep(lanes: Lanes) -> None:
            self.out.compute([expr], partial(self._read, lanes))
            self.out.line(f"fm_store_f32({place}, (fm_float){self.out.names[expr]});")

        self.out.line(f"FM_SCRATCH({name}, {pitch(self.loops.most_steps(var))});")
        self.loops.vector(var, keep)
        self.common[expr, var] = f"({self.out.dialect.types[expr.kind]})fm_load_f32({place})"

    @contextmanager
    def _row_scratch(self) -> Iterator[None]:
        count = self.loops.most_steps(self.abreast) if self.abreast else 1
        on_heap = []
        for at, (expr, one) in enumerate(self.kept.items()):
            if expr in self.stored:
                continue
            name = f"row{at}"
            if isinstance(one.extent, int):
                length = str(pitch(one.extent))
                self.out.line(f"FM_SCRATCH({name}, {count} * {length});")
            else:
                length = f"fm_pitch({one.extent})"
                size = f"{count} * {length} * sizeof(float)"
                self.out.line(f"FM_SCRATCH({name}_stack, {_STACK_ROWS});")
                chosen = f"{size} <= sizeof {name}_stack ? {name}_stack : aligned_alloc(64, {size})"
                self.out.line(f"float *const {name} = {chosen};")
                on_heap.append(name)
            row = f" + {self.loops.steps_taken(self.abreast)} * {length}" if self.abreast else ""
            self.row_scratch[expr] = name + row
        if not on_heap:
            yield
            return
        with self.out.block(f"if ({' && '.join(on_heap)})"):
            yield
        self.out.line("else status = 1;")
        for name in on_heap:
            self.out.line(f"if ({name} != {name}_stack) free({name});")

    @contextmanager
    def _scalar_loops(self, loops: Sequence[Var], roots: list[Expr]) -> Iterator[None]:
        """Open `loops`, computing each part of `roots` in the outermost that it can stand in."""
        with ExitStack() as stack:
            self._hoist(roots)
            for var in loops:
                stack.enter_context(self.loops.scalar(var))
                self.bound.add(var)
                self._hoist(roots)
            yield
        self.bound -= set(loops)

    def _hoist(self, roots: list[Expr]) -> None:
        loads = [expr.detail for expr in operands_first(roots) if expr.op == "load"]
        name_lookups(self.out, [*loads, *self.prefetched], self.bound)
        totals_at_hand = self.abreast is None or self.abreast in self.bound
        self.out.compute(
            roots,
            partial(self._read, Lanes()),
            lambda e: e.vars <= self.bound and (totals_at_hand or not e.depth),
        )

    def _read(self, lanes: Lanes, expr: Expr) -> str | None:
        if expr in self.from_rows:
            return f"fm_load_f32({self.from_rows[expr]})"
        if expr in self.per_row:
            return f"fm_{'load' if lanes.var == self.abreast else 'splat'}_f32({self.per_row[expr]})"
        return self.common.get((expr, lanes.var)) or self.accesses.load(expr, lanes)

    def _turn(self, one: Pass, keep: Addresses, lanes: Lanes) -> None:
        for access in [] if lanes.count else prefetches(self.plan, one):
            self.out.line(f"__builtin_prefetch({address(with_named_lookups(self.out, access))});")
        self.out.compute([*one.roots, *keep], partial(self._read, lanes))
        for expr, place in keep.items():
            self.out.line(f"fm_store_f32({place}, {self.out.names[expr]});")
        self.accesses.store(one, lanes)

    def _neutral(self, total: Expr) -> str:
        return self.out.dialect.constant(constant(TOTALS[total.op][1], "float"))

    def _combine(self, total: Expr, a: str, b: str) -> str:
        return self.out.dialect.call(TOTALS[total.op][0], "float", a, b)

    def _unroll(self, one: Pass, var: Var) -> int:
        """Light turns are unrolled: they would otherwise wait on the loop, or on one accumulator."""
        cost = work_cost(one.roots, (var,), self.from_rows.keys() | self.per_row.keys())
        most = var.extent // (2 * self.loops.lanes) if isinstance(var.extent, int) else 4 if one.totals else 1
        return max(min(4 if cost <= 4 else 2 if cost <= 10 else 1, most), 1)

    def _pass(self, one: Pass) -> None:
        self.from_rows = {}
        self._hoist(one.roots)
        if not one.loops:
            if self.abreast:
                self.loops.vector(self.abreast, partial(self._turn, one, {}))
            else:
                self._turn(one, {}, Lanes(count="1"))
        elif not self.abreast:
            self.out.names.update(self._along(one))
        elif self.plan.columns:
            totals = self._prepare_rows(one, self.abreast)
            if gains_from_jamming(one, self.abreast):
                self._jammed(one, totals, self.abreast)
            else:
                with self._pieces(one), self._scalar_loops(one.loops, one.roots):
                    turn = partial(self._across, one, totals)
                    self.loops.vector(self.abreast, turn, self._unroll(one, self.abreast))
            self.per_row |= totals
        elif shares_a_vector(self.plan):
            totals = self._prepare_rows(one, self.abreast)
            self._rows_together(one, totals[one.totals[0]], self.abreast)
            self.per_row |= totals
        else:
            totals = self._prepare_rows(one, self.abreast)
            with self._pieces(one) as in_pieces, self._scalar_loops([self.abreast], one.roots):
                for total, name in self._along(one).items():
                    value = (
                        self._combine(total, name, f"fm_splat_f32({totals[total]})") if in_pieces else name
                    )
                    self.out.line(f"fm_store_first_f32({totals[total]}, 1, {value});")
            self.per_row |= totals

    @contextmanager
    def _pieces(self, one: Pass) -> Iterator[bool]:
        """If the pass has tiles of its own, loop over pieces of the rows, and say so."""
        own = accesses_of(one) if self.plan.in_pieces and len(one.loops) == 1 else []
        tiles = {
            a: v for a, v in self.plan.tiles.items() if a in own and v in (*one.loops, self.plan.columns)
        }
        if not tiles:
            yield False
            return
        assert self.abreast
        [var], whole = one.loops, (self.loops, self.accesses)
        length = piece_length(self.loops.most_steps(self.abreast))
        self.loops = replace(self.loops, blocks={**self.loops.blocks, var: length})
        rows = one.loops if self.plan.columns else self.plan.rows
        self.accesses = Accesses(self.loops, replace(self.plan, rows=rows, passes=(one,), tiles=tiles))
        with self.loops.pieces(var), self.accesses.tiles():
            yield True
        self.loops, self.accesses = whole

    def _prepare_rows(self, one: Pass, var: Var) -> dict[Expr, str]:
        """Compute what the pass needs once for each row, a row to a lane, and make room for its totals."""

        def scratch() -> str:
            name = self.out.fresh("per_row")
            self.out.line(f"FM_SCRATCH({name}, {self.loops.most_steps(var) + self.loops.lanes});")
            return f"&{name}[{self.loops.steps_taken(var)}]"

        def prepare(lanes: Lanes) -> None:
            self._turn(Pass((), (), ()), needed, lanes)
            for total, place in totals.items():
                self.out.line(f"fm_store_f32({place}, {self._neutral(total)});")

        needed = {
            e: scratch() for e in per_row_values(one) if e not in self.per_row and e not in self.out.names
        }
        totals = {total: scratch() for total in one.totals}
        if needed or totals:
            self.loops.vector(var, prepare)
        self.per_row |= needed
        return totals

    def _across(self, one: Pass, totals: Addresses, lanes: Lanes) -> None:
        """One turn of a pass in which each lane is a row of its own."""
        self._turn(one, {}, lanes)
        for total, place in totals.items():
            value = self._combine(total, self.out.names[total.args[0]], f"fm_load_f32({place})")
            self.out.line(f"fm_store_f32({place}, {value});")

    def _jammed(self, one: Pass, totals: Addresses, columns: Var) -> None:
        """Several lines of a matrix at a time: that saves trips to the totals, and reads memory faster."""
        [var], done = one.loops, self.out.fresh("done")
        self.out.line(f"int64_t {done} = 0;")
        for lines in (JAMMED_LINES, 1):
            wide = jammed(one, lines)
            with self.out.block(f"for (; {done} + {lines} <= {var.extent}; {done} += {lines})"):
                self.out.line(f"const int64_t {var.name} = {done};")
                self.bound.add(var)
                self._hoist(wide.roots)
                places = dict(zip(wide.totals, totals.values(), strict=True))
                self.loops.vector(columns, partial(self._across, wide, places))
                self.bound.remove(var)

    def _rows_together(self, one: Pass, place: str, row: Var) -> None:
        """Several rows' dots at a time, which share the loads of their vector."""
        (start, stop), done = self.loops.span(row), self.out.fresh("done")
        self.out.line(f"int64_t {done} = {start};")
        for count in (_ROWS_TOGETHER, 1):
            totals = [substituted_total(one.totals[0], {row: Index.of(row) + at}) for at in range(count)]
            with self.out.block(f"for (; {done} + {count} <= {stop}; {done} += {count})"):
                self.out.line(f"const int64_t {row.name} = {done};")
                names = self._along(replace(one, totals=tuple(dict.fromkeys(totals))))
                for at, total in enumerate(totals):
                    self.out.line(f"fm_store_first_f32({place} + {at}, 1, {names[total]});")

    def _along(self, one: Pass) -> dict[Expr, str]:
        """A pass over one row, whose elements fill the lanes. Gives the names of its totals."""
        var, earlier = (
            self.plan.vectors[one.loops],
            list(takewhile(lambda other: other is not one, self.plan.passes)),
        )
        addresses = {
            e: address(self.stored[e]) if e in self.stored else f"{self.row_scratch[e]} + {var.name}"
            for e in self.kept
            if self.kept[e].loops == one.loops
        }
        keep = {e: place for e, place in addresses.items() if self.kept[e] is one and e not in self.stored}
        self.from_rows = {expr: place for expr, place in addresses.items() if self.kept[expr] in earlier}
        totals = {total: self.out.fresh("total") for total in one.totals}
        for total, name in totals.items():
            self.out.line(f"fm_float {name} = {self._neutral(total)};")
        with self._scalar_loops([loop for loop in one.loops if loop != var], one.roots):
            if not totals:
                self.loops.overlapping(var, partial(self._turn, one, keep), self._unroll(one, var))
            elif var in self.loops.blocks or (isinstance(var.extent, int) and var.extent <= _RUN_LENGTH):
                self._accumulate(one, var, keep, totals, self._unroll(one, var))
            else:
                has_short = not isinstance(var.extent, int) and self._unroll(one, var) > 1
                if has_short:
                    with self.out.block(f"if ({var.extent} < {_SHORT_ROW * self.loops.lanes})"):
                        self._accumulate(one, var, keep, totals, 1)
                runs = f"for (int64_t run = 0; run < {var.extent}; run += {_RUN_LENGTH})"
                with self.out.block("else " * has_short + runs):
                    self.out.line(f"const int64_t run_stop = fm_least(run + {_RUN_LENGTH}, {var.extent});")
                    self._accumulate(one, var, keep, totals, self._unroll(one, var), ("run", "run_stop"))
        for total, name in totals.items():
            self.out.line(f"FM_FOLD_LANES({name}, fm_{TOTALS[total.op][0]});")
        return totals

    def _accumulate(
        self,
        one: Pass,
        var: Var,
        keep: Addresses,
        totals: Mapping[Expr, str],
        ways: int,
        span: Span | None = None,
    ) -> None:
        """Accumulators take turns, so that no addition waits for the one before it."""
        partials = {total: [f"{name}_{way}" for way in range(ways)] for total, name in totals.items()}

        def turn(lanes: Lanes) -> None:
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
        self.loops.vector(var, turn, ways, span)
        for total, names in partials.items():
            while len(names) > 1:
                names = [*names[2:], f"({self._combine(total, *names[:2])})"]
            self.out.line(f"{totals[total]} = {self._combine(total, totals[total], names[0])};")
