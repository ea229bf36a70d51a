"""Products with `mma.sync`, on the fiber harness, which lays fragments out as CUTLASS does."""

import numpy as np
import pytest

from fusemine.gpu_check import family_cases as cases
from fusemine.gpu_check.cases import chain, node
from gpu_profiler.measure.verify import Verifier
from kernelgen.cuda.kernel import TENSOR_CORES, cuda_kernel
from kernelgen.cuda.launch_types import Abilities
from opgraph.ops.tensors import FLOATS
from tests.cuda_harness.grid import Grid
from tests.cuda_harness.kernels import needless_barriers, problems_in, run_variant
from tests.graphs import Builder
from tests.kernelgen.cuda.test_attention import masked
from tests.kernelgen.cuda.test_families import ONE_ORDER, folder, random_groups

__all__ = ["folder"]

each_type = pytest.mark.parametrize("dtype", sorted(FLOATS))


def problems(groups, folder, orders=ONE_ORDER, **options):
    return problems_in(groups, folder, orders=orders, tensor_cores=FLOATS, **options)


def product(dtype, m, n, k, left_turned=0, right_turned=0):
    shapes = [(k, m) if left_turned else (m, k), (n, k) if right_turned else (k, n)]
    return chain(dtype, shapes, node("FusedMatMul", "x0 x1", transA=left_turned, transB=right_turned))


def source_of(group):
    """Of its default variant, without the headers."""
    return cuda_kernel(group, TENSOR_CORES, tuned=False).variants[0].launches[0].source


@each_type
def test_each_layout_of_the_operands_is_copied_and_multiplied(folder, dtype):
    groups = {turns: product(dtype, 24, 24, 72, *turns) for turns in ((0, 0), (1, 1))}
    assert all(source_of(group).count("fm_start_copy") == 2 for group in groups.values())
    assert problems(groups, folder) == {}


def test_the_cases_of_the_gpu_check_are_right(folder):
    groups = cases.tensor_core_cases()
    assert all(cuda_kernel(x, TENSOR_CORES, tuned=False).variants[0].mma_dtype for x in groups.values())
    assert problems(groups, folder) == {}


def test_a_type_that_is_not_allowed_stays_on_the_ordinary_cores():
    without_tf32 = Abilities(tensor_cores=frozenset({"f16"}))
    kernels = (cuda_kernel(cases.matmul_gelu(dtype, 64, 64, 64), without_tf32) for dtype in ("f16", "f32"))
    assert [{x.mma_dtype for x in kernel.variants} for kernel in kernels] == [{"f16"}, {""}]


def test_a_thin_product_is_also_offered_the_ordinary_cores():
    for group in (cases.matmul_gelu("f16", 4, 256, 256), cases.attention("f16", 8, 1, 512, 64)):
        assert {x.mma_dtype for x in cuda_kernel(group, TENSOR_CORES).variants} == {"f16", ""}


def test_tf32_needs_its_own_tolerance_and_that_still_sees_a_dropped_term(folder):
    group = cases.matmul("f32", (20, 520), (520, 20))
    kernel, verifier = cuda_kernel(group, TENSOR_CORES, tuned=False), Verifier(group)
    grid, (left, right) = Grid([kernel.source], folder), verifier.inputs
    outputs = run_variant(grid, kernel.variants[0], group, [left, right])
    assert verifier.mismatch(outputs) and not verifier.mismatch(outputs, inexact=True)
    assert verifier.mismatch([left[:, 1:] @ right[1:]], inexact=True)


@pytest.mark.slow
@pytest.mark.parametrize("weighting", ["plain", "guarded", "general"])
def test_void_rows_give_what_the_unfused_graph_gives(folder, weighting):
    group, rng = masked(weighting, 19, 130, 3, 4), np.random.default_rng(0)
    feeds = {name: rng.standard_normal(group.types[name].extents, np.float32) for name in group.inputs}
    [mask] = [array for array in feeds.values() if array.shape == (19, 130)]
    mask[0], mask[1, :129], mask[9, 1:] = -np.inf, -np.inf, -np.inf
    mask[3, 70], mask[12, 5], mask[5] = np.nan, np.inf, -3.4028235e38
    assert problems({weighting: group}, folder, feeds=feeds) == {}


@pytest.mark.slow
@each_type
def test_tails_and_large_tiles(folder, dtype):
    shapes = [(2, 2, 2), (31, 33, 65), (129, 3, 33), (136, 136, 40)]
    groups = {shape: cases.matmul_gelu(dtype, *shape) for shape in shapes}
    heads = [(17, 65, 17), (70, 72, 128), (20, 8, 200)]
    groups |= {shape: cases.attention(dtype, 1, *shape) for shape in heads}
    assert problems(groups, folder) == {}


@pytest.mark.slow
def test_one_grid_serves_any_size(folder):
    b = Builder()
    b.op("Transpose", b.op("MatMul", b.input("M", "K"), b.input("K", "N")), perm=(1, 0))
    groups = {"product": b.group(), "attention": masked("plain", "Q", "K", "D", "W")}
    for sizes in ((1,), (35, 9, 67, 3)):
        assert problems(groups, folder, sizes=sizes) == {}


@pytest.mark.slow
def test_the_harness_catches_a_barrier_or_a_wait_that_is_removed(folder):
    """Four barriers lie in the headers. Attention has one between its panels, and one after its values."""
    group = cases.attention("f16", 1, 40, 136, 8)
    assert needless_barriers(group, folder, [4, 5], TENSOR_CORES) == []
    assert needless_barriers(group, folder, [0], TENSOR_CORES, "fm_await_copies();") == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["matmul_epilogue", "batched_matmul", "conv", "attention"])
def test_random_groups(folder, family):
    groups = random_groups(family, range(20, 28), dynamic=False)
    assert problems(groups, folder, cublas=True, cudnn=True) == {}
