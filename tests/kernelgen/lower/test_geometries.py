"""The lowering of matmul, conv, window, gather and horizontal groups, without any target."""

import random
from collections import Counter

import numpy as np
import pytest

from kernelgen.ir.contraction import contraction_of, left_key
from kernelgen.ir.loop_nest import Unsupported
from kernelgen.lower.group import can_lower, lower, lowers_to_strides
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.dims import size_of
from tests.graphs import Builder
from tests.kernelgen.interpreter import run
from tests.kernelgen.looped_groups import KINDS, ROWS, looped_group
from tests.random_families import random_family_group
from tests.random_graphs import random_feeds, random_group, tolerance


def assert_right(group, feeds=None):
    feeds = feeds or random_feeds(group, 0)
    for found, expected in zip(run(lower(group), feeds), evaluate(group.sized(), feeds), strict=True):
        np.testing.assert_allclose(found, expected.ravel(), rtol=1e-5, atol=1e-5)


def contractions(group):
    assert_right(group)
    return [contraction_of(stage) for stage in lower(group).stages]


def extents(*sets):
    return [[loop.extent for loop in loops] for loops in sets]


def sharers(found):
    return sorted(Counter(left_key(one, one.products[0]) for one in found).values())


def heads(b, x, count, perm=(0, 2, 1, 3)):
    return b.op("Transpose", b.op("Reshape", x, shape=(0, 0, count, -1)), perm=perm)


def has_its_kernel_at_its_sizes(group):
    free = (dim for tensor in group.types.values() for dim in tensor.shape if not isinstance(dim, int))
    return all(size_of(need, group.sizes) >= 0 for need in (*group.needs, *(dim - 1 for dim in free)))


def check_random_groups(kind, seeds):
    groups = [group for group in (looped_group(kind, seed) for seed in seeds) if can_lower(group)]
    groups = list(filter(has_its_kernel_at_its_sizes, groups))
    for group in groups:
        assert_right(group)
    assert len(groups) > 0.85 * len(seeds)


@pytest.mark.parametrize("kind", KINDS)
def test_random_groups_match_the_reference(kind):
    check_random_groups(kind, range(40))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_random_groups_match_the_reference(kind):
    check_random_groups(kind, range(40, 300))


@pytest.mark.parametrize("family", ["conv", "window"])
@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 250), marks=pytest.mark.slow)])
def test_windows_are_right_at_the_smallest_sizes_that_their_kernels_take(family, seeds):
    for seed in seeds:
        group, rng = random_family_group(family, seed, dynamic=True, nchwc_block=4), random.Random(seed)
        for _ in range(4 * bool(group.symbols and can_lower(group))):
            sizes = {name: rng.randrange(5) for name in group.symbols}
            extents = (dim - 1 for tensor in group.types.values() for dim in tensor.shape)
            if all(size_of(dim, sizes) >= 0 for dim in (*extents, *group.needs)):
                feeds = random_feeds(group, seed, sizes)
                assert group.sizes_in(feeds) == sizes
                wanted, slack = evaluate(group.sized(sizes), feeds), tolerance(group)
                for found, expected in zip(run(lower(group), feeds, sizes), wanted, strict=True):
                    np.testing.assert_allclose(found, expected.ravel(), slack, slack, err_msg=f"seed {seed}")


def test_plain_random_groups_match_the_reference():
    for group in filter(can_lower, (random_group(seed, dynamic=seed % 2) for seed in range(20))):
        feeds, limit = random_feeds(group, 0), tolerance(group)
        for found, expected in zip(run(lower(group), feeds), evaluate(group.sized(), feeds), strict=True):
            np.testing.assert_allclose(found, expected.ravel(), rtol=limit, atol=limit)


def test_batch_axes_that_only_the_left_side_has_are_one_loop_of_m():
    b = Builder()
    product = b.op("MatMul", b.input(2, 5, 7), b.weight(7, 6))
    [one] = contractions(b.group(b.op("Gelu", b.op("Add", product, b.input(6)))))
    assert extents(one.batch, one.m, one.n, one.products[0].k) == [[], [10], [6], [7]]


