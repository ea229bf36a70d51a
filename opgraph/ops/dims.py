"""Extents: a number, or a polynomial in sizes that are known only at run time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Monomial = tuple[str, ...]

_MAX_TERMS, _MAX_DEGREE, _MAX_NAME_LENGTH = 256, 32, 1 << 14


@dataclass(frozen=True)
class Symbolic:
    """A sum of integer multiples of products of symbols. Arithmetic gives a plain int when it can."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms_of(other))

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        products = ([*names] if n == 1 and names else [str(n), *names] for names, n in self.terms)
        return " + ".join(" * ".join(factors) for factors in products)


Dim = int | Symbolic
Shape = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    return Symbolic((((name,), 1),))


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    """The terms of `dim`, highest degree first."""
    if isinstance(dim, Symbolic):
        return dim.terms
    return (((), dim),) if dim else ()


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: Counter[Monomial] = Counter()
    for names, factor in terms:
        totals[names] += factor
    kept = sorted(((names, n) for names, n in totals.items() if n), key=lambda t: (-len(t[0]), t[0]))
    return Symbolic(tuple(kept)) if kept and kept[0][0] else totals[()]


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """`dividend / divisor` if that is whole whatever the symbols are."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    lead_names, lead_factor = terms_of(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        names, factor = terms_of(dividend)[0]
        if factor % lead_factor or Counter(lead_names) - Counter(names):
            return None
        left = tuple(sorted((Counter(names) - Counter(lead_names)).elements()))
        step = _collect([(left, factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` is certain. False also means 'cannot tell'."""
    return all(factor >= 0 for _, factor in terms_of(dim))


def is_tractable(dims: Sequence[Dim]) -> bool:
    """Whether they, and their product, are small as expressions. A chain of ops can double one each time."""
    symbolic = [dim.terms for dim in dims if isinstance(dim, Symbolic)]
    return math.prod(map(len, symbolic)) <= _MAX_TERMS and all(
        abs(factor) < 2**63 and len(names) <= _MAX_DEGREE and sum(map(len, names)) <= _MAX_NAME_LENGTH
        for terms in symbolic
        for names, factor in terms
    )


def symbols_in(dims: Iterable[Dim]) -> list[str]:
    """The symbols of `dims`, in order of first use."""
    return list(dict.fromkeys(name for dim in dims for names, _ in terms_of(dim) for name in names))


def size_of(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    return sum(factor * math.prod(sizes[name] for name in names) for names, factor in dim.terms)


def row_major_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
