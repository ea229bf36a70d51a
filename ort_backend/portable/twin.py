"""A result's twin: the same groups in the other NCHWc block size, reading the same stored weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from onnx import ModelProto

from gpu_profiler.backends.cpu.backend import has_kernel
from kernelgen.ir.loop_nest import Unsupported
from kernelgen.ir.packing import Packing
from opgraph.files.protos import all_graphs, all_initializers, refill
from opgraph.files.read_model import model_of
from opgraph.fusion.families import connected_parts
from opgraph.fusion.group import cut
from opgraph.fusion.partition import Planner
from opgraph.onnx_io.importer import import_model
from opgraph.ops.layout import ShapeError
from ort_backend.emit.custom_op_library import FusedOp, fused_op
from ort_backend.emit.emit_model import Emitted, with_own_fallbacks
from ort_backend.emit.fallbacks import unpacking
from ort_backend.emit.replace_groups import Fusion, rewritten
from ort_backend.load.node_order import drop_unneeded
from ort_backend.load.optimize_model import Optimised
from ort_backend.portable.node_writer import NodeWriter
from ort_backend.portable.reblock import BLOCKS, Reblocked, reblocked, with_declared_padding

_Stored = Mapping[str, tuple[str, Packing]]
"""For a weight, the tensor of the file that holds it, and how it is packed there."""


@dataclass(frozen=True)
class Twin:
    home: Optimised
    optimised: Optimised
    block: int
    _reblocked: Reblocked

    def fusions(self, fusions: Sequence[Fusion], lanes: int) -> list[Fusion]:
        """Each keeps the `nodes` of its original. Ops that the block does not suit are left out."""
        op_of, planner = cache(fused_op), Planner(self.optimised.graph)
        twins = [fusion for fusion in fusions if not fusion.op]
        for fusion in (fusion for fusion in fusions if fusion.op):
            stored = self._stored([fusion])
            for nodes in self._groups_of(fusion, planner):
                with suppress(ShapeError, Unsupported):
                    if has_kernel((place := cut(planner.graph, nodes)).group):
                        twins.append(_reading(replace(fusion, cut=place), op_of(place.group, lanes), stored))
        return with_own_fallbacks(twins, self.optimised)

    def model(self, fusions: Sequence[Fusion], emitted: Emitted) -> ModelProto:
        """It may read weights that only `emitted` holds."""
        model = rewritten(self.optimised, fusions, emitted.weights.values(), emitted.library)
        kept, stored = all_initializers(emitted.model.graph), self._stored(emitted.fusions)
        return _unpacking(model, {name: held for name, held in stored.items() if name not in kept})

    def unfused(self) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(self.optimised.model)
        return _unpacking(model, self._reblocked.derived)

    def _groups_of(self, fusion: Fusion, planner: Planner) -> list[tuple[int, ...]]:
        graph = planner.graph
        results = {self.home.graph.nodes[at].outputs[0] for at in fusion.nodes}
        found = (graph.producer[name] for name in (results - self._reblocked.planar) & graph.producer.keys())
        nodes = tuple(sorted(at for at in found if not graph.nodes[at].opaque))
        if len(nodes) == len(results):
            return [nodes]
        return [part for part in connected_parts(graph, nodes) if not planner.would_cycle(part)]

    def _stored(self, fusions: Sequence[Fusion]) -> _Stored:
        stored = {
            fusion.cut.values[x]: (name, fusion.op.packings[x])
            for fusion in fusions
            for x, name in zip(fusion.cut.group.inputs, fusion.inputs, strict=False)
            if fusion.op and x in fusion.op.packings
        }
        for name, (source, packing) in self._reblocked.derived.items():
            held, further = stored.get(source, (source, None))
            stored[name] = (
                held,
                replace(packing, steps=(*packing.steps, *further.steps)) if further else packing,
            )
        return stored


def twin_of(home: Optimised, block: int) -> Twin:
    """`block` is that of `home`. Raises `Unchecked`."""
    [other] = set(BLOCKS) - {block}
    changed = reblocked(home.model, home.graph.types, home.data.parent, block, other)
    view = model_of(changed.model, home.data.parent)
    graph = import_model(
        view, home.dims, symbolic=True, nchwc_block=other, inner_sizes=home.graph.sizes
    ).graph
    model = with_declared_padding(changed.model, graph.types, other)
    return Twin(home, replace(home, model=model, graph=graph), other, changed)


def _reading(fusion: Fusion, op: FusedOp, stored: _Stored) -> Fusion:
    values, inputs = fusion.cut.values, fusion.cut.group.inputs
    held = {x: stored[values[x]] for x in inputs if values[x] in stored}
    names = tuple(held[x][0] if x in held else values[x] for x in inputs)
    return replace(fusion, op=op.as_twin({x: packing for x, (_, packing) in held.items()}), inputs=names)


def _unpacking(model: ModelProto, stored: _Stored) -> ModelProto:
    """Puts nodes in place of those weights. ONNX Runtime folds them as it loads the model."""
    names = NodeWriter.of(model, "weight")
    for graph in all_graphs(model.graph):
        for name in (tensor.name for tensor in graph.initializer if tensor.name in stored):
            graph.node.extend(unpacking(*stored[name], names.opset, next(names.names)))
            graph.node[-1].output[0] = name
        refill(graph.initializer, (tensor for tensor in graph.initializer if tensor.name not in stored))
    drop_unneeded(model.graph)
    return model
