"""What one kernel would compute and move, counted from ops and shapes alone.

A value that is broadcast along the innermost axis is hoisted out of that loop, and a reduction runs once for
each row, so neither is repeated. A multiply-add is one instruction. A gather moves the rows that it picks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from featurize.group_class import class_of
from featurize.loop_sizes import Loops
from featurize.strides import Access
from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES

Demand = dict[Hashable, float]
"""How many elements of a value are needed, for each distinct way of indexing it."""

_MAX_INDEXINGS = 16
"""Beyond this many they are counted as one sum, or stacked diamonds would double them at each level."""


@dataclass(frozen=True)
class Work:
    group_class: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    evaluations: Mapping[int, float]
    """For each node, how many elements it computes."""
    bytes_moved: int
    flops: int


def cost_of(node: Node, loops: Loops | None) -> int:
    """Instructions for each element of the result. A step of a matmul or a window is one."""
    if loops is None:
        return OPS[node.op].cost
    activation = OPS.get(node.attrs.get("activation", ""))
    return (0 if node.kind == "gather" else loops.k) + (activation.cost if activation else 0)


def work_of(
    group: Graph, nodes: Sequence[int], accesses: Mapping[int, Sequence[Access]], costs: Mapping[int, int]
) -> Work:
    """The work of `nodes`, which hold no views, as one kernel. `costs` are for one element of each.

    Demand flows back from the outputs. Readers that index a value alike share one evaluation of it.
    """
    members = set(nodes)
    made = [value for at in nodes for value in group.nodes[at].outputs]
    outputs = [v for v in made if v in group.stored_outputs or not group.readers.get(v, set()) <= members]
    demands: defaultdict[str, Demand] = defaultdict(dict)
    demands.update({value: {None: group.types[value].elements} for value in outputs})
    staged = _staged_nodes(group, nodes, accesses)
    evaluations = {}
    for at in reversed(nodes):
        node = group.nodes[at]
        if at in staged:
            needed: Mapping[str, Demand] = {node.outputs[0]: {None: staged[at]}}
        else:
            needed = {value: _bounded(value, demands[value]) for value in node.outputs}
        evaluations[at] = sum(sum(demand.values()) for demand in needed.values())
        for access in accesses[at]:
            _pass_back(needed[access.result], access, demands[access.operand])
    inputs = [value for value in demands if group.producer.get(value) not in members]
    moved = {value: min(sum(demands[value].values()), group.types[value].elements) for value in inputs}
    moved |= {value: group.types[value].elements for value in outputs}
    return Work(
        class_of(group, nodes),
        tuple(inputs),
        tuple(outputs),
        evaluations,
        round(sum(count * DTYPES[group.types[value].dtype].itemsize for value, count in moved.items())),
        round(sum(count * costs[at] for at, count in evaluations.items())),
    )


def _staged_nodes(
    group: Graph, nodes: Sequence[int], accesses: Mapping[int, Sequence[Access]]
) -> dict[int, int]:
    """The nodes that run once however they are read, each with the size of its loop.

    They are the reductions, and the arithmetic on their results that is done once for each row.
    """
    staged: dict[int, int] = {}
    row_values: set[str] = set()
    for at in nodes:
        node = group.nodes[at]
        if node.kind == "reduce":
            staged[at] = group.types[node.inputs[0]].elements
            if "keepdims" in node.attrs:
                row_values.update(node.outputs)
        elif node.kind == "pointwise" and any(
            access.operand in row_values and access.indexing is None for access in accesses[at]
        ):
            staged[at] = group.types[node.outputs[0]].elements
            row_values.update(node.outputs)
    return staged


def _bounded(value: str, demand: Demand) -> Demand:
    return demand if len(demand) <= _MAX_INDEXINGS else {value: sum(demand.values())}


def _pass_back(of_result: Demand, access: Access, of_operand: Demand) -> None:
    for indexing, count in of_result.items():
        composed = indexing if access.indexing is None else (indexing, access.indexing)
        of_operand[composed] = max(of_operand.get(composed, 0), count * access.reads_per_element)
