"""Writes a stage that transposes through tiles in shared memory, so that reads and writes coalesce."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kernelgen.cuda.accumulators import TeamPass
from kernelgen.cuda.emit_element import CUDA, CudaWriter
from kernelgen.cuda.flatten_loops import Count, Sweep, ceil_div, count_of, groups_of, times
from kernelgen.cuda.schedule import Sizes, Tiles
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr
from opgraph.ops.dims import size_of


@dataclass(frozen=True)
class TileWork:
    tiles: Tiles
    threads: int
    pool_floats: int = 0

    @property
    def _steps(self) -> dict[Var, int]:
        """How far each loop moves from one block to the next."""
        return dict.fromkeys(self.tiles.outer, 1) | dict(self.tiles.sides)

    @property
    def _counts(self) -> list[Count]:
        return [groups_of(step, count_of(var.extent)) for var, step in self._steps.items()]

    @property
    def blocks(self) -> Count:
        return times(*self._counts)

    def blocks_at(self, sizes: Sizes) -> int:
        return max(1, math.prod(ceil_div(size_of(var.extent, sizes), n) for var, n in self._steps.items()))

    @property
    def description(self) -> str:
        return f"tiles of {' x '.join(map(str, self.tiles.sides.values()))}"

    def write(self, out: CudaWriter) -> None:
        """Within a scope that has declared `block`."""
        tiles = self.tiles
        names = [f"{var.name}_first" if var in tiles.sides else var.name for var in self._steps]
        out.unflatten("block", names, self._counts, list(self._steps.values()))
        height, width = tiles.padded_shape
        arrays = {expr: out.fresh("tile") for expr in tiles.passes[0].saves}
        for expr, name in arrays.items():
            out.line(f"__shared__ {CUDA.types[expr.kind]} {name}[{height}][{width}];")
        self._write_half(out, tiles.passes[0], tiles.sweeps[0], arrays)
        out.line("__syncthreads();")
        self._write_half(out, tiles.passes[1], tiles.sweeps[1], arrays)
        if not isinstance(self.blocks, int):
            out.line("__syncthreads();")

    def _write_half(self, out: CudaWriter, work: TeamPass, sweep: Sweep, arrays: dict[Expr, str]) -> None:
        sides, (slow, fast) = self.tiles.sides, sweep.loops
        counts = [sides[slow], sides[fast] // sweep.width]
        positions = math.prod(counts)
        steps = ceil_div(positions, self.threads)
        within = "".join(f"[{v.name}_in{' + e' * (v == sweep.var)}]" for v in self.tiles.sweeps[0].loops)
        with out.unrolled("step", steps) if steps > 1 else out.block():
            out.index("at", f"step * {self.threads} + " * (steps > 1) + "thread")
            out.unflatten("at", [f"{var.name}_in" for var in sweep.loops], counts, [1, sweep.width])
            masks = [f"at < {positions}"] * (positions < self.threads)
            for var in sweep.loops:
                out.index(var.name, f"{var.name}_first + {var.name}_in")
                if not isinstance(var.extent, int) or var.extent % sides[var]:
                    masks.append(f"{var.name} < {count_of(var.extent)}")
            with out.only_if(masks):
                out.elements(work, sweep, {expr: name + within for expr, name in arrays.items()})
