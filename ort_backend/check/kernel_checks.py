"""Runs each kernel on the values that it really gets, against the ops that it replaces.

Whole outputs alone cannot judge a kernel: a model may hide its error, or blow up its last bit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import islice

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from gpu_profiler.measure.random_inputs import draw_inputs
from gpu_profiler.measure.verify import Verifier
from opgraph.files.protos import all_initializers
from opgraph.fusion.group import Group
from ort_backend.check.differences import Outputs, apart
from ort_backend.check.probe import Names, View
from ort_backend.check.reference_runs import Original
from ort_backend.emit.custom_op_library import Library
from ort_backend.emit.emit_model import Emitted, Nodes
from ort_backend.emit.replace_groups import Fusion, replacing_nodes
from ort_backend.load.sample_inputs import Sizes
from ort_backend.load.weights import read_tensor
from ort_backend.sessions import RuntimeRefusal, checking_session, run

_WATCHED_BYTES = 1 << 30
"""Each op's first node is checked on its values, and further nodes while this much holds them."""
_MAX_EDGE_SIZES = 6


def unfit_groups(original: Original, emitted: Emitted) -> dict[Nodes, str]:
    """Those of its fusions that must stay unfused, and why."""
    checks = _Checks(original, emitted)
    probe = original.probe(*checks.names())
    smallest = min((trial.sizes for trial in original.trials), key=original.inputs.elements)
    for edge in original.runs(probe.session, islice(_edge_sizes(smallest), _MAX_EDGE_SIZES)):
        for view in probe.views(edge.feeds, edge.wanted):
            checks.fitting(view)
    for trial in reversed(original.trials):  # The last is the smallest, and fallbacks are tried on one.
        for view in probe.views(trial.feeds, run(probe.session, trial.feeds)):
            checks.check_view(view)
    checks.check_unreached()
    return {emitted.fusions[at].nodes: reason for at, reason in checks.unfit.items()}


class _Checks:
    """A fusion is known by its position."""

    def __init__(self, original: Original, emitted: Emitted) -> None:
        model, self._folder = original.optimised.model, original.optimised.data.parent
        self._fusions, self._library, self._attempts = emitted.fusions, emitted.library, original.attempts
        self._stored = {**all_initializers(model.graph), **emitted.weights}
        for value in model.graph.input:
            self._stored.pop(value.name, None)
        self._watched = _watched(self._fusions, self._stored)
        self._nodes = replacing_nodes(model, self._fusions, self._library.domain if self._library else "")
        self._in_body: defaultdict[str, list[int]] = defaultdict(list)
        for at, fusion in enumerate(self._fusions):
            self._in_body[fusion.body].append(at)
        self._checked: set[Group] = set()
        self._reached: set[int] = set()
        self._answering: set[int] = set()
        self.unfit: dict[int, str] = {}

    def names(self) -> tuple[Names, Names]:
        """Those whose shapes are needed, and those whose values are."""
        shapes, values = ({body: list[str]() for body in self._in_body} for _ in range(2))
        for at, fusion in enumerate(self._fusions):
            edge = (*fusion.cut.inputs, *fusion.cut.outputs)
            shapes[fusion.body] += edge
            values[fusion.body] += (v for v in edge if at in self._watched and v not in self._stored)
            values[fusion.body] += (fusion.cut.values[x] for x in fusion.cut.group.size_operands)
        return shapes, values

    def fitting(self, view: View) -> list[int]:
        """The fusions whose kernels answer in `view`. Shapes that were ruled out make a fusion unfit."""
        found = []
        for at in self._in_body.get(view.body, ()):
            sizes = _sizes_seen(self._fusions[at], view)
            if not (reason := _shape_fault(self._fusions[at], view, sizes)):
                found += [at] * (sizes is not None)
            elif view.is_taken:
                self.unfit.setdefault(at, reason)
        return found

    def check_view(self, view: View) -> None:
        fitting = self.fitting(view)
        self._answering.update(fitting)
        self._reached.update(self._in_body.get(view.body, ()) if view.is_taken else ())
        for at in sorted(self._watched.intersection(fitting)):
            self.check(at, view.values)

    def check(self, at: int, seen: Outputs) -> None:
        """Outputs that `seen` lacks are those of the fallback."""
        fusion, group = self._fusions[at], self._fusions[at].cut.group
        if at in self.unfit:
            return
        values = {
            name: read_tensor(self._stored[name], self._folder) if name in self._stored else seen[name]
            for name in (*fusion.cut.inputs, *fusion.inputs)
        }
        values.update((name, seen[name]) for name in fusion.cut.outputs if name in seen)
        is_first = group not in self._checked
        self._checked.add(group)
        try:
            with self._attempts.at(f"kernel of {group.key}"):
                results = _run_alone(self._nodes[at], values, self._library)
                if fusion.op and self._library and is_first:
                    values = {**_run_fallback(fusion, self._library.fallbacks[fusion.op], values), **values}
        except RuntimeRefusal as error:
            reason = f"it fails when it is run: {error}"
        else:
            reason = _value_fault(fusion, results, values)
        if reason:
            self.unfit |= {other: reason for other, f in enumerate(self._fusions) if f.cut.group == group}

    def check_unreached(self) -> None:
        """In a body that runs on none of the inputs, a kernel gets its own weights and drawn values."""
        for at in self._reached - self._answering:
            self.unfit.setdefault(at, "its inputs never had the sizes that its kernel assumes")
        for at, fusion in enumerate(self._fusions):
            if fusion.cut.group in self._checked or at in self.unfit:
                continue
            if fusion.op:
                feeds, _ = draw_inputs(fusion.cut.group.sized())
                feeds |= fusion.cut.group.size_feeds()
                self.check(at, {fusion.cut.values[own]: array for own, array in feeds.items()})
            else:
                self.unfit.setdefault(at, "no input that was tried reaches it")


