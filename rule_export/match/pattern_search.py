"""Finds the ops of a pattern in a graph. Searching changes nothing, and sees through views."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import permutations

import numpy as np

from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from rule_export.language.ast import (
    ANYTHING,
    CONSTANT,
    OMITTED,
    OP_CLASSES,
    PLACEHOLDERS,
    Attribute,
    Call,
    OpPattern,
    connected_steps,
)

Bindings = Mapping[str, str]
"""The graph's stored value for each of the pattern's names."""

# These bound the work at each node, so that symmetric patterns and much-read values stay cheap.
_MAX_TRIES = 4096
_MAX_MATCHES = 4


class Search:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers: dict[tuple[str, str], list[int]] = {}
        self._tries_left = 0

    @cached_property
    def _nodes_of(self) -> defaultdict[str, list[int]]:
        nodes_of: defaultdict[str, list[int]] = defaultdict(list)
        for at in self._graph.working_nodes:
            for word in _words_for(self._graph.nodes[at]):
                nodes_of[word].append(at)
        return nodes_of

    def _readers_of(self, value: str, word: str) -> list[int]:
        """Only those that `word` names, so that a much-read value's other readers cost nothing."""
        if (value, word) not in self._readers:
            readers = sorted(self._graph.readers.get(value, ()))
            self._readers[value, word] = [at for at in readers if word in _words_for(self._graph.nodes[at])]
        return self._readers[value, word]

    def matches(self, pattern: OpPattern) -> Iterator[tuple[int, ...]]:
        """The nodes of each match, in graph order. Each op of the pattern is a node of its own."""
        steps = connected_steps(pattern)
        if len(steps) < len(pattern.steps) or not all(self._nodes_of[step.op] for step in steps):
            return
        seen: set[tuple[int, ...]] = set()
        for anchor in self._nodes_of[steps[0].op]:
            self._tries_left, enough = _MAX_TRIES, len(seen) + _MAX_MATCHES
            for nodes in self._extend(steps, (), {}, anchor):
                if nodes not in seen:
                    seen.add(nodes)
                    yield nodes
                if len(seen) == enough:
                    break

    def _extend(
        self, steps: Sequence[Call], taken: tuple[int, ...], bound: Bindings, anchor: int
    ) -> Iterator[tuple[int, ...]]:
        if len(taken) == len(steps):
            yield tuple(sorted(taken))
            return
        step = steps[len(taken)]
        for at in self._candidates(step, bound, anchor) if taken else [anchor]:
            if not self._may_try():
                return
            if at not in taken and self._fits(step, self._graph.nodes[at]):
                for extended in self._bind(step, self._graph.nodes[at], bound):
                    yield from self._extend(steps, (*taken, at), extended, anchor)

    def _may_try(self) -> bool:
        self._tries_left -= 1
        return self._tries_left >= 0

    def _candidates(self, step: Call, bound: Bindings, anchor: int) -> Iterator[int]:
        """The producer of a result that is known, or else the readers of an operand, nearest first."""
        for name in step.results:
            if name in bound:
                if bound[name] in self._graph.producer:
                    yield self._graph.producer[bound[name]]
                return
        known = (bound[name] for name in step.operands if isinstance(name, str) and name in bound)
        readers = min((self._readers_of(value, step.op) for value in known), key=len)
        middle = bisect_left(readers, anchor)
        for distance in range(len(readers)):
            yield from (
                readers[i] for i in (middle - 1 - distance, middle + distance) if 0 <= i < len(readers)
            )

    def _fits(self, step: Call, node: Node) -> bool:
        if step.op not in _words_for(node) or len(step.results) > len(node.outputs):
            return False
        rank = len(self._graph.types[node.inputs[0]].shape)
        return all(_same_attribute(key, value, node.attrs[key], rank) for key, value in step.attrs)

    def _bind(self, step: Call, node: Node, bound: Bindings) -> Iterator[Bindings]:
        for inputs in _operand_orders(step, node):
            if not self._may_try():
                return
            extended = dict(bound)
            pairs = (*zip(step.results, node.outputs, strict=False), *zip(step.operands, inputs, strict=True))
            if all(self._accepts(wanted, value, extended) for wanted, value in pairs):
                yield extended

    def _accepts(self, wanted: Call | str | float, value: str, bound: dict[str, str]) -> bool:
        stored = self._graph.storage(value)
        literal = self._graph.literals.get(stored)
        if isinstance(wanted, float):
            return literal is not None and _same_number(wanted, literal)
        if wanted in PLACEHOLDERS:
            return {ANYTHING: True, CONSTANT: literal is not None, OMITTED: not value}[str(wanted)]
        return bool(value) and bound.setdefault(str(wanted), stored) == stored


def _words_for(node: Node) -> tuple[str, ...]:
    return () if node.opaque else (node.op, node.kind, "any")


def _operand_orders(step: Call, node: Node) -> Iterator[tuple[str, ...]]:
    """Each way to lay the node's operands against the step's."""
    wanted = len(step.operands)
    if step.op in OP_CLASSES:
        yield from permutations(filter(None, node.inputs), wanted)
    elif OPS[node.op].commutative:
        yield from permutations(node.inputs) if len(node.inputs) == wanted else ()
    elif not any(node.inputs[wanted:]) and (OPS[node.op].omitted or len(node.inputs) == wanted):
        yield (*node.inputs, *[""] * wanted)[:wanted]


def _same_number(wanted: float, actual: np.ndarray) -> bool:
    """A constant is rounded to the model's float type first: 0.1 means the nearest float16 too."""
    if actual.dtype.kind in "iub":
        return bool(actual.item() == wanted)
    with np.errstate(over="ignore"):
        return bool((np.asarray(wanted).astype(actual.dtype) == actual).all())


def _same_attribute(key: str, wanted: Attribute, actual: Attribute, rank: int) -> bool:
    if isinstance(wanted, str) or isinstance(actual, str):
        return wanted == actual
    if isinstance(actual, float) and not isinstance(wanted, tuple):
        with np.errstate(over="ignore"):
            return bool(np.float32(wanted) == np.float32(actual))
    numbers, actuals = (list(side) if isinstance(side, tuple) else [side] for side in (wanted, actual))
    if key in ("axis", "axes"):
        return sorted(axis + rank if axis < 0 else axis for axis in numbers) == sorted(actuals)
    return numbers == actuals
