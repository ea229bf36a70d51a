"""How a stage runs on a CPU: which loop fills the lanes, what is tiled or kept, and what a task holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from kernelgen.cpu.loops.emit_loops import TASK_SIZE
from kernelgen.cpu.loops.vector_values import reach
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import TOTALS, Access, Expr, Pass, Stage, Store, make, operands_first
from kernelgen.ir.op_formula import PRIMITIVE_COSTS
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, size_of, symbols_in, total

# Sizes are in elements, and costs in vector instructions.
_GUESSED_EXTENT = 64
_TRANSPOSE_SIDE = 8
_TILE_ROWS = 16
"""One cache line of each strided row."""
_TILE_SIZE = 2048
_BARE_SIDE = 128
"""A bare transpose needs no tile, so its tasks can be large enough even if one side proves thin."""
_LARGEST_TILE = 26624
_PIECE_SIZE = 4096
_MOST_TILES = 4
_TILED_ACCESS_COST = 4
"""For each eight lanes, since a transpose works on squares of eight at any width."""
_SHUFFLED_LOAD_COST = 3
_RESAMPLED_LOAD_COST = 6
_INTERLEAVING_COST = 4
_FOLD_COST = 10
_ROW_COST = 2
_LONGEST_KEPT_ROW = 32768
_MOST_KEPT = 4
_WORTH_KEEPING = 3
_WORTH_SHARING = 6
_MOST_SHARING_ROWS = 128
_MOST_COLUMNS = 512
_MOST_SPREAD_COLUMNS = 8192
JAMMED_LINES = 8
_HEAVIEST_JAMMED_TURN = 4
_MOST_BATCHED_ELEMENTS = 768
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
    in_pieces: bool = False
    """Each pass has tiles of its own, and goes through the rows a piece at a time."""
    batched: bool = False
    """Short rows go through each pass a block at a time, so that none waits on its own totals."""
    blocks: Mapping[Var, int] = field(default_factory=dict)
    """The variables that are shared out among tasks, with how many steps each task takes."""
    weights: Mapping[Var, Dim] = field(default_factory=dict)
    """Of those, the rows whose steps have a run-time size. A task takes fewer of them if they are large."""
    spread: Var | None = None
    """Columns of which each part takes one wide block, since memory is read fastest in long runs."""


def schedule(stage: Stage, lanes: int) -> Schedule:
    """The cheapest way to fill the lanes, by a count of instructions."""
    if any(one.loops for one in stage.passes) or not stage.rows:
        options = [_along(stage, lanes), *(_across(stage, row) for row in stage.rows)]
    else:
        options = [_pointwise(stage, row) for row in reversed(stage.rows)]
    plans = [_in_tasks(option, stage.rows, lanes) for option in options]
    return min(plans, key=lambda plan: _cost(plan, lanes)) if plans[1:] else plans[0]


def cost_of(stage: Stage, lanes: int) -> float:
    return _cost(schedule(stage, lanes), lanes)


def interleaved(one: Pass, vector: Var | None) -> dict[Store, Store]:
    """Stores to the even elements of a run, each with the store to the odd ones. They go out together."""
    strided = {s.access: s for s in one.stores if vector and s.access.index.stride(vector) == 2}
    pairs: dict[Store, Store] = {}
    for access, store in strided.items():
        odd = strided.get(replace(access, index=access.index + 1))
        if odd and access.dtype == "f32" and store not in pairs.values():
            pairs[store] = odd
    return pairs


def gains_from_jamming(one: Pass, columns: Var) -> bool:
    if one.stores or len(one.loops) != 1 or guess(one.extent) < 4 * JAMMED_LINES:
        return False
    return work_cost(one.roots, (columns,), per_row_values(one)) <= _HEAVIEST_JAMMED_TURN


def shares_a_vector(plan: Schedule) -> bool:
    """Whether a batch's rows are each multiplied with one vector, and so gain from going together."""
    looping = [one for one in plan.passes if one.loops]
    if not plan.batched or plan.tiles or plan.in_pieces or len(looping) != 1:
        return False
    [one], row = looping, plan.rows[-1]
    if one.stores or len(one.loops) != 1 or [total.op for total in one.totals] != ["dot"]:
        return False
    factors = one.totals[0].factors
    is_plain = all(factor.op == "load" and factor.detail.index.is_affine for factor in factors)
    return is_plain and any(row not in factor.vars for factor in factors)


