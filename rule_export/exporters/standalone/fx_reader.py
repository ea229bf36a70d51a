"""Reads a site as ops, with each tensor's axes in the order that Inductor gives them in memory."""

# fmt: off
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.graph import GraphLowering
from torch.fx import Graph, Node

from rule_export.exporters.standalone.fx_sites import (
    FX_ARITHMETIC,
    FX_COMPARISONS,
    FX_DTYPES,
    FX_LOGIC,
    FX_REDUCTIONS,
    Site,
    arguments_of,
    aten_name,
    example_of,
    extents_of,
    hinted,
    role_of,
)
from rule_export.exporters.standalone.graph import Group, Op, Tensor, of_kind, rows_of

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def channels_last_in(graph: Graph) -> set[Node]:
    """Inductor lays the results of convolutions out so, and what is computed from them follows."""
    moves_channels = GraphLowering.decide_layout_opt(graph.owning_module, is_inference=True)
    found: set[Node] = set()
    for node in graph.nodes:
        name, example = aten_name(node), example_of(node)
        if not isinstance(example, torch.Tensor) or example.ndim != 4 or name in ("embedding", "index"):
            continue
        role = role_of(node)
        if role == "view" and aten_name(node.args[0]) != "var_mean":
            continue
        if role == "reduce" and not arguments_of(node).get("keepdim"):
            continue
        strides = [hinted(stride) for stride in example.stride()]
        is_given = strides[1] == 1 < extents_of(node)[1] == strides[3]
        follows = name == "convolution" or found.intersection(node.all_input_nodes)
        if is_given or (moves_channels and follows):
            found.add(node)
    return found


