"""An element of a matmul, conv, window or gather op, from the geometry that its row gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from kernelgen.ir.indices import Derived, Index, Lookup
from kernelgen.ir.loop_nest import Access, Expr, Unsupported, make
from kernelgen.ir.op_formula import Place, length_of, total_of_pieces
from kernelgen.lower.padding import filled, guards_of, padded, unpadded
from kernelgen.lower.split_loops import Domains
from opgraph.graph import Node
from opgraph.ops.dims import Dim, product, row_major_strides
from opgraph.ops.geometry import Affine, Axis, Geometry
from opgraph.type_inference import operand_names


class Source(Protocol):
    domains: Domains

    def at(self, value: str, position: Index) -> Expr: ...

    def note_total(self, total: Expr, node: Node, position: Index) -> None: ...


@dataclass(frozen=True)
class GeometryPlace:
    source: Source
    node: Node
    geometry: Geometry
    position: Index
    """Flat, in the kept loops."""
    step: Index = Index()  # noqa: RUF009 (frozen)
    """Flat, in the reduced loops."""

    def operand(self, name: str) -> list[Expr]:
        if counter := self.geometry.counters.get(name):
            return [make("index", "float", detail=unpadded(self._affine(counter))[0])]
        axes = self.geometry.reads[name]
        steps: list[Dim] = [0] * len(self.geometry.loops)
        position = Index()
        guards: tuple[Index, ...] = ()
        for axis, stride in zip(axes, row_major_strides([axis.extent for axis in axes]), strict=True):
            if axis.outside == "never" and axis.divisor == 1 and not axis.lookup:
                # Walked together, so that axes which follow each other in memory stay one loop.
                for loop, multiple in axis.at.steps:
                    steps[loop] += multiple * stride
                position += axis.at.offset * stride
                continue
            coordinate = self._coordinate(axis)
            if own := guards_of(coordinate, axis.extent) if axis.outside == "pad" else ():
                coordinate, guards = padded(coordinate, axis.extent), guards + own
            position += coordinate * stride
        value = self.node.inputs[operand_names(self.node).index(name)]
        return [filled(self.source.at(value, position + self._walk(steps)), guards, self.geometry.fill)]

    def total(self, op: str, body: Callable[[Place], Expr]) -> Expr:
        pieces = self.source.domains.over(
            f"r{self.node.outputs[0]}_",
            product(self.geometry.reduced),
            lambda step: body(replace(self, step=step)),
        )
        for piece, value in pieces:
            if piece.loops:
                self.source.note_total(make(op, "float", value, detail=piece.loops), self.node, self.position)
        return total_of_pieces(op, [(piece.loops, value) for piece, value in pieces])

    def row_length(self) -> Expr:
        return length_of(product(self.geometry.reduced))

    def _walk(self, steps: list[Dim]) -> Index:
        domains, kept, reduced = self.source.domains, self.geometry.kept, self.geometry.reduced
        outer = domains.walk(self.position, kept, tuple(steps[: len(kept)]))
        return outer + domains.walk(self.step, reduced, tuple(steps[len(kept) :]))

    def _affine(self, affine: Affine) -> Index:
        steps: list[Dim] = [0] * len(self.geometry.loops)
        for loop, multiple in affine.steps:
            steps[loop] += multiple
        return self._walk(steps) + affine.offset

    def _coordinate(self, axis: Axis) -> Index:
        if axis.lookup:
            [element] = self.operand(axis.lookup)
            found = lookup_of(element, axis.extent)
            return Index.of(found) if isinstance(found, Lookup) else Index(offset=found)
        coordinate = self._affine(axis.at)
        if axis.divisor != 1:
            coordinate = self.source.domains.scale_down(coordinate, axis.divisor)
        if axis.outside == "clamp" and guards_of(coordinate, axis.extent):
            return Index.of(Derived("clamp", coordinate, axis.extent, axis.extent, inherent=True))
        return coordinate


def lookup_of(element: Expr, extent: Dim) -> Lookup | int:
    """The row of a table of `extent` rows that `element`, one of a gather's indices, names."""
    if element.op == "to_long" and element.args[0].kind == "int":
        element = element.args[0]
    if element.op == "const" and isinstance(extent, int) and -extent <= element.value < extent:
        return int(element.value) % extent
    if not isinstance(element.detail, Access) or element.detail.guards:
        raise Unsupported("a gather's indices must be read from an input, not computed")
    return Lookup(element.detail.buffer, element.detail.dtype, element.detail.index, extent)