def test_grouped_heads_share_their_keys():
    b = Builder()
    keys = b.op("Reshape", b.op("Expand", b.input(2, 1, 8, 5), shape=(2, 3, 8, 5)), shape=(6, 8, 5))
    [one] = contractions(b.group(b.op("MatMul", b.input(6, 4, 8), keys)))
    assert extents(one.batch, one.n) == [[2], [5]]


def test_siblings_share_their_left_side_however_their_results_are_laid_out():
    b = Builder()
    x = b.op("Mul", b.input("N", 5, 8), 0.5)
    q, k, v = (b.op("MatMul", x, b.weight(8, 12)) for _ in "qkv")
    other = b.op("MatMul", b.input("N", 5, 8), b.weight(8, 12))
    found = contractions(b.group(heads(b, q, 3), heads(b, k, 3, (0, 2, 3, 1)), v, other))
    assert sharers(found) == [1, 3]


def test_gate_and_up_meet_in_one_epilogue():
    b = Builder()
    x = b.input(5, 8)
    gate, up = (b.op("MatMul", x, b.weight(8, 12)) for _ in "gu")
    [one] = contractions(b.group(b.op("Mul", b.op("Swish", gate), up)))
    first, second = one.products
    assert first.left is second.left and first.right is not second.right


def test_each_part_of_a_split_computes_only_its_own_columns():
    b = Builder()
    parts = b.op("Split", b.op("MatMul", b.input(1, 5, 8), b.weight(8, 36)), axis=2, sizes=(12, 12, 12))
    found = contractions(b.group(*(heads(b, part, 3) for part in parts)))
    assert [extents(one.n) for one in found] == [[[3, 4]]] * 3 and sharers(found) == [3]


def test_a_rotation_computes_each_half_once():
    b = Builder()
    q = heads(b, b.op("MatMul", b.input(1, 5, 8), b.weight(8, 12)), 3)
    low, high = b.op("Split", q, axis=3, sizes=(2, 2))
    turned = b.op("Mul", b.op("Concat", b.op("Neg", high), low, axis=3), b.input(5, 4))
    [one] = contractions(b.group(b.op("Add", b.op("Mul", q, b.input(5, 4)), turned)))
    assert (len(one.products), len(one.stores)) == (2, 2)


def test_outputs_in_different_orders_share_one_product():
    b = Builder()
    y = b.op("MatMul", b.input("N", 5, 8), b.weight(8, 12))
    [one] = contractions(b.group(heads(b, y, 3), heads(b, b.op("Relu", y), 6, (2, 0, 3, 1)), b.op("Neg", y)))
    assert (len(one.products), len(one.stores)) == (1, 3)


def test_a_product_beside_its_own_slices_is_computed_once():
    b = Builder()
    y = b.op("MatMul", b.input("N", 5, 8), b.weight(8, 12))
    low, high = b.op("Split", heads(b, y, 3), axis=3, sizes=(1, 3))
    found = contractions(b.group(y, b.op("Neg", low), high))
    assert [(extents(one.n), len(one.stores)) for one in found] == [([[3]], 2), ([[3, 3]], 2)]


def test_a_matmul_is_never_computed_twice():
    b = Builder()
    y = b.op("MatMul", b.input(6, 8), b.weight(8, 6))
    with pytest.raises(Unsupported, match="MatMul would be computed more than once"):
        lower(b.group(b.op("Add", y, b.op("Transpose", y, perm=(1, 0)))))


def test_a_broadcast_product_is_computed_once_but_left_to_no_rule():
    b = Builder()
    group = b.group(b.op("Add", b.op("MatMul", b.input(6, 8), b.weight(8, 5)), b.input(9, 6, 5)))
    assert contractions(group) == [None] and not lowers_to_strides(group)
    assert lower(group).stages[0].row_count == 30


