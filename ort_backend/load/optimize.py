"""A model as ONNX Runtime's own optimisations leave it."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import GraphProto, ModelProto

from hostutil.errors import ModelError
from opgraph.files.protos import all_graphs, nested_nodes, refill
from opgraph.files.read_model import read_model, summary
from opgraph.files.unique_names import defined_names, make_names_unique, rename_values
from ort_backend.load.node_order import drop_unneeded
from ort_backend.load.ort_optimizer import Load, LoadLimits, is_utf8, load_in_idle_child, runtime_graph
from ort_backend.load.resource_limits import check_weights
from ort_backend.load.weights import StandIn, absent_files, gather_weights
from ort_backend.sessions import Level

_FIRST_IR_WITH_DEFAULTS = 4


def read_proto(path: Path) -> ModelProto:
    """A model file of either form, sorted and inlined, without its external data."""
    return checked_proto(path, read_model(path))


def checked_proto(path: Path, view: ir.Model) -> ModelProto:
    """Each of its tensors is whole, or absent and small enough to stand in for."""
    try:
        model = ir.to_proto(view)
    except ir.serde.SerdeError as error:
        raise ModelError(f"{path}: its graph is malformed: {summary(error)}") from None
    check_weights(path, model)
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        # Until then constants had to be listed as inputs, and could not be fed.
        constants = {tensor.name for tensor in model.graph.initializer}
        refill(model.graph.input, (value for value in model.graph.input if value.name not in constants))
        model.ir_version = _FIRST_IR_WITH_DEFAULTS
    return model


def is_loadable(path: Path, model: ModelProto) -> bool:
    return (
        is_utf8(path.absolute())
        and path.suffix.lower() not in (".onnxtxt", ".ort")
        and not absent_files(model, path.parent)
    )


def loadable(path: Path, model: ModelProto, scratch: Path, stand_in: StandIn) -> Path:
    """A file that ONNX Runtime can load: `path` itself, unless it is text or lacks its weights."""
    if is_loadable(path, model):
        return path
    copy = ModelProto()
    copy.CopyFrom(model)
    gather_weights(copy, path.parent, scratch / "source.data", stand_in)
    onnx.save(copy, scratch / "source.onnx")
    return scratch / "source.onnx"


def optimise(
    path: Path,
    source: Path,
    original: ModelProto,
    level: Level,
    scratch: Path,
    load_limits: LoadLimits,
    load: Load = load_in_idle_child,
) -> ModelProto:
    """The optimised model, with the interface of `original` and its weights in a file in `scratch`."""
    model = runtime_graph(path, source, level, scratch, load_limits, load)
    _restore_interface(model, original)
    _make_repeatable(model.graph, original.graph)
    return model


def _restore_interface(model: ModelProto, original: ModelProto) -> None:
    """Optimising rewrites declared dimensions, and before IR 4 it lists new constants as inputs."""
    model.ir_version = original.ir_version
    refill(model.graph.input, original.graph.input)
    refill(model.graph.output, original.graph.output)
    refill(model.metadata_props, original.metadata_props)


def _make_repeatable(graph: GraphProto, original: GraphProto) -> None:
    """Fix the order of the nodes and the names that ONNX Runtime made up: both vary from run to run."""
    for node in nested_nodes(graph.node):
        refill(node.attribute, sorted(node.attribute, key=lambda attr: attr.name))
    drop_unneeded(graph)
    make_names_unique(graph)
    known = {name for each in all_graphs(original) for name in defined_names(each)}
    known |= {node.name for node in nested_nodes(original.node)}
    known.discard("")
    names = {"": ""}

    def stable_name(name: str, hint: str, at: int) -> str:
        fresh = f"{hint}.{at}"
        while name not in known and fresh in known:
            fresh += "_"
        return name if name in known else fresh

    for at, node in enumerate(nested_nodes(graph.node)):
        node.name = stable_name(node.name, node.op_type, at)
        for side, hint in ((node.input, "constant"), (node.output, node.op_type.lower())):
            for name in side:
                names.setdefault(name, stable_name(name, hint, len(names)))
    for each in all_graphs(graph):
        rename_values(each, names)
        for field in (each.initializer, each.value_info):
            refill(field, sorted(field, key=lambda value: value.name))
