"""Inlines a model's local functions, and holds it to the limits on nodes and nesting.

onnx-ir's inliner takes quadratic time over the calls of one function, and neither it nor onnx's has limits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from hostutil.errors import ModelError
from opgraph.files.protos import graphs_in, nested_nodes, refill, subgraphs
from opgraph.limits import MAX_CALL_DEPTH, MAX_INLINED_BYTES, MAX_NODES, MAX_SUBGRAPH_DEPTH

TOO_DEEP = f"its subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit"
_TOO_MANY = f"it has more than {MAX_NODES:,} nodes, local functions inlined, which is the limit; split it"
_SPARSE = "sparse tensors are not supported; store them as dense ones"

_Key = tuple[str, str, str]


def check_limits(model: ModelProto) -> None:
    _Census(_functions_of(model)).check(model.graph)


def inline_functions(model: ModelProto) -> None:
    """In place. A function stays a call if one of its ops would mean something else in the model's opsets."""
    if functions := _functions_of(model):
        _Census(functions).check(model.graph)
        inlinable = {key: each for key, each in functions.items() if _fits(each, model, functions)}
        _Inliner(model, inlinable).expand(model.graph, 0)
        refill(model.functions, _called(model.graph, functions))


def _functions_of(model: ModelProto) -> dict[_Key, FunctionProto]:
    functions: dict[_Key, FunctionProto] = {}
    for function in model.functions:
        if functions.setdefault((function.domain, function.name, function.overload), function) != function:
            raise ModelError(f"two of its local functions are named {function.name!r}")
    return functions


