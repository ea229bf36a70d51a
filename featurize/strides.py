"""How an op steps through each of its operands."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from featurize.loop_sizes import Loops
from opgraph.graph import Graph, Node
from opgraph.ops.dims import size_of
from opgraph.ops.layout import Walk, broadcast
from opgraph.ops.table import OPS
from opgraph.type_inference import aligned_shapes, loop_shape

_PANEL = 256
"""A matmul's operand is packed, and so computed, once for about this many rows or columns of the other."""


@dataclass(frozen=True)
class Access:
    result: str
    operand: str
    """The stored value that is read, behind any views."""
    run: int
    """Elements visited before the stride changes."""
    stride: int = 1
    """Of the innermost loop, in elements. 0 repeats one element."""
    offset: int = 0
    reads_per_element: float = 1
    """Operand elements needed for each element of the op's loop. What a run repeats is needed once."""
    indexing: Hashable = None
    """Equal for accesses that visit the same elements in the same order; None for one to one."""

    @property
    def is_strided(self) -> bool:
        return self.stride not in (0, 1)


def accesses_of(group: Graph, node: Node) -> list[Access]:
    """Of a pointwise, reduce or layout node with static shapes. Literals are baked in, and so have none."""
    if node.kind != "layout":
        return list(_broadcasts(group, node))
    if walks := OPS[node.op].walks:
        [operand] = node.inputs
        pairs = zip(node.outputs, walks(group.types[operand].shape, **node.attrs), strict=True)
        return [_walked(group, result, operand, walk) for result, walk in pairs]
    return list(_pieces(group, node))


def _broadcasts(group: Graph, node: Node) -> Iterator[Access]:
    result = node.outputs[0]
    for operand, shape in zip(node.inputs, aligned_shapes(node, group.types), strict=True):
        if not operand or operand in group.literals:
            continue
        if shape == group.types[result].shape:
            yield Access(result, group.storage(operand), group.types[operand].elements)
        else:
            yield _walked(group, result, operand, broadcast(shape, loop_shape(node, group.types)))


def looped_accesses(group: Graph, node: Node, loops: Loops, packs_once: bool) -> Iterator[Access]:
    """Of a matmul, conv, window or gather. A window reads each tap, and a gather only the rows it picks."""
    [result] = node.outputs
    results = group.types[result].elements
    if node.kind == "gather":
        reads = [results, group.types[node.inputs[1]].elements]
    elif node.kind == "window":
        reads = [loops.steps]
    else:
        sides = ((loops.m, loops.n), (loops.n, loops.m))
        panel = loops.steps if packs_once else _PANEL
        reads = [loops.batch * own * loops.k * math.ceil(other / panel) for own, other in sides]
    for slot, operand in enumerate(node.inputs):
        if operand and operand not in group.literals:
            elements = group.types[operand].elements
            # What is left are a bias and a residual, which are read once for each result.
            count = reads[slot] if slot < len(reads) else results
            indexing = None if slot >= len(reads) and elements == results else (result, slot)
            yield Access(result, group.storage(operand), elements, 1, 0, count / results, indexing)


def _walked(group: Graph, result: str, operand: str, walk: Walk) -> Access:
    loops: list[tuple[int, int]] = []
    for dim, step in zip(walk.extents, walk.strides, strict=True):
        extent, stride = size_of(dim, {}), size_of(step, {})
        if extent > 1 and loops and loops[-1][1] == extent * stride:
            loops[-1] = (loops[-1][0] * extent, stride)
        elif extent > 1:
            loops.append((extent, stride))
    run, stride = loops[-1] if loops else (1, 1)
    offset = size_of(walk.offset, {})
    one_to_one = len(loops) <= 1 and stride == 1 and run == group.types[operand].elements
    indexing = None if one_to_one else (offset, *loops)
    return Access(result, group.storage(operand), run, stride, offset, 1 if stride else 1 / run, indexing)


def _pieces(group: Graph, node: Node) -> Iterator[Access]:
    """The operands of Concat and Pad each fill a box inside the result."""
    [result] = node.outputs
    whole = group.types[result]
    for slot, operand in enumerate(node.inputs):
        piece = group.types[operand]
        short_axes = [axis for axis, extent in enumerate(piece.extents) if extent != whole.shape[axis]]
        run = math.prod(piece.extents[max(short_axes, default=0) :])
        share = piece.elements / whole.elements
        indexing = (result, slot) if short_axes else None
        yield Access(result, group.storage(operand), run, reads_per_element=share, indexing=indexing)
