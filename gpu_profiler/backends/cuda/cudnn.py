"""Convolutions by cuDNN, with the algorithm that its own search times as the quickest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from ctypes import Array, Structure, byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

from gpu_profiler.backends.cuda.cupy_driver import Buffer, Gpu
from gpu_profiler.backends.cuda.libraries import Handle, Library, LibraryCall, library_version
from kernelgen.cuda.launch_types import Convolution, Operand
from kernelgen.ir.loop_nest import Unsupported
from opgraph.ops.tensors import DTYPES

# As in cudnn_graph.h and cudnn_ops.h, less the prefix.
DATA_FLOAT, DATA_HALF, DATA_BFLOAT16 = 0, 2, 9
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3
TENSOR_NCHW, CROSS_CORRELATION = 0, 1
STATUS_NOT_SUPPORTED = 3000
"""A thousand statuses from this one on tell why."""
CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED, CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED = 7, 5

_TYPES = {"f32": DATA_FLOAT, "f16": DATA_HALF, "bf16": DATA_BFLOAT16}
_MOST_ALGORITHMS = 16
"""Each of eight, with and without Tensor Cores."""
_WORKSPACE_COPIES, _SPARE_WORKSPACE_BYTES = 4, 32 << 20
"""For Tensor Cores it copies its operands with their channels last."""


class AlgoPerf(Structure):
    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


class Cudnn(Library):
    name, status_name = "cudnn", "GetErrorString"

    def __init__(self, gpu: Gpu, most_workspace_bytes: int) -> None:
        super().__init__()
        self._gpu, self._most_workspace_bytes = gpu, most_workspace_bytes
        self._found: dict[Convolution, AlgoPerf] = {}

    def is_refusal(self, status: int) -> bool:
        return status - status % 1000 == STATUS_NOT_SUPPORTED

    def prepared(self, conv: Convolution, buffers: Mapping[str, Buffer]) -> LibraryCall:
        """Raises `Unsupported` if it has no kernel for it. The search writes to the result."""
        image, weights, result = (
            (describe(x, conv.dtype), c_void_p(self._gpu.address(buffers[x.buffer])))
            for describe, x in (
                (self._tensor, conv.image),
                (self._filter, conv.weights),
                (self._tensor, conv.result),
            )
        )
        self.call("SetStream", self._handle, c_void_p(self._gpu.stream_handle))
        # A transposed convolution is the gradient of a plain one with respect to its image.
        direction = "BackwardData" if conv.transposed else "Forward"
        operation = self._operation(conv)
        operands = (*weights, *image, operation) if conv.transposed else (*image, *weights, operation)
        if conv not in self._found:
            self._found[conv] = self._quickest(conv, direction, (*operands, *result))
        found = self._found[conv]
        math_type = FMA_MATH if _math_type(conv) == FMA_MATH else found.mathType
        self.call("SetConvolutionMathType", operation, math_type)
        workspace = self._gpu.allocate(found.memory)
        room = c_void_p(self._gpu.address(workspace)), c_size_t(found.memory)
        arguments = (
            self._handle,
            byref(c_float(1)),
            *operands,
            found.algo,
            *room,
            byref(c_float(0)),
            *result,
        )

        def convolve() -> object:
            self.call(f"Convolution{direction}", *arguments)
            # The call holds bare addresses. Naming their buffers here keeps them alive.
            return buffers, workspace

        # It may use an FFT or Winograd's transform, and the bias is added to a rounded result.
        resources = {"cudnn_version": library_version(self.name), "scratch_bytes": found.memory, "inexact": 1}
        # With its default math, it does not tell whether it used Tensor Cores.
        told = {} if math_type == DEFAULT_MATH else {"tensor_cores": int(math_type != FMA_MATH)}
        return LibraryCall(convolve, resources | told)

    def _quickest(self, conv: Convolution, direction: str, operands: Sequence[Any]) -> AlgoPerf:
        elements = sum(math.prod(x.extents) for x in (conv.image, conv.weights, conv.result))
        wanted = _WORKSPACE_COPIES * elements * DTYPES[conv.dtype].itemsize + _SPARE_WORKSPACE_BYTES
        workspace = self._gpu.allocate(nbytes := min(wanted, self._most_workspace_bytes))
        room = c_void_p(self._gpu.address(workspace)), c_size_t(nbytes)
        tried, count = (AlgoPerf * _MOST_ALGORITHMS)(), c_int()
        search = f"FindConvolution{direction}AlgorithmEx"
        self.call(search, self._handle, *operands, len(tried), byref(count), tried, *room)
        # In a half type or TF32, this one loses too many digits to be verified.
        inexact = (CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED, CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED)
        is_rounded = conv.tf32 or conv.dtype != "f32"
        usable = (x for x in tried[: count.value] if not x.status)
        if found := [x for x in usable if not (is_rounded and x.algo == inexact[conv.transposed])]:
            quickest: AlgoPerf = min(found, key=lambda x: x.time)
            return quickest
        raise Unsupported("cuDNN has no kernel for this convolution")

    def _tensor(self, operand: Operand, dtype: str) -> Handle:
        extents, tensor = operand.extents, self.made("CreateTensorDescriptor")
        strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        self.call(
            "SetTensorNdDescriptor", tensor, _TYPES[dtype], len(extents), _ints(extents), _ints(strides)
        )
        return tensor

    def _filter(self, operand: Operand, dtype: str) -> Handle:
        extents, weights = operand.extents, self.made("CreateFilterDescriptor")
        self.call("SetFilterNdDescriptor", weights, _TYPES[dtype], TENSOR_NCHW, len(extents), _ints(extents))
        return weights

    def _operation(self, conv: Convolution) -> Handle:
        operation = self.made("CreateConvolutionDescriptor")
        sliding = map(_ints, (conv.pads, conv.strides, conv.dilations))
        self.call(
            "SetConvolutionNdDescriptor", operation, len(conv.pads), *sliding, CROSS_CORRELATION, DATA_FLOAT
        )
        self.call("SetConvolutionGroupCount", operation, conv.groups)
        self.call("SetConvolutionMathType", operation, _math_type(conv))
        return operation


def _math_type(conv: Convolution) -> int:
    """The default allows TF32."""
    if conv.dtype == "f32":
        return DEFAULT_MATH if conv.tf32 else FMA_MATH
    return TENSOR_OP_MATH


def _ints(numbers: Sequence[int]) -> Array[c_int]:
    return (c_int * len(numbers))(*numbers)
