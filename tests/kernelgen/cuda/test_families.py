"""The matmul, conv, gather, window and horizontal families as CUDA, on the fiber harness."""

import pytest

from fusemine.gpu_check import family_cases as cases
from fusemine.gpu_check.cases import node
from gpu_profiler.measure.verify import Verifier
from kernelgen.cuda.kernel import cuda_kernel
from kernelgen.cuda.launch_types import Abilities, Gemm
from kernelgen.cuda.launches import MOST_PARAMETERS
from kernelgen.cuda.schedule import LAUNCH_SHAPES, schedule
from kernelgen.ir.loop_nest import Unsupported
from kernelgen.lower.group import can_lower, lower
from tests.cuda_harness.grid import Grid, device_buffer
from tests.cuda_harness.kernels import needless_barriers, problems_in, run_variant
from tests.graphs import Builder
from tests.random_families import FAMILIES, random_family_group

ONE_ORDER = ["shuffled"]
CUBLAS = Abilities(cublas=True)


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def steps_of(group):
    """Of the first variant that calls cuBLAS: how many launches come ahead of time, and what is timed."""
    variant = cuda_kernel(group, CUBLAS).variants[0]
    timed = [(x.batch, x.m, x.n, x.k) if isinstance(x, Gemm) else "launch" for x in variant.steps]
    return len(variant.setup), timed


def test_every_schedule_and_use_of_cublas_is_right(folder):
    assert problems_in(cases.family_cases(), folder, orders=ONE_ORDER, cublas=True) == {}


def test_the_cases_take_every_schedule():
    kernels = [cuda_kernel(group, CUBLAS) for group in cases.family_cases().values()]
    described = " ".join(variant.description for kernel in kernels for variant in kernel.variants)
    for words in (
        "8 x 8 to a",
        "slices",
        "4 results",
        "a check",
        "64 queries",
        "keys shared",
        "cuBLAS, 2 x",
    ):
        assert words in described


@pytest.mark.slow
def test_the_cases_in_every_order_with_wide_warps(folder):
    assert problems_in(cases.family_cases(), folder, warp_width=64) == {}


@pytest.mark.slow
def test_tails_of_products(folder):
    shapes = [(1, 1, 1), (2, 2, 1), (31, 33, 65), (129, 3, 33), (2, 130, 31), (3, 2, 1025), (65, 65, 3)]
    assert problems_in({shape: cases.matmul_gelu("f32", *shape) for shape in shapes}, folder) == {}


def test_one_grid_serves_products_of_any_size(folder):
    b = Builder()
    b.op("Transpose", b.op("MatMul", b.input("M", "K"), b.input("K", "N")), perm=(1, 0))
    for sizes in ((1, 1, 1), (35, 9, 18)):
        assert problems_in({"product": b.group()}, folder, 32, ONE_ORDER, sizes) == {}


@pytest.mark.slow
def test_the_harness_catches_each_barrier_removed_from_a_product(folder):
    """The first two are the prelude's. Then come those that merge slices, and the one between panels."""
    assert needless_barriers(cases.matmul("f32", (9, 300), (300, 12)), folder, [2, 3, 4]) == []


def test_a_lone_matmul_is_one_call_on_its_own_buffers():
    assert steps_of(cases.matmul("f16", (2, 5, 7), (7, 3))) == (0, [(1, 3, 10, 7)])
    assert steps_of(cases.matmul("f32", (5, 7), (2, 7, 3))) == (0, [(2, 3, 5, 7)])
    assert steps_of(cases.matmul("f32", (5, 7), (7,))) == (0, [(1, 5, 1, 7)])
    assert steps_of(cases.gemm("f32", 5, 3, 7)) == (0, [(1, 3, 5, 7)])


def test_a_product_of_depth_one_is_pointwise():
    assert steps_of(cases.matmul("f32", (5, 1), (1, 3))) == (0, ["launch"])


