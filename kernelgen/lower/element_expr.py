"""Any element of any value of a group, as an expression over the group's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from kernelgen.ir.indices import Derived, Index, Var
from kernelgen.ir.loop_nest import KINDS, Access, Expr, Unsupported, constant, load
from kernelgen.ir.op_formula import Formula, Place, length_of, primitive, total_of_pieces
from kernelgen.lower.operand_expr import GeometryPlace
from kernelgen.lower.padding import below, unpadded
from kernelgen.lower.split_loops import Domains
from opgraph.fusion.group import Group
from opgraph.graph import Node
from opgraph.ops import layout
from opgraph.ops.dims import Dim, Shape, product, row_major_strides
from opgraph.ops.table import OPS
from opgraph.type_inference import aligned_shapes, geometry_of, loop_shape, operand_names

_MAX_ELEMENTS = 20_000
"""Shifted copies of shifted copies multiply: past this many, the kernel would be absurd."""

Reader = Callable[[Index], Expr]


@dataclass(frozen=True)
class Origin:
    """Where a total of a matmul, conv or window op comes from."""

    node: Node
    span: frozenset[Var]
    """The loops that move through the node's result. Expanded operands may leave the total fewer."""


class Elements:
    """A position is a flat index into a value, so a view changes nothing."""

    def __init__(self, group: Group, domains: Domains) -> None:
        self.group = group
        self.domains = domains
        self.known: defaultdict[str, dict[Index, Expr]] = defaultdict(dict)
        """Every element that has been asked for, by value and position."""
        self.origins: dict[Expr, Origin] = {}
        self._count = 0

    def at(self, value: str, position: Index) -> Expr:
        value = self.group.storage(value)
        if (element := self.known[value].get(position)) is None:
            self._count += 1
            if self._count > _MAX_ELEMENTS:
                raise Unsupported("its ops would be recomputed too many times over")
            element = self.known[value][position] = self._compute(value, position)
        return element

    def note_total(self, total: Expr, node: Node, position: Index) -> None:
        self.origins[total] = Origin(node, position.vars)

    def _compute(self, value: str, position: Index) -> Expr:
        dtype = self.group.types[value].dtype
        if value in self.group.literals:
            return constant(self.group.literals[value].item(), KINDS[dtype])
        if value not in self.group.producer:
            return load(Access(value, dtype, *unpadded(position)))
        node = self.group.nodes[self.group.producer[value]]
        op, slot = OPS[node.op], node.outputs.index(value)
        if op.geometry:
            geometry = geometry_of(node, self.group.types)
            place = GeometryPlace(self, node, geometry, position)
            return Formula(geometry.formula, geometry.numbers, KINDS[dtype]).result(slot, place)
        if op.formula:
            return self._from_formula(node, slot, position)
        shapes = aligned_shapes(node, self.group.types)
        if op.walks:
            walk = op.walks(*shapes, **node.attrs)[slot]
            return self.at(
                node.inputs[0], self.domains.walk(position, walk.extents, walk.strides) + walk.offset
            )
        if node.op in ("Pad", "MirrorPad"):
            return self._padded(node, shapes[0], 0, position)
        parts = [
            (shape[node.attrs["axis"]], self._reader(x)) for x, shape in zip(node.inputs, shapes, strict=True)
        ]
        return self._joined(self.group.types[value].shape, node.attrs["axis"], parts, position)

    def _reader(self, value: str) -> Reader:
        return lambda position: self.at(value, position)

    def _from_formula(self, node: Node, slot: int, position: Index) -> Expr:
        operands = zip(node.inputs, operand_names(node), strict=False)
        kind = next(KINDS[self.group.types[x].dtype] for x, name in operands if name != "condition")
        shape, row = self.group.types[node.outputs[0]].shape, position
        if node.kind == "reduce":
            shape, axes = loop_shape(node, self.group.types), node.attrs["axes"]
            strides = tuple(0 if axis in axes else step for axis, step in enumerate(row_major_strides(shape)))
            if "keepdims" in node.attrs:
                kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
                position = row = self.domains.walk(position, kept, strides)
            else:
                row = self.domains.walk(position, shape, strides)
        return Formula(OPS[node.op].formula, node.attrs, kind).result(
            slot, _Place(self, node, shape, row, position)
        )

    def _padded(self, node: Node, source: Shape, axis: int, position: Index) -> Expr:
        """An element of the operand once its axes from `axis` on are padded."""
        if axis == len(source):
            return self.at(node.inputs[0], position)
        pads, extent = node.attrs["pads"], source[axis]
        before, after = pads[axis], pads[axis + len(source)]
        shape = source[:axis] + layout.pad(source, pads)[axis:]
        outer, inner = product(shape[:axis]), product(shape[axis + 1 :])

        def margin(width: int, first: Dim, mirrored_first: Dim) -> Reader:
            if node.op == "Pad":
                return lambda _: constant(node.attrs["value"], KINDS[self.group.types[node.outputs[0]].dtype])
            start, step = (mirrored_first, -inner) if node.attrs["mode"] == "reflect" else (first, 0)
            extents, strides = (outer, width, inner), (extent * inner, step, 1)
            return lambda within: self._padded(
                node, source, axis + 1, self.domains.walk(within, extents, strides) + start * inner
            )

        parts: list[tuple[Dim, Reader]] = [
            (before, margin(before, 0, before)),
            (extent, lambda within: self._padded(node, source, axis + 1, within)),
            (after, margin(after, extent - 1, extent - 2)),
        ]
        return self._joined(shape, axis, [part for part in parts if part[0] != 0], position)

    def _joined(self, shape: Shape, axis: int, parts: list[tuple[Dim, Reader]], position: Index) -> Expr:
        """An element of `parts`, each given with its extent along `axis`, laid end to end."""
        if len(parts) == 1:
            return parts[0][1](position)
        inner = product(shape[axis + 1 :])
        outer, within = self.domains.divide(position, shape[axis] * inner, product(shape[:axis]))
        undecided: list[tuple[Expr, Expr]] = []
        for number, (extent, read) in enumerate(parts, 1):
            span = extent * inner
            inside = number == len(parts) or self.domains.is_below(within, span)
            if inside and not undecided:
                return read(outer * span + within)
            if inside is not False:
                # Both arms of a select are computed, so each must stay inside its own tensor.
                if not isinstance(span, int):
                    raise Unsupported("it joins tensors of run-time size in a way that loops cannot follow")
                element = read(outer * span + Index.of(Derived("clamp", within, span, span)))
                if inside:
                    break
                undecided.append((below(within + -span), element))
            within += -span
        return reduce(lambda other, arm: primitive("where", *arm, other), reversed(undecided), element)


