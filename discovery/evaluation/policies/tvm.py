"""TVM's FuseOps: an op merges into its post-dominator if every path to it is of a low enough kind.

Sizes are ignored. In two ways it fuses more than TVM: a view is free here, so it never stands in a
merge's way, and a gather is injective.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from enum import IntEnum

from discovery.evaluation.policies.plan_space import Nodes, Plan, PlanSpace, merged
from opgraph.fusion.families import producers_of
from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS


class Kind(IntEnum):
    ELEMENTWISE = 0
    BROADCAST = 1
    INJECTIVE = 2
    REDUCE = 3
    ANCHOR = 4


_KINDS = {
    "layout": Kind.INJECTIVE,
    "gather": Kind.INJECTIVE,
    "reduce": Kind.REDUCE,
    "window": Kind.ANCHOR,
    "matmul": Kind.ANCHOR,
    "conv": Kind.ANCHOR,
}
_OWN_KINDS = {"Expand": Kind.BROADCAST, "Resize": Kind.INJECTIVE, "NchwcUpsample": Kind.INJECTIVE}
_ONLY_A_TOTAL = re.compile(r"row_(sum|max|min|product)\(.*\)")
_PHASES = 2
"""TVM has a third, for tuples. A Concat's operands are plain edges here."""


def tvm_plan(space: PlanSpace, allows: Callable[[Plan], bool]) -> Plan:
    """One of TVM's groups that no kernel here may run is formed as far as its edges allow."""
    plan = space.unfused
    for group in tvm_groups(space.group):
        if allows(whole := merged(plan, [(at,) for at in group])):
            plan = whole
            continue
        for at in reversed(group):
            for producer in producers_of(space.group, at):
                pair = [kernel for kernel in plan if at in kernel or producer in kernel]
                if producer in group and allows(joined := merged(plan, pair)):
                    plan = joined
    return plan


def tvm_groups(graph: Graph) -> list[Nodes]:
    """As TVM would form them, whether or not a kernel here may run them."""
    kinds = {at: _kind_of(graph, graph.nodes[at]) for at in graph.working_nodes}
    dominators = _post_dominators(graph, kinds)
    root = {at: at for at in kinds}
    for phase in range(_PHASES):
        for at, (sink, path_kind) in sorted(dominators.items()):
            if root[at] == root[sink]:
                continue
            between = _between(graph, at, sink)
            on_the_way = max((kinds[root[other]] for other in between), default=Kind.ELEMENTWISE)
            if _merges(phase, kinds[at], path_kind, on_the_way, kinds[root[sink]]):
                joining, target = {root[other] for other in (at, *between)}, root[sink]
                if any(kinds[other] == Kind.ANCHOR for other in joining):
                    kinds[target] = Kind.ANCHOR
                root = {other: target if own in joining else own for other, own in root.items()}
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for at, own in root.items():
        groups[own].append(at)
    return sorted(map(tuple, groups.values()))


def _kind_of(graph: Graph, node: Node) -> Kind:
    if node.kind == "reduce" and not _ONLY_A_TOTAL.fullmatch(OPS[node.op].formula):
        return Kind.ANCHOR  # A mean, a softmax or a norm ends in an elementwise step, and takes an epilogue.
    if node.kind != "pointwise":
        return _OWN_KINDS.get(node.op, _KINDS[node.kind])
    shapes = {graph.types[value].shape for value in node.inputs if value}
    return Kind.ELEMENTWISE if graph.types[node.outputs[0]].shape in shapes else Kind.BROADCAST


def _merges(phase: int, own: Kind, path: Kind, on_the_way: Kind, sink: Kind) -> bool:
    """`path` is the highest kind of op up to the post-dominator; the last two are kinds of group."""
    if own == Kind.ANCHOR:
        return phase == 0 and path == Kind.ELEMENTWISE and max(on_the_way, sink) <= Kind.BROADCAST
    if own <= Kind.BROADCAST:
        return path <= Kind.REDUCE and on_the_way <= Kind.INJECTIVE
    return own == Kind.INJECTIVE and phase == 1 and max(on_the_way, sink) <= Kind.INJECTIVE


def _readers(graph: Graph, at: int) -> set[int]:
    return {reader for value in graph.nodes[at].outputs for reader in graph.readers.get(value, ())}


def _post_dominators(graph: Graph, kinds: Mapping[int, Kind]) -> dict[int, tuple[int, Kind]]:
    """For each op that has one, with the highest kind of op on the way. What is read outside has none."""
    found: dict[int, tuple[int, Kind]] = {}
    for at in reversed(graph.working_nodes):
        front = _readers(graph, at)
        if not front or graph.stored_outputs.intersection(graph.nodes[at].outputs):
            continue
        kind = max(kinds[reader] for reader in front)
        # A post-dominator comes later than its op, so the earliest must climb.
        while len(front) > 1 and min(front) in found:
            parent, step = found[earliest := min(front)]
            front, kind = front - {earliest} | {parent}, max(kind, step)
        if len(front) == 1:
            found[at] = front.pop(), kind
    return found


def _between(graph: Graph, source: int, sink: int) -> set[int]:
    found, stack = {sink}, [source]
    while stack:
        fresh = _readers(graph, stack.pop()) - found
        found |= fresh
        stack += fresh
    return found - {sink}
