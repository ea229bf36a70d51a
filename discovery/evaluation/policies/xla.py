"""XLA's priority fusion: the producer whose fusion into all its readers should gain most goes first.

A producer that must be stored anyway may instead join one reader, as in XLA's multi-output fusion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from discovery.evaluation.policies.plan_space import Kernel, Plan, PlanSpace, merged
from discovery.evaluation.policies.roofline import Roofline
from opgraph.graph import Graph, Node
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.table import OPS

_LAUNCH_US = 1.0
_OVERLAP = 0.95
"""The share of the lesser of a kernel's compute and memory times that hides behind the greater."""
_LONG_REDUCTION = 16
"""In elements. No kernel holds two reductions of this length or more."""
_MOST_CONCAT_INPUTS = 8
_COSTLY = OPS["Div"].cost
"""XLA counts a division as expensive, and all that costs more."""
_COPIED_KINDS = frozenset({"pointwise", "layout", "gather"})

_Move = tuple[Kernel, tuple[Kernel, ...], bool]
"""A producer, the readers that get it, and whether each gets a copy."""


def xla_plan(space: PlanSpace, allows: Callable[[Plan], bool], roofline: Roofline) -> Plan:
    def time_us(plan: Plan) -> float:
        pairs = (roofline.compute_and_memory_us(space.work(kernel)) for kernel in space.kernels(plan))
        return sum(_LAUNCH_US + sum(pair) - _OVERLAP * min(pair) for pair in pairs)

    plan = space.unfused
    gains_us: dict[_Move, float] = {}
    while True:
        moves = list(_moves(space, plan))
        for move in moves:
            if move not in gains_us:
                after = _after(space, plan, move)
                gains_us[move] = 0 if _is_refused(space, after, move) else time_us(plan) - time_us(after)
        for move in sorted(moves, key=gains_us.__getitem__, reverse=True):
            if gains_us[move] > 0 and allows(after := _after(space, plan, move)):
                plan = after
                break
            gains_us[move] = 0
        else:
            return plan


def _moves(space: PlanSpace, plan: Plan) -> Iterator[_Move]:
    for producer in space.kernels(plan):
        readers = space.readers(plan, producer)
        able = tuple(reader for reader in readers if _may_fuse(space, (*producer.nodes, *reader.nodes)))
        stays = len(able) < len(readers) or not space.group.stored_outputs.isdisjoint(producer.stores)
        may_copy = len(readers) == 1 or space.kinds(producer.nodes) <= _COPIED_KINDS
        if able and may_copy and not stays:
            yield producer, able, True
        else:
            yield from ((producer, (reader,), False) for reader in able)


def _after(space: PlanSpace, plan: Plan, move: _Move) -> Plan:
    producer, readers, copies = move
    return (
        space.copied(plan, producer, readers) if copies else merged(plan, [producer.nodes, readers[0].nodes])
    )


def _may_fuse(space: PlanSpace, nodes: Sequence[int]) -> bool:
    ops = [space.group.nodes[at] for at in set(nodes)]
    wide = space.on_host and any(n.op == "Concat" and len(n.inputs) > _MOST_CONCAT_INPUTS for n in ops)
    long_reductions = sum(_reduced_elements(space.group, node) >= _LONG_REDUCTION for node in ops)
    return space.kinds(nodes).isdisjoint(CONTRACTIONS) and long_reductions < 2 and not wide


def _is_refused(space: PlanSpace, after: Plan, move: _Move) -> bool:
    """On the CPU, a costly op is never computed twice: not in two kernels, nor under a broadcast."""
    kernels = space.kernels(after)
    if not kernels or not space.on_host:
        return not kernels
    costly = [at for at in move[0].nodes if OPS[space.group.nodes[at].op].cost >= _COSTLY]
    holders = [[kernel for kernel in kernels if at in kernel.nodes] for at in costly]
    return any(len(found) > 1 or space.repeats(found[0], costly) for found in holders)


def _reduced_elements(graph: Graph, node: Node) -> int:
    extents = graph.types[node.inputs[0]].extents
    return math.prod(extents[axis] for axis in node.attrs["axes"]) if node.kind == "reduce" else 0
