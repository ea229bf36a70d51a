"""Axes that must grow and shrink together, and a group with one such set at another size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from opgraph.fusion.group import Group
from opgraph.graph import Node
from opgraph.ops.dims import size_of
from opgraph.ops.geometry import along
from opgraph.ops.table import OPS
from opgraph.type_inference import geometry_of, operand_names

Axis = tuple[str, int]
"""A value's name, and one of its axes."""
Extents = tuple[int, ...]


def tied_axes(group: Group) -> dict[Axis, frozenset[Axis]]:
    """For each axis longer than 1, all the axes that the group's ops tie to it, and itself."""
    tied = {
        (value, axis): frozenset({(value, axis)})
        for value, tensor in group.types.items()
        for axis, extent in enumerate(tensor.extents)
        if extent > 1
    }
    for node in group.nodes:
        for operand, result in _links(group, node):
            if operand in tied and result in tied and result not in tied[operand]:
                both = tied[operand] | tied[result]
                tied.update(dict.fromkeys(both, both))
    return tied


def common_extent(group: Group, axes: frozenset[Axis]) -> int:
    """What each of `axes` is a multiple of: for a hidden axis and its heads, the number of heads."""
    return math.gcd(*(group.types[value].extents[axis] for value, axis in axes))


def with_extent(group: Group, axes: frozenset[Axis], extent: int) -> Group:
    """The group with `extent` as the common extent of `axes`. Raises `ShapeError` if an op forbids that."""
    scale = Fraction(extent, common_extent(group, axes))
    shapes = {
        value: tuple(int(n * scale) if (value, axis) in axes else n for axis, n in enumerate(tensor.extents))
        for value, tensor in group.types.items()
    }
    nodes = [
        replace(node, attrs={**node.attrs, **_scaled_attrs(group, node, shapes)}) for node in group.nodes
    ]
    return group.with_shapes([shapes[value] for value in group.inputs], nodes)


def _scaled_attrs(group: Group, node: Node, shapes: Mapping[str, Extents]) -> dict[str, Any]:
    if "shape" in node.attrs:
        return {"shape": shapes[node.outputs[0]]}
    if node.attrs.get("group", 1) > 1:
        return {"group": shapes[node.inputs[0]][1] // group.types[node.inputs[1]].extents[1]}
    if "sizes" in node.attrs:
        return {"sizes": tuple(shapes[value][node.attrs["axis"]] for value in node.outputs)}
    if "starts" in node.attrs:
        old, new = group.types[node.inputs[0]].extents, shapes[node.inputs[0]]
        return {
            side: tuple(
                at * new[axis] // old[axis]
                for axis, at in zip(node.attrs["axes"], node.attrs[side], strict=True)
            )
            for side in ("starts", "ends")
        }
    return {}


def _links(group: Group, node: Node) -> Iterator[tuple[Axis, Axis]]:
    return _OWN_LINKS.get(node.kind, _broadcast_links)(group, node)


def _broadcast_links(group: Group, node: Node) -> Iterator[tuple[Axis, Axis]]:
    for slot, operand in enumerate(node.inputs):
        for result in node.outputs if operand else ():
            pairs = _axis_pairs(node, slot, group.types[operand].extents, group.types[result].extents)
            yield from (((operand, a), (result, b)) for a, b in pairs)


def _loop_links(group: Group, node: Node) -> Iterator[tuple[Axis, Axis]]:
    """The axes that follow one loop of the node's geometry are tied."""
    geometry = geometry_of(node, group.types)
    operands = dict(zip(operand_names(node), node.inputs, strict=False))
    walked = [(operands[name], axes) for name, axes in geometry.reads.items()]
    first: dict[int, Axis] = {}
    for value, axes in [(node.outputs[0], along(geometry.loops, *range(len(geometry.kept)))), *walked]:
        extents = tuple(size_of(axis.extent, {}) for axis in axes)
        for walked_axis, axis in _view_pairs(extents, group.types[value].extents):
            for loop, _ in axes[walked_axis].at.steps if extents[walked_axis] > 1 else ():
                yield first.setdefault(loop, (value, axis)), (value, axis)


def _conv_links(group: Group, node: Node) -> Iterator[tuple[Axis, Axis]]:
    """By the declared shapes, which a blocked layout's geometry does not follow. The window is left free."""
    (image, weights, bias, residual), [result] = (*node.inputs, "", "")[:4], node.outputs
    for axis in range(len(group.types[result].shape)):
        yield (residual, axis), (result, axis)
        yield (image, axis), (weights, 1) if axis == 1 and node.attrs["group"] == 1 else (result, axis)
    yield (weights, 0), (result, 1)
    yield (bias, 0), (result, 1)


_OWN_LINKS = {"matmul": _loop_links, "gather": _loop_links, "conv": _conv_links}


def _view_pairs(operand: Extents, result: Extents) -> list[tuple[int, int]]:
    """Where a view splits or joins axes, the outermost one takes up the change."""
    starts = {math.prod(result[:axis]): axis for axis, extent in enumerate(result) if extent > 1}
    return [
        (axis, starts[before])
        for axis in range(len(operand))
        if (before := math.prod(operand[:axis])) in starts
    ]


def _axis_pairs(node: Node, slot: int, operand: Extents, result: Extents) -> list[tuple[int, int]]:
    """Which axis of a result each axis of an operand becomes."""
    attrs, rank = node.attrs, len(operand)
    if node.kind == "view":
        return _view_pairs(operand, result)
    if OPS[node.op].per_channel and slot:
        return [(0, 1)]
    sources = list(range(rank - len(result), rank))
    if "perm" in attrs:
        sources = list(attrs["perm"])
    elif attrs.get("channels_last"):
        sources = [0, rank - 1, *range(1, rank - 1)] if node.op == "ReorderInput" else [0, *range(2, rank), 1]
    elif len(result) < rank:
        sources = [axis for axis in range(rank) if axis not in attrs.get("axes", (attrs.get("axis"),))]
    return [(source, axis) for axis, source in enumerate(sources) if source >= 0]
