"""Turns independent pieces of work into launches, in which each piece has its own range of blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, zip_longest
from typing import Protocol

from kernelgen.cuda.accumulators import ACCUMULATOR_FLOATS, in_launches
from kernelgen.cuda.emit_element import ELEMENT_TYPES, CudaWriter
from kernelgen.cuda.emit_index_check import CheckWork, refuse_empty_table
from kernelgen.cuda.emit_matmul_tile import POOL_FLOATS
from kernelgen.cuda.emit_rows import TeamWork
from kernelgen.cuda.emit_transpose import TileWork
from kernelgen.cuda.flatten_loops import Count
from kernelgen.cuda.launch_types import FAULT, Launch
from kernelgen.cuda.schedule import TILE_ROOM_BYTES, LaunchShape, Sizes, Teams, Tiles, schedule
from kernelgen.ir.loop_nest import Check, Stage, Unsupported
from opgraph.fusion.group import Group, digest
from opgraph.ops.dims import Dim, product

MOST_PARAMETERS = 512
"""A kernel's parameters hold 4 KB, and each of ours takes 8 bytes."""

_NARROW_ELEMENTS = 1 << 30
"""Up to this, a 32-bit index has room for the threads past the end too."""


class Work(Protocol):
    @property
    def threads(self) -> int: ...

    @property
    def blocks(self) -> Count: ...

    @property
    def pool_floats(self) -> int:
        """What it takes of the shared memory that all the works of a launch have in common."""

    @property
    def description(self) -> str: ...

    def blocks_at(self, sizes: Sizes) -> int: ...

    def write(self, out: CudaWriter) -> None:
        """Within a scope that has declared `block`."""


@dataclass
class Launcher:
    """Makes the launches of one variant, and notes the scratch and the schedules that they take."""

    group: Group
    shape: LaunchShape
    sizes: Sizes
    warp_width: int
    checks: Sequence[Check] = ()
    scratch_bytes: dict[str, Dim] = field(default_factory=dict)
    _scratch_types: dict[str, str] = field(default_factory=dict)
    _schedules: dict[int, dict[str, None]] = field(default_factory=dict)
    """By the threads in a block."""

    def __post_init__(self) -> None:
        self._unchecked = list(self.checks)
        if self.checks:
            self.reserve({FAULT: 4}, "int")

    @property
    def description(self) -> str:
        return "; ".join(
            f"blocks of {threads} threads; {'; '.join(own)}" for threads, own in self._schedules.items()
        )

    def reserve(self, scratch_bytes: Mapping[str, Dim], source_type: str) -> None:
        self.scratch_bytes.update(scratch_bytes)
        self._scratch_types.update(dict.fromkeys(scratch_bytes, source_type))

    def launches(self, stages: Sequence[Stage], products: Sequence[Work] = ()) -> list[Launch]:
        """One launch for them all, unless blocks share a row, or a row needs larger blocks than products."""
        pool_bytes = 4 * max((work.pool_floats for work in products), default=0)
        shape = replace(self.shape, threads=max(x.threads for x in products)) if products else self.shape
        has_windows = any(node.kind in ("window", "conv") for node in self.group.nodes)
        room_bytes = min(TILE_ROOM_BYTES, 4 * POOL_FLOATS - pool_bytes)
        schedules = schedule(stages, shape, self.sizes, room_bytes, has_windows)
        threads = max([one.threads for one in (*schedules, *products)], default=shape.threads)
        turns = [self._turns(one, threads) for one in schedules]
        turns += [[work] for work in products] + [[CheckWork(check, threads)] for check in self._unchecked]
        self._unchecked = []
        for first, *_ in turns:
            self._schedules.setdefault(first.threads, {})[first.description] = None
        together: dict[tuple[int, int], list[Work]] = {}
        for at, turn in enumerate(zip_longest(*turns)):
            for work in filter(None, turn):
                together.setdefault((at, work.threads), []).append(work)
        return [self._launch(works) for works in together.values()]

    def _turns(self, one: Teams | Tiles, threads: int) -> Sequence[Work]:
        if isinstance(one, Tiles):
            return [TileWork(one, threads)]
        totals = [total for each in one.passes for total in each.accumulations]
        if one.chunks == 1 or len(self._parameters()) + len(totals) > MOST_PARAMETERS:
            return [TeamWork(replace(one, chunks=1), one.passes, {}, threads, self.warp_width)]
        partials = {total: f"partials{at}" for at, total in enumerate(totals, len(self.scratch_bytes))}
        count = product(row.extent for row in one.rows.loops) * one.chunks
        for total, name in partials.items():
            self.reserve({name: count * 4 * ACCUMULATOR_FLOATS}, total.accumulator)
        return [TeamWork(one, own, partials, threads, self.warp_width) for own in in_launches(one.passes)]

    def _parameters(self) -> dict[str, str]:
        """Each with what its declaration starts with."""
        group = self.group
        types = {x: f"const {ELEMENT_TYPES[group.types[x].dtype]}" for x in group.inputs}
        types |= {x: ELEMENT_TYPES[group.types[x].dtype] for x in group.outputs} | self._scratch_types
        pointers = {name: f"{pointee} *__restrict__" for name, pointee in types.items()}
        return pointers | dict.fromkeys(group.symbols, "int64")

    def _launch(self, works: Sequence[Work]) -> Launch:
        parameters, threads = self._parameters(), works[0].threads
        if len(parameters) > MOST_PARAMETERS:
            raise Unsupported(f"it takes {len(parameters)} parameters, and a kernel takes {MOST_PARAMETERS}")
        blocks = [x.blocks if isinstance(x.blocks, int) else x.blocks_at(self.sizes) for x in works]
        declared = ",\n".join(f"    {start} {name}" for name, start in parameters.items())
        body = "\n".join([f"{declared})", *self._body(works, blocks)])
        name = f"fused_{digest([self.group.key, blocks, threads, body])[:12]}"
        # Without the 1, the compiler spills a few registers to reach the next step of occupancy.
        head = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}('
        source = f"\n// Launch with a grid of {sum(blocks)}.\n{head}\n{body}"
        return Launch(name, sum(blocks), threads, tuple(parameters), source)

    def _body(self, works: Sequence[Work], blocks: Sequence[int]) -> list[str]:
        is_narrow = all(x.is_static and x.elements <= _NARROW_ELEMENTS for x in self.group.types.values())
        out = CudaWriter("int" if is_narrow else "int64")
        with out.block():
            if not all(work.pool_floats for work in works):
                out.line("const int thread = threadIdx.x;")
            if any(isinstance(work, TeamWork) and work.spans_warps for work in works):
                out.line(f"__shared__ float exchange[{works[0].threads} * {ACCUMULATOR_FLOATS}];")
            if pool_floats := max(work.pool_floats for work in works):
                out.line(f"__shared__ Floats<4> aligned_pool[{pool_floats} / 4];")
                out.line("float *const pool = (float *)aligned_pool;")
            for check in self.checks:
                refuse_empty_table(out, check)
            for work, own, end in zip(works, blocks, accumulate(blocks), strict=True):
                out.line(f"// {work.description}")
                first = "blockIdx.x" + f" - {end - own}" * (end > own)
                with ExitStack() as scopes:
                    if works[1:]:
                        scopes.enter_context(out.block(f"{'else ' * (end > own)}if (blockIdx.x < {end})"))
                    if isinstance(work.blocks, int):
                        out.index("block", first)
                    else:
                        head = f"for (int64 block = {first}; block < {work.blocks}; block += {own})"
                        scopes.enter_context(out.block(head))
                    work.write(out)
        return out.lines
