"""Which totals a CPU keeps in registers, several outputs at a time: pooling, depthwise taps and bags."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernelgen.cpu.loops.emit_loops import TASK_SIZE
from kernelgen.cpu.loops.gather_indices import lookups_in
from kernelgen.cpu.loops.schedule import Schedule, access_cost, evenly, guess, least, steps_to_fill, work_cost
from kernelgen.cpu.window.padded_tile import Staging, slides_of, staging
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Expr, Pass, Stage, Store, operands_first
from kernelgen.ir.op_formula import PRIMITIVE_COSTS
from kernelgen.ir.simplify_guards import simplified
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim

_ACCUMULATORS = {4: 8, 8: 8, 16: 14}
"""By lanes. Eight hide the latency of two multiply-add units, and leave room for seven weights."""
_USUAL_FACTOR = 7
"""Of the widths of images. A strip along a row of run-time length is a multiple of it, where that fits."""
_LONGEST_UNROLLED_TAPS = 11
_LONGEST_STRIP_CODE = 64
"""In instructions for each accumulator. Every edge has a copy, and compiling them is what takes the time."""
_LARGEST_SMALL_WINDOW = 64
_TEST_COST = 2
"""Of a guard or an index that each output of a strip has to itself."""
_FILL_COST = 6
_STREAMS_COST = 0.5
"""Of a strip along an outer row, whose outputs each read and write somewhere else."""


@dataclass(frozen=True)
class WindowSchedule:
    """A strip is the outputs that are in registers together: a vector for each of `offsets`."""

    rows: tuple[Var, ...]
    """Outermost first, with `vector` and `along` among them."""
    taps: Pass
    stores: tuple[Store, ...]
    """Made once the totals are finished."""
    vector: Var
    along: Var
    """The row that a strip runs along. It may be `vector`."""
    offsets: tuple[int, ...]
    span: int
    """The steps of `along` that a strip covers."""
    unrolled: Var | None
    """The loop of taps that slides over the strip, so that neighbours share their loads."""
    blocks: Mapping[Var, int] = field(default_factory=dict)
    weights: Mapping[Var, Dim] = field(default_factory=dict)
    staging: Staging | None = None
    """With one, `taps` read its tile, and its slides' rows are the innermost."""

    @cached_property
    def turns(self) -> list[tuple[int, int]]:
        """Each output of a strip with each unrolled tap, in the order in which their elements lie.

        An element is then used up soon after it is loaded, and does not hold a register for long.
        """
        taps = range(guess(self.unrolled.extent) if self.unrolled else 1)
        steps = [self.steps_of(access.index) for access in self.taps.loads]
        along, tap = next((s for s in steps if all(isinstance(n, int) and n for n in s)), (1, 0))
        turns = [(output, at) for output in range(len(self.offsets)) for at in taps]
        return sorted(turns, key=lambda turn: self.offsets[turn[0]] * guess(along) + turn[1] * guess(tap))

    def at_turn(self, output: int, tap: int) -> dict[Var, Index]:
        """What the loops stand for in one of the `turns`."""
        values = {self.along: Index.of(self.along) + self.offsets[output]}
        return values | ({self.unrolled: Index(offset=tap)} if self.unrolled else {})

    def steps_of(self, index: Index) -> tuple[Dim, Dim]:
        """How far `along` and the unrolled taps move `index`. A step that varies shares nothing."""
        along, tap = index.stride(self.along), index.stride(self.unrolled) if self.unrolled else 0
        if along is None or tap is None:
            return _LONGEST_UNROLLED_TAPS * (along != 0), int(tap != 0)
        return along, tap

    def distinct(self, index: Index) -> int:
        """How many values `index` takes in a strip's turns."""
        along, tap = self.steps_of(index)
        return len({self.offsets[output] * along + at * tap for output, at in self.turns})


