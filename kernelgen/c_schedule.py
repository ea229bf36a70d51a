"""How a stage runs on a CPU: which loop fills the lanes, what is tiled or kept, and what a task holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from kernelgen.c_leaves import reach
from kernelgen.formula import PRIMITIVE_COSTS
from kernelgen.indices import Var
from kernelgen.nest import Access, Expr, Pass, Stage, Store, operands_first
from opgraph.dims import Dim

# Sizes are in elements, and costs in vector instructions.
TASK_SIZE = 4096
_GUESSED_EXTENT = 64
_TRANSPOSE_SIDE = 8
_TILE_ROWS = 16
"""One cache line of each strided row."""
_TILE_SIZE = 2048
_LARGEST_TILE = 26624
_MOST_TILES = 4
_TILED_ACCESS_COST = 4
_SHUFFLED_LOAD_COST = 3
_RESAMPLED_LOAD_COST = 6
_INTERLEAVING_COST = 4
_FOLD_COST = 10
_ROW_COST = 2
_LONGEST_KEPT_ROW = 32768
_MOST_KEPT = 4
_WORTH_KEEPING = 3
_WORTH_SHARING = 8
_MOST_COLUMNS = 512
_LONGEST_BATCHED_ROW = 384
BATCH_ROWS = 16
_WORTH_BATCHING = 8

Loops = tuple[Var, ...]


@dataclass(frozen=True)
class Schedule:
    rows: Loops
    """Outermost first."""
    passes: tuple[Pass, ...]
    vectors: Mapping[Loops, Var]
    """For the passes with these loops, the variable that runs across the lanes."""
    columns: Var | None = None
    """A row variable that runs across the lanes in every pass. It is not among `rows`."""
    tiles: Mapping[Access, Var] = field(default_factory=dict)
    """Accesses that are contiguous along the last row, not their vector variable, and so are transposed."""
    batched: bool = False
    """Short rows go through each pass a block at a time, so that none waits on its own totals."""
    blocks: Mapping[Var, int] = field(default_factory=dict)
    """The variables that are shared out among tasks, with how many steps each task takes."""


def schedule(stage: Stage, lanes: int) -> Schedule:
    """The cheapest way to fill the lanes, by a count of instructions."""
    best = _cheapest(stage, lanes)
    best = replace(best, batched=_gains_from_batching(best))
    best = replace(best, blocks=_blocks(best, stage.rows))
    if best.rows and not best.tiles and best.blocks.get(row := best.rows[-1], BATCH_ROWS) < BATCH_ROWS:
        taller = replace(best, blocks={**best.blocks, row: BATCH_ROWS})
        return taller if common_rows(taller, lanes) else best
    return best


def cost_of(stage: Stage, lanes: int) -> float:
    """For comparing stages with different rows, so each row's own work counts too."""
    plan = _cheapest(stage, lanes)
    per_row = sum(work_cost(per_row_values(one), plan.rows[-1:]) for one in plan.passes if not plan.columns)
    per_row = _ROW_COST + per_row // (lanes if _gains_from_batching(plan) else 1)
    return _cost(plan, lanes) + per_row * _turns(plan.rows, None, lanes)


def interleaved(one: Pass, vector: Var | None) -> dict[Store, Store]:
    """Stores to the even elements of a run, each with the store to the odd ones. They go out together."""
    strided = {s.access: s for s in one.stores if vector and s.access.index.stride(vector) == 2}
    pairs: dict[Store, Store] = {}
    for access, store in strided.items():
        odd = strided.get(replace(access, index=access.index + 1))
        if odd and access.dtype == "f32" and store not in pairs.values():
            pairs[store] = odd
    return pairs


def guess(extent: Dim, unknown: int = _GUESSED_EXTENT) -> int:
    return extent if isinstance(extent, int) else unknown


