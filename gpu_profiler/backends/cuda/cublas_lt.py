"""Matrix products by cuBLASLt, with the kernel that its own heuristic picks, as in PyTorch and runtimes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from ctypes import (
    Structure,
    byref,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any

from gpu_profiler.backends.cuda.cupy_driver import Buffer, Gpu
from gpu_profiler.backends.cuda.libraries import Handle, Library, LibraryCall, library_version
from kernelgen.cuda.launch_types import Gemm, Matrix
from kernelgen.ir.loop_nest import Unsupported
from opgraph.ops.tensors import DTYPES

# As in cublasLt.h, cublas_api.h and library_types.h, less the prefixes.
R_32F, R_16F, R_16BF = 0, 2, 14
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
STATUS_ARCH_MISMATCH, STATUS_NOT_SUPPORTED = 8, 15
MATMUL_DESC_TRANSA, MATMUL_DESC_TRANSB, MATMUL_DESC_EPILOGUE, MATMUL_DESC_BIAS_POINTER = 3, 4, 7, 8
EPILOGUE_DEFAULT, EPILOGUE_RELU, EPILOGUE_BIAS, EPILOGUE_GELU = 1, 2, 4, 32
MATRIX_LAYOUT_BATCH_COUNT, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
MATMUL_PREF_MAX_WORKSPACE_BYTES, MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
"""Those of B, C and D follow."""
REDUCTION_SCHEME_COMPUTE_TYPE = 2
ALGO_CAP_NUMERICAL_IMPL_FLAGS = 15
NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK = 0xFE

_TYPES = {"f32": R_32F, "f16": R_16F, "bf16": R_16BF}
_ACTIVATIONS = {"": 0, "relu": EPILOGUE_RELU, "tanh_gelu": EPILOGUE_GELU}
_WORKSPACE_BYTES = 32 << 20
"""What NVIDIA recommends from Hopper on."""
_BEST_ALIGNMENT = 256


class HeuristicResult(Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int32),
        ("wavesCount", c_float),
        ("reserved", c_int32 * 4),
    )


class CublasLt(Library):
    name, status_name = "cublasLt", "GetStatusName"

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def is_refusal(self, status: int) -> bool:
        return status in (STATUS_NOT_SUPPORTED, STATUS_ARCH_MISMATCH)

    def prepared(self, gemm: Gemm, buffers: Mapping[str, Buffer]) -> LibraryCall:
        """Raises `Unsupported` if it has no kernel for it."""
        addresses = [
            self._gpu.address(buffers[x.buffer]) + x.offset * DTYPES[x.dtype].itemsize
            for x in (gemm.a, gemm.b, gemm.c, gemm.c)
        ]
        operation = self._operation(gemm, buffers)
        left = self._layout(gemm.a, gemm.batch, gemm.m, gemm.k)
        right = self._layout(gemm.b, gemm.batch, gemm.k, gemm.n)
        result = self._layout(gemm.c, gemm.batch, gemm.m, gemm.n)
        found, count = HeuristicResult(), c_int32()
        problem = (self._handle, operation, left, right, result, result)
        self.call(
            "MatmulAlgoGetHeuristic", *problem, self._preference(addresses), 1, byref(found), byref(count)
        )
        if not count.value or found.state:
            raise Unsupported("cuBLAS has no kernel for this product")
        workspace = self._gpu.allocate(found.workspaceSize)
        a, b, c, d = map(c_void_p, addresses)
        arguments = (
            *(self._handle, operation, byref(c_float(gemm.alpha)), a, left, b, right),
            *(byref(c_float(gemm.beta)), c, result, d, result, byref(found)),
            *(c_void_p(self._gpu.address(workspace)), c_size_t(found.workspaceSize)),
            c_void_p(self._gpu.stream_handle),
        )

        def multiply() -> object:
            self.call("Matmul", *arguments)
            # The call holds bare addresses. Naming their buffers here keeps them alive.
            return buffers, workspace

        resources = {"cublas_version": library_version(self.name), "scratch_bytes": found.workspaceSize}
        # Its GELU uses the GPU's own tanh, which is about as exact as TF32.
        resources["inexact"] = int(gemm.tf32 or gemm.activation == "tanh_gelu")
        return LibraryCall(multiply, resources | self._tensor_cores(found))

    def _operation(self, gemm: Gemm, buffers: Mapping[str, Buffer]) -> Handle:
        operation = self.made("MatmulDescCreate", COMPUTE_32F_FAST_TF32 if gemm.tf32 else COMPUTE_32F, R_32F)
        epilogue = _ACTIVATIONS[gemm.activation] | EPILOGUE_BIAS * bool(gemm.bias)
        attributes: dict[int, Any] = {
            MATMUL_DESC_TRANSA: c_int32(gemm.a.transposed),
            MATMUL_DESC_TRANSB: c_int32(gemm.b.transposed),
            MATMUL_DESC_EPILOGUE: c_uint32(epilogue or EPILOGUE_DEFAULT),
        }
        if gemm.bias:
            attributes[MATMUL_DESC_BIAS_POINTER] = c_void_p(self._gpu.address(buffers[gemm.bias]))
        return self._with("MatmulDesc", operation, attributes)

    def _layout(self, matrix: Matrix, batch: int, rows: int, columns: int) -> Handle:
        """It is described as it is stored, before any transposing."""
        stored = (columns, rows) if matrix.transposed else (rows, columns)
        shape = (*map(c_uint64, stored), c_int64(matrix.leading))
        batched = {
            MATRIX_LAYOUT_BATCH_COUNT: c_int32(batch),
            MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: c_int64(matrix.batch_stride),
        }
        layout = self.made("MatrixLayoutCreate", _TYPES[matrix.dtype], *shape)
        return self._with("MatrixLayout", layout, batched if batch > 1 else {})

    def _preference(self, addresses: list[int]) -> Handle:
        """The heuristic sees no addresses. Left alone, it may also add partial sums in a half type."""
        attributes: dict[int, Any] = {
            MATMUL_PREF_MAX_WORKSPACE_BYTES: c_uint64(_WORKSPACE_BYTES),
            MATMUL_PREF_REDUCTION_SCHEME_MASK: c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE),
        }
        for attribute, address in enumerate(addresses, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES):
            attributes[attribute] = c_uint32(math.gcd(address, _BEST_ALIGNMENT))
        return self._with("MatmulPreference", self.made("MatmulPreferenceCreate"), attributes)

    def _with(self, kind: str, handle: Handle, attributes: Mapping[int, Any]) -> Handle:
        for attribute, value in attributes.items():
            self.call(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(sizeof(value)))
        return handle

    def _tensor_cores(self, found: HeuristicResult) -> dict[str, int]:
        """Nothing, if the kernel does not tell."""
        flags, written = c_uint64(), c_size_t()
        asked = (ALGO_CAP_NUMERICAL_IMPL_FLAGS, byref(flags), c_size_t(sizeof(flags)), byref(written))
        if self.function("MatmulAlgoCapGetAttribute")(byref(found), *asked) or not flags.value:
            return {}
        return {"tensor_cores": int(bool(flags.value & NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK))}
