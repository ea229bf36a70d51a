"""Rewrites shape arithmetic so that it reads fewer values, each of which would have to exist in memory.

TorchScript exports every `x.size(0)` as a Shape of that very `x`. An extent is traced back only through ops
that keep it whatever their operands' sizes are, so the rewritten model needs no check at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opgraph.graph import Graph
from opgraph.limits import MAX_RANK
from opgraph.onnx_io.constant_folding import stored_content
from opgraph.onnx_io.node_view import MALFORMED

_MAX_STEPS = 12


class _Extent(NamedTuple):
    value: ir.Value
    axis: int


_Element = _Extent | int | None
"""Of a shape. None is one that is computed in another way."""


class ShapeReads:
    """Each rewrite is in place, and says whether it changed anything."""

    def __init__(self, graph: Graph, names: Iterator[str]) -> None:
        self._graph, self._names = graph, names
        self._known: dict[ir.Value, list[_Element]] = {}

    def hoist(self, reader: ir.Node) -> bool:
        """For a node that picks one extent: takes it from before a projection, or as a constant."""
        [result] = reader.outputs
        match self._elements(result):
            case [_Extent() as extent] if not result.is_graph_output():
                trail = self._trail(extent)
            case _:
                return False
        places = [each for each in trail if isinstance(each, _Extent)]
        stored = [earlier for later, earlier in pairwise(places) if self._is_stored_anyway(earlier, later)]
        shape = self._graph.types[str(result.name)].extents
        if isinstance(source := trail[-1], int):
            new = self._constant(reader, np.full(shape, source))
        elif stored:
            source = stored[-1]
            whole = self._add(reader, "Shape", source.value)
            new = self._add(reader, "Gather", whole, self._constant(reader, np.full(shape, source.axis)))
        else:
            return False
        self._known[new] = [source]
        ir.convenience.replace_all_uses_with(result, new)
        return True

    def copy_own(self, reshape: ir.Node) -> bool:
        """Puts 0 where a Reshape's shape holds the extent that its operand has in that place."""
        x, shape = reshape.inputs
        concat = shape and shape.producer()
        if not (x and concat) or _op(concat) != "Concat" or reshape.attributes.get_int("allowzero"):
            return False
        entries, at = list(concat.inputs), 0
        for place, entry in enumerate(concat.inputs):
            if not (elements := self._elements(entry)):
                break
            if all(self._is_same(each, _Extent(x, axis)) for axis, each in enumerate(elements, at)):
                entries[place] = self._constant(reshape, np.zeros(len(elements)))
            at += len(elements)
        if entries == list(concat.inputs):
            return False
        new = self._add(reshape, "Concat", *entries, axis=0)
        self._known[new] = self._elements(shape)
        reshape.replace_input_with(1, new)
        return True

    def _add(self, before: ir.Node, op: str, *operands: ir.Value | None, **attrs: Any) -> ir.Value:
        result = ir.Value(name=next(self._names))
        assert before.graph is not None
        before.graph.insert_before(
            before, ir.node(op, operands, attrs, outputs=[result], name=next(self._names))
        )
        return result

    def _constant(self, before: ir.Node, content: Any) -> ir.Value:
        return self._add(before, "Constant", value=ir.tensor(np.asarray(content, np.int64)))

    def _is_same(self, element: _Element, extent: _Extent) -> bool:
        return isinstance(element, _Extent) and self._trail(element)[-1] == self._trail(extent)[-1]

    def _shape(self, value: ir.Value | None) -> tuple[Any, ...]:
        return self._graph.types[str(value and value.name)].shape

    def _elements(self, value: ir.Value | None, steps: int = _MAX_STEPS) -> list[_Element]:
        """Of an int64 scalar or vector. Empty if not even their number is known."""
        if value is None or not steps:
            return []
        if value not in self._known:
            self._known[value] = []
            with suppress(*MALFORMED):
                stored = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
                if stored is not None:
                    if stored.dtype == ir.DataType.INT64 and (content := stored_content(stored)) is not None:
                        self._known[value] = content.ravel().tolist()
                    return self._known[value]
                tensor = self._graph.types[str(value.name)]
                if tensor.dtype == "i64" and len(tensor.shape) < 2 and tensor.elements <= MAX_RANK:
                    self._known[value] = [None] * tensor.elements
                    if len(found := self._computed(value, steps - 1)) == tensor.elements:
                        self._known[value] = found
        return self._known[value]

    def _computed(self, value: ir.Value, steps: int) -> list[_Element]:
        if (node := value.producer()) is None or (x := node.inputs[0]) is None:
            return []
        if _op(node) == "Shape":
            kept = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return [_Extent(x, axis) for axis in range(len(self._shape(x)))[kept]]
        operands: list[list[Any]] = [self._elements(each, steps) for each in node.inputs]
        match _op(node), *operands:
            case "Unsqueeze" | "Squeeze" | "Reshape" | "Identity", elements, *_:
                return list(elements)
            case "Concat", *_:
                return [element for elements in operands for element in elements]
            case "Gather", elements, indices if len(self._shape(x)) == 1:
                return [elements[index] for index in indices]
            case "Slice", elements, [int(start)], [int(end)], *rest if rest[1:] in ([], [[1]]):
                return list(elements[start:end])
        return []

    def _trail(self, extent: _Extent) -> list[_Extent | int]:
        """`extent`, and then each earlier place that has the same."""
        trail: list[_Extent | int] = [extent]
        with suppress(*MALFORMED):
            while isinstance(last := trail[-1], _Extent) and len(trail) < _MAX_STEPS:
                if (earlier := self._earlier(*last)) is None:
                    break
                trail.append(earlier)
        return trail

    def _is_stored_anyway(self, earlier: _Extent, later: _Extent) -> bool:
        """Whether `earlier` is the input of a projection, or was found through a Shape of it."""
        node = later.value.producer()
        if node is None or earlier.value not in node.inputs:
            return True
        return _op(node) == "MatMul" and str(node.inputs[1] and node.inputs[1].name) in self._graph.constants

    def _earlier(self, value: ir.Value, axis: int) -> _Element:
        graph, origin = self._graph, value.producer()
        node, back = graph.nodes[graph.producer[str(value.name)]], len(self._shape(value)) - axis
        if node.opaque or origin is None or (x := origin.inputs[0]) is None:
            return None
        if node.op == "Transpose":
            return _Extent(x, node.attrs["perm"][axis])
        if node.op == "Reshape":
            entry = self._elements(origin.inputs[1])[axis]
            return _Extent(x, axis) if entry == 0 else None if entry == -1 else entry
        if node.op == "MatMul" and min(len(self._shape(each)) for each in origin.inputs) > 1:
            if back == 1 and (right := origin.inputs[1]):
                return _Extent(right, len(self._shape(right)) - 1)
            is_kept = back == 2 or len(self._shape(origin.inputs[1])) == 2
            return _Extent(x, len(self._shape(x)) - back) if is_kept else None
        if node.op in ("Add", "Sub", "Mul", "Div"):
            # A bias, or any other operand of too few axes, cannot stretch this one.
            match [each for each in origin.inputs if each and len(self._shape(each)) >= back]:
                case [only]:
                    return _Extent(only, len(self._shape(only)) - back)
        return None


def _op(node: ir.Node | None) -> str:
    return node.op_type if node and not node.domain else ""
