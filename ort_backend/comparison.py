"""Compares an applied model with its original, before it is written.

Whole outputs alone cannot judge a kernel: a model may hide its error, or, as a quantised one does,
blow up its last bit. So each kernel is also run on the values that it really gets, against the
ops that it replaces.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from gpu_profiler.verification import Verifier
from opgraph.dims import size_of
from opgraph.errors import FusemineError
from ort_backend.differences import Outputs, apart, differing_output, largest_error, repeatable_outputs
from ort_backend.feeds import Sizes
from ort_backend.isolation import started
from ort_backend.library import Library
from ort_backend.preparing import Prepared
from ort_backend.rewriting import Fusion, replacing_nodes, rewritten, without_fallbacks
from ort_backend.sessions import Feeds, Level, RuntimeRefusal, open_session, run, run_limit_s, session_options
from ort_backend.weights import read_tensor

_WATCHED_BYTES = 1 << 30
"""Each op's first node is checked on its values, and further nodes while this much holds them."""
_MAX_EDGE_SIZES = 6
_THREADS = 2  # So that kernels are checked in parts, too.


class Mismatch(FusemineError):
    """The applied model is wrong. The message names no file."""


@dataclass(frozen=True)
class Comparison:
    sizes: list[Sizes] = field(default_factory=list)
    """Where values were compared. A static model has one entry, which is empty."""
    max_error: float | None = 0
    notes: list[str] = field(default_factory=list)
    unfit: Mapping[int, str] = field(default_factory=dict)
    """Fusions that must be undone, by position, and why. If there are any, nothing else was compared."""


Compare = Callable[[Sequence[Fusion], Mapping[str, TensorProto], Library | None], Comparison]
"""Takes the new weights too. Raises `Mismatch`, `Crash`, or `RuntimeRefusal` if a model cannot run."""


def comparing(prepared: Prepared) -> AbstractContextManager[Compare]:
    """Kernels may crash, so a child compares. It runs the original while the caller plans and compiles."""
    return started(partial(_comparer, prepared))


def _comparer(prepared: Prepared) -> Compare:
    return partial(_compare, prepared, _trials(prepared))


def _compare(
    prepared: Prepared,
    trials: Sequence[_Trial],
    fusions: Sequence[Fusion],
    weights: Mapping[str, TensorProto],
    library: Library | None,
) -> Comparison:
    if fusions and (unfit := _unfit_fusions(prepared, fusions, weights, library, trials)):
        return Comparison(unfit=unfit)
    names = repeatable_outputs(prepared.model)
    notes = []
    if len(trials) == 1 and prepared.inputs.sizes:
        notes.append("The model runs at no second size that was tried, so it was compared at one.")
    if random := len(prepared.model.graph.output) - len(names):
        notes.append(f"Random ops reach {random} of the outputs; kernels were still checked one by one.")
    applied, unfolded = (
        rewritten(prepared.model, prepared.graph, chosen, weights.values(), library.domain if library else "")
        for chosen in (fusions, [fusion for fusion in fusions if fusion.op])
    )
    # The fallbacks are the original's own ops, so they must agree. That leaves the last bits of the
    # kernels and folds.
    if wrong := _first_differing(_results(_session(prepared, unfolded, "none"), trials), trials, names):
        raise Mismatch(f"the output {wrong!r} differs from the original's even without kernels")
    results = _results(_session(prepared, without_fallbacks(applied), prepared.level, library), trials)
    error = max(largest_error(got, trial.wanted, names) for got, trial in zip(results, trials, strict=True))
    if name := _first_differing(results, trials, names):
        notes.append(
            f"Each kernel is right on its inputs, but the model amplifies rounding, as quantised ones do: "
            f"{name!r} differs from the original's, by at most {error:.3g}."
        )
    return Comparison([trial.sizes for trial in trials], error if names else None, notes)


@dataclass(frozen=True)
class _Trial:
    sizes: Sizes
    feeds: Feeds
    wanted: Outputs


def _trials(prepared: Prepared) -> list[_Trial]:
    """The original's outputs at the first size, and at a second if it runs at one."""
    inputs = prepared.inputs
    session = _open(prepared.source, prepared.level)
    feeds = inputs.feeds(inputs.sizes)
    try:
        trials = [_Trial(inputs.sizes, feeds, run(session, feeds, run_limit_s(prepared.model)))]
    except RuntimeRefusal as error:
        raise RuntimeRefusal(
            f"the original does not run on the inputs to compare with: {error}\n"
            "Give it valid ones with --inputs FILE.npz, or other sizes with --dim."
        ) from error
    second = next(_runs(session, prepared, inputs.other_sizes()), None) if inputs.sizes else None
    return [*trials, second] if second else trials