def jammed(one: Pass, turns: int) -> Pass:
    """A pass with one loop and no stores, each of whose totals takes in so many `turns` at once."""
    [var] = one.loops
    earlier = {expr: expr for expr in operands_first(one.roots) if expr.is_total}
    totals = []
    for own in one.totals:
        parts = [substituted(own.args[0], {var: Index.of(var) + at}, dict(earlier)) for at in range(turns)]
        while len(parts) > 1:
            parts = [*parts[2:], make(TOTALS[own.op][0], "float", *parts[:2])]
        totals.append(make(own.op, own.kind, *parts, detail=own.detail))
    return Pass(one.loops, tuple(totals), ())


def guess(extent: Dim, unknown: int = _GUESSED_EXTENT) -> int:
    """A run-time extent is taken to be `unknown` times its leading factor."""
    return extent if isinstance(extent, int) else unknown * abs(extent.terms[0][1])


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
    # Lane by lane. That costs more if each index takes a division, or each lane a cache line of its own.
    each = 4 if stride is None else 2 if isinstance(stride, int) and abs(stride) < _TILE_ROWS else 3
    return each * min(lanes, guess(vector.extent))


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


def stored_rows(kept: Mapping[Expr, Pass], lanes: int) -> dict[Expr, Access]:
    """Kept values that their pass stores in whole vectors anyway, and so need no scratch."""
    return {
        expr: store.access
        for expr, one in kept.items()
        if isinstance(one.extent, int) and one.extent % lanes == 0
        for store in one.stores
        if store.value is expr and store.access.dtype == "f32" and store.access.index.stride(*one.loops) == 1
    }


