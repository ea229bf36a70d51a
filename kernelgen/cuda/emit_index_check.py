"""Writes the check of a gather's indices. A lookup is safe without it: this only tells the host."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.cuda.emit_element import CudaWriter
from kernelgen.cuda.flatten_loops import Count, Sweep, ceil_div, count_of, groups_of
from kernelgen.cuda.launch_types import FAULT
from kernelgen.cuda.schedule import Sizes
from kernelgen.ir.loop_nest import Check
from kernelgen.ir.render import render_index


@dataclass(frozen=True)
class CheckWork:
    check: Check
    threads: int
    description: str = "a check of the indices"
    pool_floats: int = 0

    @property
    def blocks(self) -> Count:
        return groups_of(self.threads, Sweep(self.check.loops).positions)

    def blocks_at(self, sizes: Sizes) -> int:
        return ceil_div(Sweep(self.check.loops).positions_at(sizes), self.threads)

    def write(self, out: CudaWriter) -> None:
        """Within a scope that has declared `block`."""
        sweep, lookup = Sweep(self.check.loops), self.check.lookup
        out.index("at", f"block * {self.threads} + thread")
        with out.block(f"if (at < {sweep.positions})"):
            out.enter(sweep, "at")
            out.line(f"const int64 wanted = {lookup.buffer}[{render_index(lookup.index)}];")
            extent = count_of(lookup.extent)
            out.line(f"if (wanted < -{extent} || wanted >= {extent}) *{FAULT} = 1;")


def refuse_empty_table(out: CudaWriter, check: Check) -> None:
    """A table with no rows has none that a wrong index could stand for, so the whole launch gives up."""
    if not isinstance(check.lookup.extent, int):
        with out.block(f"if ({count_of(check.lookup.extent)} == 0 && {Sweep(check.loops).positions} > 0)"):
            out.line(f"*{FAULT} = 1;")
            out.line("return;")
