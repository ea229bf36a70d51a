"""The model that is left to fuse: optimised, imported, and with its weights in one file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import ModelProto

from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder
from opgraph.files.protos import all_nodes
from opgraph.files.read_model import model_of, naming
from opgraph.graph import Graph
from opgraph.onnx_io.importer import import_model
from ort_backend.load.optimize import loadable, optimise
from ort_backend.load.ort_optimizer import Room, runtime_graph, try_loading
from ort_backend.load.protos import drop_unneeded
from ort_backend.load.resource_limits import missing_weights, room_to_load, room_to_run
from ort_backend.load.sample_inputs import Inputs, Sizes, inputs_of
from ort_backend.load.weights import absent_files, gather_weights, zeros
from ort_backend.sessions import NCHWC_DOMAIN, Level, nchwc_block


@dataclass(frozen=True)
class Prepared:
    path: Path
    source: Path
    """The original, as a file that ONNX Runtime loads."""
    level: Level
    model: ModelProto
    """Sorted, and with its local functions inlined."""
    data: Path
    """The file that holds the weights of `model`."""
    graph: Graph
    dims: Mapping[str, int]
    defaulted: Mapping[str, int]
    """The size to decide for of each of the inputs' symbols, and those that are defaults."""
    free: tuple[str, ...]
    """The symbols whose size the user did not give."""
    inputs: Inputs
    room: Room

    def at(self, sizes: Sizes) -> Prepared:
        """To be decided for other sizes of its free symbols."""
        editable = model_of(self.model, self.data.parent)
        imported = import_model(editable, sizes, symbolic=True, nchwc_block=nchwc_block())
        graph = _to_fuse(self.path, imported.graph, self.model, self.data, self.level, self.room)
        return replace(
            self, graph=graph, dims=imported.dims, defaulted={name: sizes[name] for name in self.defaulted}
        )


@contextmanager
def prepared_model(
    path: Path, original: ModelProto, data: Path, level: Level, dims: Mapping[str, int], inputs: Path | None
) -> Iterator[Prepared]:
    if absent := absent_files(original, path.parent):
        raise FusemineError(
            f"{missing_weights(path, absent[0])} `fusemine bench` and `fusemine explain` need no weights."
        )
    if level == "portable" and any(node.domain == NCHWC_DOMAIN for node in all_nodes(original)):
        raise FusemineError(
            f"{path}: it is already laid out for one kind of CPU; start from the original model"
        )
    room = room_to_load(path, original) if inputs else room_to_run(path, original, dims)
    with scratch_folder(data.parent) as scratch:
        source = loadable(path, original, scratch, zeros)
        if level == "none":
            try_loading(path, source, level, room)
        model = original if level == "none" else optimise(path, source, original, level, scratch, room)
        weights_folder = path.parent if level == "none" else scratch
        with naming(path):
            editable = model_of(model, weights_folder)
        imported = import_model(editable, dims, symbolic=True, nchwc_block=nchwc_block())
        model = ir.to_proto(editable)
        drop_unneeded(model.graph)
        gather_weights(model, weights_folder, data)
        graph = _to_fuse(path, imported.graph, model, data, level, room)
        feeds = inputs_of(model.graph, graph, inputs)
        if inputs:
            room_to_run(path, original, feeds.sizes)
        free = tuple(name for name in feeds.sizes if name not in dims)
        yield Prepared(
            path, source, level, model, data, graph, imported.dims, imported.defaulted, free, feeds, room
        )


def _to_fuse(path: Path, graph: Graph, model: ModelProto, data: Path, level: Level, room: Room) -> Graph:
    """Makes opaque what ONNX Runtime will move into its blocked layout when it loads a portable model.

    A kernel there would force the tensors out of that layout and back, which costs more than it saves.
    """
    if level != "portable":
        return graph
    with scratch_folder(data.parent) as scratch:
        trial = data.with_name(f"{data.name}.trial")
        onnx.save(model, trial, format="protobuf")
        loaded = runtime_graph(path, trial, "all", scratch, room)
    kept = {(node.op_type, name) for node in loaded.graph.node for name in node.output}
    moved = {name for node in model.graph.node for name in node.output if (node.op_type, name) not in kept}
    reason = "ONNX Runtime changes it when it loads a portable model"
    nodes = (
        replace(node, opaque=reason) if not node.opaque and moved.intersection(node.outputs[:1]) else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
