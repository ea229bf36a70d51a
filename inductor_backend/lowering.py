"""A group goes back to ATen ops, and Inductor writes its code: as it would by itself, or with stores."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from opgraph.graph import Node
from rule_export.exporters.standalone.fx_sites import FX_ARITHMETIC, FX_DTYPES
from rule_export.exporters.standalone.inductor_hooks import SplitTiledLoops, StoreValues

aten, prims = torch.ops.aten, torch.ops.prims
TORCH_DTYPES = {name: dtype for dtype, name in FX_DTYPES.items()}

_ON_TENSORS = {
    "Min": "minimum", "Max": "maximum", "Where": "where", "Not": "logical_not", "And": "bitwise_and",
    "Or": "bitwise_or", "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt",
    "GreaterOrEqual": "ge", "ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax",
    "ReduceMin": "amin",
}  # fmt: skip
"""Any other op is ATen's of the same name."""
_OPS = {
    *" ".join(FX_ARITHMETIC.values()).split(),
    *_ON_TENSORS,
    *("Reshape", "Transpose", "Expand", "Slice", "Cast", "Gather"),
}


@contextmanager
def lowering_in(kind: Any, module: Any, examples: list[Any], is_inference: bool = True) -> Iterator[Any]:
    """A `GraphLowering` of that kind, which has run."""
    mode = torch._guards.detect_fake_mode(examples)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), V.set_extern_kernel_nodes([]):
        lowering = kind(module, examples, shape_env=mode.shape_env, is_inference=is_inference)
        with V.set_graph_handler(lowering), torch.no_grad():
            lowering.run(*examples)
            yield lowering


def why_unwritten(group: Group) -> str:
    """Why the group cannot be given to Inductor, or ""."""
    if unknown := sorted({node.op for node in group.nodes} - _OPS):
        return f"no site of Inductor's holds {unknown[0]}"
    if any(len(node.inputs) > 2 and node.op != "Where" for node in group.nodes):
        return "no op of Inductor's takes so many operands"
    return "Inductor's kernels are timed at fixed sizes only" * bool(group.symbols)


def inductor_source(group: Group, stores: Collection[str], device: str, threads: int) -> str:
    """The Python module that Inductor writes, with its kernels. `stores` are values of the group."""
    if reason := why_unwritten(group):
        raise Unsupported(reason)
    with FakeTensorMode(shape_env=ShapeEnv()):
        writer = _Writer(group, device)
    module, examples = torch.fx.GraphModule({}, writer.graph), writer.examples
    StoreValues(lambda _: [writer.nodes[value] for value in stores], "")(module.graph)
    settings = {"cpp.threads": threads, "size_asserts": False, "_post_fusion_custom_pass": SplitTiledLoops()}
    with config.patch(settings), lowering_in(GraphLowering, module, examples) as lowering:
        return str(lowering.codegen()[0].value)


class _Writer:
    def __init__(self, group: Group, device: str) -> None:
        self._group, self._device, self.graph = group, torch.device(device), torch.fx.Graph()
        self.nodes: dict[str, Any] = {}
        for name in group.inputs:
            self.nodes[name] = node = self.graph.placeholder(name)
            node.meta["val"] = self._empty(name)
        self.examples = [node.meta["val"] for node in self.nodes.values()]
        for each in group.nodes:
            if each.outputs[0] not in self.nodes:
                self.nodes[each.outputs[0]] = self._written(each)
        results = [self._contiguous(self.nodes[name]) for name in group.outputs]
        self.graph.output(tuple(results))
        self.graph.eliminate_dead_code()

    def _empty(self, value: str) -> Any:
        tensor = self._group.types[value]
        return torch.empty(tensor.extents, dtype=TORCH_DTYPES[tensor.dtype], device=self._device)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        examples = torch.fx.node.map_arg(args, lambda node: node.meta["val"])
        if isinstance(target, torch._ops.OpOverloadPacket):
            target = getattr(
                target, torch._C._jit_resolve_packet(target._qualified_op_name, *examples, **kwargs)
            )
        node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = target(*examples, **kwargs)
        return node

    def _contiguous(self, node: Any) -> Any:
        return node if node.meta["val"].is_contiguous() else self._copy(node)

    def _copy(self, node: Any) -> Any:
        return self._call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def _operand(self, value: str) -> Any:
        if value not in self._group.literals:
            return self.nodes[value]
        like = self._empty(value)
        number = self._group.literals[value].item()
        return self._call(aten.full.default, list(like.shape), number, dtype=like.dtype, device=like.device)

    def _written(self, node: Node) -> Any:
        x, attrs, shape = (
            self._operand(node.inputs[0]),
            node.attrs,
            self._group.types[node.outputs[0]].extents,
        )
        match node.op:
            case "Reshape":
                return self._call(aten.reshape.default, x, list(shape))
            case "Transpose":
                return self._copy(self._call(aten.permute.default, x, list(attrs["perm"])))
            case "Expand":
                return self._copy(self._call(aten.expand.default, x, list(shape)))
            case "Slice":
                for cut in zip(*(attrs[key] for key in ("axes", "starts", "ends", "steps")), strict=True):
                    x = self._call(aten.slice.Tensor, x, *cut)
                return self._copy(x)
            case "Cast":
                return self._call(prims.convert_element_type.default, x, TORCH_DTYPES[attrs["to"]])
            case "Gather":
                return self._call(aten.index.Tensor, x, [*[None] * attrs["axis"], self.nodes[node.inputs[1]]])
            case "Pow" if node.inputs[1] in self._group.literals:
                return self._call(aten.pow.Tensor_Scalar, x, self._group.literals[node.inputs[1]].item())
            case "ReduceMean" if variance := self._variance_after(node):
                both = self._call(
                    aten.var_mean.correction, x, list(attrs["axes"]), correction=0, keepdim=True
                )
                self.nodes[variance] = self._call(operator.getitem, both, 0)
                return self._call(operator.getitem, both, 1)
        target = getattr(aten, _ON_TENSORS.get(node.op, node.op.lower()))
        if node.kind == "reduce":
            return self._call(target, x, list(attrs["axes"]), bool(attrs["keepdims"]))
        return self._call(target, x, *map(self._operand, node.inputs[1:]))

    def _variance_after(self, mean: Node) -> str:
        """The result of the ops that a `var_mean` was read as, if they start at `mean`."""

        def readers(value: str, op: str) -> Iterator[Node]:
            nodes = (self._group.nodes[at] for at in self._group.consumers.get(value, ()))
            return (node for node in nodes if node.op == op)

        found = (
            variance.outputs[0]
            for centred in readers(mean.outputs[0], "Sub")
            for square in readers(centred.outputs[0], "Mul")
            for variance in readers(square.outputs[0], "ReduceMean")
            if centred.inputs[0] == mean.inputs[0]
            and len(set(square.inputs)) == 1
            and variance.attrs == mean.attrs
        )
        return next(found, "") if mean.attrs["keepdims"] else ""
