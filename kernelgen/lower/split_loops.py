"""Finds the loops under which every index is a plain sum of strides.

A tensor starts as one flat loop. When an op needs to divide an index or to compare it, and the
answer is not evident, the loop at fault is split in two nested loops or cut in two ranges, and
the work starts again. So a nest has no more loops than its ops need, and no division or branch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kernelgen.ir.indices import Derived, Index, Var
from opgraph.ops.dims import (
    Dim,
    Shape,
    Symbolic,
    exact_quotient,
    long_division,
    never_negative,
    product,
    terms_of,
    total,
)

T = TypeVar("T")

_CUTS_PER_PIECE = 3
"""Each pass of a normalisation cuts the same row again. Far more cuts than that make a huge kernel."""


class TooManyPieces(Exception):
    """Cutting does not settle the indices: they need real divisions and selects."""


@dataclass(frozen=True)
class Piece:
    """Part of a flat range: `position` covers it as `loops` run, outermost first."""

    loops: tuple[Var, ...]
    position: Index

    def with_var_as(self, var: Var, loops: tuple[Var, ...], value: Index) -> Piece:
        at = self.loops.index(var)
        needed = tuple(loop for loop in loops if loop.extent != 1)
        return Piece(self.loops[:at] + needed + self.loops[at + 1 :], self.position.substitute({var: value}))


@dataclass
class _Refine(Exception):
    var: Var
    ranges: list[tuple[tuple[Var, ...], Index]]
    """For each piece to make: the loops that replace `var`, and its value in terms of them."""


def _split(var: Var, outer_extent: Dim, inner_extent: Dim) -> _Refine:
    outer, inner = Var(var.name + "a", outer_extent), Var(var.name + "b", inner_extent)
    return _Refine(var, [((outer, inner), Index.of(outer) * inner_extent + Index.of(inner))])


def _cut(var: Var, at: Dim) -> _Refine:
    first, second = Var(var.name, at), Var(var.name, var.extent - at)
    return _Refine(var, [((first,), Index.of(first)), ((second,), Index.of(second) + at)])


class Domains:
    def __init__(self, max_pieces: int) -> None:
        """With `max_pieces` 1, nothing is cut, and what is not evident is left to run time."""
        self.max_pieces = max_pieces
        self._cuts_left = _CUTS_PER_PIECE * max_pieces
        self._walks: dict[tuple[Index, Shape, Shape], Index] = {}

    def over(self, name: str, extent: Dim, build: Callable[[Index], T]) -> list[tuple[Piece, T]]:
        """`build` at every position of `range(extent)`, piece by piece."""
        whole = Var(name, extent)
        todo = [Piece(() if extent == 1 else (whole,), Index.of(whole))]
        done: list[tuple[Piece, T]] = []
        while todo:
            piece = todo.pop()
            try:
                done.append((piece, build(piece.position)))
            except _Refine as refine:
                if refine.var not in piece.loops:
                    raise
                todo += [piece.with_var_as(refine.var, *way) for way in reversed(refine.ranges)]
                self._cuts_left -= len(refine.ranges) - 1
                if len(todo) + len(done) > self.max_pieces or self._cuts_left < 0:
                    raise TooManyPieces from None
        return done

    def walk(self, position: Index, extents: Shape, strides: Shape) -> Index:
        """Where a walk over `extents` with `strides` stands after `position` steps."""
        key = (position, extents, strides)
        if (found := self._walks.get(key)) is None:
            found = self._walks[key] = self._walk(*key)
        return found

    def _walk(self, position: Index, extents: Shape, strides: Shape) -> Index:
        runs: list[tuple[Dim, Dim]] = []
        for extent, stride in zip(extents, strides, strict=True):
            if runs and runs[-1][1] == extent * stride:
                runs[-1] = (runs[-1][0] * extent, stride)
            elif extent != 1:
                runs.append((extent, stride))
        result = Index()
        while len(runs) > 1:
            extent, stride = runs.pop()
            position, step = self.divide(position, extent, product(extent for extent, _ in runs))
            result += step * stride
        return result + position * runs[0][1] if runs else result

    def divide(self, index: Index, divisor: Dim, quotient_extent: Dim) -> tuple[Index, Index]:
        """The quotient and the remainder of an index within `range(quotient_extent * divisor)`."""
        if quotient_extent == 1:
            return Index(), index
        whole = [
            (atom, n) for atom, stride in index.terms if (n := exact_quotient(stride, divisor)) is not None
        ]
        rest = index + Index(tuple(whole)) * -divisor
        carried = _floor_quotient(rest.bounds()[0], divisor)
        rest += -carried * divisor
        low, high = rest.bounds()
        if rest == Index() or (never_negative(low) and never_negative(divisor - 1 - high)):
            return Index(tuple(whole), carried), rest
        self._split_at_period(rest, divisor)
        self._cut_at(rest, divisor)
        return (
            Index.of(Derived("div", index, divisor, quotient_extent)),
            Index.of(Derived("mod", index, divisor, divisor)),
        )

    def scale_down(self, index: Index, divisor: int) -> Index:
        """`index // divisor`, for a resize. No loop is cut: each piece would sweep the whole result."""
        low, high = index.bounds()
        carried = _floor_quotient(low, divisor)
        index += -carried * divisor
        # Rounding each factor up keeps this a bound for run-time extents too.
        terms = terms_of(high - carried * divisor)
        last = total(Symbolic(((names, -(-n // divisor)),)) if names else n // divisor for names, n in terms)
        whole = [
            (atom, n) for atom, stride in index.terms if (n := exact_quotient(stride, divisor)) is not None
        ]
        rest = index + Index(tuple(whole)) * -divisor
        low, high = rest.bounds()
        if never_negative(low) and never_negative(divisor - 1 - high):
            return Index(tuple(whole), carried)
        match rest.terms:
            case [(Var() as var, int(stride))] if divisor % stride == 0 and never_negative(
                stride - 1 - rest.offset
            ):
                if repeats := exact_quotient(var.extent, divisor // stride):
                    raise _split(var, repeats, divisor // stride)
        return Index.of(Derived("div", index, divisor, last + 1, inherent=True)) + carried

    def is_below(self, index: Index, bound: Dim) -> bool | None:
        """Whether `index < bound`, or None if that is left to run time."""
        low, high = index.bounds()
        if never_negative(bound - 1 - high):
            return True
        if never_negative(low - bound):
            return False
        self._cut_at(index, bound)
        return None

    def _split_at_period(self, index: Index, divisor: Dim) -> None:
        for var, stride in index.terms:
            period = exact_quotient(divisor, stride if never_negative(stride) else -stride)
            if not isinstance(var, Var) or period is None or period == var.extent:
                continue
            if repeats := exact_quotient(var.extent, period):
                raise _split(var, repeats, period)
            if (
                self.max_pieces > 1
                and isinstance(var.extent, int)
                and isinstance(period, int)
                and var.extent > period
            ):
                raise _cut(var, var.extent // period * period)

    def _cut_at(self, index: Index, bound: Dim) -> None:
        """Cut the loop with the longest stride where the index comes to reach `bound`."""
        if self.max_pieces == 1:
            return
        longest_first = sorted(index.terms, key=lambda t: [(-len(s), -abs(n)) for s, n in terms_of(t[1])])
        for var, stride in longest_first:
            if isinstance(var, Var) and (at := _crossing(index, var, stride, bound)):
                raise _cut(var, at)


def _crossing(index: Index, var: Var, stride: Dim, bound: Dim) -> Dim | None:
    if not never_negative(stride):
        return _crossing(index * -1, var, -stride, 1 - bound)
    low, high = (index + Index.of(var) * -stride).bounds()
    to_touch, to_pass = bound - high, bound - low
    if (
        isinstance(to_touch, int)
        and isinstance(to_pass, int)
        and isinstance(stride, int)
        and isinstance(var.extent, int)
    ):
        steps = (-(-to_touch // stride), -(-to_pass // stride), 1)
        return next(at for at in steps if 0 < at < var.extent)
    at = exact_quotient(to_pass, stride)
    if at is None or at == var.extent or not (never_negative(at) and never_negative(var.extent - at)):
        return None
    return at


def _floor_quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Exact for numbers; otherwise a guess, which the caller checks."""
    if len(terms_of(divisor)) > 1:
        quotient, remainder = long_division(dividend, divisor)
        return quotient if never_negative(remainder) else quotient - 1
    constant = dict(terms_of(dividend)).get((), 0)
    symbolic = (Symbolic((term,)) for term in terms_of(dividend) if term[0])
    quotient = total(exact_quotient(term, divisor) or 0 for term in symbolic)
    return exact_quotient(dividend, divisor) or quotient + (
        constant // divisor if isinstance(divisor, int) else 0
    )
