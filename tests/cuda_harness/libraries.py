"""Stands in for cuBLASLt and cuDNN. Calls arrive through the C ABI, so one of a wrong width goes wrong.

`PROTOTYPES` has `p` for a pointer, `l` for 64 bits and `i` for 32. A test compares it with the headers.
"""

import ctypes
import math
import struct
import traceback
from itertools import count
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda_harness.blas import blas_matrices, blas_multiply, convolve

# fmt: off
PROTOTYPES = {
    "cublasLt": {
        "Create": "p", "Destroy": "p",
        "MatmulDescCreate": "pii", "MatmulDescSetAttribute": "pipl", "MatmulDescDestroy": "p",
        "MatrixLayoutCreate": "pilll", "MatrixLayoutSetAttribute": "pipl", "MatrixLayoutDestroy": "p",
        "MatmulPreferenceCreate": "p", "MatmulPreferenceSetAttribute": "pipl", "MatmulPreferenceDestroy": "p",
        "MatmulAlgoGetHeuristic": "pppppppipp", "MatmulAlgoCapGetAttribute": "piplp",
        "Matmul": "pppppppppppppplp",
    },
    "cudnn": {
        "Create": "p", "Destroy": "p", "SetStream": "pp",
        "CreateTensorDescriptor": "p", "SetTensorNdDescriptor": "piipp", "DestroyTensorDescriptor": "p",
        "CreateFilterDescriptor": "p", "SetFilterNdDescriptor": "piiip", "DestroyFilterDescriptor": "p",
        "CreateConvolutionDescriptor": "p", "SetConvolutionNdDescriptor": "pipppii",
        "SetConvolutionGroupCount": "pi", "SetConvolutionMathType": "pi", "DestroyConvolutionDescriptor": "p",
        "FindConvolutionForwardAlgorithmEx": "ppppppppipppl", "ConvolutionForward": "pppppppiplppp",
        "FindConvolutionBackwardDataAlgorithmEx": "ppppppppipppl", "ConvolutionBackwardData": "pppppppiplppp",
    },
}
# fmt: on
WORKSPACE_BYTES = 512

_C_TYPES = {"p": ctypes.c_void_p, "l": ctypes.c_int64, "i": ctypes.c_int}
_HANDLES = count(1 << 40)


def _write(address, layout, *values):
    ctypes.memmove(address, data := struct.pack(layout, *values), len(data))


def _read(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


class _Library:
    """`gpu` is the stand-in for CuPy. A function that is not defined makes or destroys an empty object."""

    def __init__(self, gpu):
        self.gpu, self.objects, self.callbacks = gpu, {}, []
        self.refuses = lambda *_: False
        for name, prototype in PROTOTYPES[self.prefix].items():
            function = getattr(self, name, self.destroy if "Destroy" in name else self.create)
            callback = ctypes.CFUNCTYPE(ctypes.c_int, *map(_C_TYPES.get, prototype))(self.guarded(function))
            self.callbacks.append(callback)
            setattr(self, self.prefix + name, ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int)))
        setattr(self, f"{self.prefix}GetVersion", lambda: self.version)
        setattr(self, self.prefix + self.status_name, lambda status: b"status %d" % status)

    def guarded(self, function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return self.bad_parameter

        return call

    def create(self, handle, **fields):
        self.objects[number := next(_HANDLES)] = SimpleNamespace(set={}, **fields)
        _write(handle, "P", number)

    def destroy(self, handle):
        del self.objects[handle]

    def queue(self, key, action, stream, workspace, workspace_bytes):
        assert stream == self.gpu.state.stream.ptr and len(self.gpu.memory_at(workspace)) >= workspace_bytes
        assert workspace_bytes >= WORKSPACE_BYTES
        self.gpu.queue_call(key, action)


class CublasLt(_Library):
    prefix, status_name, version, bad_parameter = "cublasLt", "GetStatusName", 130000, 7
    dtypes = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}  # noqa: RUF012

    def MatmulDescCreate(self, handle, compute, scale):
        assert compute in (68, 77) and scale == 0
        self.create(handle, tf32=compute == 77)

    def MatrixLayoutCreate(self, handle, dtype, rows, columns, leading):
        self.create(handle, dtype=np.dtype(self.dtypes[dtype]), shape=(rows, columns), leading=leading)

    def set(self, handle, attribute, value, size, layouts):
        assert size == struct.calcsize(layouts[attribute])
        [self.objects[handle].set[attribute]] = _read(value, layouts[attribute])

    def MatmulDescSetAttribute(self, *arguments):
        self.set(*arguments, {3: "i", 4: "i", 7: "I", 8: "P"})

    def MatrixLayoutSetAttribute(self, *arguments):
        self.set(*arguments, {5: "i", 6: "q"})

    def MatmulPreferenceSetAttribute(self, *arguments):
        self.set(*arguments, {1: "Q", **dict.fromkeys((3, 5, 6, 7, 8), "I")})

    def MatmulAlgoGetHeuristic(self, handle, operation, a, b, c, d, preference, wanted, found, found_count):
        """Its algorithm is whether it uses Tensor Cores, and the alignments that it counts on."""
        operation, asked = self.objects[operation], self.objects[preference].set
        assert handle in self.objects and wanted == 1 and asked[1] >= WORKSPACE_BYTES and asked[3] == 2
        if self.refuses(operation.set[7]):
            return 15
        uses_tensor_cores = operation.tf32 or self.objects[a].dtype != np.float32
        alignments = [asked.get(at, 256) for at in range(5, 9)]
        _write(found, "8QNif4i", uses_tensor_cores, *alignments, 0, 0, 0, WORKSPACE_BYTES, 0, 1, 0, 0, 0, 0)
        return _write(found_count, "i", 1)

    def MatmulAlgoCapGetAttribute(self, algorithm, attribute, value, size, written):
        assert (attribute, size) == (15, 8)
        _write(value, "Q", 0x202 if _read(algorithm, "Q")[0] else 0x201)

    def Matmul(self, handle, operation, alpha, a, a_is, b, b_is, beta, c, c_is, d, d_is, algorithm, *rest):
        *room, stream = rest
        operation, (_, *alignments) = self.objects[operation], _read(algorithm, "5Q")
        assert (c, c_is) == (d, d_is) and not any(np.remainder([a, b, c, d], np.array(alignments)))

        def matrices(address, layout, transposed=False):
            layout = self.objects[layout]
            steps = layout.leading, layout.set.get(6, 0), layout.set.get(5, 1)
            stored = blas_matrices(self.gpu.memory_at(address), layout.dtype, *steps, *layout.shape)
            return stored.swapaxes(1, 2) if transposed else stored

        left, right = matrices(a, a_is, operation.set[3]), matrices(b, b_is, operation.set[4])
        result, epilogue = matrices(c, c_is), operation.set[7]
        assert len(left) == len(right) == len(result) and epilogue in (1, 2, 4, 6, 32, 36)
        bias = self.gpu.memory_at(operation.set[8]).view(result.dtype) if epilogue & 4 else None
        activation = {0: "", 2: "relu", 32: "tanh_gelu"}[epilogue & 34]
        [scale], [kept] = _read(alpha, "f"), _read(beta, "f")

        def multiply():
            self.gpu.state.launches.append(("cuBLAS", *result.shape, left.shape[2]))
            blas_multiply(scale, left, right, kept, result, bias, activation, operation.tf32)

        self.queue((id(operation), a, b, c), multiply, stream, *room)


