"""Our calls of cuBLASLt and cuDNN, against their own headers and libraries, where those are installed.

Neither needs a GPU to make a descriptor, or to refuse a wrong one.
"""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusemine.gpu_check.family_cases import family_cases, library_cases
from gpu_profiler.backends.cuda import cublas_lt, cudnn
from gpu_profiler.backends.cuda.libraries import find_library, library_version
from gpu_profiler.measure.device import KernelFault
from kernelgen.cuda.kernel import cuda_kernel
from kernelgen.cuda.launch_types import Convolution, Gemm
from tests.cuda_harness.libraries import PROTOTYPES
from tests.gpu_profiler.backends.cuda.zoo_kernels import EVERYTHING

HEADERS = {"cublasLt": ("cublasLt", "cublas_api"), "cudnn": ("cudnn_graph", "cudnn_ops", "cudnn_cnn")}
NO_GPU = SimpleNamespace(address=lambda buffer: 1 << 40)
each_library = pytest.mark.parametrize(("name", "module"), [("cublasLt", cublas_lt), ("cudnn", cudnn)])


def library(name):
    return find_library(name) or pytest.skip(f"{name} is not installed")


def headers_of(name):
    paths = [Path(library(name)._name).parents[1] / "include" / f"{header}.h" for header in HEADERS[name]]
    if not all(path.exists() for path in paths):
        pytest.skip(f"the headers of {name} are not installed")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(path.read_text() for path in paths), flags=re.DOTALL)


def calls(kind):
    kernels = (cuda_kernel(x, EVERYTHING, tuned=False) for x in (family_cases() | library_cases()).values())
    return [
        step for x in kernels for variant in x.variants for step in variant.steps if isinstance(step, kind)
    ]


@each_library
def test_the_stand_in_has_the_headers_prototypes(name, module):
    def width(parameter):
        if re.search(r"[*\[]|(Handle|Desc|Descriptor|Layout|Preference|Stream)_t", parameter):
            return "p"
        return "l" if re.search("size_t|int64_t", parameter) else "i"

    text = headers_of(name)
    for function, prototype in PROTOTYPES[name].items():
        parameters = re.search(rf"WINAPI\s+{name}{function}\((.*?)\)", text, re.DOTALL)[1].split(",")
        assert "".join(map(width, parameters)) == prototype, function


@each_library
def test_the_constants_and_structures_are_the_headers(name, module):
    text = headers_of(name)
    for constant, value in vars(module).items():
        # The element types are the CUDA runtime's.
        if constant.isupper() and isinstance(value, int) and not constant.startswith(("_", "R_")):
            found = re.search(rf"CU(?:BLAS|BLASLT|DNN)_{constant}\s*(?:= |\()(0x[0-9a-f]+|\d+)", text)
            assert int(found[1], 0) == value, constant
    ours, theirs = (
        (cudnn.AlgoPerf, "ConvolutionFwdAlgoPerf")
        if module is cudnn
        else (cublas_lt.HeuristicResult, "MatmulHeuristicResult")
    )
    members = re.search(rf"\{{([^{{}}]*)\}}[ A-Z_]*{name}{theirs}_t", text)[1]
    assert re.findall(r"(\w+)(?:\[\d\])?;", members) == [member for member, _ in ours._fields_]


def test_cublas_takes_every_descriptor():
    library("cublasLt")
    blas, gemms = cublas_lt.CublasLt(NO_GPU), calls(Gemm)
    assert library_version("cublasLt") > 120000 and any(gemm.batch > 1 for gemm in gemms)
    for gemm in gemms:
        assert blas._operation(gemm, {gemm.bias: None}) and blas._preference([256, 2, 16, 16])
        assert blas._layout(gemm.a, gemm.batch, gemm.m, gemm.k)
    with pytest.raises(KernelFault, match="INVALID_VALUE"):
        blas._with("MatmulPreference", blas._preference([]), {1: ctypes.c_uint32(0)})


def test_cudnn_takes_every_descriptor_and_agrees_on_each_shape():
    library("cudnn")
    dnn, convs = cudnn.Cudnn(NO_GPU, 0), calls(Convolution)
    assert 12000 <= library("cudnn").cudnnGetCudartVersion() < 20000
    assert library_version("cudnn") > 90000 and any(conv.transposed for conv in convs)
    for conv in convs:
        large, small = (conv.result, conv.image) if conv.transposed else (conv.image, conv.result)
        operands = dnn._operation(conv), dnn._tensor(large, conv.dtype), dnn._filter(conv.weights, conv.dtype)
        found = (ctypes.c_int * len(small.extents))()
        dnn.call("GetConvolutionNdForwardOutputDim", *operands, len(found), found)
        assert tuple(found) == small.extents
