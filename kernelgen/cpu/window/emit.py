"""A stage of windows or bags, as C: a strip of outputs stays in registers while the taps go by."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial

from kernelgen.cpu.loops.emit_loops import Lanes, Loops, Share
from kernelgen.cpu.loops.gather_indices import coming_row
from kernelgen.cpu.loops.schedule import work_cost
from kernelgen.cpu.loops.vector_values import address, leaf_text, store_line
from kernelgen.cpu.window.padded_tile import write_tile
from kernelgen.cpu.window.schedule import WindowSchedule, sweeps
from kernelgen.cpu.window.transposed_store import TurnedStores
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import TOTALS, Expr, Pass, constant
from kernelgen.ir.render import Writer, render_guards
from kernelgen.ir.simplify_guards import Verdict, adds_nothing, guards_under, simplified
from kernelgen.ir.substitute import substituted, substituted_access
from opgraph.ops.tensors import DTYPES

_MOST_EDGE_STRIPS = 4
_HEAVIEST_UNROLLED_EPILOGUE = 12
_LINE_BYTES = 64
_LINES_AHEAD = 48
"""How many cache lines of coming rows are under way."""


class WindowWriter:
    def __init__(self, out: Writer, plan: WindowSchedule, lanes: int, share: Share) -> None:
        self.out, self.plan = out, plan
        self.loops = Loops(out, plan.blocks, lanes, share)
        self.stores = TurnedStores(self.loops, plan)
        self.roots = [*plan.taps.roots, *(store.value for store in plan.stores)]
        self.roots += [plan.staging.operand] if plan.staging else []
        self.sums = {total: out.fresh("sums") for total in plan.taps.totals}
        self.skipping = [guard for guard in guards_under(plan.taps.roots) if self._skips(guard)]
        """Where one of these fails, a tap adds nothing to any output of the strip."""

    def write(self) -> None:
        with self.out.block(), self.loops.tasks(partial(self._hoist, frozenset(), Lanes())):
            self._rows(0, Lanes())

    def _skips(self, guard: Index) -> bool:
        plan = self.plan
        if plan.taps.stores or not guard.vars.isdisjoint({plan.along, plan.vector, plan.unrolled}):
            return False
        return all(adds_nothing(total, simplified(total.args[0], {guard: False}.get)) for total in self.sums)

    def _hoist(
        self, bound: frozenset[Var], lanes: Lanes, ready: Callable[[Expr], bool] = lambda _: True
    ) -> None:
        self.out.compute(
            self.roots,
            partial(leaf_text, lanes=lanes),
            lambda e: e.vars <= bound and not e.depth and ready(e),
        )

    def _rows(self, depth: int, lanes: Lanes) -> None:
        plan = self.plan
        self._hoist(frozenset(plan.rows[:depth]) - {plan.along}, lanes)
        if plan.staging and depth == len(plan.rows) - len(plan.staging.slides):
            write_tile(self.loops, plan.staging, {plan.along: plan.span}, lanes)
        with self.stores.tiles(depth, lanes):
            self._loop(depth, lanes)

    def _loop(self, depth: int, lanes: Lanes) -> None:
        plan = self.plan
        if depth == len(plan.rows):
            self._strip(lanes)
        elif (var := plan.rows[depth]) == plan.along:
            with self.loops.strips(var, plan.span):
                count = str(plan.span) if plan.span < self.loops.lanes else ""
                self._rows(depth + 1, Lanes(var, count) if var == plan.vector else lanes)
        elif var == plan.vector:
            self.loops.overlapping(var, partial(self._rows, depth + 1), 1)
        else:
            with self.loops.scalar(var):
                self._rows(depth + 1, lanes)

    def _strip(self, lanes: Lanes) -> None:
        """Strips that touch the padding have code of their own, so that no other has a guard to test."""
        plan, along = self.plan, self.plan.along
        for total, name in self.sums.items():
            neutral = self.out.dialect.constant(constant(TOTALS[total.op][1], "float"))
            self.out.line(f"fm_float {name}[] = {{{', '.join([neutral] * len(plan.offsets))}}};")
        places = [Index.of(along) + offset for offset in plan.offsets]
        guards = self._guards_along(places)
        edges = self._edges(guards)
        if edges is None:
            ends = [*self._at_ends(guards), Index.of(along) + (plan.span - 1) + -along.extent]
            with self.out.block(f"if ({render_guards(ends)})"):
                self._taps(places, dict.fromkeys(guards, True).get, lanes)
            with self.out.block("else"):
                self._taps(self._clamped(places), lambda _: None, lanes)
        else:
            cases = list(edges.items())
            if len(cases) < len(self._starts()):
                cases.append((-1, dict.fromkeys(guards, True)))
            for at, (start, verdicts) in enumerate(cases):
                test = f"if ({along.name} == {start})" if at < len(cases) - 1 else ""
                with self.out.block(f"{'else ' * bool(at)}{test}".strip()):
                    self._taps(places, verdicts.get, lanes)
        self._epilogue(lanes)

    def _values(self, place: Index, tap: int) -> dict[Var, Index]:
        unrolled = self.plan.unrolled
        return {self.plan.along: place} | ({unrolled: Index(offset=tap)} if unrolled else {})

    def _guards_along(self, places: Sequence[Index]) -> list[Index]:
        """The guards of a strip's loads that its start alone decides."""
        moving = {self.plan.along, self.plan.unrolled}
        guards = [guard for guard in guards_under(self.plan.taps.roots) if guard.vars <= moving]
        found = (g.substitute(self._values(places[at], tap)) for at, tap in self.plan.turns for g in guards)
        return [guard for guard in dict.fromkeys(found) if guard.stride(self.plan.along) is not None]

    def _at_ends(self, guards: Sequence[Index]) -> list[Index]:
        """Guards that all hold exactly where `guards` hold in every lane."""
        along = self.plan.along
        tightest: dict[Hashable, list[Index]] = {}
        for guard in guards:
            for end in (guard.substitute({along: Index.of(along) + lane}) for lane in self._end_lanes()):
                rival = tightest.setdefault(end.terms, [end])
                gap = end.offset - rival[0].offset
                if not isinstance(gap, int):
                    rival.append(end)
                elif gap > 0:
                    rival[0] = end
        return [guard for rivals in tightest.values() for guard in rivals]

    def _end_lanes(self) -> set[int]:
        return {0, min(self.loops.lanes, self.plan.span) - 1 if self.plan.along == self.plan.vector else 0}

    def _starts(self) -> list[int]:
        extent, span = self.plan.along.extent, self.plan.span
        assert isinstance(extent, int)
        return [min(start, extent - span) for start in range(0, extent, span)]

    def _edges(self, guards: Sequence[Index]) -> dict[int, dict[Index, bool]] | None:
        """By its start, each strip in which a guard fails, and what is known there. Else run time tells."""
        along = self.plan.along
        numbers = [along.extent, *(n for guard in guards for n in (guard.offset, guard.stride(along)))]
        if not all(isinstance(number, int) for number in numbers):
            return None

        def outcomes(guard: Index, start: int) -> set[bool]:
            step, offset = guard.stride(along), guard.offset
            assert isinstance(step, int) and isinstance(offset, int)
            return {(start + lane) * step + offset < 0 for lane in self._end_lanes()}

        tightest = self._at_ends(guards)
        starts = [start for start in self._starts() if any(False in outcomes(g, start) for g in tightest)]
        if len(starts) > _MOST_EDGE_STRIPS:
            return None
        found = {start: {guard: outcomes(guard, start) for guard in guards} for start in starts}
        return {start: {g: min(o) for g, o in found[start].items() if len(o) == 1} for start in starts}

    def _clamped(self, places: Sequence[Index]) -> list[Index]:
        """A strip that hangs over a run-time end computes the last output again."""
        along = self.plan.along
        if isinstance(along.extent, int):
            return list(places)
        names = [Var(f"{along.name}_{offset}", along.extent) for offset in self.plan.offsets]
        for var, offset in zip(names, self.plan.offsets, strict=True):
            self.out.line(
                f"const int64_t {var.name} = fm_least({along.name} + {offset}, {along.extent} - 1);"
            )
        return [Index.of(var) for var in names]

    def _taps(self, places: Sequence[Index], verdict: Verdict, lanes: Lanes) -> None:
        for one in sweeps(self.plan.taps):
            self._sweep(one, places, verdict, lanes)

    def _sweep(self, one: Pass, places: Sequence[Index], verdict: Verdict, lanes: Lanes) -> None:
        plan = self.plan
        looped = [loop for loop in plan.taps.loops if loop != plan.unrolled]
        done: dict[Expr, Expr] = {}

        def read(expr: Expr) -> str | None:
            text = leaf_text(expr, lanes)
            is_shared = plan.unrolled and (expr.op, expr.kind) == ("load", "float")
            return f"fm_held({text})" if is_shared else text

        def at_turn(expr: Expr, values: dict[Var, Index]) -> Expr:
            return simplified(substituted(expr, values), lambda g: g in self.skipping or verdict(g), done)

        with ExitStack() as stack:
            for loop in looped:
                stack.enter_context(self.loops.scalar(loop))
            if self.skipping:
                stack.enter_context(self.out.block(f"if ({render_guards(self.skipping)})"))
            if looped:
                self._prefetch(one, places, looped[-1])
            for at, tap in plan.turns:
                values = self._values(places[at], tap)
                for total in one.totals:
                    if not adds_nothing(total, body := at_turn(total.args[0], values)):
                        self._accumulate(total, body, f"{self.sums[total]}[{at}]", read)
                for store in one.stores:
                    self.out.compute([value := at_turn(store.value, values)], read)
                    access = substituted_access(store.access, values)
                    self.out.line(store_line(access, self.out.names[value], lanes))

    def _accumulate(self, total: Expr, body: Expr, sum_: str, read: Callable[[Expr], str | None]) -> None:
        operands, op = (body.args, "fma") if total.op == "dot" else ((body,), TOTALS[total.op][0])
        self.out.compute(operands, read)
        names = [self.out.names[operand] for operand in operands]
        self.out.line(f"{sum_} = {self.out.dialect.call(op, 'float', *names, sum_)};")

    def _prefetch(self, one: Pass, places: Sequence[Index], loop: Var) -> None:
        """Rows that indices pick lie anywhere, so the CPU's own prefetcher cannot see them coming."""
        plan = self.plan
        for access in one.loads:
            chosen = places
            if plan.along == plan.vector:
                vector_bytes = self.loops.lanes * DTYPES[access.dtype].itemsize
                chosen = places[:: max(_LINE_BYTES // vector_bytes, 1)]
            coming = coming_row(access, loop, max(_LINES_AHEAD // len(chosen), 1))
            if coming and access.index.stride(plan.vector) == 1:
                for place in chosen:
                    ahead = substituted_access(coming, self._values(place, 0))
                    self.out.line(f"__builtin_prefetch({address(ahead)});")

    def _epilogue(self, lanes: Lanes) -> None:
        plan, along = self.plan, self.plan.along
        values = [store.value for store in plan.stores]
        width = self.loops.lanes if along == plan.vector else 1
        place = "strip_start + " + (f"at * {width}" if width > 1 else "at")
        if plan.offsets[-1] != (len(plan.offsets) - 1) * width:
            place = f"strip_start + fm_least(at * {width}, {plan.offsets[-1]})"
        elif not isinstance(along.extent, int):
            place = f"fm_least({place}, {along.extent} - 1)"
        self.out.line(f"const int64_t strip_start = {along.name};")
        if work_cost(values, plan.rows) <= _HEAVIEST_UNROLLED_EPILOGUE:
            self.out.line(f"#pragma GCC unroll {len(plan.offsets)}")
        with self.out.block(f"for (int at = 0; at < {len(plan.offsets)}; at++)"):
            self.out.line(f"const int64_t {along.name} = {place};")
            self.out.names.update({total: f"{name}[at]" for total, name in self.sums.items()})
            self.out.compute(values, partial(leaf_text, lanes=lanes))
            for store in plan.stores:
                self.stores.store(store.access, self.out.names[store.value], lanes)