def _key(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


class _Census:
    """Counts what inlining would give, in time that follows the size of the file."""

    def __init__(self, functions: Mapping[_Key, FunctionProto]) -> None:
        self._functions = functions
        self._known: dict[_Key, tuple[int, int]] = {}
        self._calling: list[_Key] = []

    def check(self, graph: GraphProto) -> None:
        if graph.sparse_initializer:
            raise ModelError(_SPARSE)
        if len(graph.node) > MAX_NODES:
            raise ModelError(_TOO_MANY)
        self._measure(graph.node)
        for key in self._functions:
            self._function(key)

    def _measure(self, nodes: Iterable[NodeProto]) -> tuple[int, int]:
        """How many nodes they become, with each call counted as one more, and how deep their calls go."""
        count = depth = 0
        for node in _checked(nodes, 0, in_function=bool(self._calling)):
            count += 1
            if self._functions and (key := _key(node)) in self._functions:
                inner_count, inner_depth = self._function(key)
                count, depth = count + inner_count, max(depth, inner_depth + 1)
            if count > MAX_NODES:
                raise ModelError(_TOO_MANY)
        return count, depth

    def _function(self, key: _Key) -> tuple[int, int]:
        if key in self._calling:
            raise ModelError(
                f"its local functions are recursive, which ONNX forbids: {key[1]!r} calls itself"
            )
        if key not in self._known and len(self._calling) < MAX_CALL_DEPTH:
            self._calling.append(key)
            self._known[key] = self._measure(self._functions[key].node)
            self._calling.pop()
        if key not in self._known or self._known[key][1] >= MAX_CALL_DEPTH:
            raise ModelError(
                f"its local functions are nested more than {MAX_CALL_DEPTH} deep, which is the limit"
            )
        return self._known[key]


def _checked(nodes: Iterable[NodeProto], depth: int, in_function: bool) -> Iterator[NodeProto]:
    """As `nested_nodes`. A sparse tensor is refused, since ONNX Runtime makes it dense whatever its size."""
    if depth > MAX_SUBGRAPH_DEPTH:
        raise ModelError(TOO_DEEP)
    for node in nodes:
        yield node
        for attr in node.attribute:
            if attr.ref_attr_name and not in_function:
                raise ModelError(f"it is corrupt: the attribute {attr.name!r} refers to no function's")
            if attr.HasField("sparse_tensor") or attr.sparse_tensors:
                raise ModelError(_SPARSE)
            for graph in graphs_in(attr):
                if graph.sparse_initializer:
                    raise ModelError(_SPARSE)
                yield from _checked(graph.node, depth + 1, in_function)


def _fits(function: FunctionProto, model: ModelProto, functions: Mapping[_Key, FunctionProto]) -> bool:
    """Whether its ops keep their meaning in the model, which gains the domains that it lacked."""
    theirs = {_domain(opset.domain): opset.version for opset in function.opset_import}
    ours = {_domain(opset.domain): opset.version for opset in model.opset_import}
    differing = {domain for domain, version in theirs.items() if ours.get(domain, version) != version}
    for node in nested_nodes(function.node if differing else ()):
        if (domain := _domain(node.domain)) in differing and _key(node) not in functions:
            try:
                schemas = [
                    onnx.defs.get_schema(node.op_type, side[domain], domain) for side in (ours, theirs)
                ]
            except (onnx.defs.SchemaError, TypeError):
                return False
            if schemas[0].since_version != schemas[1].since_version:
                return False
    model.opset_import.extend(opset for opset in function.opset_import if _domain(opset.domain) not in ours)
    return True


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _called(graph: GraphProto, functions: Mapping[_Key, FunctionProto]) -> list[FunctionProto]:
    pending = [graph.node]
    reached: set[_Key] = set()
    while pending:
        keys = {_key(node) for node in nested_nodes(pending.pop())} & functions.keys() - reached
        pending += (functions[key].node for key in keys)
        reached |= keys
    return [function for key, function in functions.items() if key in reached]


class _Inliner:
    def __init__(self, model: ModelProto, functions: Mapping[_Key, FunctionProto]) -> None:
        self._functions = functions
        self._taken: set[str] = set()
        self._uses: Counter[str] = Counter()
        self._nodes_left = MAX_NODES
        self._bytes_left = MAX_INLINED_BYTES + sum(function.ByteSize() for function in functions.values())
        self._take_names(model.graph)

    def _take_names(self, graph: GraphProto) -> None:
        for field in (graph.input, graph.output, graph.initializer, graph.value_info):
            self._taken.update(value.name for value in field)
        for node in graph.node:
            self._taken.update(node.input, node.output, [node.name])
            for inner in subgraphs(node):
                self._take_names(inner)

    def _fresh(self, name: str) -> str:
        if not isinstance(name, str):  # Protobuf hands over bytes where a string is not UTF-8.
            raise ModelError("it is corrupt: a name is not text")
        fresh = name
        while name and fresh in self._taken:
            self._uses[name] += 1
            fresh = f"{name}_{self._uses[name] + 1}"
        self._taken.add(fresh)
        return fresh

    def expand(self, graph: GraphProto, depth: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ModelError(TOO_DEEP)
        pending, flat = list(reversed(graph.node)), []
        while pending:
            node = pending.pop()
            # The census cannot see how often a subgraph that is passed to a function is used.
            self._nodes_left -= 1
            if self._nodes_left < 0:
                raise ModelError(_TOO_MANY)
            if function := self._functions.get(_key(node)):
                pending += reversed(self._instance(node, function, graph))
                continue
            for inner in subgraphs(node):
                self.expand(inner, depth + 1)
            flat.append(node)
        refill(graph.node, flat)

    def _instance(self, call: NodeProto, function: FunctionProto, graph: GraphProto) -> list[NodeProto]:
        """The function's nodes, with the call's operands and attributes."""
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"a call has more operands or results than its local function {function.name!r}")
        if not all(isinstance(name, str) for name in (*call.input, *call.output)):
            raise ModelError("it is corrupt: a name is not text")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
        copies = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and names.setdefault(formal, actual) != actual:
                copies.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
        own = cache(self._fresh)
        attrs = {attr.name: attr for attr in (*function.attribute_proto, *call.attribute)}
        body = GraphProto()
        self._spend(function.ByteSize())
        body.node.extend(function.node)
        body.value_info.extend(value for value in function.value_info if value.name not in names)
        self._substitute(body, lambda name: names[name] if name in names else own(name), attrs)
        graph.value_info.extend(body.value_info)
        return [*body.node, *copies]

    def _substitute(
        self, graph: GraphProto, rename: Callable[[str], str], attrs: Mapping[str, AttributeProto]
    ) -> None:
        for field in (graph.input, graph.output, graph.initializer, graph.value_info):
            for value in field:
                value.name = rename(value.name)
        for node in graph.node:
            node.name = self._fresh(node.name)
            node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
            self._spend(sum(map(len, (*node.input, *node.output))))
            for at, attr in reversed(list(enumerate(node.attribute))):
                if not attr.ref_attr_name:
                    for inner in graphs_in(attr):
                        self._substitute(inner, rename, attrs)
                elif (given := attrs.get(attr.ref_attr_name)) and isinstance(name := attr.name, str):
                    self._spend(given.ByteSize())
                    attr.CopyFrom(given)
                    attr.name = name
                else:
                    del node.attribute[at]

    def _spend(self, size_bytes: int) -> None:
        self._bytes_left -= size_bytes
        if self._bytes_left < 0:
            raise ModelError(
                f"inlining its local functions would add more than {MAX_INLINED_BYTES >> 20} MiB, which is "
                "the limit; pass their constants as operands"
            )
