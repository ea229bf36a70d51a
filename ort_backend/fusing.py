"""A plan becomes a model and its kernel library."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_profiler.c_compiler import CompileError, Compiler
from kernelgen.lowering import can_lower
from kernelgen.nest import Unsupported
from opgraph.graph import Graph
from opgraph.group import Group, cut
from ort_backend.comparison import Comparison, compare
from ort_backend.isolation import isolated
from ort_backend.library import FusedOp, Library, build_library, failing_ops, fused_op
from ort_backend.preparing import Prepared
from ort_backend.publishing import Files
from ort_backend.rewriting import Fusion, rewritten
from ort_backend.weights import save_with_weights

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
    plan: Iterable[Nodes],
    compiler: Compiler,
    cache_dir: Path,
    files: Files,
    external: bool,
) -> Fused:
    """Writes `files`, whose data file is the prepared one. That stays only if `external`, or over 2 GB.

    Raises `Mismatch`, `Crash`, `RuntimeRefusal` or `CompileError`.
    """
    fusions, unfused = _fusions(prepared.graph, plan, compiler.lanes)
    while True:
        library, unfit = _built(fusions, compiler, cache_dir)
        if not unfit:
            model = rewritten(prepared.model, prepared.graph, fusions, library.domain if library else "")
            comparison = isolated(compare, prepared, fusions, model, library)
            if not (unfit := dict(comparison.unfit)):
                break
        unfused |= {fusions[at].nodes: reason for at, reason in unfit.items()}
        fusions = [fusion for at, fusion in enumerate(fusions) if at not in unfit]
    if library:
        shutil.copy(library.path, files.library)
    save_with_weights(model, files.model, files.data, external)
    return Fused(
        len(fusions), len(model.graph.node), library.domain if library else None, unfused, comparison
    )


def _fusions(graph: Graph, plan: Iterable[Nodes], lanes: int) -> tuple[list[Fusion], dict[Nodes, str]]:
    """Equal groups share one op."""
    ops: dict[Group, FusedOp] = {}
    fusions, unfused = [], {}
    for nodes in plan:
        place = cut(graph, nodes)
        try:
            if place.group not in ops:
                ops[place.group] = fused_op(place.group, lanes)
            fusions.append(Fusion(nodes, place, ops[place.group]))
        except Unsupported as error:
            unfused[nodes] = f"no kernel can be generated: {error}"
    return fusions, unfused


def _built(
    fusions: Sequence[Fusion], compiler: Compiler, cache_dir: Path
) -> tuple[Library | None, dict[int, str]]:
    """The library, or else the fusions whose kernels keep it from being built."""
    ops = list(dict.fromkeys(fusion.op for fusion in fusions))
    try:
        return build_library(ops, compiler, cache_dir) if ops else None, {}
    except CompileError:
        failing = failing_ops(ops, compiler, cache_dir)
        if not failing:
            raise
        return None, {at: failing[f.op] for at, f in enumerate(fusions) if f.op in failing}