def _edge_sizes(first: Sizes) -> Iterator[Sizes]:
    """Where inferred shapes go wrong: a size of 1 broadcasts, and is shorter than any slice."""
    if len(first) > 1:
        yield dict.fromkeys(first, 1)
    for name, size in first.items():
        yield {**first, name: 1 if size > 1 else 2}


def _watched(fusions: Sequence[Fusion], stored: Container[str]) -> set[int]:
    watched, groups, total_bytes = set(), set(), 0
    for at, fusion in enumerate(fusions):
        group = fusion.cut.group.sized()
        edge = (own for own in (*group.inputs, *group.outputs) if fusion.cut.values[own] not in stored)
        total_bytes += sum(group.types[own].nbytes for own in edge)
        if fusion.cut.group not in groups or total_bytes < _WATCHED_BYTES:
            watched.add(at)
            groups.add(fusion.cut.group)
    return watched


def _sizes_seen(fusion: Fusion, view: View) -> Sizes | None:
    """None where the kernel leaves the call to its fallback."""
    group, names = fusion.cut.group, fusion.cut.values
    feeds = {x: np.broadcast_to(np.int8(0), view.shape(names[x])) for x in group.inputs}
    return group.sizes_in(feeds | {x: view.values[names[x]] for x in group.size_operands})


def _shape_fault(fusion: Fusion, view: View, sizes: Sizes | None) -> str:
    """Shape inference can be wrong. A kernel checks run-time extents, but fixed ones are declared to ONNX
    Runtime, which relies on them."""
    group = fusion.cut.group
    for own in (*group.inputs, *group.outputs):
        inferred, actual = group.types[own].with_sizes(sizes or {}).shape, view.shape(fusion.cut.values[own])
        if len(inferred) != len(actual) or any(
            isinstance(dim, int) and dim != extent for dim, extent in zip(inferred, actual, strict=True)
        ):
            return f"{fusion.cut.values[own]!r} was inferred to be {group.types[own]}, but can be {actual}"
    return ""


def _value_fault(fusion: Fusion, results: Outputs, values: Outputs) -> str:
    """A difference may stay only if rounding explains both sides' distance from a float64 reference."""
    group = fusion.cut.group
    feeds, wanted, got = (
        {own: source[fusion.cut.values[own]] for own in side}
        for side, source in ((group.inputs, values), (group.outputs, values), (group.outputs, results))
    )
    differing = {own: apart(got[own], wanted[own]) for own in wanted}
    if not any(mask.any() for mask in differing.values()):
        return ""
    if not all(array.size for array in feeds.values()):
        return "on empty tensors, ONNX Runtime's results differ from the kernel's"
    verifier = Verifier(group.sized(group.sizes_in(feeds)), feeds=feeds)
    if fault := verifier.mismatch(list(got.values())):
        if not fusion.op:
            return f"the folded weights lose too many digits: {fault}"
        if verifier.mismatch(list(wanted.values())):
            return "its results hang on the order of rounding, which is another in ONNX Runtime's ops"
        return f"the kernel agrees with neither ONNX Runtime nor a float64 reference: {fault}"
    if fault := verifier.mismatch([np.where(differing[own], wanted[own], got[own]) for own in wanted]):
        return f"the kernel is exact where ONNX Runtime is not, so results would change: {fault}"
    return ""


def _run_fallback(fusion: Fusion, fallback: bytes, values: Outputs) -> Outputs:
    feeds = {own: values[name] for own, name in zip(fusion.cut.group.inputs, fusion.inputs, strict=True)}
    results = run(checking_session(fallback, "none"), feeds)
    return {fusion.cut.values[own]: result for own, result in results.items()}


def _run_alone(node: NodeProto, values: Outputs, library: Library | None) -> Outputs:
    """In a model of this one node, without a fallback."""
    inputs = [
        helper.make_tensor_value_info(v, helper.np_dtype_to_tensor_dtype(values[v].dtype), None)
        for v in dict.fromkeys(node.input)
    ]
    outputs = [ValueInfoProto(name=name) for name in node.output]
    opsets = [helper.make_opsetid(*opset) for opset in ({node.domain: 1} | {"": 13}).items()]
    model = helper.make_model(
        helper.make_graph([node], "alone", inputs, outputs), opset_imports=opsets, ir_version=8
    )
    session = checking_session(model.SerializeToString(), "none", library.path if library else None)
    return run(session, {name: values[name] for name in node.input})
