"""The sizes of a decoder with a key-value cache, whose mask is as long as the cache and the step together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from onnx import GraphProto

from opgraph.files.protos import nested_nodes
from ort_backend.load.sample_inputs import Axis, Inputs, Sizes

_CACHE_NAME = re.compile("past|cache", re.IGNORECASE)
_TOTAL_NAME = re.compile(r"total|\+", re.IGNORECASE)
_LEAST_CACHE_RANK = 3


@dataclass(frozen=True)
class Decoder:
    inputs: Inputs
    past: frozenset[Axis]
    """The axes along which its caches grow."""

    def lengths(self, sizes: Sizes) -> tuple[int, int]:
        """Of the step and of the cache."""
        steps = (axis for axis, role in self._roles(False).items() if role == "step")
        return next((axis.size(sizes) for axis in steps), 1), min(self.past).size(sizes)

    def sizes(self, base: Sizes, step: int, past: int) -> Iterator[Sizes]:
        """The ways to feed `step` tokens after `past`, the likeliest first. Only a run shows which is meant.

        A cache of fixed length has a mask of that length, and exporters give one name to axes that differ.
        """
        cached = {axis.symbol for axis in self.past}
        for all_total, total, apart in product((False, True), (past + step, past, step), (False, True)):
            lengths = {"step": step, "past": past, "total": total}
            wanted: defaultdict[str, dict[Axis, int]] = defaultdict(dict)
            for axis, role in self._roles(all_total).items():
                wanted[axis.symbol][axis] = past if axis.symbol in cached and not apart else lengths[role]
            sizes = dict(base)
            for symbol, axes in wanted.items():
                sizes[symbol] = first = next(iter(axes.values()))
                sizes |= {axis.place: n for axis, n in axes.items() if n != first or axis.place in base}
            yield sizes

    def _roles(self, all_total: bool) -> Mapping[Axis, str]:
        """With `all_total`, only the first input that is no cache has the step's length."""
        roles = dict.fromkeys(sorted(self.past), "past")
        others = [axis for axis in self.inputs.long_axes if axis not in self.past]
        for axis in others:
            is_mask = "mask" in axis.input.lower() and axis.is_last
            is_total = is_mask or _TOTAL_NAME.search(axis.symbol)
            is_later = all_total and axis.input != others[0].input and axis.is_last
            roles[axis] = "total" if is_total or is_later else "step"
        return roles


def decoder_of(graph: GraphProto, inputs: Inputs) -> Decoder | None:
    """A cache is an input that a Concat lengthens, that attention takes as its past, or that is so named."""
    joined, attended = set(), set()
    for node in nested_nodes(graph.node):
        if node.op_type == "Concat":
            joined |= {(node.input[0], attr.i) for attr in node.attribute if attr.name == "axis"}
        elif node.op_type.endswith("Attention"):
            attended.update(node.input[3:])
    floats = {
        each.name for each in inputs.inputs if each.dtype.kind == "f" and "mask" not in each.name.lower()
    }
    past = frozenset(
        axis
        for axis in inputs.long_axes
        if axis.input in floats and axis.rank >= _LEAST_CACHE_RANK
        if not joined.isdisjoint((axis.input, at) for at in (axis.at, axis.at - axis.rank))
        or _CACHE_NAME.search(axis.input)
        or (axis.input in attended and axis.at == axis.rank - 2)
    )
    return Decoder(inputs, past) if past else None
