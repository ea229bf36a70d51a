"""Runs each kernel on the values that it really gets, against the ops that it replaces.

Whole outputs alone cannot judge a kernel: a model may hide its error, or blow up its last bit.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import islice

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper

from gpu_profiler.measure.verify import Verifier
from opgraph.ops.dims import size_of
from ort_backend.check.differences import Outputs, apart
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
    """The groups that must stay unfused, and why."""
    model, folder = original.optimised.model, original.optimised.data.parent
    fusions, weights, library = emitted.fusions, emitted.weights, emitted.library
    fed = {value.name for value in model.graph.input}
    stored = {t.name: t for t in (*model.graph.initializer, *weights.values()) if t.name not in fed}
    watched = _watched(fusions, stored.keys())
    nodes = replacing_nodes(model, fusions, library.domain if library else "")
    session = original.session_of(_probe(model, fusions, watched, stored.keys()), "none")
    unfit: dict[int, str] = {}
    tried_fallbacks = set()

    def check_shapes(seen: Outputs) -> None:
        for at, fusion in enumerate(fusions):
            if reason := _shape_fault(fusion, seen):
                unfit.setdefault(at, reason)

    for edge in original.runs(session, islice(_edge_sizes(original.trials[0].sizes), _MAX_EDGE_SIZES)):
        check_shapes(edge.wanted)
    for trial in reversed(original.trials):  # The last is the smallest, and fallbacks are tried on one.
        seen = run(session, trial.feeds)
        check_shapes(seen)
        for at in sorted(watched):
            if at in unfit:
                continue
            fusion = fusions[at]
            values = {
                name: read_tensor(stored[name], folder) if name in stored else seen[_value_name(name)]
                for name in (*fusion.cut.inputs, *fusion.inputs, *fusion.cut.outputs)
            }
            try:
                with original.attempts.at(f"kernel of {fusion.cut.group.key}"):
                    results = _run_alone(nodes[at], values, library)
                    if fusion.op and library and fusion.op not in tried_fallbacks:
                        tried_fallbacks.add(fusion.op)
                        _try_fallback(fusion, library.fallbacks[fusion.op], values)
            except RuntimeRefusal as error:
                reason = f"it fails when it is run: {error}"
            else:
                reason = _value_fault(fusion, results, values)
            if reason:
                unfit |= {other: reason for other, f in enumerate(fusions) if f.cut.group == fusion.cut.group}
    return {fusions[at].nodes: reason for at, reason in unfit.items()}


def _edge_sizes(first: Sizes) -> Iterator[Sizes]:
    """Where inferred shapes go wrong: a size of 1 broadcasts, and is shorter than any slice."""
    if first:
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


def _probe(
    model: ModelProto, fusions: Sequence[Fusion], watched: set[int], stored: Container[str]
) -> ModelProto:
    """The unfused model, whose outputs are the shapes at each fusion's edge, and the watched values."""
    probe = ModelProto()
    probe.CopyFrom(model)
    edges = [[*fusion.cut.inputs, *fusion.cut.outputs] for fusion in fusions]
    values = dict.fromkeys(value for edge in edges for value in edge)
    shown = dict.fromkeys(value for at in sorted(watched) for value in edges[at] if value not in stored)
    for op, name_of, sources in (("Shape", _shape_name, values), ("Identity", _value_name, shown)):
        probe.graph.node.extend(helper.make_node(op, [value], [name_of(value)]) for value in sources)
        probe.graph.output.extend(onnx.ValueInfoProto(name=name_of(value)) for value in sources)
    return probe


def _shape_name(value: str) -> str:
    return f"fusemine.shape_of.{value}"


def _value_name(value: str) -> str:
    return f"fusemine.value_of.{value}"


def _shape_fault(fusion: Fusion, seen: Outputs) -> str:
    """Shape inference can be wrong: it takes `x[:, :64]` to be 64 long however short `x` is."""
    group = fusion.cut.group
    sizes: dict[str, int] = {}
    for own in (*group.inputs, *group.outputs):
        inferred, actual = group.types[own].shape, seen[_shape_name(fusion.cut.values[own])].tolist()
        if len(inferred) == len(actual):
            bound = {str(dim): extent for dim, extent in zip(inferred, actual, strict=True)}
            sizes = {name: bound[name] for name in group.symbols if name in bound} | sizes
        if len(inferred) != len(actual) or [size_of(dim, sizes) for dim in inferred] != actual:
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
    verifier = Verifier(group.with_shapes([feeds[x].shape for x in group.inputs]), feeds=feeds)
    if fault := verifier.mismatch(list(got.values())):
        if not fusion.op:
            return f"the folded weights lose too many digits: {fault}"
        if verifier.mismatch(list(wanted.values())):
            return "its results hang on the order of rounding, which is another in ONNX Runtime's ops"
        return f"the kernel agrees with neither ONNX Runtime nor a float64 reference: {fault}"
    if fault := verifier.mismatch([np.where(differing[own], wanted[own], got[own]) for own in wanted]):
        return f"the kernel is exact where ONNX Runtime is not, so results would change: {fault}"
    return ""


def _try_fallback(fusion: Fusion, fallback: bytes, values: Outputs) -> None:
    feeds = {own: values[name] for own, name in zip(fusion.cut.group.inputs, fusion.inputs, strict=True)}
    run(checking_session(fallback, "none"), feeds)


def _run_alone(node: NodeProto, values: Outputs, library: Library | None) -> Outputs:
    """In a model of this one node, without a fallback."""
    inputs, outputs = (
        [
            helper.make_tensor_value_info(v, helper.np_dtype_to_tensor_dtype(values[v].dtype), None)
            for v in side
        ]
        for side in (dict.fromkeys(node.input), node.output)
    )
    opsets = [helper.make_opsetid(*opset) for opset in ({node.domain: 1} | {"": 13}).items()]
    model = helper.make_model(
        helper.make_graph([node], "alone", inputs, outputs), opset_imports=opsets, ir_version=8
    )
    session = checking_session(model.SerializeToString(), "none", library.path if library else None)
    return run(session, {name: values[name] for name in node.input})
