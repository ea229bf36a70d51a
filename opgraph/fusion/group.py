"""Groups: the ops of one kernel, as a graph of their own with canonical names, order and key."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opgraph.fusion.canonical_order import canonical_order
from opgraph.fusion.families import family_of
from opgraph.fusion.group_sizes import Observed, SizeSolver, bindings, observed, solved
from opgraph.graph import Graph, Node, with_sizes
from opgraph.ops.dims import Dim, Shape, read_dim, size_of, symbol, symbols_in
from opgraph.ops.layout import ShapeError, slice_range
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, Array, TensorType
from opgraph.type_inference import result_types, size_needs


@dataclass(frozen=True, eq=False)
class Group(Graph):
    """Made by `cut`. Inputs are x0.., literals c0.., results v0.. and run-time sizes n0...

    Its symbols follow from its inputs' extents and its size operands, and every other shape follows from
    those. So a kernel that has checked what is `observed`, and its `needs`, has to trust nothing else.

    `constants` holds only the inputs whose contents a kernel could use ahead of time: those that a
    matmul reads, or all that are constant if there is a convolution to fold them into.
    """

    @cached_property
    def key(self) -> str:
        return digest(self.to_json())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def family(self) -> str:
        return family_of(self, self.working_nodes)

    @cached_property
    def symbols(self) -> list[str]:
        return symbols_in(each.expected for each in self.observed)

    @cached_property
    def observed(self) -> list[Observed]:
        return observed(self)

    @cached_property
    def size_operands(self) -> Mapping[str, Shape]:
        """What each of those inputs is expected to hold."""
        return dict(operand for node in self.nodes for operand in node.size_operands)

    def size_feeds(self) -> dict[str, Array]:
        """The size operands at the sizes to decide for."""
        return {
            x: np.array([size_of(dim, self.sizes) for dim in dims], DTYPES[self.types[x].dtype]).reshape(
                self.types[x].extents
            )
            for x, dims in self.size_operands.items()
        }

    @cached_property
    def needs(self) -> list[Dim]:
        """What must not be negative for its kernel to answer."""
        return list(dict.fromkeys(dim for node in self.nodes for dim in size_needs(node, self.types)))

    def sizes_in(self, feeds: Mapping[str, Array]) -> dict[str, int] | None:
        """The size of each symbol in a call with these inputs, or None if they are not what it assumes."""
        if any(feeds[x].ndim != len(self.types[x].shape) for x in self.inputs) or any(
            each.is_element and each.at >= feeds[each.value].size for each in self.observed
        ):
            return None
        sizes = solved(self.observed, lambda each: each.read(feeds))
        fits = (
            all(self.types[x].with_sizes(sizes).shape == feeds[x].shape for x in self.inputs)
            and all(each.read(feeds) == size_of(each.expected, sizes) for each in self.observed)
            and all(size_of(dim, sizes) >= 0 for dim in (*sizes.values(), *self.needs))
        )
        return sizes if fits else None

    def with_shapes(self, shapes: Sequence[Sequence[Dim]], nodes: Sequence[Node] | None = None) -> Group:
        """The same ops in the same order, on other input shapes. Raises `ShapeError` if they do not fit."""
        inputs = {
            x: TensorType(self.types[x].dtype, tuple(s)) for x, s in zip(self.inputs, shapes, strict=True)
        }
        return _assemble(nodes or self.nodes, inputs, self.outputs, self.literals, {}, self.constants)

    def sized(self, sizes: Mapping[str, int] | None = None) -> Group:
        """This group with static shapes: by default, those that it is to be decided for."""
        if not self.observed:
            return self
        known = sizes or self.sizes
        nodes = [replace(with_sizes(node, known), size_operands=()) for node in self.nodes]
        return self.with_shapes([self.types[x].with_sizes(known).shape for x in self.inputs], nodes)

    def deciding_for(self, sizes: Mapping[str, int]) -> Group:
        """The same group, and so the same kernel, at other sizes. Raises `ShapeError` if it declines them."""
        if sizes.keys() != set(self.symbols) or not all(type(n) is int and n >= 0 for n in sizes.values()):
            raise ShapeError("its sizes are not a number for each of its symbols")
        if any(size_of(dim, sizes) < 0 for dim in self.needs):
            raise ShapeError("its kernel does not take those sizes")
        other = replace(self, sizes=dict(sizes))
        vars(other)["key"] = self.key
        return other

    def as_sampled(self) -> Group:
        """As a model of fixed sizes would hold it: `sized`, and without the size operands."""
        static = self.sized()
        read = tuple(x for x in static.inputs if x in static.consumers)
        if read == static.inputs:
            return static
        types = {name: t for name, t in static.types.items() if name in read or name not in static.inputs}
        return replace(static, inputs=read, types=types)

    def to_json(self) -> dict[str, Any]:
        """All that a kernel depends on. Stored labels hold this, so old forms must stay readable."""
        constants = {"constants": [x for x in self.inputs if x in self.constants]} if self.constants else {}
        checked = [[at, x, _spelled(dims)] for at, n in enumerate(self.nodes) for x, dims in n.size_operands]
        return (
            constants
            | ({"size_operands": checked} if checked else {})
            | {
                "inputs": [[self.types[x].dtype, _spelled(self.types[x].shape)] for x in self.inputs],
                "literals": [
                    [self.types[c].dtype, v.ndim, v.tobytes().hex()] for c, v in self.literals.items()
                ],
                "nodes": [[n.op, n.inputs, n.outputs, _spelled_attrs(n)] for n in self.nodes],
                "outputs": self.outputs,
            }
        )

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Group:
        """Raises `ValueError`, `LookupError` or `TypeError` for anything but a well-formed group."""
        inputs = {
            f"x{at}": TensorType(dtype, tuple(map(_read_dim, shape)))
            for at, (dtype, shape) in enumerate(data["inputs"])
        }
        literals = {
            f"c{at}": np.frombuffer(bytes.fromhex(bits), DTYPES[dtype]).reshape((1,) * rank)
            for at, (dtype, rank, bits) in enumerate(data["literals"])
        }
        checked: dict[int, list[tuple[str, Shape]]] = {}
        for at, x, dims in data.get("size_operands", ()):
            if x not in inputs:
                raise ValueError("its size operands are not among its inputs")
            checked.setdefault(at, []).append((x, _read_numbers(dims)))
        nodes = [
            Node(op, tuple(ins), tuple(outs), _read_attrs(attrs, at in checked))
            for at, (op, ins, outs, attrs) in enumerate(data["nodes"])
        ]
        for at, operands in checked.items():
            nodes[at] = replace(nodes[at], size_operands=tuple(operands))
        results = [name for node in nodes for name in node.outputs]
        if results != [f"v{at}" for at in range(len(results))] or not set(data["outputs"]) <= set(results):
            raise ValueError("its values are not named v0, v1, ...")
        if any(node.attrs.keys() != OPS[node.op].attrs.keys() for node in nodes):
            raise ValueError("a node's attributes are not those of its op")
        constants = frozenset(data.get("constants", ()))
        if not constants <= inputs.keys():
            raise ValueError("its constants are not among its inputs")
        return _assemble(nodes, inputs, tuple(data["outputs"]), literals, {}, constants)


@dataclass(frozen=True)
class Cut:
    """A group, and where it lies in the graph that it came from."""

    group: Group
    nodes: tuple[int, ...]
    """The graph's node for each of the group's."""
    values: Mapping[str, str]
    """The graph's name for each of the group's values."""

    @property
    def inputs(self) -> list[str]:
        return [self.values[name] for name in self.group.inputs]

    @property
    def outputs(self) -> list[str]:
        return [self.values[name] for name in self.group.outputs]


def digest(data: Any) -> str:
    return hashlib.sha256(_as_json(data).encode()).hexdigest()[:24]


def cut(graph: Graph, members: Iterable[int]) -> Cut:
    """The group of the fusable nodes `members`. Raises `ShapeError` if its shapes cannot be resolved.

    The views between members join them, as copies: a view is never a group's output, so one that
    is also read outside stays in the graph, where it costs nothing.
    """
    working = {at for at in members if graph.nodes[at].kind != "view"}
    order = canonical_order(graph, working | linking_views(graph, working))
    names = {"": ""}
    inputs: dict[str, TensorType] = {}
    literals: dict[str, Array] = {}
    baked: dict[tuple[TensorType, bytes], str] = {}
    symbols: dict[tuple[str, Dim], Dim] = {}
    scopes = _symbol_scopes(graph, order) if graph.sizes else {}

    def renamed(dims: Shape, *values: str) -> Shape:
        scope = next((scopes[value] for value in values if value in scopes), "")
        return tuple(
            d if isinstance(d, int) else symbols.setdefault((scope, d), symbol(f"n{len(symbols)}"))
            for d in dims
        )

    nodes, outputs, results = [], [], 0
    for at in order:
        node = graph.nodes[at]
        for value in node.inputs:
            if value in names:
                continue
            tensor = graph.types[value]
            if value in graph.literals:
                names[value] = baked.setdefault((tensor, graph.literals[value].tobytes()), f"c{len(baked)}")
                literals[names[value]] = graph.literals[value]
            else:
                names[value] = f"x{len(inputs)}"
                inputs[names[value]] = (
                    tensor if graph.is_static else TensorType(tensor.dtype, renamed(tensor.shape, value))
                )
        for value in node.outputs:
            names[value], results = f"v{results}", results + 1
            if at in working and (
                value in graph.stored_outputs or not graph.readers.get(value, set()) <= working
            ):
                outputs.append(names[value])
        own_name = names.__getitem__
        operands, made = tuple(map(own_name, node.inputs)), tuple(map(own_name, node.outputs))
        nodes.append(Node(node.op, operands, made, node.attrs))
    # Size operands come last, so that the other inputs are named as they are at fixed sizes.
    for place, node in enumerate(graph.nodes[at] for at in order):
        if node.size_operands:
            for value, _ in node.size_operands:
                inputs.setdefault(names.setdefault(value, f"x{len(inputs)}"), graph.types[value])
            ends = (*node.outputs, *node.inputs)
            checked = tuple((names[x], renamed(dims, *ends)) for x, dims in node.size_operands)
            attrs = {k: renamed(v, *ends) if isinstance(v, tuple) else v for k, v in node.attrs.items()}
            nodes[place] = replace(nodes[place], attrs=attrs, size_operands=checked)
    sizes = {str(own): size_of(dim, graph.sizes) for (_, dim), own in symbols.items()}
    constants = frozenset(names[value] for value in _usable_constants(graph, working))
    values = {own: value for value, own in names.items() if own}
    # Run-time sizes were renamed, so what follows from them must be worked out again.
    is_known = graph.is_static and not symbols
    known = {own: graph.types[value] for own, value in values.items()} if is_known else None
    group = _assemble(nodes, inputs, tuple(outputs), literals, sizes, constants, known)
    return Cut(group, tuple(order), values)


def _symbol_scopes(graph: Graph, nodes: Iterable[int]) -> dict[str, str]:
    """For each value of run-time size, one that stands for all those that the ops tie it to.

    Independent parts may name their sizes alike and still be fed different ones.
    """
    tied: dict[str, list[str]] = {}
    for node in (graph.nodes[at] for at in nodes):
        values = [v for v in (*node.inputs, *node.outputs) if v and not graph.types[v].is_static]
        joined = list({other: None for value in values for other in tied.get(value, [value])})
        tied.update(dict.fromkeys(joined, joined))
    return {value: joined[0] for value, joined in tied.items()}


def _usable_constants(graph: Graph, working: set[int]) -> frozenset[str]:
    if not graph.constants:
        return graph.constants
    nodes = [graph.nodes[at] for at in working]
    if all(node.kind != "conv" for node in nodes):
        nodes = [node for node in nodes if node.kind == "matmul"]
    return frozenset(value for node in nodes for value in node.inputs if value in graph.constants)


def linking_views(graph: Graph, working: set[int]) -> set[int]:
    """The views through which one of the nodes `working` reads another."""
    views = set()
    for at in working:
        if not graph.predecessors[at].isdisjoint(working):
            for value in graph.nodes[at].inputs:
                source = graph.storage(value)
                while value != source and graph.producer.get(source) in working:
                    views.add(graph.producer[value])
                    value = graph.nodes[graph.producer[value]].inputs[0]
    return views


def _assemble(
    nodes: Sequence[Node],
    inputs: Mapping[str, TensorType],
    outputs: tuple[str, ...],
    literals: Mapping[str, Array],
    sizes: Mapping[str, int],
    constants: frozenset[str],
    known: Mapping[str, TensorType] | None = None,
) -> Group:
    """The types of the results are inferred, unless they are `known`."""
    types = dict(inputs) | {c: TensorType(_DTYPE_NAMES[v.dtype], v.shape) for c, v in literals.items()}
    if sizes:
        solver = SizeSolver(nodes, types, sizes)
        solver.solve()
        nodes, types, sizes = solver.nodes, solver.types, solver.sizes
    else:
        for node in nodes:
            results = [known[name] for name in node.outputs] if known else result_types(node, types)
            types.update(zip(node.outputs, results, strict=True))
    spelled = tuple(_spelled_out(node, types) for node in nodes)
    group = Group(spelled, tuple(inputs), outputs, types, literals, sizes, constants)
    if sizes and len(bindings(group.observed)) < len(sizes):
        raise ShapeError("its inputs do not settle its sizes")
    return group


def _spelled_out(node: Node, types: Mapping[str, TensorType]) -> Node:
    """0, -1 and bounds that count from the end let one op be spelled in several ways, and a key needs one."""
    source, result, attrs = types[node.inputs[0]].shape, types[node.outputs[0]], node.attrs
    if "shape" in attrs and result.is_static:
        return replace(node, attrs={"shape": result.shape})
    if node.op == "GatherAt" and attrs["index"] < 0 and isinstance(extent := source[attrs["axis"]], int):
        return replace(node, attrs={**attrs, "index": attrs["index"] + extent})
    if node.op == "Slice" and types[node.inputs[0]].is_static:
        extents = [source[axis] for axis in attrs["axes"]]
        starts, ends = zip(
            *map(slice_range, extents, attrs["starts"], attrs["ends"], attrs["steps"]), strict=True
        )
        return replace(node, attrs={**attrs, "starts": starts, "ends": ends})
    return node


def _spelled(dims: Iterable[Dim]) -> list[int | str]:
    return [dim if isinstance(dim, int) else str(dim) for dim in dims]


def _spelled_attrs(node: Node) -> dict[str, Any]:
    if not node.size_operands:
        return dict(node.attrs)
    return {
        name: _spelled(value) if isinstance(value, tuple) else value for name, value in node.attrs.items()
    }


def _read_dim(dim: Any) -> Dim:
    if type(dim) is int and dim > 0:
        return dim
    if isinstance(dim, str):
        return read_dim(dim)
    raise ValueError(f"{dim!r} is not an extent")


def _read_numbers(spelled: Iterable[Any]) -> Shape:
    return tuple(read_dim(number) if isinstance(number, str) else number for number in spelled)


def _read_attrs(attrs: Mapping[str, Any], has_sizes: bool) -> dict[str, Any]:
    read = _read_numbers if has_sizes else tuple
    return {name: read(value) if isinstance(value, list) else value for name, value in attrs.items()}


_as_json = json.JSONEncoder(sort_keys=True).encode
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
