"""The stage of `apply` in which a plan becomes a model and its kernel library."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from onnx import ModelProto, TensorProto

from gpu_profiler.backends.cpu.compiler import CompileError, Compiler
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.conv_fold import fold_of
from opgraph.fusion.families import connected_parts
from opgraph.fusion.group import Cut, cut
from opgraph.graph import Graph
from ort_backend.emit.custom_op_library import FusedOp, Library, build_library, failing_ops, fused_op
from ort_backend.emit.fallbacks import Originals, as_model
from ort_backend.emit.packed_weights import NewWeights
from ort_backend.emit.replace_groups import Fusion, first_of_each_op, rewritten
from ort_backend.load.optimize_model import Optimised

Nodes = tuple[int, ...]


@dataclass(frozen=True)
class Rewrites:
    """What is left of a plan."""

    groups: Mapping[Nodes, str]
    """Each group's rewrite."""
    unfused: Mapping[Nodes, str] = field(default_factory=dict)
    """The groups that were taken out, and why."""

    def without(self, unfit: Mapping[Nodes, str], graph: Graph) -> Rewrites:
        """One of a group's independent parts may be all that is unfit, so those are tried apart."""
        groups = {nodes: rewrite for nodes, rewrite in self.groups.items() if nodes not in unfit}
        unfused = dict(self.unfused)
        for nodes, reason in unfit.items():
            parts = connected_parts(graph, nodes)
            for part in parts:
                if len(parts) > 1 and len(part) > 1:  # Lone ops stay with the runtime.
                    groups[part] = "fuse"
                else:
                    unfused[part] = reason
        return Rewrites(groups, unfused)


@dataclass(frozen=True)
class Emitted:
    model: ModelProto
    """Its weights lie in the optimised model's data file, and beside it."""
    library: Library | None
    rewrites: Rewrites
    fusions: Sequence[Fusion]
    """One for each group of `rewrites`."""
    weights: Mapping[str, TensorProto]
    """The new ones."""
    with_twin: ModelProto | None = None
    """What is saved in place of `model`, to serve the other NCHWc block size too."""


def emit_model(optimised: Optimised, rewrites: Rewrites, compiler: Compiler, cache_dir: Path) -> Emitted:
    """Leaves out the groups that cannot be built. Raises `CompileError` if the compiler is at fault."""
    graph = optimised.graph
    with NewWeights(optimised.model, optimised.data) as weights:
        fusions, refused = _fusions(graph, rewrites.groups, weights, compiler.lanes)
        fusions = with_own_fallbacks(fusions, optimised)
        library, failing = build_kernels([(optimised, fusions)], compiler, cache_dir)
    rewrites = Rewrites({f.nodes: rewrites.groups[f.nodes] for f in fusions}, {**rewrites.unfused, **refused})
    if failing:
        return emit_model(optimised, rewrites.without(failing, graph), compiler, cache_dir)
    model = rewritten(optimised, fusions, weights.tensors.values(), library)
    return Emitted(model, library, rewrites, fusions, weights.tensors)


def with_only(chosen: Container[Nodes], optimised: Optimised, emitted: Emitted) -> Emitted:
    """The library stays whole while any kernel needs it, so nothing is compiled."""
    fusions = [fusion for fusion in emitted.fusions if fusion.nodes in chosen]
    library = emitted.library if any(fusion.op for fusion in fusions) else None
    rewrites = replace(emitted.rewrites, groups={f.nodes: emitted.rewrites.groups[f.nodes] for f in fusions})
    model = rewritten(optimised, fusions, emitted.weights.values(), library)
    return Emitted(model, library, rewrites, fusions, emitted.weights)


def _fusions(
    graph: Graph, groups: Mapping[Nodes, str], weights: NewWeights, lanes: int
) -> tuple[list[Fusion], dict[Nodes, str]]:
    """Equal groups share one op."""
    op_of = cache(partial(fused_op, lanes=lanes))
    fusions, unfused = [], {}
    for nodes, rewrite in groups.items():
        place, body = cut(graph, nodes), graph.nodes[nodes[0]].body
        if rewrite == "fold" and (fold := fold_of(place.group)):
            if folded := weights.folded(fold, place.values):
                fusions.append(Fusion(nodes, place, None, (place.values[fold.image], *folded), body))
            else:
                unfused[nodes] = "its folded weights would not be finite"
            continue
        try:
            op = op_of(place.group)
        except Unsupported as error:
            unfused[nodes] = f"no kernel can be generated: {error}"
            continue
        packed = {x: weights.packed(place.values[x], packing) for x, packing in op.packings.items()}
        inputs = tuple(packed.get(x, place.values[x]) for x in place.group.inputs)
        fusions.append(Fusion(nodes, place, op, inputs, body))
    return fusions, unfused


def with_own_fallbacks(fusions: Sequence[Fusion], optimised: Optimised) -> list[Fusion]:
    """Equal groups may be spelled differently, as `x[:4]` and `x[:-4]` are, and differ on other shapes.

    Each further spelling gets an op of its own, with the same kernel.
    """
    originals = Originals(optimised.model, optimised.graph, optimised.data.parent)
    spellings: defaultdict[FusedOp, dict[bytes, FusedOp]] = defaultdict(dict)

    def op_of(op: FusedOp, place: Cut) -> FusedOp:
        known, text = spellings[op], originals.function(op, place).SerializeToString(deterministic=True)
        return known.setdefault(text, replace(op, name=f"{op.name}_{len(known)}") if known else op)

    return [replace(fusion, op=op_of(fusion.op, fusion.cut)) if fusion.op else fusion for fusion in fusions]


def build_kernels(
    models: Sequence[tuple[Optimised, Sequence[Fusion]]],
    compiler: Compiler,
    cache_dir: Path,
    every_isa: bool = False,
) -> tuple[Library | None, dict[Nodes, str]]:
    """One library for all the fusions, or else those whose kernels keep it from being built."""
    ops: dict[FusedOp, bytes] = {}
    for optimised, fusions in models:
        originals = Originals(optimised.model, optimised.graph, optimised.data.parent)
        ops |= {
            op: as_model(op, originals.function(op, cut)) for op, cut in first_of_each_op(fusions).items()
        }
    try:
        return build_library(ops, compiler, cache_dir, every_isa) if ops else None, {}
    except CompileError:
        failing = failing_ops(list(ops), compiler, cache_dir, every_isa)
        if not failing:
            raise
        return None, {
            f.nodes: failing[f.op] for _, fusions in models for f in fusions if f.op and f.op in failing
        }