def evenly(count: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most `most`, that cover `count`."""
    return -(-count // -(-count // most))


def work_cost(roots: Iterable[Expr], loops: Loops, at_hand: Container[Expr] = ()) -> int:
    """The instructions that one turn of `loops` spends on `roots`."""
    return sum(
        1 if expr in at_hand else PRIMITIVE_COSTS.get(expr.op, 1)
        for expr in operands_first(roots, lambda expr: expr.is_total or expr in at_hand)
        if not expr.vars.isdisjoint(loops)
    )


def access_cost(access: Access, vector: Var, lanes: int, is_load: bool = True) -> int:
    """The instructions that it takes beyond a plain vector load or store."""
    stride = access.index.stride(vector)
    if stride in (0, 1):
        return 0
    if is_load and access.dtype == "f32" and reach(access.index, vector, 1) in (1, 2):
        return _SHUFFLED_LOAD_COST if stride else _RESAMPLED_LOAD_COST
    return 2 * min(lanes, guess(vector.extent))


def kept_rows(passes: Iterable[Pass]) -> dict[Expr, Pass]:
    """The values that are cheaper to keep for a later pass than to compute again, with their first pass."""
    first: dict[tuple[Loops, Expr], Pass] = {}
    kept: dict[Expr, Pass] = {}
    for one in passes:
        if len(one.loops) != 1 or guess(one.extent) > _LONGEST_KEPT_ROW:
            continue

        def worth_keeping(expr: Expr, loops: Loops = one.loops) -> bool:
            seen = expr.kind == "float" and (loops, expr) in first
            return seen and (expr in kept or work_cost([expr], loops, kept) >= _WORTH_KEEPING)

        for expr in list(operands_first(one.roots, lambda expr: expr.is_total or worth_keeping(expr))):
            if len(kept) < _MOST_KEPT and worth_keeping(expr):
                kept.setdefault(expr, first[one.loops, expr])
        for expr in operands_first(one.roots, lambda expr: expr.is_total or expr in kept):
            first.setdefault((one.loops, expr), one)
    return kept


def common_rows(plan: Schedule, lanes: int) -> dict[Expr, Var]:
    """Costly values that are the same in every row of a task, each with the variable that it runs along."""
    if plan.columns or not plan.rows or plan.blocks.get(row := plan.rows[-1]) == 1:
        return {}

    def is_common(expr: Expr) -> bool:
        return row not in expr.vars and not expr.depth and expr.kind != "long"

    found: dict[Expr, Var] = {}
    for one in (one for one in plan.passes if len(one.loops) == 1):
        [var] = one.loops
        length = plan.blocks.get(var, var.extent)
        if not isinstance(length, int) or length > TASK_SIZE:
            continue
        for expr in filter(is_common, operands_first(one.roots, lambda e: e.is_total or is_common(e))):
            loads = (load.detail for load in operands_first([expr]) if load.op == "load")
            cost = work_cost([expr], (var,)) + sum(access_cost(access, var, lanes) for access in loads)
            if cost >= _WORTH_SHARING and len(found) < _MOST_KEPT:
                found[expr] = var
    return found


def per_row_values(one: Pass) -> list[Expr]:
    """What the pass's loops need that is computed, yet the same in each of their turns."""

    def is_fixed(expr: Expr) -> bool:
        return expr.kind == "float" and expr.vars.isdisjoint(one.loops)

    return [expr for expr in operands_first(one.roots, is_fixed) if is_fixed(expr) and expr.args]


def _cheapest(stage: Stage, lanes: int) -> Schedule:
    if any(one.loops for one in stage.passes) or not stage.rows:
        options = [_along(stage, lanes), *(_across(stage, row) for row in stage.rows)]
    else:
        options = [_pointwise(stage, row) for row in reversed(stage.rows)]
    return min(options, key=lambda option: _cost(option, lanes))


def _gains_from_batching(option: Schedule) -> bool:
    if (
        option.columns
        or not option.rows
        or max(guess(one.extent) for one in option.passes) > _LONGEST_BATCHED_ROW
    ):
        return False
    return any(
        one.totals or work_cost(per_row_values(one), option.rows[-1:]) >= _WORTH_BATCHING
        for one in option.passes
    )


def _accesses(one: Pass) -> list[Access]:
    return one.loads + [store.access for store in one.stores]


def _pointwise(stage: Stage, vector: Var) -> Schedule:
    [one] = stage.passes
    rows = tuple(row for row in stage.rows if row != vector)
    return _tiled(rows, (Pass((vector,), (), one.stores),), {(vector,): vector}, stage.rows)


def _along(stage: Stage, lanes: int) -> Schedule:
    vectors = {}
    for loops in {one.loops for one in stage.passes} - {()}:
        alike = [one for one in stage.passes if one.loops == loops]
        costs = {loop: sum(_pass_cost(one, loop, (), lanes) for one in alike) for loop in reversed(loops)}
        vectors[loops] = min(costs, key=costs.__getitem__)
    return _tiled(stage.rows, stage.passes, vectors, stage.rows)


def _across(stage: Stage, columns: Var) -> Schedule:
    rows = tuple(row for row in stage.rows if row != columns)
    return Schedule(rows, stage.passes, {one.loops: columns for one in stage.passes}, columns)


def _tiled(rows: Loops, passes: tuple[Pass, ...], vectors: Mapping[Loops, Var], divisible: Loops) -> Schedule:
    """Move innermost the row along which most strided accesses are contiguous, and tile those."""
    strided = {
        access: vector
        for one in passes
        for vector in one.loops
        if one.loops == (vector,) and guess(vector.extent) >= _TRANSPOSE_SIDE
        for access in _accesses(one)
        if access.dtype == "f32" and not access.guards and access.index.stride(vector) not in (0, 1, None)
        if vector in divisible or _whole_rows_fit(access, vector, rows)
    }
    wide = [row for row in rows if guess(row.extent) >= _TRANSPOSE_SIDE]
    votes = Counter(row for access in strided for row in wide if access.index.stride(row) == 1)
    if not votes:
        return Schedule(rows, passes, vectors)
    [(last, _)] = votes.most_common(1)
    tiles = [(access, vector) for access, vector in strided.items() if access.index.stride(last) == 1]
    order = (*(row for row in rows if row != last), last)
    return Schedule(order, passes, vectors, tiles=dict(tiles[:_MOST_TILES]))


def _whole_rows_fit(access: Access, vector: Var, rows: Loops) -> bool:
    heights = [min(guess(row.extent), _TILE_ROWS) for row in rows if access.index.stride(row) == 1]
    return isinstance(vector.extent, int) and vector.extent * max(heights, default=1) <= _LARGEST_TILE


def _cost(option: Schedule, lanes: int) -> float:
    per_row = 0.0
    for one in option.passes:
        per_row += _pass_cost(one, option.vectors.get(one.loops), option.tiles, lanes)
        if option.columns:
            per_row += 2 * len(one.totals) * _turns(one.loops, option.columns, lanes)
        else:
            per_row += _FOLD_COST * len(one.totals)
    return per_row * _turns(option.rows, None, lanes)


def _pass_cost(one: Pass, vector: Var | None, tiles: Container[Access], lanes: int) -> float:
    moving = (vector,) if vector else ()
    per_turn = work_cost(one.roots, moving) + len(one.totals) + len(one.stores)
    pairs = interleaved(one, vector)
    alone = [store.access for store in one.stores if store not in pairs and store not in pairs.values()]
    per_turn += _INTERLEAVING_COST * len(pairs)
    for accesses, are_loads in ((one.loads, True), (alone, False)):
        if vector:
            per_turn += sum(
                _TILED_ACCESS_COST if access in tiles else access_cost(access, vector, lanes, are_loads)
                for access in accesses
            )
    return per_turn * _turns(one.loops, vector, lanes)


def _turns(loops: Loops, vector: Var | None, lanes: int) -> float:
    # A partial vector costs more than a whole one.
    turns = guess(vector.extent) // lanes + 1.5 * (guess(vector.extent) % lanes > 0) if vector else 1
    for loop in loops:
        turns *= 1 if loop == vector else guess(loop.extent)
    return turns


def _blocks(option: Schedule, divisible: Loops) -> dict[Var, int]:
    """From the inside out, a task takes whole loops until it is big enough to hide its own set-up."""
    inside = sum(guess(one.extent) for one in option.passes)
    wishes: dict[Var, int] = {}
    if option.columns:
        revisited = sum(bool(one.loops) for one in option.passes) > 1
        columns = TASK_SIZE * 4 // inside // _GUESSED_EXTENT * _GUESSED_EXTENT if revisited else _MOST_COLUMNS
        wishes[option.columns] = min(max(columns, _GUESSED_EXTENT), _MOST_COLUMNS)
    elif vector := next((v for v in option.vectors.values() if v in divisible), None):
        inside = 1
        wishes[vector] = TASK_SIZE
        if option.tiles:
            narrow = guess(option.rows[-1].extent) < _TILE_ROWS
            wishes[vector] = _TILE_SIZE // (_TRANSPOSE_SIDE if narrow else _TILE_ROWS)
    if option.batched:
        wishes[option.rows[-1]] = BATCH_ROWS
    elif option.tiles:
        widest = max(v.extent if isinstance(v.extent, int) else _TILE_SIZE for v in option.tiles.values())
        wishes[option.rows[-1]] = max(_TILE_SIZE // widest // _TILE_ROWS, 1) * _TILE_ROWS
    blocks = {}
    for var in dict.fromkeys([*wishes, *reversed(option.rows)]):
        steps = wishes.get(var, max(TASK_SIZE // inside, 1))
        if not isinstance(var.extent, int) or steps < var.extent:
            blocks[var] = steps
        inside *= min(steps, guess(var.extent))
    return dict(reversed(blocks.items()))
