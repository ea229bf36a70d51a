"""Attention as CUDA, on the fiber harness."""

import numpy as np
import pytest

from fusemine.gpu_check import family_cases as cases
from kernelgen.cuda.kernel import cuda_kernel
from kernelgen.lower.attention import attentions
from tests.cuda_harness.kernels import needless_barriers, problems_in
from tests.graphs import Builder

ONE_ORDER = ["shuffled"]


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def masked(weighting, queries, keys, depth, width):
    b = Builder()
    scores = b.op("MatMul", b.input(queries, depth), b.input(depth, keys))
    weights = b.op("Softmax", b.op("Add", scores, b.input(queries, keys)), axes=(1,))
    if weighting == "guarded":
        weights = b.op("Where", b.op("IsNaN", weights), 0.0, weights)
    elif weighting == "general":
        weights = b.op("Sqrt", weights)
    b.op("MatMul", weights, b.input(keys, width))
    return b.group()


@pytest.mark.parametrize("weighting", ["plain", "guarded", "general"])
def test_void_rows_give_what_the_unfused_graph_gives(folder, weighting):
    group, rng = masked(weighting, 7, 130, 3, 4), np.random.default_rng(0)
    assert [one.weighting for one in attentions(group)] == [weighting]
    feeds = {name: rng.standard_normal(group.types[name].extents, np.float32) for name in group.inputs}
    [mask] = [array for array in feeds.values() if array.shape == (7, 130)]
    mask[0], mask[1, :129], mask[2, 1:] = -np.inf, -np.inf, -np.inf
    mask[3, 70], mask[4, 5], mask[5] = np.nan, np.inf, -3.4028235e38
    assert problems_in({weighting: group}, folder, orders=ONE_ORDER, feeds=feeds) == {}


@pytest.mark.slow
def test_tails_and_heads_too_large_for_shared_memory(folder):
    shapes = [(1, 2, 1, 1), (33, 65, 17, 31), (40, 3, 170, 2), (2, 5, 3, 130)]
    assert problems_in({shape: masked("plain", *shape) for shape in shapes}, folder) == {}


@pytest.mark.slow
def test_one_grid_serves_any_size(folder):
    for sizes in ((1,), (18, 5, 67, 3)):
        assert problems_in({"any": masked("plain", "Q", "K", "D", "W")}, folder, 64, ONE_ORDER, sizes) == {}


def test_a_growing_cache_with_grouped_heads(folder):
    b = Builder()
    k, v = (b.op("Concat", b.input(2, 1, 66, 8), b.input(2, 1, 1, 8), axis=2) for _ in range(2))
    scores = b.op("MatMul", b.input(2, 3, 1, 8), b.op("Transpose", k, perm=(0, 1, 3, 2)))
    group = b.group(b.op("MatMul", b.op("Softmax", scores, axes=(3,)), v), k, v)
    assert problems_in({"decode": group}, folder, orders=ONE_ORDER) == {}


def test_the_scores_take_no_memory():
    group = cases.attention("f32", 12, 2048, 2048, 64)
    assert [(len(one.steps), one.scratch_bytes) for one in cuda_kernel(group).variants] == [(1, {})] * 3


@pytest.mark.slow
def test_the_harness_catches_each_barrier_removed_from_attention(folder):
    """Four barriers lie in the headers. Then come those of the two products."""
    assert needless_barriers(cases.attention("f32", 1, 9, 70, 36), folder, [4, 5]) == []
