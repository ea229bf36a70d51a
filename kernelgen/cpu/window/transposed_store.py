"""Stores that are contiguous along the pixels and not the lanes go through a tile, which is transposed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from kernelgen.cpu.loops.emit_loops import Lanes, Loops
from kernelgen.cpu.loops.schedule import guess
from kernelgen.cpu.loops.vector_values import store_line
from kernelgen.cpu.window.schedule import WindowSchedule
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Access
from kernelgen.ir.render import render_index

_TILE_SIZE = 16384
_MOST_TILES = 2


class TurnedStores:
    """A window's stores, as when a blocked convolution gives planes."""

    def __init__(self, loops: Loops, plan: WindowSchedule) -> None:
        self.loops, self.plan = loops, plan
        runs = {store.access: self._pixels(store.access) for store in plan.stores}
        self.pixels = max(runs.values(), key=len, default=())
        """The innermost rows, which one tile spans."""
        turned = [access for access, run in runs.items() if run and run == self.pixels]
        self.names = {access: f"turned{at}" for at, access in enumerate(turned[:_MOST_TILES])}

    def _pixels(self, access: Access) -> tuple[Var, ...]:
        plan, run, size = self.plan, list[Var](), 1
        for row in reversed(plan.rows[plan.rows.index(plan.vector) + 1 :]):
            is_blocked = row in self.loops.blocks
            may_leave_block = is_blocked and row == plan.along and guess(row.extent, 0) % plan.span
            if access.index.stride(row) != size or may_leave_block:
                break
            size *= self.loops.most_steps(row)
            if size * self.loops.lanes > _TILE_SIZE:
                break
            run.insert(0, row)
            if is_blocked:
                break
        return tuple(run) if access.dtype == "f32" and plan.along in run else ()

    @contextmanager
    def tiles(self, depth: int, lanes: Lanes) -> Iterator[None]:
        """Goes round the loop of each row. Only the outermost of the pixels has any code."""
        names = self.names if depth == len(self.plan.rows) - len(self.pixels) else {}
        out, width = self.loops.out, self.loops.lanes
        for name in names.values():
            out.line(f"FM_SCRATCH({name}, {math.prod(map(self.loops.most_steps, self.pixels)) * width});")
        yield
        for access, name in names.items():
            corner = render_index(access.index, {row: self.loops.span(row)[0] for row in self.pixels})
            count = " * ".join(f"({self.loops.length(row)})" for row in self.pixels)
            to = f"&{access.buffer}[{corner}], {access.index.stride(self.plan.vector)}"
            out.line(f"fm_transpose({to}, {name}, {width}, {count}, {lanes.count or width});")

    def store(self, access: Access, value: str, lanes: Lanes) -> None:
        if access not in self.names:
            self.loops.out.line(store_line(access, value, lanes))
            return
        pixel = " + ".join(
            f"{self.loops.steps_taken(row)} * {access.index.stride(row)}" for row in self.pixels
        )
        self.loops.out.line(f"fm_store_f32(&{self.names[access]}[({pixel}) * FM_LANES], {value});")
