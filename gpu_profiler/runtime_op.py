"""ONNX Runtime's own op as the unfused side of a takeover, on the same buffers as our kernel.

A call into the runtime costs more than a small op does. So one call runs several copies of the op,
and the same call with nothing to compute is timed beside it, to be subtracted.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpu_profiler.device import Side
from gpu_profiler.labels import KernelInfo
from kernelgen.nest import Unsupported
from opgraph.group import Group

if TYPE_CHECKING:
    from onnx import ModelProto

_SPIN_US = 100
"""Its threads stay awake between two calls, as between a model's ops, and sleep before our turn."""
_MAX_COPIES = 16
_CALL_BYTES = 32 << 20
"""Moving this much takes so long that the call's cost no longer matters."""


class _SessionSide:
    kernels: Sequence[KernelInfo] = ()

    def __init__(self, model: ModelProto, pointers: Sequence[int], copies: int, threads: int) -> None:
        """`pointers` holds the address of each of the model's inputs, then outputs. All copies share them."""
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_US))
        repeated = _repeated(model, copies)
        self._session = ort.InferenceSession(repeated.SerializeToString(), options, ["CPUExecutionProvider"])
        self._binding, self._run_options, self._copies = self._session.io_binding(), ort.RunOptions(), copies
        inputs = len(model.graph.input)
        for bind, values, addresses in (
            (self._binding.bind_input, repeated.graph.input, [*pointers[:inputs]] * copies),
            (self._binding.bind_output, repeated.graph.output, [*pointers[inputs:]] * copies),
        ):
            for value, address in zip(values, addresses, strict=True):
                tensor = value.type.tensor_type
                bind(
                    value.name,
                    "cpu",
                    0,
                    tensor.elem_type,
                    [dim.dim_value for dim in tensor.shape.dim],
                    address,
                )
        self.time_us(1)

    def time_us(self, repeats: int) -> float:
        run, binding, options = self._session.run_with_iobinding, self._binding, self._run_options
        calls = math.ceil(repeats / self._copies)
        started_at = time.perf_counter()
        for _ in range(calls):
            run(binding, options)
        return (time.perf_counter() - started_at) * 1e6 / (calls * self._copies)


class _EmptyCall(_SessionSide):
    """As many inputs and outputs as `group`, of one element each, and a copy into each output."""

    def __init__(self, group: Group, copies: int, threads: int) -> None:
        from onnx import TensorProto, helper

        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in names]
            for names in (group.inputs or ("x",), group.outputs)
        )
        nodes = [helper.make_node("Identity", [inputs[0].name], [output.name]) for output in outputs]
        graph = helper.make_graph(nodes, "empty", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        self._elements = [np.zeros(1, np.float32) for _ in inputs + outputs]
        super().__init__(model, [element.ctypes.data for element in self._elements], copies, threads)


def bind_runtime_op(group: Group, pointers: Sequence[int], threads: int) -> tuple[Side, Side]:
    """The group's op, and an empty call. Raises `Unsupported` if ONNX Runtime cannot run it."""
    from opgraph.onnx_out import to_onnx

    moved_bytes = sum(group.types[name].nbytes for name in (*group.inputs, *group.outputs))
    copies = min(_MAX_COPIES, math.ceil(_CALL_BYTES / moved_bytes))
    try:
        op = _SessionSide(to_onnx(group), pointers, copies, threads)
    # ONNX Runtime's exceptions share no narrower base.
    except Exception as error:
        raise Unsupported(f"ONNX Runtime does not run this op: {error}") from error
    return op, _EmptyCall(group, copies, threads)


def _repeated(model: ModelProto, copies: int) -> ModelProto:
    from onnx import GraphProto, ModelProto, compose

    graph, repeated = GraphProto(), ModelProto()
    for copy in range(copies):
        graph.MergeFrom(compose.add_prefix_graph(model.graph, f"copy{copy}_"))
    repeated.CopyFrom(model)
    repeated.graph.CopyFrom(graph)
    return repeated