class Cudnn(_Library):
    prefix, status_name, version, bad_parameter = "cudnn", "GetErrorString", 90000, 2000
    dtypes = {0: np.float32, 2: np.float16, 9: ml_dtypes.bfloat16}  # noqa: RUF012

    def cudnnGetCudartVersion(self):
        return 13000

    def SetStream(self, handle, stream):
        self.objects[handle].stream = stream

    def SetTensorNdDescriptor(self, handle, dtype, rank, extents, strides):
        self.SetFilterNdDescriptor(handle, dtype, 0, rank, extents)
        assert _read(strides, f"{rank}i") == np.empty(self.objects[handle].shape, np.uint8).strides

    def SetFilterNdDescriptor(self, handle, dtype, layout, rank, extents):
        assert layout == 0
        vars(self.objects[handle]).update(dtype=self.dtypes[dtype], shape=_read(extents, f"{rank}i"))

    def SetConvolutionNdDescriptor(self, handle, rank, pads, strides, dilations, mode, compute):
        assert (mode, compute) == (1, 0)
        self.objects[handle].sliding = [_read(x, f"{rank}i") for x in (pads, strides, dilations)]

    def SetConvolutionGroupCount(self, handle, groups):
        self.objects[handle].groups = groups

    def SetConvolutionMathType(self, handle, math_type):
        self.objects[handle].math_type = math_type

    def FindConvolutionForwardAlgorithmEx(self, *arguments):
        """The first algorithm fails, and the second is the quickest that works."""
        operation, (wanted, found_count, found, _, _) = self.objects[arguments[5]], arguments[8:]
        assert wanted >= 3 and self.gpu.state.stream.captured is None
        rows = [(4, 3000, -1), (1, 3000 * self.refuses(), 1), (0, 3000 * self.refuses(), 2)]
        for at, row in enumerate(rows):
            _write(found + 48 * at, "iifNii3i", *row, WORKSPACE_BYTES, 1, operation.math_type, 0, 0, 0)
        _write(found_count, "i", len(rows))

    FindConvolutionBackwardDataAlgorithmEx = FindConvolutionForwardAlgorithmEx

    def ConvolutionBackwardData(self, handle, alpha, w_is, w, x_is, x, *rest):
        self.ConvolutionForward(handle, alpha, x_is, x, w_is, w, *rest, transposed=True)

    def ConvolutionForward(
        self, handle, alpha, x_is, x, w_is, w, operation, algorithm, *rest, transposed=False
    ):
        (*room, beta, y_is, y), operation = rest, self.objects[operation]
        assert (algorithm, *_read(alpha, "f"), *_read(beta, "f")) == (1, 1, 0)

        def array(address, tensor):
            tensor = self.objects[tensor]
            return (
                self.gpu.memory_at(address)
                .view(tensor.dtype)[: math.prod(tensor.shape)]
                .reshape(tensor.shape)
            )

        arrays = array(x, x_is), array(w, w_is), array(y, y_is)
        tf32 = arrays[0].dtype == np.float32 and operation.math_type != 3

        def run():
            self.gpu.state.launches.append(("cuDNN", *arrays[2].shape))
            convolve(*arrays, *operation.sliding, operation.groups, transposed, tf32)

        self.queue((id(operation), x, w, y), run, self.objects[handle].stream, *room)
