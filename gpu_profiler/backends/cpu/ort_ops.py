"""A group as the nodes that ONNX Runtime would really run for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime as ort
from onnx import ModelProto, NodeProto, numpy_helper

from hostutil.scratch import scratch_folder
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from opgraph.onnx_io import exporter
from opgraph.ops.tensors import Array

_ONLY_FATAL_MESSAGES = 4


@dataclass(frozen=True)
class VendorOps:
    model: ModelProto
    """Its inputs and outputs have the group's names. The group's constants are initializers."""
    entering: list[NodeProto]
    working: list[NodeProto]
    leaving: list[NodeProto]
    """The first and the last reorder the group's edge to and from the blocked layout. In a whole model
    the neighbours would be in that layout too, so these are not timed."""


def vendor_ops(group: Group, weights: Mapping[str, Array]) -> VendorOps:
    """Raises `Unsupported`. Even unoptimised, ONNX Runtime expands some ops, and casts round others."""
    kinds = [group.nodes[at].kind for at in group.working_nodes]
    has_half_weights = any(group.types[name].dtype != "f32" for name in weights)
    if len(kinds) > 1 or kinds[0] in ("conv", "window") or has_half_weights:
        model = _as_loaded(exporter.to_onnx(group, weights), optimise=True)
    else:  # Optimising would change nothing, and large weights are slow to save and load.
        model = _as_loaded(exporter.to_onnx(group), optimise=False)
        model.graph.initializer.extend(numpy_helper.from_array(weights[name], name) for name in weights)
        for at in reversed(range(len(model.graph.input))):
            if model.graph.input[at].name in weights:
                del model.graph.input[at]
    read = {name for node in model.graph.node for name in node.input}
    own = {node.op for node in group.nodes}
    ops = VendorOps(model, [], [], [])
    for node in model.graph.node:
        if node.op_type == "ReorderInput" and node.op_type not in own and node.input[0] in group.inputs:
            ops.entering.append(node)
        elif node.op_type == "ReorderOutput" and node.op_type not in own and node.output[0] not in read:
            ops.leaving.append(node)
        else:
            ops.working.append(node)
    return ops


def plain_options(threads: int = 1) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    return options


def session_of(model: ModelProto, options: Any) -> Any:
    """Raises `Unsupported`."""
    try:
        return ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
        raise Unsupported(f"ONNX Runtime does not run this op: {error}") from error


def _as_loaded(model: ModelProto, optimise: bool) -> ModelProto:
    with scratch_folder() as folder:
        options = plain_options()
        if optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.optimized_model_filepath = str(folder / "loaded.onnx")
        options.add_session_config_entry("session.disable_prepacking", "1")
        session_of(model, options)
        return onnx.load(options.optimized_model_filepath)
