"""Turns a model in ONNX Runtime's NCHWc layout into the one for another block size.

ONNX Runtime lays a model out only for the CPU that it runs on. Its choices mostly hold for the other block
size too, so the nodes and the names of their results stay, and only padding and weights change.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from kernelgen.ir.packing import Packing, Step
from opgraph.files.external_data import point_at
from opgraph.files.protos import all_graphs, all_initializers, nested_nodes, refill
from opgraph.onnx_io.node_view import MICROSOFT
from opgraph.ops.tensors import Array, TensorType
from ort_backend.load.ort_optimizer import SMALL_TENSOR_BYTES
from ort_backend.load.sample_inputs import Unchecked
from ort_backend.load.weights import read_tensor
from ort_backend.portable.node_writer import NodeWriter, attributes
from ort_backend.sessions import NCHWC_DOMAIN

BLOCKS = (8, 16)
"""Up to AVX2, and with AVX-512."""
_SPLIT_RANK = 5
_Types = Mapping[str, TensorType]


@dataclass(frozen=True)
class Reblocked:
    model: ModelProto
    derived: Mapping[str, tuple[str, Packing]]
    """The large new weights have no content. Each is told by an old one, and how to pack it into that."""
    planar: frozenset[str]
    """The results of the nodes that the new block does not suit, and that now run outside the layout."""


def reblocked(model: ModelProto, types: _Types, folder: Path, old: int, new: int) -> Reblocked:
    """The weights of `model` lie in `folder`. Raises `Unchecked`."""
    result = ModelProto()
    result.CopyFrom(model)
    writer = _Reblocker(result, folder, old, new, _Channels(model, types, folder, old).padded_to(new))
    for graph in reversed(list(all_graphs(result.graph))):
        writer.rewrite(graph)
    return Reblocked(result, writer.derived, frozenset(writer.planar))


def with_declared_padding(model: ModelProto, types: _Types, block: int) -> ModelProto:
    """A copy that loads whatever the CPU's block size, as a branch must even where it is not taken.

    Shape inference pads a ReorderInput's result to the CPU's block, so a Reshape tells it the model's.
    """
    result, names = ModelProto(), NodeWriter.of(model, f"padding{block}")
    result.CopyFrom(model)
    for graph in reversed(list(all_graphs(result.graph))):
        out = names.empty()
        for node in graph.node:
            out.nodes.append(node)
            if (channels := _reordered_channels(node, types)) and len(
                {_padded(channels, b) for b in BLOCKS}
            ) > 1:
                value, node.output[0] = node.output[0], next(out.names)
                out.op(
                    "Reshape", node.output[0], out.constant([0, _padded(channels, block), 0, 0]), output=value
                )
        refill(graph.node, out.nodes)
    return result


class _Channels:
    """Finds the blocked tensors, and how many of their channels are no padding."""

    def __init__(self, model: ModelProto, types: _Types, folder: Path, block: int) -> None:
        self._types, self._folder, self._block = types, folder, block
        self._weights = all_initializers(model.graph)
        self._counts: dict[str, int] = {}
        """With their padding, or 0 if unknown."""
        self._used: dict[str, int] = {}
        self._tied: dict[str, set[str]] = {}
        """The tensors that must have as many."""
        for node in nested_nodes(model.graph.node):
            self._note(node)

    def padded_to(self, block: int) -> dict[str, tuple[int, int]]:
        """The old and the new channels of each blocked tensor."""
        return {
            name: (self._counts[name], _padded(max(self._used[other] for other in tied), block))
            for name, tied in self._tied.items()
        }

    def _note(self, node: NodeProto) -> None:
        blocked = [name for name in node.input if name in self._tied]
        if _is(node, "ReorderInput"):
            channels = _reordered_channels(node, self._types)
            self._add(node.output[0], _padded(channels, self._block), channels)
        elif _is(node, "ReorderOutput"):
            self._use(node.input[0], attributes(node)["channels"])
        elif _is(node, "Conv"):
            self._note_conv(node)
        elif blocked and node.op_type == "Concat":
            counts = [self._counts[name] for name in blocked]
            if not all(counts):
                raise Unchecked(f"the channels of {node.output[0]!r} are unknown, and --portable needs them")
            for name, count in zip(blocked, counts, strict=True):
                self._use(name, count)
            self._add(node.output[0], sum(counts), sum(counts))
        elif blocked:
            self._add(node.output[0], max(self._counts[name] for name in blocked), 0, *blocked)

    def _note_conv(self, node: NodeProto) -> None:
        image, weight, _, addend = [*node.input, "", ""][:4]
        (filters, depth), groups = self._weights[weight].dims[:2], attributes(node).get("group", 1)
        tied, used = [addend] if addend else [], filters - self._block + 1
        if groups > 1 and depth == 1:
            tied.append(image)
        elif groups > 1:
            self._use(image, groups * depth)
            used = filters
        elif image in self._tied:
            stored = read_tensor(self._weights[weight], self._folder)
            last = stored.reshape(filters // self._block, depth // self._block, -1, self._block, self._block)[
                :, -1
            ]
            self._use(
                image, depth - self._block + 1 + int(max(np.flatnonzero(last.any((0, 1, 3))), default=0))
            )
        self._add(node.output[0], filters, used, *tied)

    def _add(self, name: str, count: int, used: int, *tied: str) -> None:
        self._counts[name], self._used[name] = count, used
        members = {name}.union(*(self._tied[other] for other in tied))
        self._tied |= dict.fromkeys(members, members)

    def _use(self, name: str, channels: int) -> None:
        self._used[name] = max(self._used[name], channels)


class _Reblocker:
    def __init__(
        self, model: ModelProto, folder: Path, old: int, new: int, channels: Mapping[str, tuple[int, int]]
    ) -> None:
        self.derived: dict[str, tuple[str, Packing]] = {}
        self.planar: set[str] = set()
        self._graph = model.graph
        """The one that is being rewritten, and that gets the new weights."""
        self._folder, self._old, self._new, self._channels = folder, old, new, channels
        self._weights = all_initializers(model.graph)
        self._names = NodeWriter.of(model, f"block{new}")

    def rewrite(self, graph: GraphProto) -> None:
        out, self._graph = self._names.empty(), graph
        for node in graph.node:
            is_blocked = node.output[0] in self._channels
            if _is(node, "Conv"):
                self._write_conv(out, node)
            elif is_blocked and node.op_type == "Concat" and any(self._is_repadded(x) for x in node.input):
                images = [self._planar(out, name, self._channels[name][0]) for name in node.input]
                self._write_reorder(out, out.op("Concat", *images, axis=1), node)
            else:
                if is_blocked and node.op_type == "Reshape":
                    node.input[1] = self._view_shape(node)
                out.nodes.append(node)
        refill(graph.node, out.nodes)
        refill(graph.value_info, (value for value in graph.value_info if value.name not in self._channels))

    def _view_shape(self, node: NodeProto) -> str:
        """To broadcast, ONNX Runtime views its operands as [N, C / block, H, W, block], and back."""
        channels = self._channels[node.output[0]][1]
        is_split = self._weights[node.input[1]].dims[0] == _SPLIT_RANK
        shape = [0, channels // self._new, 0, 0, self._new] if is_split else [0, channels, 0, 0]
        return self._add(np.array(shape, np.int64))

    def _is_repadded(self, name: str) -> bool:
        return len(set(self._channels[name])) > 1

    def _write_conv(self, out: NodeWriter, node: NodeProto) -> None:
        image, weight, bias, addend = [*node.input, "", ""][:4]
        attrs, (filters, depth) = attributes(node), self._weights[weight].dims[:2]
        groups, count = attrs.get("group", 1), self._channels[node.output[0]][1]
        if groups > 1 and depth == 1:
            attrs["group"], fits = count, True
        elif groups > 1:
            count, fits = filters, depth % self._new == filters // groups % self._new == 0
        elif image in self._channels:
            depth, fits = self._channels[image][1], True
        else:
            fits = depth < self._new
        weight = self._derive(weight, self._filter_steps(weight, count, depth, self._new if fits else 1))
        if bias and count != filters:
            bias = self._derive(bias, [Step("resize", (count,))])
        if fits:
            inputs = [image, weight, bias, addend][: len(node.input)]
            out.op("Conv", *inputs, output=node.output[0], name=node.name, domain=NCHWC_DOMAIN, **attrs)
            return
        inputs = [self._planar(out, image, groups * depth) if groups > 1 else image, weight, bias]
        inputs += [self._planar(out, addend, count)] if addend else []
        self._write_reorder(out, out.op("FusedConv", *inputs, domain=MICROSOFT, **attrs), node)

    def _filter_steps(self, name: str, filters: int, depth: int, block: int) -> list[Step]:
        """A filter is stored as [M / block, C / lanes, taps, lanes, block]. A thin one has one lane."""
        old_filters, old_depth, *window = self._weights[name].dims
        old_lanes, lanes = (b if c >= b else 1 for b, c in ((self._old, old_depth), (block, depth)))
        taps = prod(window)
        return [
            Step("reshape", (old_filters // self._old, old_depth // old_lanes, taps, old_lanes, self._old)),
            Step("transpose", (0, 4, 1, 3, 2)),
            Step("reshape", (old_filters, old_depth, taps)),
            *(
                [Step("resize", (filters, depth, taps))]
                if (filters, depth) != (old_filters, old_depth)
                else []
            ),
            Step("reshape", (filters // block, block, depth // lanes, lanes, taps)),
            Step("transpose", (0, 2, 4, 3, 1)),
            Step("reshape", (filters, depth, *window)),
        ]

    def _derive(self, name: str, steps: list[Step]) -> str:
        forward = Packing(tuple(self._weights[name].dims), tuple(steps))
        shape = forward.packed_shape
        if prod(shape) * np.float32().itemsize < SMALL_TENSOR_BYTES:
            return self._add(forward.pack(read_tensor(self._weights[name], self._folder)))
        tensor = self._graph.initializer.add(
            name=next(self._names.names), data_type=TensorProto.FLOAT, dims=shape
        )
        point_at(tensor, "derived")
        self.derived[tensor.name] = name, Packing(shape, forward.undoing)
        return str(tensor.name)

    def _add(self, array: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(array, name := next(self._names.names)))
        return name

    def _planar(self, out: NodeWriter, name: str, channels: int) -> str:
        return out.op("ReorderOutput", name, domain=NCHWC_DOMAIN, channels=channels)

    def _write_reorder(self, out: NodeWriter, image: str, node: NodeProto) -> None:
        self.planar.add(out.op("ReorderInput", image, output=node.output[0], domain=NCHWC_DOMAIN))


def _is(node: NodeProto, op_type: str) -> bool:
    return bool(node.domain == NCHWC_DOMAIN and node.op_type == op_type)


def _reordered_channels(node: NodeProto, types: _Types) -> int:
    """Those that a ReorderInput is given, or else 0."""
    if not _is(node, "ReorderInput") or node.input[0] not in types:
        return 0
    channels = types[node.input[0]].shape[-1 if attributes(node).get("channels_last") else 1]
    return channels if isinstance(channels, int) else 0


def _padded(channels: int, block: int) -> int:
    return -(-channels // block) * block