class SiteReader:
    """`ops` holds views too. `parts` are the producer and the consumer, or () if rules cannot judge them."""

    def __init__(self, site: Site, channels_last: set[Node]) -> None:
        self.ops, self.last = list[Op](), channels_last
        self.tensors, self.means = dict[Node, Tensor](), dict[Node, Tensor]()
        parts = []
        for nodes in (site.producer, site.consumer):
            start, self.operands = len(self.ops), dict[tuple[Node, bool], Tensor]()
            for node in nodes:
                self.tensors[node] = self.computed(node)
            parts.append(tuple(op for op in self.ops[start:] if op.kind != "view"))
        for node in site.results:
            for result in filter(None, (self.tensors[node], self.means.get(node))):
                result.storage.is_output = True
        edge = self.tensors[site.producer[-1]].storage
        is_sound = bool(edge.producer and edge.readers and site.results) and not edge.is_output
        rows = {tuple(rows_of(op)) for op in of_kind(self.ops, "reduce")}  # The features know of one sort.
        is_sound = is_sound and len(rows) < 2 and not of_kind(self.ops, "opaque")
        self.parts: Sequence[Group] = parts if is_sound else ()

    def op(self, name: str, operands: Sequence[Tensor], shape: Sequence[int], dtype: str = "",
           **attrs: Any) -> Tensor:
        result = Tensor(shape, dtype or operands[0].dtype)
        self.ops.append(Op(len(self.ops), name, operands, [result], attrs, [], ()))
        return result

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.op("Reshape", [x], shape)

    def transposed(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        moved, shape = [axis for axis in perm if x.shape[axis] > 1], [x.shape[axis] for axis in perm]
        if moved == sorted(moved):
            return self.reshaped(x, shape)
        return self.op("Transpose", [x], shape, perm=perm)

    def shape_of(self, node: Node) -> tuple[int, ...]:
        return tuple(extents_of(node)[axis] for axis in NHWC) if node in self.last else extents_of(node)

    def read(self, node: Node, is_last: bool = False) -> Tensor:
        """Each part has views of its own, since Inductor only ever indexes through them."""
        if (node, is_last) not in self.operands:
            if is_last and node not in self.last:
                x = self.read(node)
                x = self.transposed(self.reshaped(x, (1, 1, 1, 1, *x.shape)[-4:]), NHWC)
            elif node in self.last and not is_last:
                x = self.transposed(self.read(node, True), NCHW)
            elif role_of(node) == "view":
                x = self.viewed(node)
            else:
                dtype = FX_DTYPES[example_of(node).dtype]
                x = self.tensors.setdefault(node, Tensor(self.shape_of(node), dtype))
            self.operands[node, is_last] = x
        return self.operands[node, is_last]

    def viewed(self, node: Node) -> Tensor:
        name, source, shape = aten_name(node), node.args[0], extents_of(node)
        if not name and aten_name(source) == "var_mean":
            x = self.read(source, source in self.last)
            return self.means.setdefault(source, Tensor(x.shape, x.dtype)) if node.args[1] else x
        if not name:  # A piece of a split
            given, x = arguments_of(source), self.read(source.args[0])
            axis = given["dim"] % len(x.shape)
            start = sum(hinted(piece.shape[axis]) for piece in source.meta["val"][: node.args[1]])
            return self.sliced(x, axis, range(start, start + shape[axis]))
        given, x = arguments_of(node), self.read(source)
        if name == "permute":
            return self.transposed(x, tuple(axis % len(shape) for axis in given["dims"]))
        if name in ("slice", "select"):
            axis = given["dim"] % len(x.shape)
            start, end, step, at = (hinted(given.get(key)) for key in ("start", "end", "step", "index"))
            kept = slice(start, end, step or 1) if name == "slice" else slice(at, at + 1 or None)
            x = self.sliced(x, axis, range(x.shape[axis])[kept])
        return self.op("Expand", [x], shape) if math.prod(shape) > x.elements else self.reshaped(x, shape)

    def sliced(self, x: Tensor, axis: int, kept: range) -> Tensor:
        shape = (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])
        cuts = {axis: (kept.start, kept.stop, kept.step)}
        return x if shape == x.shape else self.op("Slice", [x], shape, cuts=cuts)

    def operand(self, value: Any, is_last: bool, dtype: str) -> Tensor:
        """A tensor of one known number is that number, which Inductor writes into the kernel."""
        is_tensor = isinstance(hinted(value), torch.Tensor)
        if is_tensor and not (aten_name(value) == "full" and math.prod(extents_of(value)) == 1):
            x = self.read(value, is_last)
            return x if x.dtype == dtype else self.op("Cast", [x], x.shape, dtype, to=dtype)
        literal = Tensor((1,) * len(extents_of(value)) if is_tensor else (), dtype, is_constant=True)
        literal.content = hinted(value.args[1] if is_tensor else value)
        return literal

    def computed(self, node: Node) -> Tensor:
        name, shape, is_last = aten_name(node), self.shape_of(node), node in self.last
        dtype = FX_DTYPES[example_of(node).dtype]
        if name in ("embedding", "index"):
            return self.gathered(node)
        if role_of(node) == "reduce":
            return self.reduced(node)
        if name in ("clone", "convert_element_type"):
            x = self.read(node.args[0], is_last)
            return x if x.dtype == dtype else self.op("Cast", [x], shape, dtype, to=dtype)
        if name == "where":
            pairs = zip(node.args, ("bool", dtype, dtype), strict=True)
            return self.op("Where", [self.operand(x, is_last, own) for x, own in pairs], shape, dtype)
        common = dtype
        if name in FX_COMPARISONS:
            common = FX_DTYPES.get(torch.result_type(*map(hinted, node.args)), "")
        operands = [self.operand(x, is_last, common) for x in node.args[:2]]
        for step in (FX_ARITHMETIC | FX_LOGIC | FX_COMPARISONS)[name].split():
            operands = [self.op(step, operands, shape, dtype)]
        return operands[0]

    def gathered(self, node: Node) -> Tensor:
        listed = node.args[1] if aten_name(node) == "index" else [node.args[1]]
        axis = next(at for at, each in enumerate(listed) if each)
        table, indices = self.read(node.args[0]), self.read(listed[axis])
        source = indices
        while source.producer and source.producer.kind in ("view", "layout"):
            source = source.producer.inputs[0]
        if source.producer:  # They must be in range on whatever inputs a label is measured.
            for step, bound in (("Max", 0), ("Min", table.shape[axis] - 1)):
                indices = self.op(step, [indices, self.operand(bound, False, indices.dtype)], indices.shape)
        return self.op("Gather", [table, indices], extents_of(node), axis=axis)

    def reduced(self, node: Node) -> Tensor:
        x, shape, given = self.read(node.args[0], node in self.last), self.shape_of(node), arguments_of(node)
        axes = [axis % len(x.shape) for axis in given.get("dim") or range(len(x.shape))]
        axes = sorted(NCHW[axis] if node in self.last else axis for axis in axes)
        attrs: dict[str, Any] = {"axes": tuple(axes), "keepdims": int(len(shape) == len(x.shape))}
        if aten_name(node) != "var_mean":
            return self.op(FX_REDUCTIONS[aten_name(node)], [x], shape, **attrs)
        self.means[node] = self.op("ReduceMean", [x], shape, **attrs)
        centred = self.op("Sub", [x, self.means[node]], x.shape)
        return self.op("ReduceMean", [self.op("Mul", [centred, centred], x.shape)], shape, **attrs)
