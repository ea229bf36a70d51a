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

from kernelgen.indices import Index, Var
from opgraph.dims import Dim, product
from opgraph.errors import FusemineError
from opgraph.group import Group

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
}
"""Each reduction's primitive and starting value. `peak` is a max that is free to drop a NaN."""


class Unsupported(FusemineError):
    """The group is legal, but no sensible kernel can be generated for it."""


@dataclass(frozen=True)
class Access:
    buffer: str
    """An input or output of the group, or a schedule's own scratch."""
    dtype: str
    index: Index


@dataclass(frozen=True, eq=False)
class Expr:
    """A scalar. Make one with `make`.

    | op              | args  | detail                                      |
    | const           |       | a float's 32 bits, or the integer           |
    | size            |       | a run-time `Dim`, as a float                |
    | load            |       | an `Access`                                 |
    | below           |       | an `Index`: true where it is negative       |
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
    def value(self) -> float:
        """Of a `const`."""
        return float(np.uint32(self.detail).view(np.float32)) if self.kind == "float" else int(self.detail)


_made: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def make(op: str, kind: str, *args: Expr, detail: Hashable = None) -> Expr:
    key = (op, kind, args, detail)
    if (expr := _made.get(key)) is None:
        index = detail.index if isinstance(detail, Access) else detail
        free = index.vars if isinstance(index, Index) else frozenset().union(*(arg.vars for arg in args))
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
class Nest:
    group: Group
    stages: tuple[Stage, ...]
