"""A plan becomes a model and its kernel library."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from onnx import ModelProto

from gpu_profiler.backends.cpu.compiler import CompileError, Compiler
from kernelgen.ir.loop_nest import Unsupported
from kernelgen.lower.group import can_lower
from opgraph.fusion.conv_fold import fold_of
from opgraph.fusion.families import connected_parts
from opgraph.fusion.group import Group, cut
from opgraph.graph import Graph
from ort_backend.check.compare import Candidate, Comparer, Comparison
from ort_backend.emit.custom_op_library import Library, build_library, failing_ops, fused_op
from ort_backend.emit.fallbacks import Originals, as_model
from ort_backend.emit.packed_weights import NewWeights
from ort_backend.emit.replace_groups import Fusion, first_of_each_op, rewritten
from ort_backend.emit.write_files import Files
from ort_backend.load.load_model import Prepared
from ort_backend.load.weights import gather_weights, save_with_weights

Nodes = tuple[int, ...]


@dataclass(frozen=True)
class Fused:
    groups: int
    nodes: int
    domain: str | None
    unfused: Mapping[Nodes, str]
    """The plan's groups that were left as they were, and why."""
    comparison: Comparison


def buildable(group: Group) -> bool:
    """Whether a kernel can be generated, and checked: Python gets no bfloat16 values from ONNX Runtime."""
    edge = (group.types[value] for value in (*group.inputs, *group.outputs))
    return all(tensor.dtype != "bf16" for tensor in edge) and can_lower(group)


def fuse(
    prepared: Prepared,
    plan: Mapping[Nodes, str],
    comparer: Comparer,
    compiler: Compiler,
    cache_dir: Path,
    files: Files,
    external: bool,
) -> Fused:
    """Writes `files`, whose data file is the prepared one. That stays only if `external`, or over 2 GB.

    `plan` holds each group's rewrite. Raises `CompileError`, and what `comparer` does.
    """
    weights = NewWeights(prepared.model, prepared.data)
    fusions, unfused = _fusions(prepared.graph, plan, weights, compiler.lanes)
    originals = Originals(prepared.model, prepared.graph, prepared.data.parent)
    while True:
        library, unfit = _built(fusions, originals, compiler, cache_dir)
        if not unfit:
            comparison = comparer.compare(Candidate(prepared.graph, fusions, weights.tensors, library))
            if not (unfit := dict(comparison.unfit)):
                break
        apart: dict[Nodes, str] = {}
        for at, reason in unfit.items():
            parts = connected_parts(prepared.graph, fusions[at].nodes)
            # One of several independent parts may be all that is unfit. Lone ops stay with the runtime.
            for part in parts:
                if len(parts) > 1 and len(part) > 1:
                    apart[part] = "fuse"
                else:
                    unfused[part] = reason
        retried, refused = _fusions(prepared.graph, apart, weights, compiler.lanes)
        fusions = [fusion for at, fusion in enumerate(fusions) if at not in unfit] + retried
        unfused |= refused
    model = rewritten(prepared, prepared.graph, fusions, weights.tensors.values(), library)
    if library:
        shutil.copy(library.path, files.library)
    save_with_weights(model, files.model, files.data, external)
    return Fused(
        len(fusions), len(model.graph.node), library.domain if library else None, unfused, comparison
    )


def copy_unfused(original: ModelProto, folder: Path, files: Files, external: bool) -> None:
    """Writes the model of `folder` as it is."""
    gather_weights(original, folder, files.data)
    save_with_weights(original, files.model, files.data, external)


def _fusions(
    graph: Graph, plan: Mapping[Nodes, str], weights: NewWeights, lanes: int
) -> tuple[list[Fusion], dict[Nodes, str]]:
    """Equal groups share one op."""
    op_of = cache(partial(fused_op, lanes=lanes))
    fusions, unfused = [], {}
    for nodes, rewrite in plan.items():
        place = cut(graph, nodes)
        if rewrite == "fold" and (fold := fold_of(place.group)):
            if folded := weights.folded(fold, place.values):
                fusions.append(Fusion(nodes, place, None, (place.values[fold.image], *folded)))
            else:
                unfused[nodes] = "its folded weights would not be finite"
            continue
        try:
            op = op_of(place.group)
        except Unsupported as error:
            unfused[nodes] = f"no kernel can be generated: {error}"
            continue
        packed = {x: weights.packed(place.values[x], packing) for x, packing in op.kernel.packings.items()}
        inputs = tuple(packed.get(x, place.values[x]) for x in place.group.inputs)
        fusions.append(Fusion(nodes, place, op, inputs))
    return fusions, unfused


def _built(
    fusions: Sequence[Fusion], originals: Originals, compiler: Compiler, cache_dir: Path
) -> tuple[Library | None, dict[int, str]]:
    """The library, or else the fusions whose kernels keep it from being built."""
    ops = {op: as_model(op, originals.function(op, cut)) for op, cut in first_of_each_op(fusions).items()}
    try:
        return build_library(ops, compiler, cache_dir) if ops else None, {}
    except CompileError:
        failing = failing_ops(list(ops), compiler, cache_dir)
        if not failing:
            raise
        return None, {at: failing[f.op] for at, f in enumerate(fusions) if f.op and f.op in failing}