def piece_length(rows_abreast: int) -> int:
    """Of the pieces that so many rows go through a tile in: whole cache lines."""
    return max(_PIECE_SIZE // max(rows_abreast, _TILE_ROWS) // _TILE_ROWS, 1) * _TILE_ROWS


def common_rows(plan: Schedule, lanes: int) -> dict[Expr, Var]:
    """Costly values that are the same in every row of a task, each with the variable that it runs along."""
    if plan.columns or plan.in_pieces or not plan.rows or plan.blocks.get(row := plan.rows[-1]) == 1:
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
            if _cost_alone(expr, var, lanes) >= _WORTH_SHARING and len(found) < _MOST_KEPT:
                found[expr] = var
    return found


def per_row_values(one: Pass) -> list[Expr]:
    """What the pass's loops need that is computed, yet the same in each of their turns."""

    def is_fixed(expr: Expr) -> bool:
        return expr.kind == "float" and expr.vars.isdisjoint(one.loops)

    return [expr for expr in operands_first(one.roots, is_fixed) if is_fixed(expr) and expr.args]


def _cost_alone(expr: Expr, var: Var, lanes: int) -> int:
    loads = (load.detail for load in operands_first([expr]) if load.op == "load")
    return work_cost([expr], (var,)) + sum(access_cost(access, var, lanes) for access in loads)


def _in_tasks(option: Schedule, divisible: Loops, lanes: int) -> Schedule:
    """The costlier the work that a task's rows have in common, the more rows share it."""
    plan = replace(option, batched=_gains_from_batching(option))
    plan = _with_blocks(plan, divisible)
    if not plan.rows or plan.tiles or (row := plan.rows[-1]) not in plan.blocks:
        return plan
    common = common_rows(replace(plan, blocks={**plan.blocks, row: BATCH_ROWS}), lanes)
    if not common:
        return plan
    cost = sum(_cost_alone(expr, var, lanes) for expr, var in common.items())
    height = BATCH_ROWS if plan.batched else min(-(-2 * cost // BATCH_ROWS) * BATCH_ROWS, _MOST_SHARING_ROWS)
    steps = min(height, guess(row.extent, height)) if row in plan.weights else max(height, plan.blocks[row])
    weights = {var: weight for var, weight in plan.weights.items() if var != row}
    return replace(plan, blocks={**plan.blocks, row: steps}, weights=weights)


def _gains_from_batching(option: Schedule) -> bool:
    if option.columns or not option.rows:
        return False
    if option.in_pieces:
        return True
    # A batch's rows of every tensor must stay in the first-level cache from one pass to the next.
    accesses = (access for one in option.passes if one.loops for access in accesses_of(one))
    tensors = {access.buffer for access in accesses if option.rows[-1] in access.vars}
    if max(guess(one.extent) for one in option.passes) * max(len(tensors), 2) > _MOST_BATCHED_ELEMENTS:
        return False
    return any(
        one.totals or work_cost(per_row_values(one), option.rows[-1:]) >= _WORTH_BATCHING
        for one in option.passes
    )


def accesses_of(one: Pass) -> list[Access]:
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
    """What a pass stores along its own loop goes through a tile."""
    rows = tuple(row for row in stage.rows if row != columns)
    turned = [
        store.access
        for one in stage.passes
        if len(one.loops) == 1 and min(guess(one.extent), guess(columns.extent)) >= _TRANSPOSE_SIDE
        for store in one.stores
        if store.access.dtype == "f32" and store.access.index.stride(*one.loops) == 1
    ]
    tiles = dict.fromkeys(turned[:_MOST_TILES], columns)
    vectors = {one.loops: columns for one in stage.passes}
    return Schedule(rows, stage.passes, vectors, columns, tiles, in_pieces=bool(tiles))


def _tiled(rows: Loops, passes: tuple[Pass, ...], vectors: Mapping[Loops, Var], divisible: Loops) -> Schedule:
    """Move innermost the row along which most strided accesses are contiguous, and tile those."""
    strided = {
        access: vector
        for one in passes
        for vector in one.loops
        if one.loops == (vector,) and guess(vector.extent) >= _TRANSPOSE_SIDE
        for access in accesses_of(one)
        if access.dtype == "f32" and not access.guards and access.index.stride(vector) not in (0, 1, None)
    }
    wide = [row for row in rows if guess(row.extent) >= _TRANSPOSE_SIDE]
    votes = Counter(row for access in strided for row in wide if access.index.stride(row) == 1)
    if not votes:
        return Schedule(rows, passes, vectors)
    [(last, _)] = votes.most_common(1)
    tiles = dict([pair for pair in strided.items() if pair[0].index.stride(last) == 1][:_MOST_TILES])
    order = (*(row for row in rows if row != last), last)
    fits = all(vector in divisible or _whole_rows_fit(vector, last) for vector in tiles.values())
    return Schedule(order, passes, vectors, tiles=tiles, in_pieces=not fits)


def _whole_rows_fit(vector: Var, row: Var) -> bool:
    height = min(guess(row.extent), _TILE_ROWS)
    return isinstance(vector.extent, int) and vector.extent * height <= _LARGEST_TILE


def _cost(plan: Schedule, lanes: int) -> float:
    per_row: float = _ROW_COST
    common = common_rows(plan, lanes)
    for expr, var in common.items():
        height = plan.blocks.get(plan.rows[-1], guess(plan.rows[-1].extent))
        per_row += _cost_alone(expr, var, lanes) * _turns((var,), var, lanes) / max(height, 1)
    for one in plan.passes:
        per_row += _pass_cost(one, plan.vectors.get(one.loops), plan.tiles, lanes, common)
        if plan.columns:
            per_row += 2 * len(one.totals) * _turns(one.loops, plan.columns, lanes)
            per_row += work_cost(per_row_values(one), (plan.columns,)) * _turns((), plan.columns, lanes)
        else:
            per_row += _FOLD_COST * len(one.totals)
            per_row += work_cost(per_row_values(one), plan.rows[-1:]) / (lanes if plan.batched else 1)
    return per_row * _turns(plan.rows, None, lanes)


def _pass_cost(
    one: Pass, vector: Var | None, tiles: Container[Access], lanes: int, at_hand: Container[Expr] = ()
) -> float:
    moving = (vector,) if vector else ()
    per_turn = work_cost(one.roots, moving, at_hand) + len(one.totals) + len(one.stores)
    pairs = interleaved(one, vector)
    alone = [store.access for store in one.stores if store not in pairs and store not in pairs.values()]
    per_turn += _INTERLEAVING_COST * len(pairs)
    computed = operands_first(one.roots, lambda expr: expr.is_total or expr in at_hand)
    loads = [expr.detail for expr in computed if expr.op == "load" and expr not in at_hand]
    for accesses, are_loads in ((loads, True), (alone, False)):
        # Better to transpose what is loaded: if it is only moved, it then needs no tile.
        tiled_cost = _TILED_ACCESS_COST * max(lanes // _TRANSPOSE_SIDE, 1) + 2 * (not are_loads)
        if vector:
            per_turn += sum(
                tiled_cost if access in tiles else access_cost(access, vector, lanes, are_loads)
                for access in accesses
            )
    return per_turn * _turns(one.loops, vector, lanes)


def _turns(loops: Loops, vector: Var | None, lanes: int) -> float:
    # A partial vector costs more than a whole one.
    turns = guess(vector.extent) // lanes + 1.5 * (guess(vector.extent) % lanes > 0) if vector else 1
    for loop in loops:
        turns *= 1 if loop == vector else guess(loop.extent)
    return turns


def _with_blocks(option: Schedule, divisible: Loops) -> Schedule:
    """From the inside out, a task takes whole loops until it is big enough to hide its own set-up."""
    inside = total(one.extent for one in option.passes)
    wishes: dict[Var, int] = {}
    if option.columns:
        revisited = sum(bool(one.loops) for one in option.passes) > 1
        size = sum(guess(one.extent) for one in option.passes)
        columns = TASK_SIZE * 4 // size // _GUESSED_EXTENT * _GUESSED_EXTENT if revisited else _MOST_COLUMNS
        wishes[option.columns] = min(max(columns, _GUESSED_EXTENT), _MOST_COLUMNS)
        is_wide = guess(option.columns.extent, _MOST_SPREAD_COLUMNS) > _MOST_COLUMNS
        if (
            is_wide
            and not revisited
            and any(gains_from_jamming(one, option.columns) for one in option.passes)
        ):
            wishes[option.columns], option = _MOST_SPREAD_COLUMNS, replace(option, spread=option.columns)
    elif vector := next((v for v in option.vectors.values() if v in divisible), None):
        inside = 1
        wishes[vector] = TASK_SIZE
        if option.tiles:
            narrow = guess(option.rows[-1].extent) < _TILE_ROWS
            wishes[vector] = _TILE_SIZE // (_TRANSPOSE_SIDE if narrow else _TILE_ROWS)
    if option.batched:
        wishes[option.rows[-1]] = BATCH_ROWS
    elif option.tiles and not option.columns:
        widest = max(v.extent if isinstance(v.extent, int) else _TILE_SIZE for v in option.tiles.values())
        wishes[option.rows[-1]] = max(_TILE_SIZE // widest // _TILE_ROWS, 1) * _TILE_ROWS
        if is_bare_transpose(option) and not all(isinstance(var.extent, int) for var in wishes):
            wishes = dict.fromkeys(wishes, _BARE_SIDE)
    shrinks = option.rows[-1:] if option.batched and not option.tiles and not shares_a_vector(option) else ()
    blocks, weights = {}, {}
    for var in dict.fromkeys([*wishes, *reversed(option.rows)]):
        steps = wishes.get(var) or steps_to_fill(inside)
        if not isinstance(inside, int) and steps > 1 and (var not in wishes or var in shrinks):
            weights[var] = inside
        if var in weights or var == option.spread or not isinstance(var.extent, int) or steps < var.extent:
            blocks[var] = steps
        inside *= min(steps, var.extent) if isinstance(var.extent, int) and var not in weights else var.extent
    return replace(option, blocks=dict(reversed(blocks.items())), weights=weights)


def steps_to_fill(weight: Dim) -> int:
    """The most steps of `weight` elements that a task may take."""
    return max(TASK_SIZE // least(weight), 1)


def least(extent: Dim) -> int:
    """What it is with every size at 1, but no less than that."""
    return max(size_of(extent, dict.fromkeys(symbols_in([extent]), 1)), 1)


def is_bare_transpose(plan: Schedule) -> bool:
    """Whether the stage only moves floats from one tile's load to a contiguous store."""
    match plan.passes:
        case [one] if len(one.roots) == len(one.stores) == 1 and one.stores[0].value.op == "load":
            source, target = one.stores[0].value.detail, one.stores[0].access
            var = plan.tiles.get(source)
            return var is not None and target.dtype == source.dtype and target.index.stride(var) == 1
    return False
