"""Index arithmetic: positions in a tensor as sums of loop variables times strides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from opgraph.ops.dims import Dim, never_negative


@dataclass(frozen=True)
class Var:
    """A loop variable that runs over `range(extent)`."""

    name: str
    extent: Dim


@dataclass(frozen=True)
class Derived:
    """An index that no loop runs over. It is rare and slow, and stays within `range(extent)`."""

    op: str
    """`div` or `mod` by `bound`, or `clamp` into `range(bound)`. No finished nest holds a `pad`."""
    index: Index
    bound: Dim
    extent: Dim
    inherent: bool = False
    """The op needs it even when it runs alone, as a resize does."""


@dataclass(frozen=True)
class Lookup:
    """A gather's index: the integer at `index` in the input `buffer`. A negative one counts from the end.

    It stays within `range(extent)` whatever the input holds: one that is out of range stands for 0.
    Reporting that is left to the nest's checks.
    """

    buffer: str
    dtype: str
    index: Index
    extent: Dim


Atom = Var | Derived | Lookup


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Atom, Dim], ...] = ()
    """Each atom with its stride, in elements."""
    offset: Dim = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index() if atom.extent == 1 else Index(((atom, 1),))

    @staticmethod
    def sum(terms: Iterable[tuple[Atom, Dim]], offset: Dim = 0) -> Index:
        strides: dict[Atom, Dim] = {}
        for atom, stride in terms:
            strides[atom] = strides.get(atom, 0) + stride
        kept = (term for term in strides.items() if term[1] != 0)
        return Index(
            tuple(sorted(kept, key=lambda t: t[0].name if isinstance(t[0], Var) else repr(t))), offset
        )

    def __add__(self, other: Index | Dim) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        if self.terms and other.terms:
            return Index.sum(self.terms + other.terms, self.offset + other.offset)
        return Index(self.terms or other.terms, self.offset + other.offset)

    def __mul__(self, factor: Dim) -> Index:
        if factor in (0, 1):
            return self if factor else Index()
        return Index(tuple((atom, stride * factor) for atom, stride in self.terms), self.offset * factor)

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*([a] if isinstance(a, Var) else a.index.vars for a, _ in self.terms))

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    @property
    def is_tangled(self) -> bool:
        """Whether it divides or clamps at run time only because ops were fused."""
        inner = [atom for atom, _ in self.terms if not isinstance(atom, Var)]
        return any(
            atom.index.is_tangled or (isinstance(atom, Derived) and not atom.inherent) for atom in inner
        )

    def stride(self, var: Var) -> Dim | None:
        """How far one step of `var` moves the index, or None if that varies."""
        if any(not isinstance(atom, Var) and var in atom.index.vars for atom, _ in self.terms):
            return None
        return dict(self.terms).get(var, 0)

    def bounds(self) -> tuple[Dim, Dim]:
        """The least and the greatest value."""
        low = high = self.offset
        for atom, stride in self.terms:
            reach = stride * (atom.extent - 1)
            low, high = (low, high + reach) if never_negative(stride) else (low + reach, high)
        return low, high

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        terms: list[tuple[Atom, Dim]] = []
        offset = self.offset
        for atom, stride in self.terms:
            if not isinstance(atom, Var):
                terms.append((replace(atom, index=atom.index.substitute(values)), stride))
            elif (value := values.get(atom)) is None:
                terms.append((atom, stride))
            else:
                terms += [(inner, step * stride) for inner, step in value.terms]
                offset += value.offset * stride
        return Index.sum(terms, offset)
