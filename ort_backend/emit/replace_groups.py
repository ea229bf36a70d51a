"""Replaces groups by single nodes. A kernel's has a local function, for when the library is not loaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from opgraph.files.protos import all_nodes, named_graphs, producers, refill
from opgraph.fusion.group import Cut
from opgraph.graph import Graph
from opgraph.ops.onnx_dtypes import DTYPE_CODES
from ort_backend.emit.custom_op_library import DOMAIN_PREFIX, FusedOp, Library
from ort_backend.emit.fallbacks import FIRST_IR_WITH_FUNCTIONS, Originals
from ort_backend.emit.nchwc_check import block_check
from ort_backend.load.node_order import drop_unneeded
from ort_backend.load.optimize_model import Optimised
from ort_backend.sessions import NCHWC_DOMAIN, nchwc_block


@dataclass(frozen=True)
class Fusion:
    """A group, and the one node that takes its place."""

    nodes: tuple[int, ...]
    """As the plan names the group."""
    cut: Cut
    op: FusedOp | None
    """None for a fold, whose node is the runtime's own convolution."""
    inputs: tuple[str, ...]
    """Of the node, which reads new weights in place of the group's."""
    body: str


def replacing_nodes(source: ModelProto, fusions: Sequence[Fusion], domain: str) -> list[NodeProto]:
    made_by, nodes = producers(source.graph), []
    for fusion in fusions:
        cut = fusion.cut
        if fusion.op:
            nodes.append(helper.make_node(fusion.op.name, fusion.inputs, cut.outputs, domain=domain))
        else:
            conv = made_by[cut.values[cut.group.nodes[0].outputs[0]]]
            nodes.append(helper.make_node("Conv", fusion.inputs, cut.outputs, conv.name))
            nodes[-1].attribute.extend(a for a in conv.attribute if not a.name.startswith("activation"))
    return nodes


def first_of_each_op(fusions: Sequence[Fusion]) -> dict[FusedOp, Cut]:
    """Equal groups share one op, whose fallback copies the first of them."""
    return {fusion.op: fusion.cut for fusion in reversed(fusions) if fusion.op}


def rewritten(
    optimised: Optimised, fusions: Sequence[Fusion], weights: Iterable[TensorProto], library: Library | None
) -> ModelProto:
    """A copy of the model with `fusions` made. `weights` are the new ones."""
    source, graph, domain = optimised.model, optimised.graph, library.domain if library else ""
    model = ModelProto()
    model.CopyFrom(source)
    graphs = named_graphs(model.graph)
    homes = _homes(fusions, graphs)
    for weight in weights:
        graphs[homes.get(weight.name, "")].initializer.append(weight)
    first_of_op = first_of_each_op(fusions)
    if first_of_op:
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)
    originals = Originals(source, graph, optimised.data.parent)
    for op in sorted(first_of_op, key=lambda op: op.name):
        model.functions.append(originals.function(op, first_of_op[op], domain))
    typed = {value.name for own in graphs.values() for value in (*own.value_info, *own.output)}
    names = {node.name for node in all_nodes(model)}
    for at, (fusion, node) in enumerate(zip(fusions, replacing_nodes(source, fusions, domain), strict=True)):
        if node.domain and (name := f"{domain}.{at}") not in names:
            node.name = name
        home = graphs[fusion.body]
        home.node.append(node)
        home.value_info.extend(_value_info(v, graph) for v in node.output if v not in typed)
    fused = {value for fusion in fusions for at in fusion.nodes for value in graph.nodes[at].outputs}
    for composite in optimised.composites:
        # ONNX Runtime's own kernel is quicker than the parts, one by one.
        if fused.isdisjoint(composite.values):
            graphs[composite.body].node.append(composite.original)
    # The fused nodes come later, so they win over the nodes that they replace. Views still read stay.
    drop_unneeded(model.graph)
    if any(node.domain == NCHWC_DOMAIN for node in all_nodes(model)) and (block := nchwc_block()):
        model.graph.node.extend(block_check(block))
    used = {"", "ai.onnx", *(node.domain for node in all_nodes(model))}
    versions = {opset.domain: opset.version for opset in model.opset_import} | ({domain: 1} if domain else {})
    refill(model.opset_import, (helper.make_opsetid(d, versions[d]) for d in sorted(used & versions.keys())))
    return model


def _homes(fusions: Sequence[Fusion], graphs: Mapping[str, GraphProto]) -> dict[str, str]:
    """The graph for each new weight. A packed one may be shared, and so goes where its original is."""
    owners = {tensor.name: body for body, graph in graphs.items() for tensor in graph.initializer}
    homes: dict[str, str] = {}
    for fusion in fusions:
        if fusion.op:
            homes.update(
                (new, owners.get(old, "")) for new, old in zip(fusion.inputs, fusion.cut.inputs, strict=True)
            )
        else:
            homes.update(dict.fromkeys(fusion.inputs, fusion.body))
    return homes


def without_fallbacks(model: ModelProto) -> ModelProto:
    """A copy that loads only with its library, so that only a kernel can answer."""
    bare = ModelProto()
    bare.CopyFrom(model)
    refill(bare.functions, (f for f in model.functions if not f.domain.startswith(DOMAIN_PREFIX)))
    return bare


def _value_info(name: str, graph: Graph) -> ValueInfoProto:
    """ONNX Runtime trusts it. Where sizes vary, a fallback may give other extents than were assumed."""
    tensor = graph.types[name]
    shape = tensor.extents if graph.is_static else [None] * len(tensor.shape)
    return helper.make_tensor_value_info(name, DTYPE_CODES[tensor.dtype], shape)
