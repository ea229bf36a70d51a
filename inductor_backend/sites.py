"""The values that Inductor inlines in a program although they are read more than once, as samples.

The sites and their ops come from the code that an exported module carries, so both see the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch._inductor import config, ir
from torch._inductor.compile_fx import _recursive_post_grad_passes, compile_fx, record_original_output_strides
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch._inductor.virtualized import V

from inductor_backend.lowering import lowering_in
from inductor_backend.programs import Program
from opgraph.fusion.sample import Sample, sample_of
from opgraph.graph import Graph, Node
from opgraph.ops.layout import ShapeError
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, TensorType
from opgraph.type_inference import result_types
from rule_export.exporters.standalone.fx_reader import SiteReader, channels_last_in
from rule_export.exporters.standalone.fx_sites import sites_in
from rule_export.exporters.standalone.graph import Op, Tensor


def inlined_samples(program: Program, backward: bool = False) -> list[Sample]:
    """One for each site. With `backward`, those of both graphs of a training step."""
    return [
        sample
        for graph, inlined in lowered_graphs(program, backward)
        for value, sample in samples_in(graph)
        if value in inlined
    ]


def samples_in(graph: Any) -> Iterator[tuple[Any, Sample]]:
    """Each with the node whose value it decides."""
    channels_last = channels_last_in(graph)
    for site in sites_in(graph):
        if (reader := SiteReader(site, channels_last)).parts:
            with suppress(ShapeError):
                parts = [[op.at for op in part] for part in reader.parts]
                yield site.producer[-1], sample_of(graph_from(reader)[0], parts)


def lowered_graphs(program: Program, backward: bool = False) -> list[tuple[Any, set[Any]]]:
    """Each graph as a custom pass would get it, with the nodes that Inductor inlines. Nothing is built."""
    found = []

    def lower(module: Any, examples: list[Any], **options: Any) -> Any:
        is_inference, mode = options.get("is_inference", False), torch._guards.detect_fake_mode(examples)
        with V.set_fake_mode(mode):
            view_to_reshape(module)
            record_original_output_strides(module)
            _recursive_post_grad_passes(module, is_inference=is_inference)
        with lowering_in(_Watched, module, examples, is_inference) as lowering:
            found.append((module.graph, {node for node, box in lowering.boxes.items() if _is_inlined(box)}))
        return MockFXGraphCacheOutput(module)

    arguments = [
        each.detach().requires_grad_() if backward and at in program.parameters else each
        for at, each in enumerate(program.arguments)
    ]
    lazily = torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False)
    with config.patch(fx_graph_cache=False), lazily, torch.set_grad_enabled(backward):
        compile_fx(program.module, arguments, inner_compile=lower)
    return found


class _Watched(GraphLowering):  # type: ignore[misc]
    """Keeps what each node became, since a later reader may yet have it stored."""

    def run(self, *examples: Any) -> Any:
        self.boxes: dict[Any, Any] = {}
        return super().run(*examples)

    def run_node(self, node: Any) -> Any:
        self.boxes[node] = result = super().run_node(node)
        return result


def _is_inlined(result: Any) -> bool:
    box = getattr(result, "data", None)
    return isinstance(box, ir.StorageBox) and isinstance(box.data, ir.Pointwise)


def graph_from(reader: SiteReader) -> tuple[Graph, dict[Tensor, str]]:
    """With each tensor's name. Raises `ShapeError` if the op table reads an op otherwise than PyTorch."""
    tensors = dict.fromkeys(tensor for op in reader.ops for tensor in (*op.inputs, *op.outputs))
    names = {tensor: f"t{at}" for at, tensor in enumerate(tensors)}
    types = {name: TensorType(tensor.dtype, tensor.shape) for tensor, name in names.items()}
    nodes = tuple(
        Node(op.name, tuple(names[x] for x in op.inputs), (names[op.outputs[0]],), _attrs_of(op))
        for op in reader.ops
    )
    if any(result_types(node, types) != [types[node.outputs[0]]] for node in nodes):
        raise ShapeError("its types are not those that PyTorch gave")
    graph = Graph(
        nodes,
        tuple(name for tensor, name in names.items() if not (tensor.producer or tensor.is_literal)),
        tuple(name for tensor, name in names.items() if tensor.is_output),
        types,
        {name: _literal(tensor) for tensor, name in names.items() if tensor.is_literal},
    )
    return graph, names


def _attrs_of(op: Op) -> dict[str, Any]:
    if op.name == "Slice":
        [(axis, (start, end, step))] = op.attrs["cuts"].items()
        return {"axes": (axis,), "starts": (start,), "ends": (end,), "steps": (step,)}
    return {"shape": op.outputs[0].shape} if "shape" in OPS[op.name].attrs else dict(op.attrs)


def _literal(tensor: Tensor) -> Any:
    with np.errstate(over="ignore"):
        return np.full(tensor.shape, tensor.content).astype(DTYPES[tensor.dtype])
