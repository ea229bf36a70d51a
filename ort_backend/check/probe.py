"""Shows the values inside a model, in the bodies of If, Loop and Scan too.

A body runs as a model of its own, on what its node is given. So a branch runs even if it is not taken.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from opgraph.files.protos import all_graphs, all_initializers, bodies_of, named_graphs, refill
from ort_backend.check.crash_recovery import Attempts
from ort_backend.check.differences import Outputs
from ort_backend.load.node_order import captured_names, names_read
from ort_backend.sessions import Feeds, RuntimeRefusal, run, run_limit_s

_ITERATIONS = 3
"""The first has the initial values, and the others show how they change."""
_UNTAKEN_LIMIT_S = 20
"""The condition may be there to keep a loop in the branch from running for ever."""

Names = Mapping[str, Collection[str]]
"""By body."""


@dataclass(frozen=True)
class View:
    """One run of the main graph, or of a body."""

    body: str
    is_taken: bool
    """If not, the model does not run the body on these values, which may not suit it."""
    values: Outputs

    def shape(self, value: str) -> list[int]:
        return list(self.values[_shape_name(value)].tolist())


class Probe:
    def __init__(
        self,
        model: ModelProto,
        shapes: Names,
        values: Names,
        load: Callable[[ModelProto], Any],
        attempts: Attempts,
    ) -> None:
        """`model` is sorted, and no two of its values share a name. Raises `RuntimeRefusal`."""
        self._model, self._shapes, self._values = model, shapes, values
        self._load, self._attempts, self._limit_s = load, attempts, run_limit_s(model)
        self._graphs, self._stored = named_graphs(model.graph), all_initializers(model.graph)
        for value in model.graph.input:
            self._stored.pop(value.name, None)
        self._declared = {
            value.name: value.type
            for graph in all_graphs(model.graph)
            for value in (*graph.value_info, *graph.output, *graph.input)
        }
        self._sessions: dict[str, Any] = {}
        main = ModelProto()
        main.CopyFrom(model)
        self._expose("", main.graph)
        self.session = load(main)
        """Of the main graph."""

    def views(self, feeds: Feeds, outputs: Outputs) -> Iterator[View]:
        """`outputs` are those of `session`. A body that fails on what it is given has no view."""
        return self._with_inner(View("", True, {**feeds, **outputs}))

    def _with_inner(self, view: View) -> Iterator[View]:
        yield view
        for node in self._leading_further(view.body):
            walk = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op_type]
            for name in filter(self._is_wanted, bodies_of(node)):
                with suppress(RuntimeRefusal):
                    for inner in walk(node, name, view):
                        yield from self._with_inner(inner)

    def _is_wanted(self, body: str) -> bool:
        return body in self._shapes or any(self._leading_further(body))

    def _leading_further(self, body: str) -> Iterator[NodeProto]:
        return (node for node in self._graphs[body].node if any(map(self._is_wanted, bodies_of(node))))

    def _if(self, node: NodeProto, name: str, outer: View) -> Iterator[View]:
        is_then = name == next(iter(bodies_of(node)))
        yield self._run(name, outer, [], bool(np.all(outer.values[node.input[0]])) == is_then)

    def _loop(self, node: NodeProto, name: str, outer: View) -> Iterator[View]:
        body = self._graphs[name]
        most, goes_on, *carried = (outer.values.get(value) for value in (*node.input, "")[: len(body.input)])
        most, goes_on = _ITERATIONS if most is None else most.item(), goes_on is None or goes_on.item()
        shapes = [(1,) if value.type.tensor_type.shape.dim else () for value in body.input[:2]]
        for at in range(_ITERATIONS):
            is_taken = goes_on and at < most
            if at and not is_taken:
                return
            counters = np.full(shapes[0], at, np.int64), np.full(shapes[1], True)
            view = self._run(name, outer, [*counters, *carried], is_taken)
            yield view
            condition, *carried = (view.values[value.name] for value in body.output[: 1 + len(carried)])
            goes_on = is_taken and condition.item()

    def _scan(self, node: NodeProto, name: str, outer: View) -> Iterator[View]:
        attrs = {attr.name: attr for attr in node.attribute}
        given, count = [outer.values[value] for value in node.input], attrs["num_scan_inputs"].i
        axes, backwards = (
            attrs[key].ints if key in attrs else [0] * count
            for key in ("scan_input_axes", "scan_input_directions")
        )
        states, scanned = given[:-count], zip(given[-count:], axes, backwards, strict=True)
        rows = [np.moveaxis(array, axis, 0)[:: -1 if back else 1] for array, axis, back in scanned]
        for at in range(min(_ITERATIONS, *map(len, rows))):
            view = self._run(name, outer, [*states, *(np.array(each[at], order="C") for each in rows)], True)
            yield view
            states = [view.values[value.name] for value in self._graphs[name].output[: len(states)]]

    def _run(self, name: str, outer: View, given: list[Any], is_taken: bool) -> View:
        body, is_taken = self._graphs[name], is_taken and outer.is_taken
        feeds = {value: outer.values[value] for value in captured_names(body) if value not in self._stored}
        feeds.update(zip((value.name for value in body.input), given, strict=True))
        with self._attempts.at(f"{name}, {'taken' if is_taken else 'not taken'}"):
            if name not in self._sessions:
                self._sessions[name] = self._load(self._alone(name, feeds))
            outputs = run(
                self._sessions[name],
                feeds,
                self._limit_s and (self._limit_s if is_taken else _UNTAKEN_LIMIT_S),
            )
        return View(name, is_taken, {**feeds, **outputs})

    def _alone(self, name: str, feeds: Feeds) -> ModelProto:
        """It takes tensors of any shape."""
        body = self._graphs[name]
        graph = helper.make_graph(
            body.node,
            name,
            [self._input(*feed) for feed in feeds.items()],
            [],
            [*body.initializer, *(self._stored[v] for v in captured_names(body) if v in self._stored)],
            sparse_initializer=body.sparse_initializer,
        )
        self._expose(name, graph)
        return helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )

    def _input(self, name: str, given: Any) -> ValueInfoProto:
        declared = self._declared.get(name)
        if declared and declared.WhichOneof("value") not in (None, "tensor_type"):
            return ValueInfoProto(name=name, type=declared)
        if isinstance(given, np.ndarray):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(given.dtype), None)
        if isinstance(given, list) and given:
            return helper.make_tensor_sequence_value_info(
                name, helper.np_dtype_to_tensor_dtype(given[0].dtype), None
            )
        raise RuntimeRefusal(f"the type of {name!r} is not known")

    def _expose(self, name: str, graph: GraphProto) -> None:
        """Its outputs become its own, those asked for, and what the bodies inside it need."""
        shapes = dict.fromkeys(self._shapes.get(name, ()))
        graph.node.extend(helper.make_node("Shape", [value], [_shape_name(value)]) for value in shapes)
        shown = [value.name for value in self._graphs[name].output]
        shown += (*map(_shape_name, shapes), *self._values.get(name, ()))
        for node in self._leading_further(name):
            inner = {value for body in bodies_of(node).values() for value in captured_names(body)}
            shown += (v for v in names_read(node) if v in node.input or v not in self._stored.keys() & inner)
        typed = {value.name: value for value in graph.input}
        refill(graph.output, (typed.get(value, ValueInfoProto(name=value)) for value in dict.fromkeys(shown)))


def _shape_name(value: str) -> str:
    return f"fusemine.shape_of.{value}"
