"""Symbols for the extents that are no polynomial in a model's own: minima, broadcasts, the unknown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgraph.onnx_io.slice_pad import clamped
from opgraph.ops.dims import (
    Dim,
    Quotient,
    Shape,
    exact_quotient,
    floor_quotient,
    never_negative,
    size_of,
    solutions,
    substituted,
    symbol,
    symbols_in,
)
from opgraph.ops.layout import TO_THE_END, ShapeError

DEFAULT_SIZE = 128


def place_of(value: str, axis: int) -> str:
    """The symbol of an extent that is known to equal no other."""
    return f"{value}[{axis}]"


class Extents:
    """A symbol is named for its expression, so that equal expressions get one symbol."""

    def __init__(self, sizes: Mapping[str, int], implied: Mapping[str, Dim]) -> None:
        self.sizes = dict(sizes)
        self.implied = dict(implied)
        """What a symbol of ours is taken to equal, since an op pairs the two."""
        self._given = frozenset(sizes)
        self._guessed: set[str] = set()
        """The symbols whose size no run has shown."""
        self._own: dict[str, int] = {}
        """The symbols that are not the model's inputs', numbered as they were made."""
        self._broadcast_from: dict[Dim, set[Dim]] = {}

    def size(self, dim: Dim) -> int:
        return size_of(dim, self.sizes)

    def named(self, name: str, size: int = DEFAULT_SIZE) -> Dim:
        if name in self.implied:
            # What it implies may in turn imply a symbol that this walk has not met.
            value = substituted(self.implied[name], self.implied)
            if all(each in self.sizes for each in symbols_in([self.implied[name], value])):
                return value
        if name not in self.sizes:
            self.sizes[name] = size
            self._guessed.add(name)
        if name not in self._given:
            self._own.setdefault(name, len(self._own))
        return symbol(name)

    def assume_equal(self, first: Dim, second: Dim) -> dict[str, Dim]:
        """What to put for a symbol or a quotient to make them equal. Nothing, if that is no good guess.

        A symbol of ours is `implied` for the next walk, even if its size was guessed otherwise. Other
        extents are taken to be equal only where they meet, and only if they are at the sizes to decide for.
        """
        sizes = self.size(first), self.size(second)
        options = dict(solutions(first - second))
        latest = max(symbols_in([first - second]), key=lambda name: self._own.get(name, -1), default="")
        may_be_equal = sizes[0] == sizes[1] or (latest in self._guessed and 1 not in sizes)
        if latest in self._own and latest in options and may_be_equal:
            value = options[latest]
            if latest not in symbols_in([value]) and self.size(value) > 0:
                self.implied.setdefault(latest, value)
                return {latest: value}
        if sizes[0] != sizes[1] or not options:
            return {}
        name = max(options, key=lambda name: (isinstance(name, Quotient), name))
        return {name: options[name]}

    def unknown(self, value: str, axis: int, size: int = DEFAULT_SIZE) -> Dim:
        """An extent that is known to equal no other."""
        return self.named(place_of(value, axis), size)

    def floor_quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        if (exact := exact_quotient(dividend, divisor)) is not None:
            return exact
        if isinstance(divisor, int) and divisor > 0:
            return floor_quotient(dividend, divisor)
        return self.named(f"({dividend}) // ({divisor})", self.size(dividend) // self.size(divisor))

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """Of two extents, so neither is negative."""
        if a == 0 or never_negative(b - a):
            return a
        if b == 0 or never_negative(a - b):
            return b
        return self.named(f"min({', '.join(sorted(map(str, (a, b))))})", min(self.size(a), self.size(b)))

    def sliced(self, extent: Dim, start: Dim, end: Dim, step: int) -> Dim:
        """How many of `extent` elements a Slice keeps."""
        if isinstance(extent, int) and isinstance(start, int) and isinstance(end, int):
            return len(clamped(start, end, step, extent))
        if step < 0:
            if start != -1 or not isinstance(end, int) or end > -TO_THE_END:
                raise ShapeError("only a whole axis is followed backwards")
            return self.floor_quotient(extent - step - 1, -step)
        first, last = self._position(start, extent), self._position(end, extent)
        length = last - first
        if first != 0 and last != extent and not never_negative(length):
            length = self.named(f"max({length}, 0)", max(self.size(length), 0))
        return self.floor_quotient(length + step - 1, step)

    def _position(self, bound: Dim, extent: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= TO_THE_END:
            return extent if bound > 0 else 0
        if bound == extent or never_negative(bound):
            return self.minimum(bound, extent)
        if never_negative(-bound):
            return extent - self.minimum(-bound, extent)
        raise ShapeError("a bound may count from either end")

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """The result's shape, also where only the run shows which operand is stretched."""
        backs = range(max(map(len, shapes)), 0, -1)
        return tuple(self._common({s[-back] for s in shapes if len(s) >= back} - {1}) for back in backs)

    def _common(self, dims: set[Dim]) -> Dim:
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if len(numbers) > 1:
            raise ShapeError(f"extents {numbers} do not broadcast")
        if numbers or len(dims) < 2:
            return numbers[0] if numbers else next(iter(dims), 1)
        sources = {source for dim in dims for source in self._broadcast_from.get(dim, {dim})}
        if len(sources) == 1:
            return sources.pop()
        common = self.named(
            f"broadcast({', '.join(sorted(map(str, sources)))})", max(map(self.size, sources))
        )
        self._broadcast_from[common] = sources
        return common
