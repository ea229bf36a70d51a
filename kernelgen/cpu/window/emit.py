"""A stage of windows or bags, as C: the loops around its strips."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kernelgen.cpu.loops.emit_loops import Lanes, Loops, Share
from kernelgen.cpu.loops.vector_values import leaf_text
from kernelgen.cpu.window.emit_strip import StripWriter
from kernelgen.cpu.window.padded_tile import write_tile
from kernelgen.cpu.window.schedule import WindowSchedule, shorter_strips
from kernelgen.cpu.window.transposed_store import TurnedStores
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr
from kernelgen.ir.render import Writer, render_guards


class WindowWriter:
    def __init__(self, out: Writer, plan: WindowSchedule, lanes: int, share: Share) -> None:
        self.out, self.plan = out, plan
        self.loops = Loops(out, plan.blocks, lanes, share, plan.weights)
        self.stores = TurnedStores(self.loops, plan)
        self.roots = [*plan.taps.roots, *(store.value for store in plan.stores)]
        self.roots += [plan.staging.operand] if plan.staging else []

    def write(self) -> None:
        with self.out.block(), self.loops.tasks(partial(self._hoist, frozenset(), Lanes())):
            self._rows(0, StripWriter(self.stores, self.plan), Lanes())

    def _hoist(
        self, bound: frozenset[Var], lanes: Lanes, ready: Callable[[Expr], bool] = lambda _: True
    ) -> None:
        self.out.compute(
            self.roots,
            partial(leaf_text, lanes=lanes),
            lambda e: e.vars <= bound and not e.depth and ready(e),
        )

    def _rows(self, depth: int, strip: StripWriter, lanes: Lanes) -> None:
        plan = self.plan
        self._hoist(frozenset(plan.rows[:depth]) - {plan.along}, lanes)
        if plan.staging and depth == len(plan.rows) - len(plan.staging.slides):
            write_tile(self.loops, plan.staging, {plan.along: plan.span}, lanes)
        with self.stores.tiles(depth, lanes):
            self._loop(depth, strip, lanes)

    def _loop(self, depth: int, strip: StripWriter, lanes: Lanes) -> None:
        plan = self.plan
        if depth == len(plan.rows):
            strip.write(lanes)
        elif (var := plan.rows[depth]) == plan.along and isinstance(var.extent, int):
            with self.loops.strips(var, plan.span):
                count = str(plan.span) if plan.span < self.loops.lanes else ""
                self._rows(depth + 1, strip, Lanes(var, count) if var == plan.vector else lanes)
        elif var == plan.along and plan.span > 1:
            self._strips_that_fit(depth, lanes)
        elif var == plan.vector:
            self.loops.overlapping(var, partial(self._rows, depth + 1, strip), 1)
        else:
            with self.loops.scalar(var):
                self._rows(depth + 1, strip, lanes)

    def _strips_that_fit(self, depth: int, lanes: Lanes) -> None:
        """Along a row of run-time length: the longest strip that is mostly new work. It may back up."""
        out, var, width = self.out, self.plan.along, self.loops.lanes
        (start, stop), done = self.loops.span(var), f"{var.name}_done"
        is_vector = var == self.plan.vector
        *whole, last = shorter_strips(self.plan, width)
        with out.block(f"for (int64_t {done} = {start}; {done} < {stop};)"):
            for at, plan in enumerate(whole):
                strip = StripWriter(self.stores, plan, is_hot=not at)
                strip.held, tests = strip.edges.sure(may_test=True)
                needs = [f"{self.loops.length(var)} >= {plan.span}", render_guards(tests)]
                needs += [f"{stop} - {done} > {plan.span // 2}"] * (len(plan.offsets) > 1)
                with out.block(f"{'else ' * bool(at)}if (FM_LIKELY({' && '.join(filter(None, needs))}))"):
                    out.line(f"const int64_t {var.name} = fm_least({done}, {stop} - {plan.span});")
                    out.line(f"{done} += {plan.span};")
                    self._rows(depth + 1, strip, Lanes(var) if is_vector else lanes)
            with out.block("else"):
                strip = StripWriter(self.stores, last, is_hot=False)
                strip.held, _ = strip.edges.sure(may_test=False)
                out.line(f"const int64_t {var.name} = {done};")
                if is_vector:
                    out.line(f"const int64_t left = fm_least({stop} - {done}, {width});")
                out.line(f"{done} += {width if is_vector else 1};")
                self._rows(depth + 1, strip, Lanes(var, "left") if is_vector else lanes)
