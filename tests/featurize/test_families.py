import pytest

from featurize import features_of
from opgraph.fusion.sample import sample_of
from tests.featurize.test_features import assert_features, features
from tests.graphs import Builder
from tests.rule_export.cases import conv_norm


def test_a_matmul_and_its_tail():
    b = Builder()
    b.op("Gelu", b.op("Add", b.op("MatMul", b.input(2, 8, 75), b.weight(75, 32)), b.weight(32)))
    assert_features(
        features(b, [0], [1, 2]), family="matmul_epilogue", producer_class="matmul", vendor_parts=1,
        matmul_m=16, matmul_n=32, matmul_k=75, matmul_batch=1, constant_weights=1, tail_share=0.25,
        flops=512 * 100, bytes_moved=4 * (1200 + 2400 + 32 + 512), bytes_saved=4096, peak_bytes_saved=2048,
        recompute=1, prologue_ops=0, siblings=1, buffers=4, sequence_length=0, window_size=0, bag_size=0,
    )  # fmt: skip
    assert features(b, [0, 1], [2])["vendor_parts"] == 0


def test_a_transposed_gemm_and_a_batch_of_activations():
    b = Builder()
    b.op("Gemm", b.input(5, 3), b.input(7, 5), transA=1, transB=1)
    assert_features(features(b), matmul_m=3, matmul_n=7, matmul_k=5, constant_weights=0, tail_share=0)
    b = Builder()
    b.op("MatMul", b.input(2, 6, 3, 5), b.input(2, 1, 5, 7))
    assert_features(features(b), matmul_batch=2, matmul_m=18, matmul_n=7, flops=2 * 18 * 7 * 5)


@pytest.mark.parametrize(("columns", "recompute"), [(256, 1), (1024, 4)])
def test_an_operand_is_computed_again_for_each_panel_of_the_other(columns, recompute):
    b = Builder()
    b.op("MatMul", b.op("Exp", b.input(8, 16)), b.weight(16, columns))
    assert_features(features(b), recompute=recompute, prologue_ops=1)


def test_a_batch_saves_its_shared_reads():
    b = Builder()
    x = b.input(8, 16)
    for columns in (4, 32, 4):
        b.op("MatMul", x, b.weight(16, columns))
    assert_features(
        features(b), family="batched_matmul", siblings=3, matmuls=3, vendor_parts=3, matmul_n=32,
        bytes_saved=2 * 512, peak_bytes_saved=0,
    )  # fmt: skip


def test_attention_never_holds_its_scores():
    b = Builder()
    keys = b.op("Transpose", b.input(3, 1024, 8), perm=(0, 2, 1))
    scores = b.op("MatMul", b.input(3, 512, 8), keys)
    b.op("MatMul", b.op("Softmax", b.op("Mul", scores, 0.5), axes=(2,)), b.input(3, 1024, 4))
    matrix, output = 4 * 3 * 512 * 1024, 4 * 3 * 512 * 4
    assert_features(
        features(b, [1], [2, 3], [4]), family="attention", sequence_length=1024, query_length=512,
        head_size=8, bytes_saved=4 * matrix, peak_bytes_saved=2 * matrix - output, vendor_parts=2,
        recompute=1, prologue_ops=0,
    )  # fmt: skip
    assert_features(features(b, [0], [1, 2, 3, 4]), consumer_class="attention", recompute=1, prologue_ops=1)


@pytest.mark.parametrize(("op", "attrs"), [("Conv", {}), ("NchwcConv", {"block": 8})])
@pytest.mark.parametrize("group", [1, 16])
def test_a_conv_is_a_matmul_of_its_windows(op, attrs, group):
    b = Builder()
    image = b.op("Exp", b.input(1, 16, 10, 10))
    b.op(op, image, b.weight(16, 16 // group, 3, 3), pads=(1, 1, 1, 1), group=group, **attrs)
    assert_features(
        features(b), family="conv", matmul_m=100, matmul_n=16 // group, matmul_k=144 // group,
        matmul_batch=group, window_size=9, window_overlap=9, recompute=9, depthwise=int(group > 1),
        blocked=len(attrs), foldable=0, constant_weights=1,
    )  # fmt: skip


def test_a_fold_is_the_vendors_conv():
    graph = conv_norm("Relu")
    assert_features(features_of(sample_of(graph, [[0], [1]])), foldable=1, vendor_parts=1)
    assert_features(features_of(sample_of(graph, [[0, 1], [2]])), foldable=0, vendor_parts=1)


@pytest.mark.parametrize(
    ("op", "attrs", "size", "overlap"),
    [
        ("MaxPool", {"kernel_shape": (2, 2), "strides": (2, 2)}, 4, 1),
        ("AveragePool", {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)}, 9, 2.25),
        ("Resize", {"up": (1, 1, 2, 2)}, 1, 4),
    ],
)
def test_windows_recompute_as_much_as_they_overlap(op, attrs, size, overlap):
    b = Builder()
    b.op(op, b.op("Exp", b.input(1, 3, 8, 8)), **attrs)
    assert_features(features(b), family="window", window_size=size, window_overlap=overlap, recompute=overlap)


def test_a_gather_reads_rows_and_not_its_table():
    b = Builder()
    b.op("ReduceSum", b.op("Gather", b.weight(100_000, 16), b.input(4, 10, dtype="i64")), axes=(1,))
    rows, indices, sums = 4 * 640, 8 * 40, 4 * 64
    assert_features(
        features(b), family="gather", bag_size=10, row_width=16, table_bytes=6_400_000, elements=640,
        bytes_moved=rows + indices + sums, bytes_saved=2 * rows, working_set=2 * rows + indices + sums,
        flops=640,
    )  # fmt: skip


def test_a_norm_of_gathered_rows_is_no_bag():
    b = Builder()
    b.op("Softmax", b.op("Gather", b.weight(100, 16), b.input(10, dtype="i64")), axes=(1,))
    assert features(b)["bag_size"] == 1


def test_horizontal_siblings():
    b = Builder()
    for _ in range(5):
        b.op("Exp", b.input(256))
    assert_features(
        features(b), family="horizontal", siblings=5, sibling_bytes=2048, buffers=10, launches_saved=4,
        bytes_saved=0, producer_class="pointwise", vendor_parts=0,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("dtype", "depth", "columns", "fits"),
    [("f16", 16, 24, 1), ("f16", 12, 24, 0), ("bf16", 16, 20, 0), ("f32", 12, 20, 1), ("f32", 12, 2, 0)],
)
def test_tensor_cores_want_lines_of_16_bytes(dtype, depth, columns, fits):
    b = Builder()
    b.op("MatMul", b.input(5, depth, dtype=dtype), b.input(depth, columns, dtype=dtype))
    assert features(b)["tensor_core_fit"] == fits
    b = Builder()
    b.op("Conv", b.input(1, depth, 9, 9, dtype=dtype), b.input(columns, depth, 2, 2, dtype=dtype))
    assert features(b)["tensor_core_fit"] == fits
