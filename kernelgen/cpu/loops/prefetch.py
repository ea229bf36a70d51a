"""What a pass along a row asks the cache for, where the CPU's own prefetcher would be late."""

from __future__ import annotations

from dataclasses import replace

from kernelgen.cpu.loops.emit_loops import TASK_SIZE, fitted_steps
from kernelgen.cpu.loops.gather_indices import coming_row
from kernelgen.cpu.loops.schedule import BATCH_ROWS, Schedule, guess
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Pass
from opgraph.ops.dims import Dim, product

# In elements.
_LEAST_PREFETCHED = 32768
_LOOKED_UP_AHEAD = 768
_STRIDED_ROWS_AHEAD = 8


def prefetches(plan: Schedule, one: Pass) -> list[Access]:
    if (
        plan.columns
        or one not in plan.passes
        or not plan.rows
        or len(one.loops) != 1
        or guess(one.extent) > TASK_SIZE
    ):
        return []
    row, [var] = plan.rows[-1], one.loops
    return [*_looked_up(plan, one, row, var), *_streamed(plan, one, row, var)]


def _looked_up(plan: Schedule, one: Pass, row: Var, var: Var) -> list[Access]:
    """The second pass to read a gathered row, or else the only one, asks for a row to come."""
    wanted = []
    for load in (load for load in one.loads if load.index.stride(var) == 1):
        readers = [other for other in plan.passes if load in other.loads][:2]
        rows_ahead = max(_LOOKED_UP_AHEAD // guess(var.extent), len(readers))
        if one is readers[-1] and (coming := coming_row(load, row, rows_ahead)):
            wanted.append(coming)
    return wanted


def _streamed(plan: Schedule, one: Pass, row: Var, var: Var) -> list[Access]:
    """In a running model most tensors start out cold.

    Passes take turns at reading, computing and writing, so each fetches for its neighbours. A lone
    pass fetches the short runs of a strided operand, which look random.
    """
    if guess(product(loop.extent for loop in (*plan.rows, var)), _LEAST_PREFETCHED) < _LEAST_PREFETCHED:
        return []
    alike = [other for other in plan.passes if other.loops == one.loops]
    at = alike.index(one)
    rows_ahead: Dim
    if len(alike) == 1:
        loads, rows_ahead = [a for a in one.loads if a.index.stride(row) != var.extent], _STRIDED_ROWS_AHEAD
    else:
        batch = fitted_steps(row) if row in plan.weights else BATCH_ROWS
        loads, rows_ahead = alike[0].loads if at == 1 else [], batch if plan.batched else 1

    def is_streamed(access: Access) -> bool:
        return access not in plan.tiles and access.index.stride(var) == 1 and bool(access.index.stride(row))

    later = {row: Index.of(row) + rows_ahead}
    stores = [store.access for following in alike[at + 1 : at + 2] for store in following.stores]
    return [
        *(replace(load, index=load.index.substitute(later)) for load in filter(is_streamed, loads)),
        *filter(is_streamed, stores),
    ]
