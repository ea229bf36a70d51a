"""Puts a result and its twin in the branches of one If, which ONNX Runtime folds away as it loads them."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from opgraph.files.protos import all_graphs, refill
from opgraph.files.unique_names import make_names_unique
from ort_backend.load.node_order import drop_unneeded
from ort_backend.portable.node_writer import NodeWriter
from ort_backend.sessions import NCHWC_DOMAIN


def on_block(block: int, then: ModelProto, otherwise: ModelProto) -> ModelProto:
    """Runs `then` on CPUs with that NCHWc block size. Weights of equal names are equal, and are kept once."""
    model = ModelProto()
    model.CopyFrom(then)
    made = {name for node in then.graph.node for name in node.output}
    outputs = list({value.name: value for value in then.graph.output if value.name in made}.values())
    weights: dict[str, TensorProto] = {}
    branches = {}
    for name, side in (("then_branch", then), ("else_branch", otherwise)):
        branch = GraphProto(name=name, node=side.graph.node, output=outputs, value_info=side.graph.value_info)
        drop_unneeded(branch)  # The check of the block size goes with that.
        weights |= {tensor.name: tensor for tensor in (*side.graph.initializer, *_hoisted(branch))}
        branches[name] = branch
    for branch in branches.values():
        refill(branch.value_info, (value for value in branch.value_info if value.name not in weights))
    out = NodeWriter.of(model, "block")
    # Shape inference knows that reordering pads channels to a block, so none of this runs.
    padded = out.op("ReorderInput", out.constant(np.zeros((1, 4, 1, 1)), np.float32), domain=NCHWC_DOMAIN)
    fits = out.op("Equal", out.extents(padded, 1), out.constant([block]))
    choice = helper.make_node("If", [fits], [value.name for value in outputs], "fusemine.block", **branches)
    refill(model.graph.node, [*out.nodes, choice])
    refill(model.graph.initializer, weights.values())
    refill(model.graph.value_info, [])
    refill(model.functions, {f.name: f for f in (*then.functions, *otherwise.functions)}.values())
    refill(model.opset_import, {e.domain: e for e in (*then.opset_import, *otherwise.opset_import)}.values())
    make_names_unique(model.graph)
    return model


def _hoisted(branch: GraphProto) -> list[TensorProto]:
    """Takes the weights out of its bodies. A body cannot return what it has captured, so those stay."""
    weights = []
    for body in all_graphs(branch):
        returned = {value.name for value in (*body.input, *body.output)}
        weights += [tensor for tensor in body.initializer if tensor.name not in returned]
        refill(body.initializer, (tensor for tensor in body.initializer if tensor.name in returned))
    return weights
