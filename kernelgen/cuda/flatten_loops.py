"""Loops as a GPU takes them: flattened, with the contiguous one innermost and cut into vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access
from kernelgen.ir.render import render_dim
from opgraph.ops.dims import Dim, exact_quotient, size_of
from opgraph.ops.tensors import DTYPES

Count = int | str
"""A number, or source text for one that is safe as an operand."""

_VECTOR_BYTES = 16
_SHORTEST_RAGGED = 64
"""In a shorter loop, a last vector that is cut short would be too large a part of the work."""


def count_of(dim: Dim) -> Count:
    if isinstance(dim, int):
        return dim
    return f"({dim})" if " " in str(dim) else render_dim(dim)


def times(*counts: Count) -> Count:
    number = math.prod(count for count in counts if isinstance(count, int))
    texts = [count for count in counts if isinstance(count, str)]
    factors = texts + [str(number)] * (number != 1)
    return number if not texts else f"({' * '.join(factors)})" if factors[1:] else factors[0]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def groups_of(size: int, count: Count) -> Count:
    """How many groups of `size` it takes to hold `count`."""
    if isinstance(count, int):
        return ceil_div(count, size)
    return count if size == 1 else f"(({count} + {size - 1}) / {size})"


def flat_index(loops: Sequence[Var]) -> Index:
    """The loops counted as one, with the last innermost."""
    index = Index()
    for loop in loops:
        index = index * loop.extent + Index.of(loop)
    return index


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


@dataclass(frozen=True)
class Sweep:
    """Each position is `width` neighbouring values of the last loop."""

    loops: tuple[Var, ...]
    width: int = 1

    @property
    def var(self) -> Var | None:
        """The loop that vectors lie along."""
        return self.loops[-1] if self.width > 1 else None

    @property
    def is_ragged(self) -> bool:
        return self.var is not None and exact_quotient(self.var.extent, self.width) is None

    @property
    def counts(self) -> list[Count]:
        """Of positions, along each loop."""
        counts = [count_of(loop.extent) for loop in self.loops]
        if self.var:
            whole = exact_quotient(self.var.extent, self.width)
            counts[-1] = groups_of(self.width, counts[-1]) if whole is None else count_of(whole)
        return counts

    @property
    def positions(self) -> Count:
        return times(*self.counts)

    def positions_at(self, sizes: Mapping[str, int]) -> int:
        return max(1, ceil_div(math.prod(size_of(loop.extent, sizes) for loop in self.loops), self.width))

    def moves_whole(self, access: Access) -> bool:
        """Whether each position's elements are one aligned vector of the buffer."""
        if self.var is None or access.index.stride(self.var) != 1:
            return False
        if any(self.var in guard.vars for guard in access.guards):
            return False
        steps = (access.index.offset, *(stride for atom, stride in access.index.terms if atom != self.var))
        return all(exact_quotient(step, self.width) is not None for step in steps)


def contiguous(var: Var, accesses: Sequence[Access]) -> list[Access]:
    return [access for access in accesses if access.index.stride(var) in (1, -1)]


def contiguous_last(loops: Sequence[Var], accesses: Sequence[Access]) -> tuple[Var, ...]:
    """Neighbouring threads take neighbouring values of the last loop, so it decides what coalesces."""
    best = max(reversed(loops), key=lambda loop: len(contiguous(loop, accesses)), default=None)
    return tuple(sorted(loops, key=lambda loop: loop == best))


def widest_sweep(
    loops: tuple[Var, ...], loads: Sequence[Access], stores: Sequence[Access], *, may_be_ragged: bool = True
) -> Sweep:
    """Vectors of 128 bits, or as near as alignment allows. A load may stay scalar; a contiguous store not."""
    moved = contiguous(loops[-1], [*loads, *stores]) if loops else []
    # Vectors of sixteen bytes would make those of any wider type too long to coalesce.
    item_bytes = min({DTYPES[access.dtype].itemsize for access in moved} - {1}, default=1)
    width = _VECTOR_BYTES // item_bytes if moved else 1
    while width > 1:
        sweep, extent = Sweep(loops, width), loops[-1].extent
        is_long = not isinstance(extent, int) or extent >= _SHORTEST_RAGGED
        if (
            (not sweep.is_ragged or (may_be_ragged and is_long))
            and 2 * sum(map(sweep.moves_whole, moved)) >= len(moved)
            and all(map(sweep.moves_whole, contiguous(loops[-1], stores)))
        ):
            return sweep
        width //= 2
    return Sweep(loops)
