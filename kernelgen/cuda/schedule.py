"""Chooses how a GPU's threads share out each stage of a nest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen.cuda.accumulators import TeamPass, in_fewer_passes, keeping_values, most_kept, team_pass
from kernelgen.cuda.flatten_loops import (
    Sweep,
    ceil_div,
    contiguous,
    contiguous_last,
    power_of_two,
    widest_sweep,
)
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Pass, Stage, operands_first
from opgraph.ops.dims import Dim, size_of

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class LaunchShape:
    threads: int
    """In a block, unless a row needs more."""
    unroll: int
    """Vectors for each thread of a large pointwise stage."""
    row_elements: int
    """What each thread should take of a row."""
    window_results: int
    """The most neighbouring results of a window for one thread."""
    product_side: int
    """The longest side of a block's tile of a matrix product."""
    queries: int
    """The most for a block of attention."""
    splits_keys: bool
    """Whether attention with few queries shares its keys out among blocks."""


LAUNCH_SHAPES = (
    LaunchShape(256, 1, 32, window_results=4, product_side=64, queries=64, splits_keys=False),
    LaunchShape(128, 2, 16, window_results=2, product_side=32, queries=32, splits_keys=True),
    LaunchShape(512, 4, 4, window_results=1, product_side=128, queries=16, splits_keys=False),
)
"""The first is the default, and the profiler times them all."""

_LARGEST_TEAM = 512
"""Each thread may then still have 128 registers."""
_UNROLLED_ELEMENTS = 32
_KEPT_REGISTERS = 64
_LINE_ELEMENTS = 32
"""So many neighbouring floats fill a cache line."""
_BUSY_THREADS = 1 << 16
_BUSY_BLOCKS = 512
"""With fewer threads or blocks than these, much of a large GPU stands idle."""
_FEWEST_CHUNKS = 4
"""Fewer would not earn the second launch back."""
_PARTIALS_PER_THREAD = 8
_TILE_ELEMENTS = 1024
_SMALLEST_TILE_ELEMENTS = 256
TILE_ROOM_BYTES = 40 << 10
"""For all of a kernel's tiles. The rest of a block's 48 KB is for reductions."""
_SHORTEST_TILED = 8
_UNROLLED_TAPS = 64


@dataclass(frozen=True)
class Teams:
    """A team of threads runs the passes of each row, or of each vector of rows. It suits any stage."""

    rows: Sweep
    passes: tuple[TeamPass, ...]
    sweeps: Mapping[tuple[Var, ...], Sweep]
    """By a pass's loops."""
    team: int
    threads: int
    """The fewest that a block may have."""
    across: bool
    """Neighbouring threads take neighbouring rows, as for columns, and not neighbouring parts of one row."""
    unrolled: bool = False
    """Each pass is a few steps, so that a row's values stay in registers."""
    rows_each: int = 1
    """Rows, or vectors of rows, for each team."""
    chunks: int = 1
    """How many blocks share each row, and leave partial totals for the next launch."""


@dataclass(frozen=True)
class Tiles:
    """A transpose: a block reads a tile along one loop, and writes it along another."""

    outer: tuple[Var, ...]
    sweeps: tuple[Sweep, Sweep]
    """Each is the tile's two loops: for reading, and swapped for writing."""
    passes: tuple[TeamPass, TeamPass]
    sides: Mapping[Var, int]
    threads: int

    @property
    def padded_shape(self) -> tuple[int, int]:
        """The spare column puts the elements of a column in different banks."""
        written, read = self.sweeps[0].loops
        return self.sides[written], self.sides[read] + 1

    @property
    def shared_bytes(self) -> int:
        return math.prod(self.padded_shape) * sum(8 if x.kind == "long" else 4 for x in self.passes[0].saves)


def schedule(
    stages: Sequence[Stage], shape: LaunchShape, sizes: Sizes, room_bytes: int, has_windows: bool
) -> list[Teams | Tiles]:
    """`sizes` steer the choice, and the result is right for any."""
    chosen: list[Teams | Tiles] = []
    for stage in _stages(stages):
        if has_windows and (windows := _windows(stage, shape)):
            chosen.append(windows)
        elif any(one.loops for one in stage.passes):
            chosen.append(_by_rows(stage, shape, sizes))
        elif tiles := next((t for t in _tilings(stage, shape, sizes) if t.shared_bytes <= room_bytes), None):
            chosen.append(tiles)
            room_bytes -= tiles.shared_bytes
        else:
            chosen.append(_pointwise(stage, shape, sizes))
    return chosen