def test_only_constant_weights_are_joined_ahead_of_time():
    assert steps_of(cases.projections("f32", 5, 7, 4, 8)) == (1, [(1, 12, 5, 7), "launch"])
    assert steps_of(cases.equal_matmuls("f32", 5, 3, 7)) == (1, ["launch", (2, 3, 5, 7), "launch"])
    b = Builder()
    x = b.input(5, 7)
    b.op("MatMul", x, b.input(7, 4)), b.op("MatMul", x, b.input(7, 8))
    assert steps_of(b.group()) == (0, ["launch", (1, 12, 5, 7), "launch"])


def test_only_a_convolution_with_windows_takes_im2col():
    def scratch_bytes(window):
        group = cases.conv("f32", (2, 3, 6, 6), (5, 3, window, window))
        return sum(cuda_kernel(group, CUBLAS).variants[0].scratch_bytes.values())

    assert (scratch_bytes(1), scratch_bytes(3)) == (0, 2 * 36 * 27 * 4)


def test_threads_follow_the_image_when_a_windows_result_is_transposed(folder):
    group = cases.conv("f32", (1, 8, 5, 12), (8, 1, 7, 7), tail=[node("Transpose", "v0", perm=(0, 2, 3, 1))])
    for one in schedule(lower(group).stages, LAUNCH_SHAPES[0], {}, 0, has_windows=True):
        assert one.rows.loops[-1].extent == 12
    assert problems_in({"transposed": group}, folder, orders=ONE_ORDER) == {}


@pytest.mark.parametrize("wrong", [50, -51, 2**40, -(2**63)])
def test_an_index_out_of_range_is_reported_and_never_read(folder, wrong):
    group = cases.embedding_sum("f32", 50, 12, 3, 90)
    kernel, (table, ids) = cuda_kernel(group), Verifier(group).inputs
    grid, ids = Grid([kernel.source], folder), ids.copy()
    ids[2, 89] = wrong
    for variant in kernel.variants:
        with pytest.raises(IndexError):
            run_variant(grid, variant, group, [table, ids])


def test_a_table_with_no_rows_is_not_read(folder):
    b = Builder()
    b.op("Relu", b.op("Gather", b.input("N", 4), b.input(3, dtype="i64")))
    kernel = cuda_kernel(b.group(), tuned=False)
    [launch] = kernel.variants[0].steps
    table, ids, result, fault = map(device_buffer, (0, 24, 48, 4))
    fault[:] = 0
    arguments = [table, ids, result, fault, 0]
    Grid([kernel.source], folder).launch(launch.function, launch.blocks, launch.threads, arguments)
    assert fault.any()


def test_a_wide_horizontal_group_is_one_launch_within_the_parameters():
    [variant] = cuda_kernel(cases.updates("f32", *range(1, 161)), tuned=False).variants
    [launch] = variant.steps
    assert (launch.blocks, len(launch.arguments)) == (160, 481)
    with pytest.raises(Unsupported, match="514 parameters"):
        cuda_kernel(cases.updates("f32", *range(1, 172)), tuned=False)


def test_partial_totals_give_way_when_the_parameters_run_out():
    b = Builder()
    for at in range(200):
        b.op("ReduceSum", b.input(100_000 + at), axes=(0,))
    [variant] = cuda_kernel(b.group(), tuned=False).variants
    assert [len(launch.arguments) for launch in variant.steps] == [MOST_PARAMETERS] * 2


def random_groups(family, seeds, dynamic):
    groups = {
        seed: random_family_group(family, seed, dynamic, 8 if seed % 4 == 3 else None) for seed in seeds
    }
    lowered = {seed: group for seed, group in groups.items() if can_lower(group)}
    assert len(lowered) >= 0.7 * len(groups)
    return lowered


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_random_groups_in_every_order(folder, family):
    assert problems_in(random_groups(family, range(8), dynamic=False), folder, 32, cublas=True) == {}
    assert problems_in(random_groups(family, range(8, 12), dynamic=True), folder, 64) == {}