def _runs(session: Any, prepared: Prepared, candidates: Iterable[Sizes]) -> Iterator[_Trial]:
    """The model's outputs at each of the sizes that it accepts."""
    for sizes in candidates:
        feeds = prepared.inputs.feeds(sizes, seed=1)
        try:
            yield _Trial(sizes, feeds, run(session, feeds, run_limit_s(prepared.model)))
        except RuntimeRefusal:
            continue


def _results(session: Any, trials: Sequence[_Trial]) -> list[Outputs]:
    return [run(session, trial.feeds) for trial in trials]


def _first_differing(results: Sequence[Outputs], trials: Sequence[_Trial], names: list[str]) -> str | None:
    found = (differing_output(got, trial.wanted, names) for got, trial in zip(results, trials, strict=True))
    return next(filter(None, found), None)


def _session(prepared: Prepared, model: ModelProto, level: Level, library: Library | None = None) -> Any:
    path = prepared.data.with_name(f"{prepared.data.name}.trial")
    onnx.save(model, path, format="protobuf")
    return _open(path, level, library)


def _open(model: Path | bytes, level: Level, library: Library | None = None) -> Any:
    options = session_options(level, _THREADS, library.path if library else None)
    # A packed copy of the weights does not pay for two runs, and nor does spinning between them.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return open_session(model, options)


def _unfit_fusions(
    prepared: Prepared,
    fusions: Sequence[Fusion],
    weights: Mapping[str, TensorProto],
    library: Library | None,
    trials: Sequence[_Trial],
) -> dict[int, str]:
    fed = {value.name for value in prepared.model.graph.input}
    stored = {t.name: t for t in (*prepared.model.graph.initializer, *weights.values()) if t.name not in fed}
    watched = _watched(fusions, stored.keys())
    nodes = replacing_nodes(prepared.model, fusions, library.domain if library else "")
    session = _session(prepared, _probe(prepared.model, fusions, watched, stored.keys()), "none")
    unfit: dict[int, str] = {}

    def check_shapes(seen: Outputs) -> None:
        for at, fusion in enumerate(fusions):
            if reason := _shape_fault(fusion, seen):
                unfit.setdefault(at, reason)

    if prepared.inputs.sizes:
        edges = list(prepared.inputs.edge_sizes())[:_MAX_EDGE_SIZES]
        for edge in _runs(session, prepared, edges):
            check_shapes(edge.wanted)
    for trial in trials:
        seen = run(session, trial.feeds)
        check_shapes(seen)
        for at in sorted(watched - unfit.keys()):
            fusion = fusions[at]
            values = {
                name: read_tensor(stored[name], prepared.data.parent)
                if name in stored
                else seen[_value_name(name)]
                for name in (*fusion.cut.inputs, *fusion.inputs, *fusion.cut.outputs)
            }
            if reason := _value_fault(fusion, _run_alone(nodes[at], values, library), values):
                unfit |= {other: reason for other, f in enumerate(fusions) if f.cut.group == fusion.cut.group}
    return unfit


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
    """Raises `Mismatch` if a kernel is wrong. Says so if it is right and ONNX Runtime still differs."""
    group = fusion.cut.group
    feeds, wanted, got = (
        {own: source[fusion.cut.values[own]] for own in side}
        for side, source in ((group.inputs, values), (group.outputs, values), (group.outputs, results))
    )
    differing = {own: apart(got[own], wanted[own]) for own in wanted}
    if not any(mask.any() for mask in differing.values()):
        return ""
    place = f"the kernel for {fusion.cut.outputs[0]!r} ({', '.join(node.op for node in group.nodes)})"
    if not all(array.size for array in feeds.values()):
        return "on empty tensors, ONNX Runtime's results differ from the kernel's"
    verifier = Verifier(group.with_shapes([feeds[x].shape for x in group.inputs]), feeds=feeds)
    if fault := verifier.mismatch(list(got.values())):
        if not fusion.op:
            return f"the folded weights lose too many digits: {fault}"
        raise Mismatch(f"{place} is wrong: {fault}")
    if fault := verifier.mismatch([np.where(differing[own], wanted[own], got[own]) for own in wanted]):
        return f"the kernel is exact where ONNX Runtime is not, so results would change: {fault}"
    return ""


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
    return run(_open(model.SerializeToString(), "none", library), {name: values[name] for name in node.input})