@dataclass(frozen=True)
class _Place:
    elements: Elements
    node: Node
    shape: Shape
    row: Index
    """The position of the first element of the row that `position` lies in."""
    position: Index

    def operand(self, name: str) -> list[Expr]:
        shapes = aligned_shapes(self.node, self.elements.group.types)
        found = []
        for value, shape, operand in zip(self.node.inputs, shapes, operand_names(self.node), strict=False):
            if value and operand == name:
                found.append(self.elements.at(value, self._position_in(shape)))
        dtype = self.elements.group.types[self.node.inputs[0]].dtype
        return found or [constant(OPS[self.node.op].stand_in(name, dtype), "float")]

    def _position_in(self, shape: Shape) -> Index:
        if shape == self.shape:
            return self.position
        if not shape:
            return Index()
        walk = layout.broadcast(shape, self.shape)
        return self.elements.domains.walk(self.position, walk.extents, walk.strides)

    def total(self, op: str, body: Callable[[Place], Expr]) -> Expr:
        domains, axes, strides = self.elements.domains, self.node.attrs["axes"], row_major_strides(self.shape)
        extents, steps = tuple(self.shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
        pieces = domains.over(
            f"r{self.node.outputs[0]}_",
            product(extents),
            lambda step: body(replace(self, position=self.row + domains.walk(step, extents, steps))),
        )
        return total_of_pieces(op, [(piece.loops, value) for piece, value in pieces])

    def row_length(self) -> Expr:
        return length_of(product(self.shape[axis] for axis in self.node.attrs["axes"]))
