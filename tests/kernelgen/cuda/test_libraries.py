"""What is left to cuBLAS's epilogues and to cuDNN. NumPy stands in for both."""

import pytest

from fusemine.gpu_check import family_cases as cases
from fusemine.gpu_check.cases import chain, node
from kernelgen.cuda.kernel import cuda_kernel
from kernelgen.cuda.launch_types import Abilities, Convolution, Gemm
from tests.cuda_harness.kernels import problems_in
from tests.kernelgen.cuda.test_families import ONE_ORDER, folder

__all__ = ["folder"]

LIBRARIES = Abilities(cublas=True, cudnn=True)
PRODUCT, BIAS = node("MatMul", "x0 x1"), node("Add", "v0 x2")


def calls_of(group, kind=Gemm):
    variants = cuda_kernel(group, LIBRARIES, tuned=False).variants
    return [(step, len(x.steps)) for x in variants for step in x.steps if isinstance(step, kind)]


def after_product(*tail, addend=(8,)):
    return chain("f16", [(2, 4, 6), (6, 8), addend], PRODUCT, *tail, weights="x1")


@pytest.mark.parametrize(
    ("tail", "activation"),
    [
        ([BIAS], ""),
        ([BIAS, node("Relu", "v1")], "relu"),
        ([BIAS, node("Gelu", "v1", approximate="tanh")], "tanh_gelu"),
        ([node("FastGelu", "v0 x2")], "tanh_gelu"),
    ],
)
def test_a_bias_and_an_activation_are_one_call_beside_our_own_kernel(tail, activation):
    group = after_product(*tail)
    [(gemm, steps)] = calls_of(group)
    assert (gemm.bias, gemm.activation, gemm.beta, steps) == ("x2", activation, 0, 1)
    assert len(cuda_kernel(group, LIBRARIES, tuned=False).variants) == 2


@pytest.mark.parametrize(
    "group",
    [
        after_product(BIAS, node("Gelu", "v1")),
        after_product(node("BiasGelu", "v0 x2")),
        after_product(BIAS, node("Sigmoid", "v1")),
        after_product(node("Relu", "v0"), node("Add", "v1 x2")),
        after_product(BIAS, addend=(4, 1)),
        after_product(BIAS, addend=(2, 4, 8)),
        chain("f16", [(4, 6), (6, 8)], node("Exp", "x1"), node("MatMul", "x0 v0"), weights="x1"),
    ],
    ids=["exact GELU", "exact BiasGelu", "sigmoid", "bias last", "of rows", "residual", "work on weights"],
)
def test_no_call_stands_in_for_another_epilogue(group):
    assert calls_of(group) == []


def test_a_lone_gemm_keeps_a_call_without_the_epilogue_for_when_that_is_refused():
    assert [(x.bias, x.beta, steps) for x, steps in calls_of(cases.gemm("f32", 5, 3, 7))] == [
        ("x2", 0, 1),
        ("", 1, 2),
    ]


def test_a_single_row_takes_its_bias_in_the_call_too(folder):
    groups = {"gemm": cases.gemm("f16", 1, 24, 8), "relu": cases.matmul_relu("f32", 1, 24, 8)}
    assert [calls_of(group)[0][0].bias for group in groups.values()] == ["x2", "x2"]
    assert problems_in(groups, folder, orders=ONE_ORDER, cublas=True) == {}


def test_cudnn_runs_only_a_lone_convolution():
    image, weights = (1, 4, 6, 6), (6, 4, 3, 3)
    assert [steps for _, steps in calls_of(cases.conv("f16", image, weights), Convolution)] == [2]
    assert calls_of(cases.conv_relu("f16", image, weights), Convolution) == []


def test_the_cases_of_the_gpu_check_are_right(folder):
    groups = cases.library_cases()
    assert all(calls_of(group, Gemm | Convolution) for group in groups.values())
    assert sum(bool(calls_of(group, Convolution)) for group in groups.values()) == 5
    assert problems_in(groups, folder, orders=ONE_ORDER, cublas=True, cudnn=True) == {}
