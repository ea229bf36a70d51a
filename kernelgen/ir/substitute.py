"""Expressions with other values for their loop variables."""

from __future__ import annotations

from collections.abc import Mapping

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, make, operands_first


def substituted_access(access: Access, values: Mapping[Var, Index]) -> Access:
    guards = tuple(guard.substitute(values) for guard in access.guards)
    return Access(access.buffer, access.dtype, access.index.substitute(values), guards)


def substituted(root: Expr, values: Mapping[Var, Index], done: dict[Expr, Expr] | None = None) -> Expr:
    """`done` holds what has been rewritten so far, and gains the rest. Any total must be in it already."""
    done = {} if done is None else done
    for expr in operands_first([root], done.__contains__):
        if expr in done:
            continue
        detail = expr.detail
        if isinstance(detail, Access):
            detail = substituted_access(detail, values)
        elif isinstance(detail, Index):
            detail = detail.substitute(values)
        done[expr] = make(expr.op, expr.kind, *map(done.__getitem__, expr.args), detail=detail)
    return done[root]


def substituted_total(total: Expr, values: Mapping[Var, Index]) -> Expr:
    """Of a total whose body holds no other."""
    return make(total.op, total.kind, substituted(total.args[0], values), detail=total.detail)
