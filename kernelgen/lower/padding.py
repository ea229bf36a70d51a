"""Padded coordinates become guards.

While a group is lowered, a coordinate that may lie in padding is a `pad` atom, so that the ops before
the window see it stay within its axis. Where it reaches a load, it becomes plain strides and guards.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from kernelgen.ir.indices import Derived, Index, Var
from kernelgen.ir.loop_nest import Access, Expr, constant, make
from kernelgen.ir.op_formula import primitive
from opgraph.ops.dims import Dim, never_negative


def guards_of(coordinate: Index, extent: Dim) -> tuple[Index, ...]:
    """What must be negative for `coordinate` to lie in `range(extent)`, where that is not certain."""
    low, high = coordinate.bounds()
    plain, _ = unpadded(coordinate)
    before = () if never_negative(low) else (plain * -1 + -1,)
    return before + (() if never_negative(extent - 1 - high) else (plain + -extent,))


def unpadded(index: Index) -> tuple[Index, tuple[Index, ...]]:
    """`index` without `pad` atoms, and the guards under which the two are equal."""
    if all(isinstance(atom, Var) for atom, _ in index.terms):
        return index, ()
    plain = Index(offset=index.offset)
    guards: list[Index] = []
    for atom, stride in index.terms:
        if isinstance(atom, Var):
            plain += Index.of(atom) * stride
            continue
        inner, inner_guards = unpadded(atom.index)
        guards += inner_guards
        if isinstance(atom, Derived) and atom.op == "pad":
            guards += guards_of(atom.index, atom.bound)
        else:
            inner = Index.of(replace(atom, index=inner))
        plain += inner * stride
    return plain, tuple(dict.fromkeys(guards))


def padded(coordinate: Index, extent: Dim) -> Index:
    """An axis of one element needs no atom: its only coordinate is safe to read."""
    return Index.of(Derived("pad", coordinate, extent, extent))


def below(index: Index) -> Expr:
    return make("below", "bool", detail=unpadded(index)[0])


def filled(value: Expr, guards: tuple[Index, ...], fill: float) -> Expr:
    """`value` where each guard is negative, and `fill` elsewhere."""
    gives_zero = isinstance(value.detail, Access) and set(guards) <= set(value.detail.guards)
    if not guards or (gives_zero and fill == 0):
        return value
    inside = reduce(lambda a, b: primitive("and", a, b), map(below, guards))
    return primitive("where", inside, value, constant(fill, value.kind))
