"""Walks into the bodies of If, Loop and Scan, whose nodes join the graph just before the node that runs them.

No two values of the model may share a name, as `model_of` sees to.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from opgraph.files.protos import BODIES, body_name
from opgraph.files.toposort import values_read
from opgraph.graph import Graph
from opgraph.onnx_io.importer_walk import ModelWalk
from opgraph.onnx_io.node_view import MALFORMED, Call
from opgraph.onnx_io.opaque_shapes import declared_type, is_followed
from opgraph.onnx_io.symbolic_extents import place_of
from opgraph.ops.dims import Dim
from opgraph.ops.tensors import TensorType

_FIRST_SCAN_WITHOUT_BATCH = 9
_Types = list[TensorType | None]


class BodyWalk(ModelWalk):
    @cached_property
    def _bodies(self) -> dict[str, ir.Graph]:
        """Those that were entered, by name."""
        return {}

    @cached_property
    def _varying(self) -> dict[tuple[str, int], str]:
        """The symbol of each axis of a loop-carried value whose extent changes between iterations."""
        return {}

    @cached_property
    def _unranked(self) -> set[str]:
        """The loop-carried values whose rank changes, or cannot be followed."""
        return set()

    def _visit(self, origin: ir.Node) -> None:
        if origin.domain or origin.op_type not in BODIES:
            return super()._visit(origin)
        call = self._call(origin)
        if not (bodies := _bodies_of(call)):
            return super()._visit(origin)
        self._bodies.update(bodies)
        walk = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[call.op]
        results = walk(call, bodies)
        super()._visit(origin)
        for name, tensor in zip(call.outputs, results, strict=False):
            if name and tensor and is_followed(tensor.shape) and (self.symbolic or tensor.is_static):
                self.types[name] = tensor
        node, _ = self.nodes.pop()
        returned = (name for body in bodies.values() for name in _names(body.outputs))
        reason = "control flow; its bodies are fused on their own"
        self.nodes.append((replace(node, inputs=(*node.inputs, *returned), opaque=reason), origin))
        return None

    def _enter(self, name: str, body: ir.Graph, given: _Types) -> _Types:
        """The types of its outputs, when its inputs have those `given`."""
        for value in (*body.inputs, *(value for node in body.all_nodes() for value in node.outputs)):
            if value.name:  # From an earlier pass.
                self.types.pop(value.name, None)
                self.contents.pop(value.name, None)
                self.constants.discard(value.name)
        for own, value in body.initializers.items():
            if value.const_value is not None and not value.is_graph_input():
                self._store(own, value.const_value)
                self.constants.add(own)
        self.types.update((own, t) for own, t in zip(_names(body.inputs), given, strict=True) if t)
        self.used.update(body.outputs)
        live = []
        for origin in reversed(body):
            if not self.used.isdisjoint(origin.outputs):
                live.append(origin)
                self.used.update(values_read(origin))
        first = len(self.nodes)
        for origin in reversed(live):
            self._visit(origin)
        self.nodes[first:] = [(replace(n, body=n.body or name), origin) for n, origin in self.nodes[first:]]
        return [self.types.get(own) for own in _names(body.outputs)]

    def _if(self, call: Call, bodies: Mapping[str, ir.Graph]) -> _Types:
        then, otherwise = (self._enter(name, body, []) for name, body in bodies.items())
        condition = self.contents.get(call.inputs[0])
        if condition is not None and condition.size == 1:
            return then if condition.item() else otherwise
        return [self._either(*each) for each in zip(call.outputs, then, otherwise, strict=True)]

    def _either(self, name: str, a: TensorType | None, b: TensorType | None) -> TensorType | None:
        if not (a and b) or (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
            return None
        shape = (
            x if x == y else self.extents.unknown(name, axis, max(map(self.extents.size, (x, y))))
            for axis, (x, y) in enumerate(zip(a.shape, b.shape, strict=True))
        )
        return TensorType(a.dtype, tuple(shape))

    def _loop(self, call: Call, bodies: Mapping[str, ir.Graph]) -> _Types:
        """The body is walked again until its inputs' types hold in every iteration."""
        [(name, body)] = bodies.items()
        counters = [declared_type(value, self.extents, False) for value in body.inputs[:2]]
        starts = dict(zip(_names(body.inputs[2:]), map(self.types.get, call.inputs[2:]), strict=True))
        first, was_dynamic = len(self.nodes), self.dynamic
        self.dynamic = self.symbolic  # A declared shape may be that of the first iteration.
        while True:
            del self.nodes[first:]
            given = [self._carried(own, start) for own, start in starts.items()]
            returned = self._enter(name, body, [*counters, *given])[1:]
            if not self.symbolic or not self._widen(starts, given, returned):
                break
        self.dynamic = was_dynamic
        trips = self.extents.unknown(name, 0)
        if not self.symbolic and (count := self.contents.get(call.inputs[0])) is not None and count.size == 1:
            trips = int(count.item())
        scanned = (t and replace(t, shape=(trips, *t.shape)) for t in returned[len(starts) :])
        return [*(self._carried(own, start, " at the end") for own, start in starts.items()), *scanned]

    def _carried(self, name: str, start: TensorType | None, when: str = "") -> TensorType | None:
        if not start or name in self._unranked:
            return None

        def extent(axis: int, dim: Dim) -> Dim:
            if (name, axis) not in self._varying:
                return dim
            own, size = self._varying[name, axis] + when, self.extents.size(dim)
            # What starts as one element, or none, mostly grows.
            return self.extents.named(own, size) if size > 1 else self.extents.named(own)

        return replace(start, shape=tuple(extent(*each) for each in enumerate(start.shape)))

    def _widen(self, starts: Mapping[str, TensorType | None], given: _Types, returned: _Types) -> bool:
        """Whether anything was found to vary. Axes that start alike and change alike share a symbol."""
        before = dict(self._varying), len(self._unranked)
        symbols: dict[tuple[Dim, ...], str] = {}
        for (name, start), old, new in zip(starts.items(), given, returned, strict=False):
            if not (start and old):
                continue
            if not new or (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
                self._unranked.add(name)
                continue
            for axis, dims in enumerate(zip(start.shape, old.shape, new.shape, strict=True)):
                if dims[1] != dims[2] or (name, axis) in self._varying:
                    self._varying[name, axis] = symbols.setdefault(dims, place_of(name, axis))
        return before != (self._varying, len(self._unranked))

    def _scan(self, call: Call, bodies: Mapping[str, ir.Graph]) -> _Types:
        """ONNX Runtime holds each state to its first shape."""
        [(name, body)] = bodies.items()
        states = len(call.inputs) - call.attrs["num_scan_inputs"]
        given: _Types = [self.types.get(own) for own in call.inputs[:states]]
        length = self.extents.unknown(name, 0)
        for at, tensor in enumerate(map(self.types.get, call.inputs[states:])):
            given.append(None)
            with suppress(*MALFORMED):
                shape = list(tensor.shape) if tensor else []
                length = shape.pop(_axis(call, "scan_input_axes", at))
                given[-1] = tensor and replace(tensor, shape=tuple(shape))
        results = given[:states]
        for at, tensor in enumerate(self._enter(name, body, given)[states:]):
            results.append(None)
            with suppress(*MALFORMED):
                shape = list(tensor.shape) if tensor else []
                shape.insert(call.axis(_axis(call, "scan_output_axes", at), len(shape) + 1), length)
                results[-1] = tensor and replace(tensor, shape=tuple(shape))
        return results

    def live_graph(self, fed: list[ir.Value]) -> tuple[Graph, tuple[ir.Node, ...]]:
        graph, origins = super().live_graph(fed)
        stored = (name for body in self._bodies.values() for name in body.initializers)
        weights = self.constants.intersection(stored, graph.types) - graph.literals.keys()
        return replace(graph, constants=graph.constants | weights), origins


def _bodies_of(call: Call) -> dict[str, ir.Graph]:
    """By name. None if they do not fit the node, which is then opaque as a whole."""
    graphs = [graph for attr in BODIES[call.op] if isinstance(graph := call.attrs.get(attr), ir.Graph)]
    if len(graphs) != len(BODIES[call.op]) or not any(call.outputs):
        return {}
    inputs, outputs, scanned = len(call.inputs), len(call.outputs), call.attrs.get("num_scan_inputs")
    if call.op == "If":
        fits, sides = inputs == 1, (0, outputs)
    elif call.op == "Loop":
        fits, sides = 0 < inputs <= outputs + 2, (max(inputs, 2), outputs + 1)
    else:
        fits = (
            call.opset >= _FIRST_SCAN_WITHOUT_BATCH
            and isinstance(scanned, int)
            and 0 <= inputs - scanned <= min(outputs, inputs - 1)
        )
        sides = inputs, outputs
    if not fits or any((len(graph.inputs), len(graph.outputs)) != sides for graph in graphs):
        return {}
    return {body_name(call.outputs, attr): g for attr, g in zip(BODIES[call.op], graphs, strict=True)}


def _axis(call: Call, attr: str, at: int) -> int:
    axes: Sequence[int] | None = call.attrs.get(attr)
    return axes[at] if axes else 0


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]
