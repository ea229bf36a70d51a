import subprocess
import sys

import pytest

from featurize import features_of
from featurize.features import FEATURES
from featurize.table import feature_table
from opgraph.fusion.group import cut
from opgraph.fusion.sample import op_by_op, sample_of
from tests.graphs import Builder


def features(b, *parts, outputs=()):
    graph = b.graph(*outputs)
    return features_of(sample_of(graph, parts or [[at] for at in graph.working_nodes]))


def assert_features(actual, **expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_a_chain_saves_a_write_and_a_read():
    b = Builder()
    b.op("Mul", b.op("Exp", b.input(8, 32)), 2.0)
    assert_features(
        features(b), dtype="f32", family="pointwise", ops=2, inputs=1, outputs=1, elements=256,
        bytes_moved=2048, bytes_saved=2048, saved_share=0.5, working_set=3072, edge_bytes=1024,
        edge_outputs=0, launches_saved=1, flops=17 * 256, arithmetic_intensity=17 / 8, max_op_cost=16,
        recompute=1, recompute_cost=0, inner_extent=256, alignment=64, live_values=2,
        producer_intensity=2, consumer_intensity=1 / 8,
    )  # fmt: skip


def test_a_value_that_is_also_an_output_saves_only_its_read():
    b = Builder()
    inner = b.op("Exp", b.input(256))
    last = b.op("Neg", inner)
    assert_features(features(b, outputs=(inner, last)), bytes_saved=1024, edge_outputs=1, outputs=2)


def test_siblings_save_the_shared_read():
    b = Builder()
    x = b.input(4, 64)
    b.op("Exp", x), b.op("ReduceSum", x, axes=(1,))
    assert_features(features(b), bytes_saved=1024, edge_bytes=0, output_shapes=2)


def test_a_single_op_saves_nothing_countable():
    b = Builder()
    b.op("Softmax", b.input(6, 50, dtype="f16"), axes=(1,))
    assert_features(
        features(b), dtype="f16", bytes_saved=0, launches_saved=0, reduce_extent=50, reduce_rows=6,
        reduce_innermost=1, alignment=4, producer_class="reduce", consumer_class="reduce",
    )  # fmt: skip


@pytest.mark.parametrize(
    ("small", "recompute"), [((64,), 4 * 8), ((8, 1), 4), ((4, 8, 1), 1), ((1,), 1), ((4, 8, 64), 1)]
)
def test_a_broadcast_recomputes_except_along_the_innermost_axes(small, recompute):
    b = Builder()
    b.op("Add", b.input(4, 8, 64), b.op("Exp", b.input(*small)))
    assert features(b)["recompute"] == recompute


@pytest.mark.parametrize(("op", "attrs"), [("Expand", {"shape": (5, 64)}), ("Tile", {"repeats": (5, 1)})])
def test_expand_and_tile_recompute(op, attrs):
    b = Builder()
    b.op(op, b.op("Exp", b.input(1, 64)), **attrs)
    assert features(b)["recompute"] == 5


def test_recomputing_a_costly_op_costs_more():
    costs = {}
    for op in ("Neg", "Exp"):
        b = Builder()
        b.op("Add", b.input(100, 64), b.op(op, b.input(64)))
        costs[op] = features(b)["recompute_cost"]
    assert costs == pytest.approx({"Neg": 99 / 101, "Exp": 16 * 99 / 116})


def test_readers_that_index_differently_each_recompute():
    b = Builder()
    e = b.op("Exp", b.input(16, 16))
    b.op("Add", e, b.op("Transpose", e, perm=(1, 0)))
    assert_features(features(b), recompute=2, transposes=1, inner_stride=16, contiguous_run=1)


def test_readers_that_index_alike_share_the_work():
    b = Builder()
    e = b.op("Exp", b.input(16, 16))
    b.op("Add", b.op("Reshape", e, shape=(1, 16, 16)), b.op("Neg", e))
    assert_features(features(b), recompute=1, ops=3)


def test_pieces_that_cover_a_value_once_do_not_recompute():
    b = Builder()
    pieces = b.op("Split", b.op("Exp", b.input(7, 21)), axis=1, sizes=(3, 7, 11))
    b.op("Concat", *reversed(pieces), axis=1)
    assert features(b)["recompute"] <= 1
    assert_features(features(b), concat_pieces=3, contiguous_run=3, alignment=4, layout_ops=2)


@pytest.mark.parametrize(("perm", "is_free"), [((1, 0, 2), True), ((2, 1, 0), False)])
def test_a_layout_op_that_only_moves_rows_is_repeated_for_nothing(perm, is_free):
    b = Builder()
    b.op("Add", b.op("Transpose", b.input(8, 8, 8), perm=perm), b.input(4, 8, 8, 8))
    assert features(b)["recompute"] == 4 and (features(b)["recompute_cost"] == 0) == is_free


def test_what_a_part_already_recomputes_is_not_charged_again():
    b = Builder()
    b.op("Neg", b.op("Add", b.input(8, 64), b.op("Exp", b.input(64))))
    assert_features(features(b, [0, 1], [2]), recompute=1, recompute_cost=0, producer_ops=2)


@pytest.mark.parametrize("axis", [0, 1])
def test_arithmetic_on_a_reduced_row_runs_once(axis):
    b = Builder()
    x = b.input(8, 64)
    b.op("Div", x, b.op("Sqrt", b.op("ReduceMean", b.op("Mul", x, x), axes=(axis,))))
    assert_features(features(b), recompute=1, reduce_innermost=axis, reduce_extent=(8, 64)[axis])


def test_a_slice_reads_only_what_it_keeps():
    b = Builder()
    b.op("Neg", b.op("Slice", b.input(100, 8), axes=(0,), starts=(0,), ends=(1,), steps=(1,)))
    assert_features(features(b), bytes_moved=64, bytes_saved=64)


def test_values_that_wait_raise_the_register_pressure():
    b = Builder()
    b.op("Sum", *(b.op("Exp", b.input(64)) for _ in range(20)))
    assert_features(features(b), live_values=21, register_pressure=16 + 4 * 21 + 2 * 21)


def test_stacked_diamonds_stay_cheap_to_count():
    b = Builder()
    x = b.input(4, 4)
    for _ in range(30):
        x = b.op(
            "Concat",
            *(b.op("Split", b.op("Add", x, b.op("Transpose", x, perm=(1, 0))), axis=0, sizes=(2, 2))),
            axis=0,
        )
    assert features(b)["recompute"] > 30


def test_symbolic_shapes_are_described_at_the_sizes_to_decide_for():
    b = Builder()
    b.op("Neg", b.op("Exp", b.input("N", 8)))
    assert features_of(sample_of(b.graph(N=5), [[0], [1]]))["elements"] == 40


def test_the_table_has_every_feature_and_every_choice():
    b = Builder()
    b.op("Neg", b.op("Exp", b.input(8)))
    table = feature_table([op_by_op(cut(b.graph(), [0, 1]).group)])
    assert list(table) == list(FEATURES) == list(feature_table([]))
    assert tuple(table["dtype"].cat.categories) == FEATURES["dtype"].choices
    assert table.loc[0, "bytes_saved"] == 64


def test_the_engine_loads_neither_pandas_nor_lark():
    code = "import sys, rule_export.planner.plan_graph, rule_export.library.library; "
    code += "sys.exit('pandas' in sys.modules or 'lark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_free_sizes_are_features_and_change_no_other():
    def scaled(*shape):
        b = Builder()
        b.op("Mul", b.op("Exp", b.input(*shape)), 2.0)
        return dict(features(b))

    fixed = scaled(16, 16)
    assert_features(fixed, free_sizes=0, free_inner=0)
    assert scaled("rows", 16) == fixed | {"free_sizes": 1}
    assert scaled("rows", "columns") == fixed | {"free_sizes": 2, "free_inner": 1}


def test_transposes_that_cancel_leave_no_strided_read():
    b = Builder()
    b.op("Transpose", b.op("Exp", b.op("Transpose", b.input(8, 32), perm=(1, 0))), perm=(1, 0))
    assert_features(features(b, [0, 1], [2]), transposes=2, strided_reads=0, strided_growth=0)


def test_a_transpose_after_a_sum_strides_over_both_operands():
    b = Builder()
    b.op("Transpose", b.op("Add", b.input(8, 32), b.input(8, 32)), perm=(1, 0))
    assert_features(features(b), transposes=1, strided_reads=2, strided_growth=2)
