"""Generated CUDA, unchanged, against the reference on the fiber harness."""

import re
from pathlib import Path

import numpy as np
import pytest

from fusemine.gpu_check import cases
from kernelgen.cuda.kernel import cuda_kernel
from kernelgen.lower.group import can_lower
from opgraph.fusion.group import cut
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.onnx_io.importer import load
from opgraph.targets import TARGETS
from tests.cuda_harness.grid import Grid
from tests.cuda_harness.kernels import needless_barriers, problems_in, run_variant
from tests.graphs import Builder
from tests.random_graphs import random_group

ONE_ORDER = ["shuffled"]
LONG_ROW = 16_388


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def single(op, *shape, **attrs):
    b = Builder()
    b.op(op, b.input(*shape), **attrs)
    return b.group()


def normalised(op, *shape, axis):
    b = Builder()
    b.op(
        op,
        b.input(*shape),
        b.input(*shape[axis:]),
        b.input(*shape[axis:]),
        axes=tuple(range(axis, len(shape))),
    )
    return b.group()


def variance(*shape):
    b = Builder()
    x = b.input(*shape)
    b.op("ReduceMean", b.op("Pow", b.op("Sub", x, b.op("ReduceMean", x, axes=(1,))), 2.0), axes=(1,))
    return b.group()


def families(n):
    return {
        f"pointwise {n}": cases.swiglu("f32", n),
        f"half {n}": cases.bias_relu("f16", n),
        f"rows {n}": cases.softmax("f32", 3, n),
        f"many rows {n}": cases.scaled_sum("bf16", n, 4, axis=1),
        f"columns {n}": cases.scaled_sum("f32", n, 5),
        f"transpose {n}": cases.transposed_add("f32", 9, n),
        f"concat {n}": cases.padded_concat("f32", 2, n),
    }


def test_every_schedule_is_right(folder):
    assert problems_in(cases.schedule_cases(), folder, orders=ONE_ORDER) == {}


def test_the_cases_take_every_schedule():
    kernels = [cuda_kernel(group) for group in cases.schedule_cases().values()]
    described = " ".join(variant.description for kernel in kernels for variant in kernel.variants)
    for schedule in ("pointwise", "tiles", "of 16 to a row", "of 32 to a row", "of 512 to a row", "kept in"):
        assert schedule in described
    assert re.search("column in each of", described) and re.search("row in each of", described)
    functions = " ".join(x.source for kernel in kernels for v in kernel.variants for x in v.launches)
    assert "OnlineExpSum" in functions and "OnlineSquares" in functions


@pytest.mark.slow
@pytest.mark.parametrize("warp_width", [32, 64])
def test_schedules_and_tails_in_every_order(folder, warp_width):
    groups = cases.schedule_cases() | families(1) | families(31) | families(33) | families(1025)
    assert problems_in(groups, folder, warp_width) == {}


def test_tails(folder):
    groups = families(1) | families(31) | families(33) | families(1025)
    assert problems_in(groups, folder, orders=ONE_ORDER) == {}


@pytest.mark.parametrize("warp_width", [32, 64])
def test_one_grid_serves_any_run_time_size(folder, warp_width):
    groups = {
        "pointwise": single("Tanh", "N", "M"),
        "rows": single("Softmax", "N", "M", axes=(1,)),
        "columns": single("ReduceMax", "N", "M", axes=(0,)),
        "whole": single("ReduceMean", "N", "M", axes=(0, 1)),
        "variance": variance("N", "M"),
        "transpose": single("Transpose", "N", "M", perm=(1, 0)),
    }
    for sizes in ((1, 1), (3, 1025), (70, 33)):
        assert problems_in(groups, folder, warp_width, ONE_ORDER, sizes) == {}


def test_rows_of_run_time_length_can_be_split(folder):
    b = Builder()
    b.op("LogSoftmax", b.input("N", "M"), axes=(1,))
    group = b.group(N=2, M=9000)
    assert any(variant.scratch_bytes for variant in cuda_kernel(group).variants)
    for sizes in ((2, 9000), (3, 5)):
        assert problems_in({"split": group}, folder, 32, ONE_ORDER, sizes) == {}