def test_a_dense_convolution_contracts_over_channels_and_taps():
    b = Builder()
    [one] = contractions(b.group(b.op("Conv", b.input(1, 4, 7, 9), b.weight(6, 4, 3, 2), pads=(1, 0, 1, 1))))
    [product] = one.products
    assert extents(one.m, one.n, product.k) == [[7, 9], [6], [4, 3, 2]]
    assert len(product.left.detail.guards) == 3


def test_a_convolution_of_single_pixels_is_a_plain_matmul():
    b = Builder()
    [one] = contractions(b.group(b.op("Conv", b.input(1, 4, 7, 9), b.weight(6, 4, 1, 1))))
    assert extents(one.m, one.n, one.products[0].k) == [[63], [6], [4]]


def test_a_depthwise_convolution_is_an_ordinary_stage():
    b = Builder()
    conv = b.op("Conv", b.input(1, 4, 7, 9), b.weight(4, 1, 3, 3), group=4, pads=(1, 1, 1, 1))
    assert contractions(b.group(conv)) == [None]


def test_padding_is_added_after_the_producer():
    b = Builder()
    shifted = b.op("Sub", b.op("Exp", b.input(1, 2, 5, 5)), b.input(2, 1, 1))
    group = b.group(b.op("AveragePool", shifted, kernel_shape=(3, 3), pads=(1, 1, 1, 1)))
    assert_right(group)
    assert lowers_to_strides(group)


def test_a_resize_may_divide():
    b = Builder()
    resized = b.op("Resize", b.input(1, 2, 4, 6), mode="linear", coordinates="half_pixel", up=(1, 1, 2, 2))
    assert lowers_to_strides(b.group(b.op("Relu", resized)))


@pytest.mark.parametrize("index", [ROWS, -ROWS - 1])
def test_an_index_is_checked_even_where_its_row_is_not_needed(index):
    b = Builder()
    rows = b.op("Gather", b.input(ROWS, 4), b.input(3, dtype="i64"))
    group = b.group(b.op("GatherAt", rows, axis=0, index=0))
    feeds = random_feeds(group, 0)
    assert_right(group, feeds | {"x1": np.array([-ROWS, 0, ROWS - 1])})
    with pytest.raises(IndexError):
        run(lower(group), feeds | {"x1": np.array([0, 0, index])})


def test_computed_indices_are_refused():
    b = Builder()
    assert not can_lower(b.group(b.op("Gather", b.input(ROWS, 4), b.op("Neg", b.input(3, dtype="i64")))))


def test_independent_parts_get_a_stage_each():
    b = Builder()
    rate = b.input(1)
    group = b.group(*(b.op("Sub", b.input(9), b.op("Mul", b.input(9), rate)) for _ in range(40)))
    assert len(lower(group).stages) == 40
    assert_right(group)


def test_parts_that_stream_one_input_share_their_loops():
    b = Builder()
    x = b.input(5, 9)
    reduced = (
        b.op(op, x, axes=(axis,)) for op, axis in (("ReduceMax", 1), ("ReduceSum", 1), ("ReduceMin", 0))
    )
    group = b.group(*reduced, b.op("Tanh", x), b.op("Neg", x))
    assert sorted(sum(len(one.stores) for one in stage.passes) for stage in lower(group).stages) == [1, 2, 2]
    assert_right(group)


def test_the_nest_of_attention_holds_only_its_grown_cache():
    b = Builder()
    keys = b.op("Concat", b.input(2, 9, 8), b.input(2, 1, 8), axis=1)
    weights = b.op("Softmax", b.op("FusedMatMul", b.input(2, 1, 8), keys, transB=1), axes=(2,))
    group = b.group(keys, b.op("MatMul", weights, b.input(2, 10, 8)))
    stored = {
        store.access.buffer for stage in lower(group).stages for one in stage.passes for store in one.stores
    }
    assert [group.types[name].shape for name in stored] == [(2, 10, 8)] and lowers_to_strides(group)