def sweeps(taps: Pass) -> list[Pass]:
    """Bags are summed one after another, so that each has all the registers and reads long runs."""
    if taps.stores or not any(lookups_in(access.index) for access in taps.loads):
        return [taps]
    return [Pass(taps.loops, (total,), ()) for total in taps.totals]


def window_schedule(stage: Stage, plain: Schedule, lanes: int) -> WindowSchedule | None:
    """For one pass of totals with an output to each lane, unless `plain` streams long rows better."""
    looping = [one for one in stage.passes if one.loops]
    if not plain.columns or len(looping) != 1 or not looping[0].totals:
        return None
    [taps], vector = looping, plain.columns
    is_irregular = any(access.guards or lookups_in(access.index) for access in taps.loads)
    is_narrow = isinstance(vector.extent, int) and vector.extent <= _ACCUMULATORS[lanes] * lanes
    is_small = isinstance(taps.extent, int) and taps.extent <= _LARGEST_SMALL_WINDOW
    if not (is_irregular or ((is_narrow or is_small) and not plain.tiles)):
        return None
    stores = tuple(store for one in stage.passes if not one.loops for store in one.stores)
    for most in (max(_ACCUMULATORS[lanes] // len(sweeps(taps)[0].totals), 1), 2, 1):
        options = [
            WindowSchedule(
                stage.rows, taps, stores, vector, along, *_strip(along, vector, lanes, most), unrolled
            )
            for along in reversed(stage.rows)
            for unrolled in (None, *reversed(taps.loops))
        ]
        options = list(filter(_is_possible, options))
        costs = [(_cost(option, lanes), option) for option in (*options, *_staged(options, lanes))]
        if short := [
            pair
            for pair in costs
            if pair[0] * len(pair[1].turns) <= _LONGEST_STRIP_CODE * _ACCUMULATORS[lanes]
        ]:
            break
    else:
        return None
    _, best = min(short, key=lambda pair: pair[0])
    return _with_blocks(replace(best, rows=_order(best, lanes)))


def shorter_strips(plan: WindowSchedule, lanes: int) -> list[WindowSchedule]:
    """`plan`, and the strips that finish a row of run-time length. The last is one step, or a few lanes."""
    width, count = lanes if plan.along == plan.vector else 1, len(plan.offsets)
    counts = [count >> halvings for halvings in range(count.bit_length())]
    strips = [replace(plan, offsets=plan.offsets[:n], span=n * width) for n in counts]
    return strips + strips[-1:] * (width > 1)


def _staged(options: list[WindowSchedule], lanes: int) -> Iterator[WindowSchedule]:
    if not options or len((taps := options[0].taps).totals) != 1 or taps.stores:
        return
    [total] = taps.totals
    operand = total.factors[0] if total.op == "dot" else total.args[0]
    slides = slides_of(operand, options[0].rows, taps.loops)
    for option in options:
        if any((slide.row, slide.tap) == (option.along, option.unrolled) for slide in slides):
            units = {option.vector: lanes} | {option.along: option.span}
            if tile := staging(operand, slides, option.vector, units, lanes):
                done = {operand: tile.read}
                tiled = substituted(total, {}, done)
                stores = tuple(Store(s.access, substituted(s.value, {}, done)) for s in option.stores)
                yield replace(option, taps=Pass(taps.loops, (tiled,), ()), stores=stores, staging=tile)


def _strip(along: Var, vector: Var, lanes: int, most: int) -> tuple[tuple[int, ...], int]:
    """Strips of equal length that cover `along` with the least overlap."""
    width = lanes if along == vector else 1
    extent = max(guess(along.extent, (most // _USUAL_FACTOR * _USUAL_FACTOR or most) * width), 1)
    count = evenly(-(-extent // width), most)
    span = min(count * width, extent)
    return tuple(min(at * width, max(span - width, 0)) for at in range(count)), span


def _is_possible(option: WindowSchedule) -> bool:
    if option.unrolled and guess(option.unrolled.extent) > _LONGEST_UNROLLED_TAPS:
        return False
    # A run-time extent is often 1, as a batch is, unless a window slides along it.
    steps = (option.steps_of(load.index) for load in option.taps.loads if not lookups_in(load.index))
    is_long = isinstance(option.along.extent, int) or least(option.along.extent) > 1
    return is_long or option.along == option.vector or any(map(all, steps))


def _cost(option: WindowSchedule, lanes: int) -> float:
    """Instructions for each tap of each output, away from the edges."""
    vector, moving = option.vector, {option.along, option.unrolled}

    def verdict(guard: Index) -> bool | None:
        return guard.vars <= moving or guard.vars.isdisjoint({vector, *moving}) or None

    cost = 1.0
    copies: dict[Expr, int] = {}
    for expr in operands_first([simplified(root, verdict) for root in option.taps.roots]):
        index = expr.detail.index if expr.op == "load" else expr.detail
        counts = [copies[arg] for arg in expr.args]
        copies[expr] = option.distinct(index) if isinstance(index, Index) else max(counts, default=0)
        cost += copies[expr] * _expr_cost(expr, option, lanes)
    waiting = _ACCUMULATORS[8] / len(option.offsets) / len(sweeps(option.taps)[0].totals)
    cost = cost / len(option.turns) + max(waiting, 1.25)
    inner = option.rows[option.rows.index(option.along) + 1 :]
    cost += _STREAMS_COST * any(row != vector for row in inner)
    if tile := option.staging:
        filling = work_cost([simplified(tile.operand, lambda g: vector not in g.vars or None)], option.rows)
        loads = (expr.detail for expr in operands_first([tile.operand]) if expr.op == "load")
        filling += _FILL_COST + sum(access_cost(access, vector, lanes) for access in loads)
        cost += filling * tile.elements_per_output / guess(option.taps.extent)
    return cost


def _expr_cost(expr: Expr, option: WindowSchedule, lanes: int) -> float:
    if expr.op != "load":
        return PRIMITIVE_COSTS.get(expr.op, 1)
    access = expr.detail
    tests = [*access.guards, *(lookup.index for lookup in lookups_in(access.index))]
    own_tests = sum(option.along in index.vars for index in tests)
    is_masked = any(option.vector in guard.vars for guard in access.guards)
    return (1 + is_masked) * (1 + access_cost(access, option.vector, lanes)) + _TEST_COST * own_tests


def _order(option: WindowSchedule, lanes: int) -> tuple[Var, ...]:
    """A lone vector's loop goes outermost, so that what depends on no other row is computed once."""
    vector = option.vector
    if option.staging:
        sliding = [slide.row for slide in option.staging.slides]
        others = sorted((row for row in option.rows if row not in sliding), key=lambda row: row == vector)
        return (*others, *sliding)
    if vector == option.along or not isinstance(vector.extent, int) or vector.extent > lanes:
        return option.rows
    return (vector, *(row for row in option.rows if row != vector))


def _with_blocks(option: WindowSchedule) -> WindowSchedule:
    """From the inside out, as for any stage. A strip that backs up into another task stores the same bits."""
    blocks, weights, taps = {}, {}, option.taps.extent
    inside = max(taps // 4, 1) if isinstance(taps, int) else taps
    for var in reversed(option.rows):
        if option.staging and var in option.staging.steps:
            steps = option.staging.steps[var]
        elif var == option.along:
            steps = max(TASK_SIZE // max(guess(inside), 1) // option.span, 1) * option.span
        elif var == option.vector:
            inside *= var.extent
            continue
        elif (steps := steps_to_fill(inside)) > 1 and not isinstance(inside, int):
            weights[var] = inside
        if var in weights or not isinstance(var.extent, int) or steps < var.extent:
            blocks[var] = steps
        inside *= min(steps, var.extent) if isinstance(var.extent, int) and var not in weights else var.extent
    return replace(option, blocks=dict(reversed(blocks.items())), weights=weights)
