"""Which totals a CPU keeps in registers, several outputs at a time: pooling, depthwise taps and bags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kernelgen.c_lookups import lookups_in
from kernelgen.c_schedule import TASK_SIZE, Schedule, access_cost, guess
from kernelgen.indices import Var
from kernelgen.nest import Access, Pass, Stage, Store, operands_first
from opgraph.dims import Dim

_ACCUMULATORS = {4: 8, 8: 8, 16: 14}
"""By lanes. Eight hide the latency of two multiply-add units, and leave room for seven weights."""
_LONGEST_UNROLLED_TAPS = 11
_MOST_UNROLLED_EXPRESSIONS = 400
_LARGEST_SMALL_WINDOW = 64
_RUN_TIME_GUARD_COST = 2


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
    blocks: Mapping[Var, int]

    @cached_property
    def turns(self) -> list[tuple[int, int]]:
        """Each output of a strip with each unrolled tap, in the order in which their elements lie.

        An element is then used up soon after it is loaded, and does not hold a register for long.
        """
        taps = range(guess(self.unrolled.extent) if self.unrolled else 1)
        steps = [self.steps_of(access) for access in self.taps.loads]
        along, tap = next((s for s in steps if all(isinstance(n, int) and n for n in s)), (1, 0))
        turns = [(output, at) for output in range(len(self.offsets)) for at in taps]
        return sorted(turns, key=lambda turn: self.offsets[turn[0]] * guess(along) + turn[1] * guess(tap))

    def steps_of(self, access: Access) -> tuple[Dim, Dim]:
        """How far `along` and the unrolled taps move `access`. One that varies shares nothing."""
        along = access.index.stride(self.along)
        tap = access.index.stride(self.unrolled) if self.unrolled else 0
        return (_LONGEST_UNROLLED_TAPS, 1) if along is None or tap is None else (along, tap)


def window_schedule(stage: Stage, plain: Schedule, lanes: int) -> WindowSchedule | None:
    """For one pass of totals with an output to each lane, unless `plain` streams long rows better."""
    looping = [one for one in stage.passes if one.loops]
    if not plain.columns or len(looping) != 1 or not looping[0].totals:
        return None
    [taps], vector = looping, plain.columns
    is_irregular = any(access.guards or lookups_in(access.index) for access in taps.loads)
    is_narrow = isinstance(vector.extent, int) and vector.extent <= _ACCUMULATORS[lanes] * lanes
    is_small = isinstance(taps.extent, int) and taps.extent <= _LARGEST_SMALL_WINDOW
    if not (is_irregular or is_narrow or is_small):
        return None
    stores = tuple(store for one in stage.passes if not one.loops for store in one.stores)
    size = sum(1 for _ in operands_first(taps.roots))
    options = []
    for along in reversed(stage.rows):
        offsets, span = _strip(along, vector, lanes, max(_ACCUMULATORS[lanes] // len(taps.totals), 1))
        for unrolled in (None, *reversed(taps.loops)):
            count = unrolled.extent if unrolled else 1
            if isinstance(count, int) and 0 < count <= _LONGEST_UNROLLED_TAPS:
                option = WindowSchedule(stage.rows, taps, stores, vector, along, offsets, span, unrolled, {})
                fits = not unrolled or size * (count + len(offsets)) <= _MOST_UNROLLED_EXPRESSIONS
                options += [option] if fits and _is_possible(option) else []
    if not options:
        return None
    best = min(options, key=lambda option: _cost(option, lanes))
    return replace(best, rows=_order(best, lanes), blocks=_blocks(best))


def _strip(along: Var, vector: Var, lanes: int, most: int) -> tuple[tuple[int, ...], int]:
    """Strips of equal length that cover `along` with the least overlap."""
    width, extent = lanes if along == vector else 1, max(guess(along.extent), 1)
    vectors = -(-extent // width)
    count = -(-vectors // -(-vectors // most))
    span = min(count * width, extent)
    return tuple(min(at * width, max(span - width, 0)) for at in range(count)), span


def _is_possible(option: WindowSchedule) -> bool:
    """A run-time extent is often 1, as a batch is, unless a window slides along it."""
    return isinstance(option.along.extent, int) or (option.along != option.vector and _shares_loads(option))


def _distinct(option: WindowSchedule, access: Access) -> int:
    along, tap = option.steps_of(access)
    return len({option.offsets[output] * along + at * tap for output, at in option.turns})


def _shares_loads(option: WindowSchedule) -> bool:
    sliding = [access for access in option.taps.loads if all(option.steps_of(access))]
    return any(_distinct(option, access) < len(option.turns) for access in sliding)


def _cost(option: WindowSchedule, lanes: int) -> float:
    """Instructions for each tap of each output."""
    cost = 1.0
    for access in option.taps.loads:
        moving = {option.along, option.unrolled}
        at_run_time = sum(option.along in g.vars and not g.vars <= moving for g in access.guards)
        each = 1 + access_cost(access, option.vector, lanes) + _RUN_TIME_GUARD_COST * at_run_time
        indices = sum(option.along in lookup.index.vars for lookup in lookups_in(access.index))
        cost += (each + _RUN_TIME_GUARD_COST * indices) * _distinct(option, access)
    waiting = _ACCUMULATORS[8] / len(option.offsets) / len(option.taps.totals)
    return cost / len(option.turns) + max(waiting, 1.25)


def _order(option: WindowSchedule, lanes: int) -> tuple[Var, ...]:
    """A lone vector's loop goes above the rows that only the taps' operand needs, to share the rest."""
    vector = option.vector
    if vector == option.along or not isinstance(vector.extent, int) or vector.extent > lanes:
        return option.rows
    return (vector, *(row for row in option.rows if row != vector))


def _blocks(option: WindowSchedule) -> dict[Var, int]:
    """From the inside out, as for any stage. Strips and vectors that back up must not do so across tasks."""
    along, blocks = option.along, {}
    inside = max(guess(option.taps.extent) // 4, 1)
    for var in reversed(option.rows):
        unit = option.span if var == along else 1
        steps = max(TASK_SIZE // inside // unit, 1) * unit
        backs_up = var == along and not (isinstance(var.extent, int) and var.extent % unit == 0)
        if backs_up or (var == option.vector and var != along):
            steps = guess(var.extent)
        elif not isinstance(var.extent, int) or steps < var.extent:
            blocks[var] = steps
        inside *= max(min(steps, guess(var.extent)), 1)
    return dict(reversed(blocks.items()))
