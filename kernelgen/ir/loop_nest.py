"""The loop nest that both targets schedule.

    for each stage:                 stages read only inputs, so they may run in any order, or at once
        for each of its rows:       rows are independent too
            for each pass:          in order: a pass may use the totals of earlier ones
                for its loops:      accumulate its totals, and make its stores

Row variables are named i0, i1, .. and each pass's j0, j1, .., outermost first. Equal expressions are
one object, so two passes with equal loops share a value exactly when they hold the same `Expr`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from hostutil.errors import FusemineError
from kernelgen.ir.indices import Index, Lookup, Var
from opgraph.fusion.group import Group
from opgraph.ops.dims import Dim, product

KINDS = {
    "f32": "float", "f16": "float", "bf16": "float",
    "i32": "int", "i8": "int", "u8": "int", "i64": "long", "bool": "bool",
}  # fmt: skip
"""What each element type is computed in: float32, int32, int64 or a truth value."""

TOTALS = {
    "row_sum": ("add", 0.0),
    "row_product": ("mul", 1.0),
    "row_max": ("max", -np.inf),
    "row_min": ("min", np.inf),
    "row_peak": ("peak", -np.inf),
    "dot": ("add", 0.0),
}
"""Each reduction's primitive and starting value. `peak` is a max that is free to drop a NaN.

The body of a `dot` is always a `mul` of its two `factors`. It may be computed as a `row_sum` is, or
with fused multiply-adds and in any order.
"""


class Unsupported(FusemineError):
    """The group is legal, but no sensible kernel can be generated for it."""


@dataclass(frozen=True)
class Access:
    buffer: str
    """An input or output of the group, or a schedule's own scratch."""
    dtype: str
    index: Index
    guards: tuple[Index, ...] = ()
    """Only loads have any. Unless each is negative, `index` may lie outside the buffer: the load then
    gives 0 and must read nothing. Padding other than 0 is a `where` on `below` of the same indices."""

    @property
    def vars(self) -> frozenset[Var]:
        return self.index.vars.union(*(guard.vars for guard in self.guards))


@dataclass(frozen=True, eq=False)
class Expr:
    """A scalar. Make one with `make`.

    | op              | args  | detail                                      |
    | const           |       | a float's 32 bits, or the integer           |
    | size            |       | a run-time `Dim`, as a float                |
    | load            |       | an `Access`                                 |
    | below           |       | an `Index`: true where it is negative       |
    | index           |       | an `Index`, as a float                      |
    | a key of TOTALS | body  | the loops that it reduces over              |
    | a primitive     | args  | None                                        |
    """

    op: str
    kind: str
    args: tuple[Expr, ...]
    detail: Any
    vars: frozenset[Var]
    """The loops that its value depends on."""
    depth: int
    """How many passes must finish before it can be computed."""

    @property
    def is_total(self) -> bool:
        return self.op in TOTALS

    @property
    def factors(self) -> tuple[Expr, Expr]:
        """Of a `dot`: a matmul's left and right operands, or a convolution's image and weights."""
        left, right = self.args[0].args
        return left, right

    @property
    def value(self) -> float:
        """Of a `const`."""
        return float(np.uint32(self.detail).view(np.float32)) if self.kind == "float" else int(self.detail)


_made: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def make(op: str, kind: str, *args: Expr, detail: Hashable = None) -> Expr:
    key = (op, kind, args, detail)
    if (expr := _made.get(key)) is None:
        free = frozenset[Var]().union(*(arg.vars for arg in args))
        if isinstance(detail, Access | Index):
            free = detail.vars
        depth = max((arg.depth for arg in args), default=0)
        if isinstance(detail, tuple):
            free, depth = free - set(detail), depth + 1
        expr = _made[key] = Expr(op, kind, args, detail, free, depth)
    return expr


def constant(value: float, kind: str) -> Expr:
    with np.errstate(over="ignore"):
        return make(
            "const", kind, detail=int(np.float32(value).view(np.uint32) if kind == "float" else value)
        )


def load(access: Access) -> Expr:
    return make("load", KINDS[access.dtype], detail=access)


def operands_first(
    roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda e: e.is_total
) -> Iterator[Expr]:
    """Each expression under `roots` once. Where `stop` holds, it gives the expression but not its args."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, args_done = stack.pop()
        if args_done:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack += [] if stop(expr) else [(arg, False) for arg in reversed(expr.args)]


@dataclass(frozen=True)
class Store:
    access: Access
    """Its index is a plain sum of strides, and holds every loop around the store."""
    value: Expr


@dataclass(frozen=True)
class Pass:
    loops: tuple[Var, ...]
    totals: tuple[Expr, ...]
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Expr]:
        """What each turn of the loops computes."""
        return [total.args[0] for total in self.totals] + [store.value for store in self.stores]

    @property
    def loads(self) -> list[Access]:
        return [expr.detail for expr in operands_first(self.roots) if expr.op == "load"]

    @property
    def extent(self) -> Dim:
        return product(loop.extent for loop in self.loops)


@dataclass(frozen=True)
class Stage:
    """Without reductions, a stage is either rows and one pass with no loops, or several short passes."""

    rows: tuple[Var, ...]
    passes: tuple[Pass, ...]

    @property
    def reduces(self) -> bool:
        return any(one.totals for one in self.passes)

    @property
    def row_count(self) -> Dim:
        return product(row.extent for row in self.rows)


@dataclass(frozen=True)
class Check:
    """The kernel must report an error if, at any turn of `loops`, the integer that `lookup` reads lies
    outside `range(-lookup.extent, lookup.extent)`. The loops are named i0, i1, ..

    A gather's checks cover all of its indices, needed or not. A lookup is safe by itself, so checks may
    run before, after or beside the stages, and be shared out. Only a table with no rows has no safe row.
    """

    loops: tuple[Var, ...]
    lookup: Lookup


@dataclass(frozen=True)
class Nest:
    group: Group
    stages: tuple[Stage, ...]
    checks: tuple[Check, ...] = ()
