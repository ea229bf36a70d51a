"""What the planner decides: the groups that get a kernel, and why the other ops stay apart."""

from __future__ import annotations

from dataclasses import dataclass, field

from rule_export.language.ast import Pattern, Rule

Nodes = tuple[int, ...]
"""Positions in a graph's nodes, in order, without views."""
Parts = tuple[Nodes, ...]
"""The kernels that a fusion would replace."""


@dataclass(frozen=True)
class PlannedGroup:
    nodes: Nodes
    """A single node replaces the runtime's own op."""
    rules: tuple[Rule, ...]
    """Each rule that formed the group, once."""
    gain_us: float
    """The expected saving. Rules without evidence add nothing to it."""
    rewrite: str = "fuse"
    """`fuse` and `batch` give a kernel. `fold` gives the runtime's conv, with new weights."""
    decisions: tuple[Parts, ...] = field(default=(), compare=False)
    """The merges that formed it, in order."""


@dataclass(frozen=True)
class Refusal:
    parts: tuple[Nodes, ...]
    """The kernels that stay apart, in run order: two for an edge, and otherwise any number."""
    kind: str
    """`legality`, `veto`, `guard`, `range` or `conflict`; `uncovered` if no rule's pattern matches."""
    reason: str
    rule: Rule | None = None
    bytes_saved: int = 0
    """What fusing would have saved. 0 where it is illegal."""
    pattern: Pattern | None = None
    """What was proposed: the classes of the parts that were judged, or else the rule's ops."""


@dataclass(frozen=True)
class Plan:
    groups: tuple[PlannedGroup, ...]
    """In an order that they can run in. Every other op stays with the runtime."""
    order: tuple[Nodes, ...]
    """The nodes of those groups, and each other op alone, in an order that they can all run in."""
    refusals: tuple[Refusal, ...]
    """Most bytes saved first. Edges to and from opaque ops are not listed."""


def nodes_of(parts: Parts) -> Nodes:
    return tuple(sorted(at for part in parts for at in part))
