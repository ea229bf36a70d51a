"""A stage with a `dot`, read as a tensor contraction: what both targets tile.

    for batch, m, n:
        for each product:   total = the sum over its k of left(batch, m, k) * right(batch, k, n)
        make the stores, whose values hold the totals as leaves

Each of batch, m and n is any number of loops, even none. Matmuls and dense convolutions both take this form.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Stage, Store, operands_first
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import product, terms_of

Loops = tuple[Var, ...]


@dataclass(frozen=True)
class Product:
    total: Expr
    """The `dot`. A schedule names it in its `Writer` before it computes the stores."""
    left: Expr
    """A float that holds no total, and depends on no loop of n. It may be any expression of loads, guarded
    or not: a transpose, a scale or a convolution's windows are computed while it is packed."""
    right: Expr
    """Likewise, and depends on no loop of m."""

    @property
    def k(self) -> Loops:
        """One loop or more, outermost first."""
        loops: Loops = self.total.detail
        return loops


@dataclass(frozen=True)
class Contraction:
    """Its variables are the stage's own, and `batch`, `m` and `n` share out the stage's rows."""

    batch: Loops
    """The rows that both sides depend on."""
    m: Loops
    """The rows that no right side depends on, outermost first as the left side lies in memory."""
    n: Loops
    """The rows that only right sides depend on, outermost first as the right side lies in memory."""
    products: tuple[Product, ...]
    """Several where they meet in one epilogue. Gate and up have the same `left`; others may differ in `k`."""
    stores: tuple[Store, ...]
    """The epilogue. Each index is a sum of strides over all the rows, in any order."""

    def swapped(self) -> Contraction:
        """The same work with the sides exchanged, for a result that is contiguous along m."""
        products = tuple(Product(one.total, one.right, one.left) for one in self.products)
        return Contraction(self.batch, self.n, self.m, products, self.stores)


def contraction_of(stage: Stage) -> Contraction | None:
    """None for a stage that the ordinary schedules run.

    That includes a `dot` with no loop in n, such as a depthwise convolution's: a tile would reuse nothing.
    """
    totals = [total for one in stage.passes for total in one.totals]
    if not totals or any(total.op != "dot" or total.depth > 1 for total in totals):
        return None
    if any(one.loops and one.stores for one in stage.passes):
        return None
    products = tuple(Product(total, *total.factors) for total in totals)
    lefts, rights = [one.left for one in products], [one.right for one in products]
    in_left, in_right = ({var for side in sides for var in side.vars} for sides in (lefts, rights))
    batch = [row for row in stage.rows if row in in_left and row in in_right]
    m = [row for row in stage.rows if row not in in_right]
    n = [row for row in stage.rows if row in in_right and row not in in_left]
    if not n:
        return None
    stores = tuple(store for one in stage.passes for store in one.stores)
    return Contraction(
        _as_stored(batch, lefts), _as_stored(m, lefts), _as_stored(n, rights), products, stores
    )


def left_key(contraction: Contraction, one: Product) -> Hashable:
    """Equal for two products, of any stages of a nest, whose left sides are the same matrices.

    Batch, m and k are each counted flat, in the order of their loops. So siblings agree although their
    epilogues split m differently, and one packed copy serves them all.
    """
    left, extents = one.left, []
    for name, loops in (("b", contraction.batch), ("m", contraction.m), ("k", one.k)):
        values: dict[Var, Index] = {}
        for at, run in enumerate(runs_of(loops, indices_in([left]))):
            merged = Var(f"{name}{at}", product(loop.extent for loop in run))
            values |= dict.fromkeys(run[:-1], Index()) | {run[-1]: Index.of(merged)}
            extents.append(merged)
        left = substituted(left, values)
    return left, tuple(extents)


def indices_in(roots: Iterable[Expr]) -> list[Index]:
    """Of every load, guard and position under `roots`, short of any total."""
    found: list[Index] = []
    for expr in operands_first(roots):
        if isinstance(expr.detail, Access):
            found += [expr.detail.index, *expr.detail.guards]
        elif isinstance(expr.detail, Index):
            found.append(expr.detail)
    return found


def runs_of(loops: Loops, indices: list[Index]) -> list[list[Var]]:
    """`loops` in runs that every index steps through as it would through one loop."""
    runs = [list(loops[:1])] if loops else []
    for outer, inner in pairwise(loops):
        steps = [(index.stride(outer), index.stride(inner)) for index in indices]
        if all(short is not None and long == short * inner.extent for long, short in steps):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return runs


def _as_stored(loops: list[Var], sides: list[Expr]) -> Loops:
    """Longest stride first, in the load that most of the loops move."""
    loads = [expr.detail.index for expr in operands_first(sides) if expr.op == "load"]
    index = max(loads, key=lambda index: len(index.vars.intersection(loops)), default=Index())

    def order(loop: Var) -> list[tuple[int, int]]:
        return [(-len(names), -abs(factor)) for names, factor in terms_of(index.stride(loop) or 0)]

    return tuple(sorted(loops, key=order))
