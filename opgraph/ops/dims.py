"""Extents: a number, or a polynomial in sizes that are known only at run time, and in their quotients."""

from __future__ import annotations

import ast
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


class Quotient(str):
    """A factor that stands for `dividend // divisor`. Made by `floor_quotient`.

    Its text is that division in C, which rounds down since the dividend is never negative.
    """

    dividend: Symbolic
    divisor: int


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
    quotient, remainder = long_division(dividend, divisor)
    return quotient if remainder == 0 else None


def long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """A quotient and what is left, whose first term is no multiple of the divisor's. That must not be 0."""
    lead_names, lead_factor = terms_of(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        names, factor = terms_of(dividend)[0]
        if factor % lead_factor or Counter(lead_names) - Counter(names):
            break
        left = tuple(sorted((Counter(names) - Counter(lead_names)).elements()))
        step = _collect([(left, factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, dividend


def floor_quotient(dividend: Dim, divisor: int) -> Dim:
    """`dividend // divisor`, for a positive divisor. Equal quotients are, as a rule, spelled alike."""
    whole = _collect((names, factor // divisor) for names, factor in terms_of(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(factor for names, factor in rest.terms if names))
    if common > 1:
        return whole + floor_quotient(_collect((s, n // common) for s, n in rest.terms), divisor // common)
    for names, factor in rest.terms:
        if factor == 1 and len(names) == 1 and isinstance(inner := names[0], Quotient):
            others = (rest - symbol(inner)) * inner.divisor
            return whole + floor_quotient(inner.dividend + others, inner.divisor * divisor)
    quotient = Quotient(f"(({rest}) / {divisor})")
    quotient.dividend, quotient.divisor = rest, divisor
    return whole + symbol(quotient)


def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` is certain. False also means 'cannot tell'."""
    negative = [term for term in terms_of(dim) if term[1] < 0]
    for names, factor in negative:
        for at, atom in enumerate(names):
            if isinstance(atom, Quotient):
                # Without its rounding the quotient is no less, and a whole number above -1 is not negative.
                others = (dim - Symbolic(((names, factor),))) * atom.divisor
                unrounded = _collect([(names[:at] + names[at + 1 :], factor)]) * atom.dividend
                bound = others + unrounded + atom.divisor - 1
                return is_tractable([bound]) and never_negative(bound)
    return not negative


def is_tractable(dims: Sequence[Dim]) -> bool:
    """Whether they, and their product, are small as expressions. A chain of ops can double one each time."""
    symbolic = [dim.terms for dim in dims if isinstance(dim, Symbolic)]
    return math.prod(map(len, symbolic)) <= _MAX_TERMS and all(
        abs(factor) < 2**63 and len(names) <= _MAX_DEGREE and sum(map(len, names)) <= _MAX_NAME_LENGTH
        for terms in symbolic
        for names, factor in terms
    )


def atoms_in(dims: Iterable[Dim]) -> list[str]:
    """The symbols and quotients that `dims` are polynomials in, in order of first use."""
    return list(dict.fromkeys(name for dim in dims for names, _ in terms_of(dim) for name in names))


def symbols_in(dims: Iterable[Dim]) -> list[str]:
    """The symbols of `dims`, those inside quotients too, in order of first use."""
    inner = (symbols_in([a.dividend]) if isinstance(a, Quotient) else [a] for a in atoms_in(dims))
    return list(dict.fromkeys(name for names in inner for name in names))


def size_of(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim

    def size(atom: str) -> int:
        return size_of(atom.dividend, sizes) // atom.divisor if isinstance(atom, Quotient) else sizes[atom]

    return sum(factor * math.prod(map(size, names)) for names, factor in dim.terms)


def substituted(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim`, with other extents in place of some symbols or quotients."""
    if isinstance(dim, int):
        return dim

    def value(atom: str) -> Dim:
        if atom not in values and isinstance(atom, Quotient):
            return floor_quotient(substituted(atom.dividend, values), atom.divisor)
        return values.get(atom, symbol(atom))

    return total(product(map(value, names)) * factor for names, factor in dim.terms)


def linear_in(dim: Dim, atom: str) -> tuple[Dim, Dim] | None:
    """The factor and the offset for which `dim` is `factor * atom + offset`, if neither holds `atom`."""
    offset = _collect(term for term in terms_of(dim) if atom not in term[0])
    factor = exact_quotient(dim - offset, symbol(atom))
    if not factor or atom in (*atoms_in([factor]), *symbols_in([factor, offset])):
        return None
    return factor, offset


def solutions(difference: Dim) -> Iterator[tuple[str, Dim]]:
    """Each symbol or quotient that makes `difference` 0 when it is a polynomial in the others, with that."""
    for atom in atoms_in([difference]):
        offset = _collect(term for term in terms_of(difference) if atom not in term[0])
        factor = exact_quotient(difference - offset, symbol(atom))
        if factor and atom not in atoms_in([factor]):
            value = exact_quotient(-offset, factor)
            if value:
                yield atom, value


def row_major_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def read_dim(text: str) -> Dim:
    """The extent that `str` spelled so, in a group's symbols n0, n1... Raises `ValueError`."""
    if len(text) > _MAX_NAME_LENGTH or not re.fullmatch("[-+*/() n0-9]+", text):
        raise ValueError(f"{text[:80]!r} is not an extent")
    try:
        return _dim_of(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text[:80]!r} is not an extent") from None


def _dim_of(tree: ast.expr) -> Dim:
    dim: Dim | None = None
    match tree:
        case ast.Constant(int(number)):
            dim = number
        case ast.Name(name) if re.fullmatch("n[0-9]+", name):
            dim = symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            dim = -_dim_of(operand)
        case ast.BinOp(left, ast.Add(), right):
            dim = _dim_of(left) + _dim_of(right)
        case ast.BinOp(left, ast.Mult(), right):
            dim = _dim_of(left) * _dim_of(right)
        case ast.BinOp(left, ast.Div(), ast.Constant(int(divisor))) if divisor > 0:
            dim = floor_quotient(_dim_of(left), divisor)
    if dim is None or not is_tractable([dim]):
        raise ValueError(f"{ast.unparse(tree)[:80]!r} is not an extent")
    return dim
