"""Finds the sites in the graph that Inductor lowers: values that it may compute again for each reader."""

# fmt: off
from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

FX_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.int64: "i64",
             torch.int32: "i32", torch.int8: "i8", torch.uint8: "u8", torch.bool: "bool"}
FX_ARITHMETIC = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "neg": "Neg", "abs": "Abs",
    "minimum": "Min", "clamp_max": "Min", "maximum": "Max", "clamp_min": "Max", "sign": "Sign",
    "floor": "Floor", "ceil": "Ceil", "sqrt": "Sqrt", "rsqrt": "Sqrt Reciprocal", "reciprocal": "Reciprocal",
    "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos", "erf": "Erf", "tanh": "Tanh", "relu": "Relu",
    "sigmoid": "Sigmoid",
}
FX_LOGIC = {"logical_not": "Not", "bitwise_not": "Not", "logical_and": "And", "bitwise_and": "And",
            "logical_or": "Or", "bitwise_or": "Or"}
FX_COMPARISONS = {"eq": "Equal", "ne": "Equal Not", "lt": "Less", "le": "LessOrEqual", "gt": "Greater",
                  "ge": "GreaterOrEqual"}
FX_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
FX_VIEWS = ("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "alias", "permute", "expand", "slice",
            "select", "split", "split_with_sizes")
MOST_SITE_NODES = 48


class Site(NamedTuple):
    """Nodes are in run order, without views. The last of `producer` is the value to store or to inline."""

    producer: list[Node]
    consumer: list[Node]
    results: list[Node]  # Those of `consumer` that something else reads


def hinted(value: Any) -> Any:
    """A free size counts as what it was when traced, or as 0 if unknown. `int` would pin it."""
    value = value.meta.get("val") if isinstance(value, Node) else value
    return (value.node.hint or 0) if isinstance(value, torch.SymInt | torch.SymFloat) else value


def example_of(node: Node) -> Any:
    """Its fake result, or the first of several."""
    example = node.meta.get("val")
    return example[0] if isinstance(example, list | tuple) and example else example


def extents_of(node: Node) -> tuple[int, ...]:
    return tuple(map(hinted, example_of(node).shape))


def aten_name(node: Node) -> str:
    space, _, name = str(node.target).partition(".") if node.op == "call_function" else ("", "", "")
    is_known = space == "aten" or (space, name) == ("prims", "convert_element_type.default")
    return name.partition(".")[0] if is_known and hasattr(node.target, "_schema") else ""


def arguments_of(node: Node) -> dict[str, Any]:
    declared = node.target._schema.arguments
    given = zip((each.name for each in declared), node.args, strict=False)
    return {each.name: each.default_value for each in declared} | dict(given) | dict(node.kwargs)


def role_of(node: Node) -> str:
    """`view`, `inlined` or `reduce`, or "" for an op that rules know nothing of."""
    if node.target is operator.getitem:
        return "view" if role_of(node.args[0]) else ""
    name, tensors = aten_name(node), [example_of(each) for each in (node, *node.all_input_nodes)]
    dtypes = [FX_DTYPES.get(each.dtype, "") for each in tensors if isinstance(each, torch.Tensor)]
    if not (name and isinstance(tensors[0], torch.Tensor) and len(dtypes) > 1 and all(dtypes)):
        return ""
    given = arguments_of(node)
    if name in FX_VIEWS:
        return "view" if len(set(dtypes)) == 1 else ""
    if name in FX_REDUCTIONS or (name == "var_mean" and given.get("correction") == 0 and given["keepdim"]):
        return "reduce" if "f" in dtypes[0] and len(set(dtypes)) == 1 and tensors[1].ndim else ""
    is_known = (
        name in ("clone", "convert_element_type", "where", "embedding", *FX_COMPARISONS)
        or (name in FX_LOGIC and set(dtypes) == {"bool"})
        or (name == "index" and sum(i is not None for i in given["indices"]) == 1 and dtypes[-1] == "i64")
        or (name in FX_ARITHMETIC and dtypes[0] not in ("bool", "i8", "u8") and given.get("alpha", 1) == 1
            and not given.get("rounding_mode") and ("f" in dtypes[0] or name not in ("pow", "floor", "ceil")))
    )
    return "inlined" if is_known else ""


def reads_of(value: Node, roles: dict[Node, str], is_wide: bool = False) -> Iterator[tuple[Node, Node, bool]]:
    """Each reader, the view through which it reads, and whether it reads an element more than once."""
    for user in value.users:
        is_wider = bool(roles[user]) and math.prod(extents_of(user)) > math.prod(extents_of(value))
        if roles[user] == "view":
            yield from reads_of(user, roles, is_wide or is_wider)
        elif aten_name(user) != "sym_size":
            yield user, value, is_wide or is_wider


def sites_in(graph: Graph) -> Iterator[Site]:
    """The graph falls into chains, each the ops that compute one value and nothing else. A site is a chain
    whose value is broadcast or read in several ways, with the chains that read it. So are gathered rows that
    are reduced, since the reduction's loop would look up each index again for every column.

    No site depends on what is decided for another. Readers after a further matmul or other unknown op are
    left out: they lie in other kernels, and storing could only spare them more work.
    """
    roles = {node: role_of(node) for node in graph.nodes}
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        before = [depths[each] for each in node.all_input_nodes if isinstance(example_of(each), torch.Tensor)]
        depths[node] = max(before, default=0) + (bool(before) and not roles[node])
    ends: dict[Node, Node] = {}
    reads = {node: list(reads_of(node, roles)) for node in roles if roles[node] in ("inlined", "reduce")}
    repeated = []
    for node, own in reversed(reads.items()):
        ways = {(ends.get(reader), view) for reader, view, _ in own}
        is_inlined = roles[node] == "inlined" and all(end for end, _ in ways) and bool(ways)
        is_repeated = len(ways) > 1 or any(is_broadcast for *_, is_broadcast in own)
        is_bag = aten_name(node) in ("embedding", "index") and any(roles[r] == "reduce" for r, *_ in own)
        is_repeated = is_repeated or is_bag
        ends[node] = ends[own[0][0]] if is_inlined and not is_repeated else node
        repeated += [node] * (is_inlined and is_repeated)
    chains: dict[Node, list[Node]] = {}
    fed: dict[Node, set[Node]] = {}
    for node, own in reads.items():
        chains.setdefault(ends[node], []).append(node)
        fed[node] = {ends[reader] for reader, *_ in own if reader in ends}
    for value in reversed(repeated):
        depth = min(depths[end] for end in fed[value])
        readers = sorted(end for end in fed[value] if depths[end] == depth)
        later = list(readers)
        for end in later:  # What lies between two readers keeps them in separate loops, so it belongs too.
            later += [each for each in fed[end] if each <= readers[-1] and each not in later]
        taken = set(readers)
        for end in sorted(later, reverse=True):
            taken |= {end} if fed[end] & taken else set()
        consumer = sorted(node for end in taken for node in chains[end])
        if len(chains[value]) + len(consumer) <= MOST_SITE_NODES:
            results = [end for end in sorted(taken) if any(ends.get(r) not in taken for r, *_ in reads[end])]
            yield Site(chains[value], consumer, results)
