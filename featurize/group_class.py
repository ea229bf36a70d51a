"""The class of a group, which merge rules name: what its heaviest op is."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.fusion.families import family_of
from opgraph.graph import Graph
from opgraph.ops.kinds import VENDORED

PLAIN = ("pointwise", "layout", "reduce")
"""The kinds of op that are our own kernels on both sides of a merge."""
KINDS = (*PLAIN, *VENDORED)
"""Lightest first."""
GROUP_CLASSES = (*KINDS, "attention")


def class_of(graph: Graph, nodes: Sequence[int]) -> str:
    """Unlike a family, a class does not tell one matmul from a batch, or a group from several siblings."""
    kinds = [graph.nodes[at].kind for at in nodes]
    if kinds.count("matmul") > 1 and family_of(graph, nodes) == "attention":
        return "attention"
    return next((kind for kind in reversed(KINDS) if kind in kinds), "pointwise")
