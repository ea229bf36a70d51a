"""What a stage's passes accumulate and share: values to keep in registers, and totals to take in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr, Pass, Store, constant, make, operands_first
from kernelgen.ir.op_formula import primitive
from opgraph.ops.dims import product

_ACCUMULATORS = {
    "row_sum": "RowSum",
    "row_product": "RowProduct",
    "row_max": "RowMax",
    "row_min": "RowMin",
    "row_peak": "RowPeak",
    "dot": "RowSum",
}
ACCUMULATOR_FLOATS = 3
"""The size of the largest accumulator in the prelude."""


@dataclass(frozen=True)
class Accumulation:
    total: Expr
    accumulator: str
    """A type in the prelude."""
    element: Expr


@dataclass(frozen=True)
class TeamPass:
    loops: tuple[Var, ...]
    accumulations: tuple[Accumulation, ...]
    stores: tuple[Store, ...]
    saves: tuple[Expr, ...] = ()
    """What it keeps for later passes."""
    restores: tuple[Expr, ...] = ()
    """What earlier passes kept for it."""

    @property
    def roots(self) -> list[Expr]:
        return [*(one.element for one in self.accumulations), *(s.value for s in self.stores), *self.saves]

    @property
    def totals_used(self) -> list[Expr]:
        return [expr for expr in operands_first(self.roots) if expr.is_total]

    @property
    def computed(self) -> list[Expr]:
        """All that it needs, but for what lies under a total or a restored value."""
        return list(operands_first(self.roots, lambda expr: expr.is_total or expr in self.restores))


def team_pass(one: Pass) -> TeamPass:
    accumulations = (Accumulation(total, _ACCUMULATORS[total.op], total.args[0]) for total in one.totals)
    return TeamPass(one.loops, tuple(accumulations), one.stores)


def keeping_values(passes: Sequence[TeamPass], vector_vars: Sequence[Var | None]) -> list[TeamPass]:
    """No pass computes an element that an earlier one had. `vector_vars` holds each pass's, in order."""
    makers: dict[tuple[tuple[Var, ...], Expr], int] = {}
    result = list(passes)
    for at, (one, var) in enumerate(zip(passes, vector_vars, strict=True)):
        earlier = tuple(expr for loops, expr in makers if loops == one.loops)
        needed = replace(one, restores=earlier).computed
        result[at] = replace(one, restores=tuple(expr for expr in needed if expr in earlier))
        for expr in needed:
            if expr.vars.intersection(one.loops) and (var is None or var in expr.vars):
                maker = makers.setdefault((one.loops, expr), at)
                if maker != at and expr not in result[maker].saves:
                    result[maker] = replace(result[maker], saves=(*result[maker].saves, expr))
    return result


def most_kept(passes: Sequence[TeamPass]) -> int:
    """How many values of one element are held at once between passes."""
    return max(
        len(
            {(one.loops, expr) for one in passes[:at] for expr in one.saves}
            & {(one.loops, expr) for one in passes[at:] for expr in one.restores}
        )
        for at in range(len(passes))
    )


def in_fewer_passes(passes: Sequence[TeamPass]) -> list[TeamPass]:
    """For rows that each pass must read again: a softmax's sum, or a variance, joins the pass before."""
    homes = {one.total: at for at, each in enumerate(passes) for one in each.accumulations}
    moved: list[list[Accumulation]] = [[] for _ in passes]
    for each in passes:
        for one in each.accumulations:
            online, partner = _online(one.total) or (one, one.total)
            moved[homes[partner]].append(online)
    merged = (replace(each, accumulations=tuple(own)) for each, own in zip(passes, moved, strict=True))
    return [each for each in merged if each.accumulations or each.stores]


def in_launches(passes: Sequence[TeamPass]) -> list[list[TeamPass]]:
    """When blocks share a row, a total is ready only in the launch after the one that accumulates it."""
    launches: list[list[TeamPass]] = [[]]
    for each in passes:
        if any(one.total in each.totals_used for earlier in launches[-1] for one in earlier.accumulations):
            launches.append([])
        launches[-1].append(each)
    return launches


def _online(total: Expr) -> tuple[Accumulation, Expr] | None:
    """The one-pass form of `total`, if it has one, and the total that it can be taken beside."""
    body = total.args[0]
    if total.op != "row_sum" or len(set(body.args)) != 1 or body.args[0].op != "sub":
        return None
    element, centre = body.args[0].args
    if body.op in ("exp", "exp_negative") and centre.op in ("row_max", "row_peak"):
        if (centre.args, centre.detail) == ((element,), total.detail):
            return Accumulation(total, "OnlineExpSum", element), centre
    elif body.op == "mul":
        row_sum = make("row_sum", "float", element, detail=total.detail)
        if centre is _mean(row_sum):
            return Accumulation(total, "OnlineSquares", element), row_sum
    return None


def _mean(row_sum: Expr) -> Expr:
    length = product(loop.extent for loop in row_sum.detail)
    divisor = constant(length, "float") if isinstance(length, int) else make("size", "float", detail=length)
    return primitive("div", row_sum, divisor)
