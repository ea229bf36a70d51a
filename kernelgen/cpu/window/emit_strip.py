"""A strip of outputs, as C. It stays in registers while the taps go by."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

from kernelgen.cpu.loops.emit_loops import Lanes
from kernelgen.cpu.loops.gather_indices import coming_row
from kernelgen.cpu.loops.schedule import work_cost
from kernelgen.cpu.loops.vector_values import address, leaf_text, store_line
from kernelgen.cpu.window.edges import Edges
from kernelgen.cpu.window.schedule import WindowSchedule, sweeps
from kernelgen.cpu.window.transposed_store import TurnedStores
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import TOTALS, Expr, Pass, constant
from kernelgen.ir.render import render_guards
from kernelgen.ir.simplify_guards import Verdict, adds_nothing, guards_under, simplified
from kernelgen.ir.substitute import substituted, substituted_access
from opgraph.ops.tensors import DTYPES

_HEAVIEST_UNROLLED_EPILOGUE = 12
_LINE_BYTES = 64
_LINES_AHEAD = 48
"""How many cache lines of coming rows are under way."""


class StripWriter:
    def __init__(self, stores: TurnedStores, plan: WindowSchedule, is_hot: bool = True) -> None:
        """Only a strip that `is_hot` has code of its own for where it touches no padding."""
        self.stores, self.plan, self.is_hot = stores, plan, is_hot
        self.loops, self.out = stores.loops, stores.loops.out
        self.edges = Edges(plan, self.loops.lanes)
        self.held: list[Index] = []
        """Guards that are known to hold wherever the strip lies."""
        self.sums = {total: self.out.fresh("sums") for total in plan.taps.totals}
        self.skipping = [guard for guard in guards_under(plan.taps.roots) if self._skips(guard)]
        """Where one of these fails, a tap adds nothing to any output of the strip."""

    def _skips(self, guard: Index) -> bool:
        plan = self.plan
        if plan.taps.stores or not guard.vars.isdisjoint({plan.along, plan.vector, plan.unrolled}):
            return False
        return all(adds_nothing(total, simplified(total.args[0], {guard: False}.get)) for total in self.sums)

    def write(self, lanes: Lanes) -> None:
        """Strips that touch the padding have code of their own, so that no other has a guard to test."""
        out, edges, along = self.out, self.edges, self.plan.along.name
        if (cases := edges.cases()) is not None:
            self._clear_sums()
            for at, (start, verdicts) in enumerate(cases.items()):
                test = f"if ({along} == {start})" if at < len(cases) - 1 else ""
                with out.block(f"{'else ' * bool(at)}{test}".strip()):
                    self._taps(verdicts, lanes)
            self._epilogue(lanes)
        elif self.is_hot and len(self.held) < len(edges.guards):
            # Sums that two branches hand to one epilogue do not stay in their registers.
            out.line(f"const int64_t {along}_either = {along};")
            with out.block(f"if (FM_LIKELY({render_guards(edges.inside())}))"):
                out.line(f"const int64_t {along} = fm_anew({along}_either);")
                self._whole(edges.guards, lanes)
            with out.block("else"):
                self._whole(self.held, lanes)
        else:
            self._whole(self.held, lanes)

    def _whole(self, held: Iterable[Index], lanes: Lanes) -> None:
        self._clear_sums()
        with self.out.block():
            self._taps(dict.fromkeys(held, True), lanes)
        self._epilogue(lanes)

    def _clear_sums(self) -> None:
        for total, name in self.sums.items():
            neutral = self.out.dialect.constant(constant(TOTALS[total.op][1], "float"))
            self.out.line(f"fm_float {name}[] = {{{', '.join([neutral] * len(self.plan.offsets))}}};")

    def _taps(self, verdicts: Mapping[Index, bool], lanes: Lanes) -> None:
        for one in sweeps(self.plan.taps):
            self._sweep(one, verdicts.get, lanes)

    def _sweep(self, one: Pass, verdict: Verdict, lanes: Lanes) -> None:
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
                stack.enter_context(self.out.block(f"if (FM_LIKELY({render_guards(self.skipping)}))"))
            if looped:
                self._prefetch(one, looped[-1])
            for at, tap in plan.turns:
                values = plan.at_turn(at, tap)
                for total in one.totals:
                    if not adds_nothing(total, body := at_turn(total.args[0], values)):
                        self._accumulate(total, body, f"{self.sums[total]}[{at}]", read)
                for store in one.stores:
                    self.out.compute([value := at_turn(store.value, values)], read)
                    access = substituted_access(store.access, values)
                    self.out.line(store_line(access, self.out.names[value], lanes))

    def _accumulate(self, total: Expr, body: Expr, sum_: str, read: Callable[[Expr], str | None]) -> None:
        operands = body.args if total.op == "dot" else (body,)
        self.out.compute(operands, read)
        names = [self.out.names[operand] for operand in operands]
        if total.op == "dot":
            self.out.line(f"FM_ADD_PRODUCT({sum_}, {', '.join(names)});")
        else:
            self.out.line(f"{sum_} = {self.out.dialect.call(TOTALS[total.op][0], 'float', *names, sum_)};")

    def _prefetch(self, one: Pass, loop: Var) -> None:
        """Rows that indices pick lie anywhere, so the CPU's own prefetcher cannot see them coming."""
        plan = self.plan
        for access in one.loads:
            chosen = range(len(plan.offsets))
            if plan.along == plan.vector:
                vector_bytes = self.loops.lanes * DTYPES[access.dtype].itemsize
                chosen = chosen[:: max(_LINE_BYTES // vector_bytes, 1)]
            coming = coming_row(access, loop, max(_LINES_AHEAD // len(chosen), 1))
            if coming and access.index.stride(plan.vector) == 1:
                for at in chosen:
                    ahead = substituted_access(coming, plan.at_turn(at, 0))
                    self.out.line(f"__builtin_prefetch({address(ahead)});")

    def _epilogue(self, lanes: Lanes) -> None:
        plan, along = self.plan, self.plan.along
        values = [store.value for store in plan.stores]
        width = self.loops.lanes if along == plan.vector else 1
        place = "strip_start + " + (f"at * {width}" if width > 1 else "at")
        if plan.offsets[-1] != (len(plan.offsets) - 1) * width:
            place = f"strip_start + fm_least(at * {width}, {plan.offsets[-1]})"
        self.out.line(f"const int64_t strip_start = {along.name};")
        if work_cost(values, plan.rows) <= _HEAVIEST_UNROLLED_EPILOGUE:
            self.out.line(f"#pragma GCC unroll {len(plan.offsets)}")
        with self.out.block(f"for (int at = 0; at < {len(plan.offsets)}; at++)"):
            self.out.line(f"const int64_t {along.name} = {place};")
            self.out.names.update({total: f"{name}[at]" for total, name in self.sums.items()})
            self.out.compute(values, partial(leaf_text, lanes=lanes))
            for store in plan.stores:
                self.stores.store(store.access, self.out.names[store.value], lanes)
