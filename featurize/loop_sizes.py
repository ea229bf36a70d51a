"""The sizes of a matmul, conv, window or gather op, read from its geometry."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from opgraph.graph import Graph, Node
from opgraph.ops.dims import size_of
from opgraph.ops.geometry import Axis
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.type_inference import geometry_of


@dataclass(frozen=True)
class Loops:
    """Of a conv too, as the matmul of its windows with its weights. All are 0 where there is no such op."""

    batch: int = 0
    """Results along the loops that both of the first two operands follow."""
    m: int = 0
    """Results along the loops that the second operand does not follow."""
    n: int = 0
    k: int = 0
    """Steps that are summed or compared for each result."""
    taps: int = 0
    """Those of the `k` steps that slide along an axis: the size of a window."""

    @property
    def steps(self) -> int:
        return self.batch * self.m * self.n * self.k


def loops_of(group: Graph, node: Node) -> Loops:
    """For a node with static shapes."""
    geometry = geometry_of(node, group.types)
    extents = [size_of(dim, {}) for dim in geometry.loops]
    kept = set(range(len(geometry.kept)))
    reduced = set(range(len(extents))) - kept

    def size(places: set[int]) -> int:
        return math.prod(extents[place] for place in places)

    if node.kind not in CONTRACTIONS:
        return Loops(1, size(kept), 1, size(reduced), size(reduced) if node.kind == "window" else 0)
    image, weights = (
        geometry.reads[name] for name in (("a", "b") if node.kind == "matmul" else ("image", "w"))
    )
    first, second = _followed(image) & kept, _followed(weights) & kept
    sliding = _followed(axis for axis in image if _followed([axis]) & (kept - second)) & reduced
    taps = size(sliding) if node.kind == "conv" else 0
    return Loops(size(first & second), size(kept - second), size(second - first), size(reduced), taps)


def _followed(axes: Iterable[Axis]) -> set[int]:
    return {place for axis in axes for place, _ in axis.at.steps}