def test_large_pointwise_stages_take_several_vectors_a_thread(folder):
    group = single("Neg", 4 * (1 << 17) + 5)
    assert "2 x 4" in cuda_kernel(group).variants[1].description
    assert problems_in({"large": group}, folder, orders=ONE_ORDER) == {}


@pytest.mark.parametrize("length", [36, LONG_ROW])
def test_infinities_and_nans_in_rows(folder, length):
    x = np.random.default_rng(0).standard_normal((6, length), np.float32)
    x[0, : length - 2], x[1], x[2, 7], x[3, 9], x[4] = -np.inf, -np.inf, np.nan, np.inf, -3.4028235e38
    groups = {op: single(op, *x.shape, axes=(1,)) for op in ("Softmax", "ReduceMax", "ReduceMin")}
    assert problems_in(groups, folder, orders=ONE_ORDER, feeds={"x0": x}) == {}


def test_one_pass_variance_holds_far_from_zero(folder):
    group = variance(1, LONG_ROW)
    x = 1e4 + np.random.default_rng(0).standard_normal((1, LONG_ROW), np.float32)
    kernel = cuda_kernel(group)
    grid = Grid([kernel.source], folder)
    for variant in kernel.variants:
        assert "OnlineSquares" in variant.launches[0].source
        [result] = run_variant(grid, variant, group, [x])
        assert result.item() == pytest.approx(x.astype(np.float64).var(), rel=1e-3)


def test_many_transposes_share_the_room_for_tiles(folder):
    b = Builder()
    b.op("Sum", *(b.op("Transpose", b.input(64, 40, dtype="i64"), perm=(1, 0)) for _ in range(9)))
    for variant in cuda_kernel(b.group()).variants:
        tiles = re.findall(r"__shared__ int64 \w+\[(\d+)\]\[(\d+)\]", variant.launches[0].source)
        assert 0 < sum(8 * int(height) * int(width) for height, width in tiles) <= 48 << 10
    assert problems_in({"sum": b.group()}, folder, orders=ONE_ORDER) == {}


def test_indices_are_wide_only_where_needed():
    def source(*shape):
        return cuda_kernel(single("Relu", *shape)).variants[0].launches[0].source

    assert "int64" not in source(1 << 15, 1 << 15)
    assert "const int " not in source(1 << 16, 1 << 16).replace("const int thread", "")


@pytest.mark.parametrize(
    ("group", "barrier"),
    [
        (normalised("LayerNormalization", 2, 2048, axis=1), 0),
        (normalised("LayerNormalization", 2, 2048, axis=1), 1),
        (cases.transposed_add("f32", 40, 40), 2),
    ],
)
def test_the_harness_catches_a_removed_barrier(folder, group, barrier):
    assert needless_barriers(group, folder, [barrier]) == []


@pytest.mark.slow
def test_the_hard_cases(folder):
    graphs = {
        path.stem: load(path).graph for path in (Path(__file__).parents[2] / "cases").rglob("*.onnxtxt")
    }
    groups = {
        name: cut(graph, graph.working_nodes).group
        for name, graph in graphs.items()
        if graph.working_nodes
        and not why_illegal(Planner(graph), graph.working_nodes, TARGETS["cuda"].limits)
    }
    assert len(groups) > 15 and problems_in(groups, folder) == {}


def random_groups(first_seed, wanted, dynamic):
    """The rare group that has no loop nest on either target makes way for the next."""
    seeds = range(first_seed, first_seed + wanted + 2)
    groups = [(seed, group) for seed in seeds if can_lower(group := random_group(seed, dynamic))]
    assert len(groups) >= wanted
    return dict(groups[:wanted])


@pytest.mark.parametrize(("dynamic", "warp_width"), [(False, 32), (True, 64)])
def test_a_few_random_groups(folder, dynamic, warp_width):
    assert problems_in(random_groups(1000, 8, dynamic), folder, warp_width, ONE_ORDER) == {}


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(10))
def test_500_random_groups_in_every_order(folder, batch):
    groups = random_groups(52 * batch, 50, dynamic=batch % 3 == 2)
    assert problems_in(groups, folder, warp_width=64 if batch % 2 else 32) == {}
