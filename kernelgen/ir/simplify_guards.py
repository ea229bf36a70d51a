"""Expressions in which some guards are known to hold or to fail, so that padding costs nothing there."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from kernelgen.ir.indices import Index
from kernelgen.ir.loop_nest import TOTALS, Expr, constant, load, make, operands_first

Verdict = Callable[[Index], bool | None]
"""Whether an index is negative, or None if that is left to run time."""


def guards_under(roots: Iterable[Expr]) -> list[Index]:
    loads = (expr.detail for expr in operands_first(roots) if expr.op == "load")
    return list(dict.fromkeys(guard for access in loads for guard in access.guards))


def simplified(root: Expr, verdict: Verdict, done: dict[Expr, Expr] | None = None) -> Expr:
    """`root` holds no total. `done` holds what has been settled so far, and gains the rest."""
    done = {} if done is None else done
    for expr in operands_first([root], done.__contains__):
        if expr not in done:
            done[expr] = _simplified(expr, [done[arg] for arg in expr.args], verdict)
    return done[root]


def adds_nothing(total: Expr, body: Expr) -> bool:
    """Padding adds nothing to a `dot`, even under a weight that is not finite."""
    neutral = constant(TOTALS[total.op][1], "float")
    return body.args[0] is neutral if total.op == "dot" else body is neutral


def _simplified(expr: Expr, args: list[Expr], verdict: Verdict) -> Expr:
    if expr.op == "load":
        verdicts = {guard: verdict(guard) for guard in expr.detail.guards}
        if False in verdicts.values():
            return constant(0, expr.kind)
        return load(replace(expr.detail, guards=tuple(g for g, known in verdicts.items() if known is None)))
    if expr.op == "below" and (known := verdict(expr.detail)) is not None:
        return constant(known, "bool")
    if expr.op == "where" and args[0].op == "const":
        return args[1] if args[0].value else args[2]
    if expr.op == "and":
        for arg, other in (args, args[::-1]):
            if arg.op == "const":
                return other if arg.value else arg
    return make(expr.op, expr.kind, *args, detail=expr.detail)
