"""ONNX Runtime's own op as the unfused side of a takeover, on the same buffers as our kernel."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_profiler.device import Side
from gpu_profiler.labels import KernelInfo
from kernelgen.nest import Unsupported
from opgraph.group import Group

_SPIN_US = 100
"""Its threads stay awake between two calls, as between a model's ops, and sleep before our turn."""


class _SessionSide:
    kernels: Sequence[KernelInfo] = ()

    def __init__(self, model: Any, buffers: Sequence[tuple[int, Sequence[int], int]], threads: int) -> None:
        """`buffers` holds the element type, shape and address of each of the model's inputs, then outputs."""
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_US))
        self._session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._binding, self._run_options = self._session.io_binding(), ort.RunOptions()
        for at, (value, buffer) in enumerate(zip(_edge(model), buffers, strict=True)):
            bind = self._binding.bind_input if at < len(model.graph.input) else self._binding.bind_output
            bind(value.name, "cpu", 0, *buffer)
        self.time_us(1)

    def time_us(self, repeats: int) -> float:
        run, binding, options = self._session.run_with_iobinding, self._binding, self._run_options
        if repeats > 1:
            run(binding, options)
        started_at = time.perf_counter()
        for _ in range(repeats):
            run(binding, options)
        return (time.perf_counter() - started_at) * 1e6 / repeats


class _EmptyCall(_SessionSide):
    """As many inputs and outputs as `model`, of one element each, and a copy into each output."""

    def __init__(self, model: Any, threads: int) -> None:
        from onnx import TensorProto, helper

        values = [
            helper.make_tensor_value_info(f"v{at}", TensorProto.FLOAT, [1]) for at in range(len(_edge(model)))
        ]
        inputs, outputs = values[: len(model.graph.input)], values[len(model.graph.input) :]
        one = helper.make_tensor("one", TensorProto.FLOAT, [1], [1.0])
        nodes = [
            helper.make_node("Identity", [(inputs or [one])[0].name], [output.name]) for output in outputs
        ]
        graph = helper.make_graph(nodes, "empty", inputs, outputs, [one])
        empty = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        self._elements = np.zeros(len(values), np.float32)
        addresses = (self._elements[at:].ctypes.data for at in range(len(values)))
        super().__init__(empty, [(TensorProto.FLOAT, [1], address) for address in addresses], threads)


def bind_runtime_op(group: Group, pointers: Sequence[int], threads: int) -> tuple[Side, Side]:
    """The group's op, and an empty call. Raises `Unsupported` if ONNX Runtime cannot run it."""
    from opgraph.onnx_out import to_onnx

    model = to_onnx(group)
    buffers = [
        (value.type.tensor_type.elem_type, list(group.types[name].extents), pointer)
        for value, name, pointer in zip(_edge(model), (*group.inputs, *group.outputs), pointers, strict=True)
    ]
    try:
        return _SessionSide(model, buffers, threads), _EmptyCall(model, threads)
    # ONNX Runtime's exceptions share no narrower base.
    except Exception as error:
        raise Unsupported(f"ONNX Runtime does not run this op: {error}") from error


def _edge(model: Any) -> list[Any]:
    return [*model.graph.input, *model.graph.output]
