"""Inductor's two steps: lowering inlines cheap ops into their readers, and the scheduler merges pairs.

Matmuls and convs stay the vendor's, as they do without max-autotune.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import combinations

from discovery.evaluation.policies.plan_space import Kernel, Nodes, Plan, PlanSpace, merged
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.table import OPS

_INLINED_KINDS = frozenset({"pointwise", "layout", "gather"})
_MOST_REUSED_READS = 4
"""A reused producer that reads more buffers than this is stored, and not inlined."""
_MOST_INLINED_ON_HOST, _MOST_INLINED = 50, 30
"""In ops, as is `_MOST_MERGED`."""
_TRANSCENDENTAL = OPS["Exp"].cost
_MOST_MERGED = 64
_LEAST_SHARED_BYTES = 10
"""For two kernels to merge, unless one reads the other."""


def inductor_plan(space: PlanSpace, allows: Callable[[Plan], bool]) -> Plan:
    plan = _inlined(space, allows)
    refused: set[tuple[Kernel, Kernel]] = set()
    while True:
        for _, first, second in sorted(_pairs(space, plan), key=lambda pair: -pair[0]):
            if (first, second) in refused:
                continue
            after = merged(plan, [first.nodes, second.nodes])
            if _lines_up(space, after, first, second) and allows(after):
                plan = after
                break
            refused.add((first, second))
        else:
            return plan


def _inlined(space: PlanSpace, allows: Callable[[Plan], bool]) -> Plan:
    """In graph order, as lowering goes. What is read outside, or by a vendor's op, is realised."""
    plan = space.unfused
    for at in space.group.working_nodes:
        producer = next((kernel for kernel in space.kernels(plan) if kernel.nodes[-1] == at), None)
        if producer is None or not space.kinds(producer.nodes) <= _INLINED_KINDS:
            continue
        readers = space.readers(plan, producer)
        external = any(not space.kinds(reader.nodes).isdisjoint(CONTRACTIONS) for reader in readers)
        if external or not space.group.stored_outputs.isdisjoint(producer.stores):
            continue
        after = space.copied(plan, producer, readers)
        if space.kernels(after) and not _is_realised(space, after, producer, len(readers)) and allows(after):
            plan = after
    return plan


def _is_realised(space: PlanSpace, after: Plan, producer: Kernel, readers: int) -> bool:
    """A broadcast or a window counts as reuse, as a second reader does."""
    if len(producer.nodes) > (_MOST_INLINED_ON_HOST if space.on_host else _MOST_INLINED):
        return True
    if readers < 2 and not any(space.repeats(k, producer.nodes[-1:]) for k in space.kernels(after)):
        return False
    is_heavy = any(OPS[space.group.nodes[at].op].cost >= _TRANSCENDENTAL for at in producer.nodes)
    return len(space.work(producer).inputs) > _MOST_REUSED_READS or (is_heavy and space.on_host)


def _pairs(space: PlanSpace, plan: Plan) -> Iterator[tuple[int, Kernel, Kernel]]:
    """Those whose loops match, in run order, each with the bytes that both touch."""
    kernels = [kernel for kernel in space.kernels(plan) if space.kinds(kernel.nodes).isdisjoint(CONTRACTIONS)]
    touched = {kernel: {*space.work(kernel).inputs, *kernel.stores} for kernel in kernels}
    loops = {kernel: _loops(space, kernel.nodes) for kernel in kernels}
    for first, second in combinations(kernels, 2):
        shared = sum(space.group.types[value].nbytes for value in touched[first] & touched[second])
        enough = shared >= _LEAST_SHARED_BYTES or first.stores & second.loads
        fits = len({*first.nodes, *second.nodes}) <= _MOST_MERGED
        if enough and fits and _match(loops[first], loops[second]):
            yield shared, first, second


def _loops(space: PlanSpace, nodes: Nodes) -> tuple[int, int]:
    """The rows and their length. Without a reduction, each element is a row."""
    group = space.group
    for node in (group.nodes[at] for at in nodes):
        if node.kind == "reduce":
            tensor = group.types[node.inputs[0]]
            length = math.prod(tensor.extents[axis] for axis in node.attrs["axes"])
            return tensor.elements // length, length
    return group.types[group.nodes[nodes[-1]].outputs[0]].elements, 1


def _match(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """A pointwise loop joins a reduction's inner loop or its outer one."""
    plain, (rows, length) = sorted((first, second), key=lambda loops: loops[1])
    return first == second or plain in ((rows * length, 1), (rows, 1))


def _lines_up(space: PlanSpace, after: Plan, first: Kernel, second: Kernel) -> bool:
    """The scheduler joins loops, so it cannot make a reader compute anything again."""
    nodes = tuple(sorted({*first.nodes, *second.nodes}))
    joined = next((kernel for kernel in space.kernels(after) if kernel.nodes == nodes), None)
    if joined is None:
        return False
    before = [space.work(kernel).evaluations for kernel in (first, second)]
    now = space.work(joined).evaluations
    return all(count <= 1.001 * sum(own.get(at, 0) for own in before) for at, count in now.items())
