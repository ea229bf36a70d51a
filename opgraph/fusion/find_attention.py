"""Finds attention by its structure: a matmul whose scores go only through a softmax into a second one."""

from __future__ import annotations

from dataclasses import dataclass

from opgraph.graph import Graph, Node
from opgraph.ops.dims import product

_SOFTMAXES = (["Softmax"], ["ReduceMax", "ReduceSum"])
"""The reductions of a softmax: as one op, and as ONNX Runtime spells it out for half types."""
_MOST_BETWEEN = 128
"""Twice the ops that a kernel holds. Otherwise each matmul's search would follow a long sum to its end."""


@dataclass(frozen=True)
class Core:
    nodes: tuple[int, ...]
    """Both matmuls and all that lies between them, without views, in graph order."""
    scores: int
    """The matmul of queries and keys."""
    softmax: int
    """The Softmax, or the ReduceSum of one that is spelled out."""
    mix: int
    """The matmul of weights and values."""


def attention_cores(graph: Graph) -> list[Core]:
    """In graph order. Two share a node only where one's `mix` is the other's `scores`."""
    cores = (core_from(graph, at) for at, node in enumerate(graph.nodes) if node.kind == "matmul")
    return [core for core in cores if core]


def core_from(graph: Graph, scores: int) -> Core | None:
    """The core that starts at the matmul `scores`.

    Any pointwise ops may lie between: scales, masks, casts, a guard against NaN. There is no core if
    anything else reads the scores or the weights, since then they must exist in memory.
    """
    [first] = graph.nodes[scores].outputs
    matrix = graph.types[first].shape
    between: set[int] = set()
    mixes: set[int] = set()
    values = [first]
    for value in values:
        if value in graph.output_set or value not in graph.consumers:
            return None
        for at in graph.consumers[value]:
            node = graph.nodes[at]
            if node.kind == "matmul":
                mixes.add(at)
            elif at not in between:
                if not _keeps_rows(graph, node, first):
                    return None
                between.add(at)
                values += node.outputs
            if len(mixes) > 1 or len(between) > _MOST_BETWEEN:
                return None
    reductions = sorted(at for at in between if graph.nodes[at].kind == "reduce")
    if len(matrix) < 2 or len(mixes) != 1 or [graph.nodes[at].op for at in reductions] not in _SOFTMAXES:
        return None
    [mix] = mixes
    weights, *others = graph.nodes[mix].inputs
    attrs = graph.nodes[mix].attrs
    if (
        any(x in values for x in others)
        or attrs.get("transA")
        or graph.types[weights].shape[-1] != matrix[-1]
    ):
        return None
    if len(reductions) > 1 and not _is_spelled_softmax(graph, *reductions):
        return None
    working = (at for at in between if graph.nodes[at].kind != "view")
    return Core(tuple(sorted((scores, *working, mix))), scores, reductions[-1], mix)


def _keeps_rows(graph: Graph, node: Node, scores: str) -> bool:
    """Whether the node gives a value for each score, or for each row of scores, in their order."""
    if node.kind == "reduce":
        last = len(graph.types[node.inputs[0]].shape) - 1
        if node.attrs["axes"] != (last,) or not any(node.op in ops for ops in _SOFTMAXES):
            return False
    elif node.kind not in ("pointwise", "view"):
        return False
    matrix, shape = graph.types[scores].shape, graph.types[node.outputs[0]].shape
    return shape[-1:] in (matrix[-1:], (1,)) and product(shape[:-1]) == product(matrix[:-1])


def _is_spelled_softmax(graph: Graph, peak: int, total: int) -> bool:
    """`e = Exp(x - ReduceMax(x))`, and `e / ReduceSum(e)`."""
    value = graph.nodes[peak].inputs[0]
    for at, op in ((peak, "Sub"), (total, "Div")):
        [reduced] = graph.nodes[at].outputs
        [reader, *more] = (graph.nodes[at] for at in graph.consumers[reduced])
        if more or graph.nodes[at].inputs != (value,) or (reader.op, reader.inputs) != (op, (value, reduced)):
            return False
        if op == "Sub":
            after = graph.nodes[graph.consumers[reader.outputs[0]][0]]
            if after.op != "Exp":
                return False
            [value] = after.outputs
    return True
