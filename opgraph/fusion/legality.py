"""What one kernel may run. Rules decide what pays; only this decides what is allowed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from opgraph.fusion.families import connected_parts, reached_from
from opgraph.fusion.find_attention import core_from
from opgraph.fusion.group import cut
from opgraph.fusion.partition import Planner
from opgraph.graph import Graph, Node
from opgraph.ops.dims import Dim
from opgraph.ops.layout import ShapeError
from opgraph.ops.table import OPS
from opgraph.targets import Limits

_PLAIN = frozenset({"pointwise", "layout"})

_Buffers = tuple[set[str], set[str]]
"""A part's inputs and outputs."""
_UNRESOLVED: WeakKeyDictionary[Graph, dict[tuple[int, ...], str]] = WeakKeyDictionary()
_WIDTHS: WeakKeyDictionary[Graph, dict[int, int]] = WeakKeyDictionary()


def why_illegal(planner: Planner, members: Collection[int], limits: Limits) -> str:
    """Why the groups that hold the nodes `members` cannot become one, or "" if they can."""
    graph = planner.graph
    nodes = planner.nodes_with(members)
    for at in nodes:
        if reason := graph.nodes[at].opaque:
            return f"{graph.nodes[at].op} is opaque: {reason}"
    if len({graph.nodes[at].body for at in nodes}) > 1:
        return "its ops are not all in one body of an If, Loop or Scan"
    if len(nodes) > limits.max_total_ops:
        return f"it would hold {len(nodes)} ops, and a kernel holds {limits.max_total_ops} in all"
    parts = connected_parts(graph, nodes)
    if (ops := max(map(len, parts), default=0)) > limits.max_ops:
        return f"it would hold {ops} ops, and a kernel holds {limits.max_ops}"
    if reason := _why_mismatched(graph, nodes, parts) or why_too_wide(graph, nodes, limits):
        return reason
    if planner.would_cycle(nodes):
        return "it would make a cycle: an op outside it lies between its ops"
    for part in () if graph.is_static else parts:
        if reason := _why_unresolved(graph, part):
            return reason
    buffers = [_buffers(graph, part) for part in parts]
    if not any(outputs for _, outputs in buffers):
        return "nothing reads its results"
    if (most := max(len(inputs) + len(outputs) for inputs, outputs in buffers)) > limits.max_buffers:
        return f"it would take {most} tensors, and a kernel takes {limits.max_buffers}"
    total = len({value for inputs, outputs in buffers for value in inputs | outputs})
    if total > limits.max_total_buffers:
        return f"it would take {total} tensors, and a kernel takes {limits.max_total_buffers} in all"
    return ""


def why_too_wide(graph: Graph, nodes: Collection[int], limits: Limits) -> str:
    """Refuses an op with far too many tensors without going through them for each of its neighbours."""
    if graph.most_tensors <= limits.max_buffers:
        return ""
    tensors = {at: len(graph.nodes[at].inputs) + len(graph.nodes[at].outputs) for at in nodes}
    widths, in_all = _WIDTHS.setdefault(graph, {}), sum(tensors.values())
    for at in (at for at in nodes if tensors[at] > limits.max_buffers):
        if at not in widths:
            inputs, outputs = _buffers(graph, (at,))
            widths[at] = len(set(map(graph.storage, inputs))) + len(outputs)
        # At best, every tensor of the other ops is one of its own and stays inside.
        if widths[at] - (in_all - tensors[at]) > limits.max_buffers:
            return (
                f"its {graph.nodes[at].op} has {widths[at]} tensors, and a kernel takes {limits.max_buffers}"
            )
    return ""


def _buffers(graph: Graph, part: tuple[int, ...]) -> _Buffers:
    """Those that `cut` would give it."""
    members, readers = set(part), graph.readers
    inputs, outputs = set(), set()
    for at in part:
        node = graph.nodes[at]
        for value in node.inputs:
            if (
                value
                and value not in graph.literals
                and graph.producer.get(graph.storage(value)) not in members
            ):
                inputs.add(value)
        for value in node.outputs:
            if value in graph.stored_outputs or (value in readers and not readers[value] <= members):
                outputs.add(value)
    return inputs, outputs


