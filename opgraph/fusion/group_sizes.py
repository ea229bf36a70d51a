"""A group's run-time sizes: what its ops need them to be, and where a kernel finds and checks them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opgraph.graph import Graph, Node, with_sizes
from opgraph.ops.dims import (
    Dim,
    Quotient,
    atoms_in,
    linear_in,
    never_negative,
    size_of,
    solutions,
    substituted,
    symbol,
    symbols_in,
)
from opgraph.ops.layout import ShapeError, Unequal, require_equal
from opgraph.ops.tensors import Array, TensorType
from opgraph.type_inference import result_types

_MAX_CHANGES = 64
"""For one node. Each removes a symbol, a quotient or a negative extent."""
_SHIFT_BITS = 31


@dataclass(frozen=True)
class Observed:
    """A number that a kernel is given: an extent of an input, or an element of a size operand."""

    value: str
    at: int
    is_element: bool
    expected: Dim

    def read(self, feeds: Mapping[str, Array]) -> int:
        return int(feeds[self.value].flat[self.at] if self.is_element else feeds[self.value].shape[self.at])


@dataclass(frozen=True)
class Binding:
    """`symbol` is `(source - offset) / factor`, which hold only symbols that are bound before it."""

    symbol: str
    source: Observed
    factor: Dim
    offset: Dim


def observed(group: Graph) -> list[Observed]:
    """All but the fixed extents."""
    extents = ((x, at, dim) for x in group.inputs for at, dim in enumerate(group.types[x].shape))
    found = [Observed(x, at, False, dim) for x, at, dim in extents if not isinstance(dim, int)]
    for x, content in dict.fromkeys(operand for node in group.nodes for operand in node.size_operands):
        found += (Observed(x, at, True, dim) for at, dim in enumerate(content))
    return found


def bindings(numbers: Sequence[Observed]) -> list[Binding]:
    """For each symbol that `numbers` settle."""
    bound: dict[str, Binding] = {}
    pending = sorted(numbers, key=lambda each: len(str(each.expected)))
    while True:
        count = len(bound)
        for each in pending:
            match [name for name in symbols_in([each.expected]) if name not in bound]:
                case [name] if line := linear_in(each.expected, name):
                    bound[name] = Binding(name, each, *line)
        if len(bound) == count:
            return list(bound.values())


def solved(numbers: Sequence[Observed], read: Callable[[Observed], int]) -> dict[str, int]:
    """The size of each symbol, if `read` gives numbers that fit. That is not checked."""
    sizes: dict[str, int] = {}
    for one in bindings(numbers):
        excess = read(one.source) - size_of(one.offset, sizes)
        sizes[one.symbol] = excess // (size_of(one.factor, sizes) or 1)
    return sizes


class SizeSolver:
    """Types a group's nodes in order, and redefines its symbols wherever an op asks more of them.

    Where two extents must agree, one is written in terms of the other. Where an extent could be negative,
    as after a convolution without padding, a symbol becomes the excess over its least size. So every
    stride has a known sign, and the inputs' shapes say all that the kernel assumes.
    """

    def __init__(self, nodes: Sequence[Node], types: Mapping[str, TensorType], sizes: Mapping[str, int]):
        self.nodes, self.types, self.sizes = list(nodes), dict(types), dict(sizes)

    def solve(self) -> None:
        """Raises `ShapeError`."""
        for at in range(len(self.nodes)):
            for _ in range(_MAX_CHANGES):
                try:
                    results = self._results(self.nodes[at])
                except Unequal as unequal:
                    self._equate(unequal)
                    continue
                if not self._shift(dim for tensor in results for dim in tensor.shape):
                    break
            else:
                raise ShapeError("its extents are too involved to follow")
            self.types.update(zip(self.nodes[at].outputs, results, strict=True))

    def _results(self, node: Node) -> list[TensorType]:
        results = result_types(node, self.types)
        if node.op == "Resize":
            # Its attributes are ratios, which must give the sizes that the model asks for.
            for _, sizes in node.size_operands:
                require_equal(sizes, results[0].shape, "its sizes are not known to be those of its scales")
        return results

    def _equate(self, unequal: Unequal) -> None:
        difference = unequal.first - unequal.second
        order = list(self.sizes)
        options = [
            (name, value)
            for name, value in solutions(difference)
            if name in self.sizes and name not in symbols_in([value]) and self._size(value) >= 0
        ]
        if options:
            name, value = max(options, key=lambda pair: (never_negative(pair[1]), order.index(pair[0])))
            del self.sizes[name]
            self._redefine({name: value})
            while self._shift(dim for tensor in self.types.values() for dim in tensor.shape):
                pass
            return
        quotient = next((atom for atom in atoms_in([difference]) if isinstance(atom, Quotient)), None)
        if quotient is None or self._size(difference):
            raise unequal
        values = {}
        for name in symbols_in([quotient.dividend]):
            self.sizes[name], remainder = divmod(self.sizes[name], quotient.divisor)
            values[name] = symbol(name) * quotient.divisor + remainder
        self._redefine(values)

    def _shift(self, dims: Iterable[Dim]) -> bool:
        """Keeps the first of `dims` that may be negative from being so. False if there is none."""
        dim = next((dim for dim in dims if not never_negative(dim)), None)
        if dim is None:
            return False
        if self._size(dim) < 0:
            raise ShapeError("an extent is negative at the sizes to decide for")
        for name, value in solutions(dim):
            if name in self.sizes and name not in symbols_in([value]) and never_negative(value):
                self.sizes[name] -= self._size(value)
                if self.sizes[name] < 0:
                    break
                self._redefine({name: symbol(name) + value})
                return True
        names = symbols_in([dim])

        def shifted(by: int) -> dict[str, Dim]:
            return {name: symbol(name) + by for name in names}

        too_small = 0
        for bit in reversed(range(_SHIFT_BITS)):
            if not never_negative(substituted(dim, shifted(too_small + 2**bit))):
                too_small += 2**bit
        if any(self.sizes[name] <= too_small for name in names):
            raise ShapeError(f"the extent {dim} may be negative")
        self.sizes |= {name: self.sizes[name] - too_small - 1 for name in names}
        self._redefine(shifted(too_small + 1))
        return True

    def _size(self, dim: Dim) -> int:
        return size_of(dim, self.sizes)

    def _redefine(self, values: Mapping[str, Dim]) -> None:
        self.nodes = [with_sizes(node, values) for node in self.nodes]
        self.types = {name: tensor.with_sizes(values) for name, tensor in self.types.items()}
