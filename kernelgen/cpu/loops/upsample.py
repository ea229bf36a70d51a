"""Other loops for a stage whose short rows repeat its operands, as those of an upsampling do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from kernelgen.cpu.loops.gather_indices import lookups_in
from kernelgen.cpu.loops.schedule import cost_of
from kernelgen.ir.indices import Derived, Index, Var
from kernelgen.ir.loop_nest import Expr, Pass, Stage, Store
from kernelgen.ir.substitute import substituted, substituted_access

_MOST_REPEATS = 4
_MOST_STORES = 16
_WORTH_UNROLLING = 0.8
"""Of the cost with loops. More streams and more code have a price that a count of instructions misses."""


def without_short_rows(stage: Stage, lanes: int) -> Stage:
    """The stage as it is, or with its last two rows as one, or with its repeats unrolled."""
    loads = [access for one in stage.passes for access in one.loads]
    if any(access.guards or lookups_in(access.index) for access in loads):
        return stage
    looped = [stage, *_merged(stage, lanes)]
    ways = [(1.0, way) for way in looped] + [
        (_WORTH_UNROLLING, way) for one in looped for way in _unrolled(one)
    ]
    return min(ways, key=lambda way: cost_of(way[1], lanes) / way[0])[1] if len(ways) > 1 else stage


def _merged(stage: Stage, lanes: int) -> Iterator[Stage]:
    """A last row that cannot fill the lanes joins the one before it."""
    if len(stage.rows) < 2 or not isinstance(repeats := stage.rows[-1].extent, int) or repeats >= lanes:
        return
    *rows, outer, inner = stage.rows
    merged = Var(outer.name, outer.extent * repeats)
    atoms = (atom for one in stage.passes for load in one.loads for atom, _ in load.index.terms)
    is_resized = any(
        isinstance(atom, Derived) and atom.inherent and outer in atom.index.vars for atom in atoms
    )
    quotient = Index.of(Derived("div", Index.of(merged), repeats, outer.extent, is_resized))
    values = {outer: quotient, inner: Index.of(merged) + quotient * -repeats}
    done: dict[Expr, Expr] = {}
    passes = tuple(
        Pass(one.loops, tuple(substituted(t, values, done) for t in one.totals), _stores(one, values, done))
        for one in stage.passes
    )
    if all(store.access.index.stride(merged) is not None for one in passes for store in one.stores):
        yield Stage((*rows, merged), passes)


def _unrolled(stage: Stage) -> Iterator[Stage]:
    """Each repeat gets a store of its own, and what they have in common is computed once."""
    if any(one.loops for one in stage.passes):
        return
    [one] = stage.passes
    repeats = {
        row: range(row.extent)
        for row in stage.rows[1:]
        if isinstance(row.extent, int) and row.extent <= _MOST_REPEATS
        if any(row not in access.vars and len(access.vars) > 1 for access in one.loads)
    }
    turns = list(itertools.islice(itertools.product(*repeats.values()), _MOST_STORES + 1))
    if repeats and len(turns) * len(one.stores) <= _MOST_STORES:
        values = [{row: Index(offset=at) for row, at in zip(repeats, turn, strict=True)} for turn in turns]
        stores = tuple(store for each in values for store in _stores(one, each, {}))
        yield Stage(tuple(row for row in stage.rows if row not in repeats), (Pass((), (), stores),))


def _stores(one: Pass, values: Mapping[Var, Index], done: dict[Expr, Expr]) -> tuple[Store, ...]:
    return tuple(
        Store(substituted_access(s.access, values), substituted(s.value, values, done)) for s in one.stores
    )