def _why_unresolved(graph: Graph, part: tuple[int, ...]) -> str:
    """Remembered, since a horizontal group is asked about again with each part that joins it."""
    known = _UNRESOLVED.setdefault(graph, {})
    if part not in known:
        try:
            cut(graph, part)
            known[part] = ""
        except ShapeError as error:
            known[part] = f"its shapes cannot be resolved: {error}"
    return known[part]


def _why_mismatched(graph: Graph, nodes: Sequence[int], parts: Sequence[Sequence[int]]) -> str:
    """Why no kernel runs this mix of ops. Pointwise and layout ops go with anything."""
    kinds = {graph.nodes[at].kind for at in nodes} - _PLAIN
    if not kinds:
        return ""
    if "conv" in kinds:
        if len(parts) > 1 or len(_leading(graph, nodes)) > 1:
            return "a convolution fuses only with the pointwise and layout ops before and after it"
        return ""
    if "matmul" in kinds:
        return _why_matmuls_mismatched(graph, nodes, parts)
    return next(filter(None, (_why_part_mismatched(graph, part) for part in parts)), "")


def _leading(graph: Graph, nodes: Sequence[int]) -> list[int]:
    return [at for at in nodes if graph.nodes[at].kind not in _PLAIN]


def _why_matmuls_mismatched(graph: Graph, nodes: Sequence[int], parts: Sequence[Sequence[int]]) -> str:
    leading = _leading(graph, nodes)
    matmuls = [at for at in leading if graph.nodes[at].kind == "matmul"]
    if not all(any(at in matmuls for at in part) for part in parts):
        return "a matmul shares a kernel with no independent ops but other matmuls"
    if len(matmuls) == 1 or reached_from(graph, nodes, ("matmul",)).isdisjoint(matmuls):
        return (
            "" if leading == matmuls else "a matmul fuses only with pointwise and layout ops, or as attention"
        )
    core = core_from(graph, matmuls[0])
    if core is None or not set(leading) <= set(core.nodes) <= set(nodes):
        return "one of its matmuls reads another, and they are not those of one attention"
    return ""


def _why_part_mismatched(graph: Graph, part: Sequence[int]) -> str:
    leading = _leading(graph, part)
    if len(leading) > 1 and any(graph.nodes[at].kind == "window" for at in leading):
        return "a window fuses only with the pointwise and layout ops before and after it"
    gathers = [at for at in leading if graph.nodes[at].kind == "gather"]
    if gathers and not reached_from(graph, part, ("gather", "reduce")).isdisjoint(gathers):
        return "a gather would read a reduction or another gather"
    if any(_is_computed(graph, graph.nodes[at].inputs[1], part) for at in gathers):
        return "a gather's indices would be computed in the kernel that must check them"
    rows = {_rows(graph, graph.nodes[at]) for at in leading if graph.nodes[at].kind == "reduce"}
    return "its reductions run over different rows" if len(rows) > 1 else ""


def _is_computed(graph: Graph, value: str, part: Sequence[int]) -> bool:
    """Whether `part` does more to make the value than to move the elements of one input."""
    at = graph.producer.get(graph.storage(value))
    if at is None or at not in part:
        return False
    node = graph.nodes[at]
    return not OPS[node.op].walks or _is_computed(graph, node.inputs[0], part)


def _rows(graph: Graph, node: Node) -> tuple[tuple[bool, Dim], ...]:
    """The reduced and kept extents in turn, with neighbours of one sort multiplied together."""
    runs: list[tuple[bool, Dim]] = []
    for axis, dim in enumerate(graph.types[node.inputs[0]].shape):
        reduced = axis in node.attrs["axes"]
        if runs and runs[-1][0] == reduced:
            runs[-1] = (reduced, runs[-1][1] * dim)
        elif dim != 1:
            runs.append((reduced, dim))
    return tuple(runs)
