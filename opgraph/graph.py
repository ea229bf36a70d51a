"""A model as plain values: nodes in run order, with one meaning for each op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opgraph.ops import OPS
from opgraph.tensors import Array, TensorType


@dataclass(frozen=True)
class Node:
    op: str
    """A key of `OPS`, unless the node is opaque."""
    inputs: tuple[str, ...]
    """Value names; "" is an omitted operand. An opaque node also lists what its subgraphs capture."""
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Exactly the attributes that the op's row names: numbers, strings and tuples of ints."""
    name: str = ""
    opaque: str = ""
    """Why the node can never be fused, or "" if it can."""

    @property
    def kind(self) -> str:
        """That of its row in the op table, or `opaque`."""
        return "opaque" if self.opaque else OPS[self.op].kind


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    """Producers come before consumers. Elsewhere a node is known by its position here."""
    inputs: tuple[str, ...]
    """What the caller feeds. Any other value that no node produces is a weight or a literal."""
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
    def stored_outputs(self) -> frozenset[str]:
        return frozenset(map(self.storage, self.outputs))

    @cached_property
    def working_nodes(self) -> tuple[int, ...]:
        """Every node but the views, which cost nothing."""
        return tuple(at for at, node in enumerate(self.nodes) if node.kind != "view")
