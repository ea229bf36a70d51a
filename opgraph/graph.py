"""A model as plain values: nodes in run order, with one meaning for each op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from opgraph.ops.dims import Dim, Shape, substituted
from opgraph.ops.table import OPS
from opgraph.ops.tensors import Array, TensorType


@dataclass(frozen=True)
class Node:
    op: str
    """A key of `OPS`, unless the node is opaque."""
    inputs: tuple[str, ...]
    """Value names; "" is an omitted operand. An opaque node adds what its bodies capture and return."""
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Exactly the attributes that the op's row names: numbers, strings and tuples of ints."""
    name: str = ""
    opaque: str = ""
    """Why the node can never be fused, or "" if it can."""
    body: str = ""
    """The body of an If, Loop or Scan that holds it, or "" for the main graph. No group spans two."""
    size_operands: tuple[tuple[str, Shape], ...] = ()
    """Operands that became attributes although the model computes them, such as a Reshape's shape, each
    with what it is expected to hold. A kernel checks that. Only then may `attrs` hold run-time extents."""

    @cached_property
    def kind(self) -> str:
        """That of its row in the op table, or `opaque`."""
        return "opaque" if self.opaque else OPS[self.op].kind


def with_sizes(node: Node, values: Mapping[str, Dim]) -> Node:
    """The node, with other extents in place of some symbols."""

    def put(dims: Iterable[Dim]) -> tuple[Dim, ...]:
        return tuple(substituted(dim, values) for dim in dims)

    if not node.size_operands:
        return node
    attrs = {name: put(value) if isinstance(value, tuple) else value for name, value in node.attrs.items()}
    return replace(node, attrs=attrs, size_operands=tuple((x, put(dims)) for x, dims in node.size_operands))


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    """Producers come before consumers. Elsewhere a node is known by its position here."""
    inputs: tuple[str, ...]
    """What the caller feeds. Any other value that no node makes is a weight, a literal or a body's input."""
    outputs: tuple[str, ...]
    types: Mapping[str, TensorType]
    """Holds every operand and result of a fusable node. Values of unknown shape are absent."""
    literals: Mapping[str, Array] = field(default_factory=dict)
    """One-element constants, which kernels bake in."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The size to decide for, for each symbol in `types`."""
    constants: frozenset[str] = frozenset()
    """Weights whose contents are fixed before the model runs. No literal is among them."""

    @cached_property
    def producer(self) -> Mapping[str, int]:
        return {name: at for at, node in enumerate(self.nodes) for name in node.outputs if name}

    @cached_property
    def consumers(self) -> Mapping[str, list[int]]:
        readers: defaultdict[str, list[int]] = defaultdict(list)
        for at, node in enumerate(self.nodes):
            for name in dict.fromkeys(filter(None, node.inputs)):
                readers[name].append(at)
        return dict(readers)

    @cached_property
    def _view_sources(self) -> Mapping[str, str]:
        sources: dict[str, str] = {}
        for node in self.nodes:
            if node.kind == "view":
                sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
        return sources

    def storage(self, value: str) -> str:
        """The value whose memory `value` shares: itself, unless it comes from a view."""
        return self._view_sources.get(value, value)

    @cached_property
    def readers(self) -> Mapping[str, set[int]]:
        """For each stored value, the nodes other than views that read it, directly or through views."""
        readers: defaultdict[str, set[int]] = defaultdict(set)
        for at in self.working_nodes:
            for name in filter(None, self.nodes[at].inputs):
                readers[self.storage(name)].add(at)
        return dict(readers)

    @cached_property
    def predecessors(self) -> tuple[frozenset[int], ...]:
        """For each node, the nodes whose results it reads, directly or through views."""
        producer, found = self.producer, list[frozenset[int]]()
        for node in self.nodes:
            earlier: set[int] = set()
            for value in (*node.inputs, *(name for name, _ in node.size_operands)):
                if (at := producer.get(value)) is not None:
                    earlier.update(found[at] if self.nodes[at].kind == "view" else [at])
            found.append(frozenset(earlier))
        return tuple(found)

    @cached_property
    def successors(self) -> tuple[list[int], ...]:
        """For each node, the nodes other than views that have it for a predecessor, in order."""
        successors: tuple[list[int], ...] = tuple([] for _ in self.nodes)
        for at in self.working_nodes:
            for earlier in self.predecessors[at]:
                successors[earlier].append(at)
        return successors

    @cached_property
    def most_tensors(self) -> int:
        """The most operands and results that one node has."""
        return max((len(node.inputs) + len(node.outputs) for node in self.nodes), default=0)

    @cached_property
    def is_static(self) -> bool:
        return all(tensor.is_static for tensor in self.types.values())

    @cached_property
    def output_set(self) -> frozenset[str]:
        return frozenset(self.outputs)

    @cached_property
    def stored_outputs(self) -> frozenset[str]:
        return frozenset(map(self.storage, self.outputs))

    @cached_property
    def working_nodes(self) -> tuple[int, ...]:
        """Every node but the views, which cost nothing."""
        return tuple(at for at, node in enumerate(self.nodes) if node.kind != "view")