def _stages(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Short passes share their rows for the cache's sake. If they read across the rows, tiles do better."""
    for stage in stages:
        reads_across = any(
            one.loops and contiguous(row, [load]) and load.index.stride(one.loops[-1]) != 0
            for one in stage.passes
            for load in one.loads
            for row in stage.rows
        )
        if reads_across and not stage.reduces:
            yield from (Stage(stage.rows + one.loops, (replace(one, loops=()),)) for one in stage.passes)
        else:
            yield stage


def _accesses(passes: Sequence[Pass]) -> tuple[list[Access], list[Access]]:
    return [x for one in passes for x in one.loads], [store.access for one in passes for store in one.stores]


def _pointwise(stage: Stage, shape: LaunchShape, sizes: Sizes) -> Teams:
    loads, stores = _accesses(stage.passes)
    rows = widest_sweep(contiguous_last(stage.rows, stores), loads, stores)
    waves = rows.positions_at(sizes) // _BUSY_THREADS
    # A small stage takes as long as its launch whatever its shape, so it gets only one.
    threads = shape.threads if waves else LAUNCH_SHAPES[0].threads
    rows_each = max(1, min(waves, shape.unroll * (2 if rows.width == 1 else 1)))
    passes = tuple(map(team_pass, stage.passes))
    return Teams(rows, passes, {(): Sweep(())}, 1, threads, across=True, rows_each=rows_each)


def _windows(stage: Stage, shape: LaunchShape) -> Teams | None:
    """A thread takes all the taps of a few neighbouring results, unrolled, so that they share loads."""
    taps = max(one.extent if isinstance(one.extent, int) else _UNROLLED_TAPS + 1 for one in stage.passes)
    if not stage.reduces or taps > _UNROLLED_TAPS:
        return None
    tapped = _accesses([one for one in stage.passes if one.totals])[0]
    image = max((load.index for load in tapped), key=lambda index: len(index.vars), default=Index())
    # Taps outnumber stores, so neighbouring threads follow the image, even if the result is transposed.
    last = min(reversed(stage.rows), key=lambda row: _distance(image.stride(row)), default=None)
    loops = tuple(sorted(stage.rows, key=lambda row: row == last))
    rows = widest_sweep(loops, [], _accesses(stage.passes)[1], may_be_ragged=False)
    most_results = power_of_two(ceil_div(_UNROLLED_TAPS, taps))
    rows = replace(rows, width=min(rows.width, shape.window_results, most_results))
    sweeps = {one.loops: Sweep(one.loops) for one in stage.passes}
    passes, threads = tuple(map(team_pass, stage.passes)), min(shape.threads, LAUNCH_SHAPES[0].threads)
    return Teams(rows, passes, sweeps, 1, threads, across=True, unrolled=True)


def _distance(stride: Dim | None) -> float:
    """Between the elements of two neighbouring threads. A stride that varies is a resize's, and short."""
    if stride is None:
        return 1
    return abs(stride) if isinstance(stride, int) and stride else math.inf


def _tilings(stage: Stage, shape: LaunchShape, sizes: Sizes) -> Iterator[Tiles]:
    """The largest tiles first. There are none unless two loops are each contiguous for some access."""
    if len(stage.rows) < 2:
        return
    loads, stores = _accesses(stage.passes)
    *others, written = contiguous_last(stage.rows, stores[:1])
    scattered = [x for x in loads + stores if x.index.stride(written) not in (0, 1, -1)]
    *outer, read = contiguous_last(others, scattered)
    turned = contiguous(read, scattered)
    if not turned or size_of(written.extent, sizes) < _SHORTEST_TILED:
        return
    every_store = [store for one in stage.passes for store in one.stores]
    early = tuple(store for store in every_store if store.access in turned)
    late = tuple(store for store in every_store if store not in early)
    staged = tuple(e for e in operands_first(s.value for s in late) if e.op == "load" and e.detail in turned)
    passes = (TeamPass((), (), early, saves=staged), TeamPass((), (), late, restores=staged))
    longest = {var: power_of_two(size_of(var.extent, sizes)) for var in (read, written)}
    area = _TILE_ELEMENTS * shape.unroll
    while area >= _SMALLEST_TILE_ELEMENTS:
        read_side = min(longest[read], max(power_of_two(math.isqrt(area)), area // longest[written]))
        sides = {read: read_side, written: min(longest[written], area // read_side)}
        reading, writing = (
            Sweep(loops, min(sides[loops[1]], widest_sweep(loops, loads, stores, may_be_ragged=False).width))
            for loops in ((written, read), (read, written))
        )
        yield Tiles(tuple(outer), (reading, writing), passes, sides, min(shape.threads, area // 4))
        area //= 2


def _by_rows(stage: Stage, shape: LaunchShape, sizes: Sizes) -> Teams:
    layout = _row_layout(stage)
    width = max(sweep.width for sweep in (layout.rows, *layout.sweeps.values()))
    positions = max(sweep.positions_at(sizes) for sweep in layout.sweeps.values())
    line_threads = max(1, _LINE_ELEMENTS // width)
    side_by_side = min(line_threads, power_of_two(layout.rows.positions_at(sizes))) if layout.across else 1
    smallest = 1 if layout.across else min(line_threads, power_of_two(positions))
    largest = _LARGEST_TEAM // side_by_side
    steps = max(1, shape.row_elements // width)
    team = min(largest, max(smallest, power_of_two(ceil_div(positions, steps))))

    vector_vars = [layout.rows.var or layout.sweeps[one.loops].var for one in layout.passes]
    keeping = keeping_values(layout.passes, vector_vars)
    most_steps = min(_UNROLLED_ELEMENTS, _KEPT_REGISTERS // max(1, most_kept(keeping))) // width
    is_static = all(isinstance(sweep.positions, int) for sweep in layout.sweeps.values())
    if is_static and positions <= largest * most_steps:
        team = max(team, power_of_two(ceil_div(positions, most_steps)))
        threads = max(shape.threads, team * side_by_side)
        return replace(layout, passes=tuple(keeping), team=team, threads=threads, unrolled=True)

    threads = max(shape.threads, team * side_by_side)
    blocks = ceil_div(layout.rows.positions_at(sizes), threads // team)
    chunks = min(_BUSY_BLOCKS // blocks, ceil_div(positions, team * steps), team * _PARTIALS_PER_THREAD)
    passes = tuple(in_fewer_passes(layout.passes))
    return replace(
        layout, passes=passes, team=team, threads=threads, chunks=chunks if chunks >= _FEWEST_CHUNKS else 1
    )


def _row_layout(stage: Stage) -> Teams:
    """Which way vectors and neighbouring threads lie. The team's size is still to be chosen."""
    looped = [one for one in stage.passes if one.loops]
    loads, stores = _accesses(looped)
    sweeps: dict[tuple[Var, ...], Sweep] = {(): Sweep(())}
    along = 0
    for loops in dict.fromkeys(one.loops for one in looped):
        own_loads, own_stores = _accesses([one for one in looped if one.loops == loops])
        sweeps[loops] = widest_sweep(contiguous_last(loops, own_loads + own_stores), own_loads, own_stores)
        along += _weight(sweeps[loops].loops[-1], own_loads + own_stores)
    rows = contiguous_last(stage.rows, loads + stores)
    passes = tuple(map(team_pass, stage.passes))
    if rows and _weight(rows[-1], loads + stores) > along:
        across = widest_sweep(rows, *_accesses(stage.passes), may_be_ragged=False)
        return Teams(across, passes, {loops: Sweep(loops) for loops in sweeps}, 1, 1, across=True)
    return Teams(Sweep(stage.rows), passes, sweeps, 1, 1, across=False)


def _weight(var: Var, accesses: Sequence[Access]) -> int:
    """How much would coalesce along `var`. A broadcast operand, which is in cache anyway, has few loops."""
    return sum(4 ** len(access.index.vars) for access in contiguous(var, accesses))
