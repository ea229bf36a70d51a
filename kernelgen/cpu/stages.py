"""The ordinary stages of a nest, as C. Stages that differ only in their buffers share one body."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from kernelgen.cpu.loops.emit_loops import Share
from kernelgen.cpu.loops.emit_stage import StageWriter
from kernelgen.cpu.loops.gather_indices import write_check
from kernelgen.cpu.loops.schedule import schedule
from kernelgen.cpu.loops.upsample import without_short_rows
from kernelgen.cpu.window.emit import WindowWriter
from kernelgen.cpu.window.schedule import window_schedule
from kernelgen.ir.indices import Atom, Derived, Index, Lookup
from kernelgen.ir.loop_nest import Access, Check, Expr, Stage, operands_first
from kernelgen.ir.render import Writer
from opgraph.fusion.group import Group


def write_checks(out: Writer, checks: Iterable[Check]) -> None:
    """These come before any stage."""
    for check in checks:
        write_check(out, check)


def write_stages(out: Writer, group: Group, stages: Iterable[Stage], lanes: int) -> None:
    alike: dict[Hashable, list[tuple[Stage, list[str]]]] = {}
    for stage in stages:
        outline = _Outline()
        alike.setdefault(outline.of_stage(stage), []).append((stage, list(outline.buffers)))
    for turn, copies in enumerate(alike.values()):
        stage = without_short_rows(copies[0][0], lanes)
        share = _share(group, [buffers for _, buffers in copies], turn)
        plan = schedule(stage, lanes)
        if window := window_schedule(stage, plan, lanes):
            WindowWriter(out, window, lanes, share).write()
        else:
            StageWriter(out, plan, lanes, share).write()


def _share(group: Group, copies: Sequence[Sequence[str]], turn: int) -> Share:
    slots = {name: at for at, name in enumerate(group.inputs + group.outputs)}
    differing = (names for names in zip(*copies, strict=True) if len(set(names)) > 1)
    return Share(turn, {names[0]: tuple(slots[name] for name in names) for names in differing})


class _Outline:
    """A stage with its buffers numbered as they are met."""

    def __init__(self) -> None:
        self.buffers: dict[str, int] = {}

    def of_stage(self, stage: Stage) -> Hashable:
        numbers: dict[Expr, int] = {}
        work = []
        roots = [root for one in stage.passes for root in (*one.totals, *one.roots)]
        for expr in operands_first(roots, lambda _: False):
            numbers[expr] = len(numbers)
            work.append((expr.op, expr.kind, *map(numbers.get, expr.args), self._detail(expr.detail)))
        passes = tuple(
            (
                one.loops,
                tuple(map(numbers.get, one.totals)),
                tuple((self._detail(store.access), numbers[store.value]) for store in one.stores),
            )
            for one in stage.passes
        )
        return stage.rows, tuple(work), passes

    def _detail(self, detail: Access | Index | Atom | Hashable) -> Hashable:
        if isinstance(detail, Access | Lookup):
            number = self.buffers.setdefault(detail.buffer, len(self.buffers))
            limits = map(self._detail, detail.guards) if isinstance(detail, Access) else [detail.extent]
            return number, detail.dtype, self._detail(detail.index), *limits
        if isinstance(detail, Derived):
            return detail.op, self._detail(detail.index), detail.bound
        if isinstance(detail, Index):
            return detail.offset, *((self._detail(atom), stride) for atom, stride in detail.terms)
        return detail
