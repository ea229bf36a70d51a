"""Symbolic imports, held against real runs."""

import onnx
import pytest

from opgraph.onnx_io.symbolic_extents import Extents
from opgraph.ops.dims import size_of, symbol
from tests.opgraph.onnx_runs import ROOT, assert_types_hold, graph_of, parse, session, with_zero_weights

N, L = symbol("N"), symbol("L")
RUNS = ({"N": 1, "L": 6}, {"N": 3, "L": 13}, {"N": 2, "L": 70})
START = """
    g (float[N,2,L] X) => (float Y) <
        int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1},
        int64[1] many = {64}, int64[1] room = {100},
        int64[1] end = {9223372036854775807}, int64[1] before = {-9223372036854775807},
        int64 first = {0}, int64 step = {1}, float[2,2,3] W = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1},
        float[3] scales = {1, 1, 2}
    > { S = Shape(X) n = Gather(S, zero) l = Gather(S, two)
"""


def imported(body):
    proto = parse(f"{START} {body} }}")
    graph = graph_of(proto, symbolic=True)
    assert_types_hold(proto, graph, *RUNS)
    return graph


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("T = Concat<axis = 0>(back, l) A = Reshape(X, T) Y = Relu(A)", (2 * N, L)),
        ("T = Concat<axis = 0>(n, n, one, one) A = Expand(X, T) Y = Relu(A)", (N, N, 2, L)),
        ("T = Concat<axis = 0>(one, n, one) A = Tile(X, T) Y = Relu(A)", (N, 2 * N, L)),
        ('T = Concat<axis = 0>(zero, n) A = Pad(X, T, "", two) Y = Relu(A)', (N, 2, L + N)),
        ("A = Slice(X, zero, end, two) Y = Add(A, X)", (N, 2, L)),
        ("A = Slice(X, back, before, two, back) Y = Add(A, X)", (N, 2, L)),
        ("A = Concat<axis = 2>(X, X) e = Add(l, l) B = Slice(A, l, e, two) Y = Add(B, X)", (N, 2, L)),
        (
            "A = Slice(X, zero, one, two) B = Slice(X, one, end, two) "
            "C = Concat<axis = 2>(B, A) Y = Add(C, X)",
            (N, 2, L),
        ),
        ("T = ConstantOfShape(room) A = Slice(T, zero, l) Y = Add(X, A)", (N, 2, L)),
        ("e = Squeeze(l) R = Range(first, e, step) A = Cast<to = 1>(R) Y = Add(X, A)", (N, 2, L)),
        ("A = Conv<pads = [1, 1]>(X, W) Y = Add(A, X)", (N, 2, L)),
        ('A = Resize(X, "", scales) Y = Relu(A)', (N, 2, 2 * L)),
        ("A = Transpose<perm = [0, 2, 1]>(X) B = MatMul(A, X) Y = Relu(B)", (N, L, L)),
        ("A = CumSum(X, first) Y = Add(A, X)", (N, 2, L)),
        ("E = Equal(S, back) T = Where(E, one, S) A = ConstantOfShape(T) Y = Add(A, X)", (N, 2, L)),
    ],
)
def test_extents_are_followed_through_opaque_ops(body, shape):
    graph = imported(body)
    assert (graph.nodes[-1].opaque, graph.types["Y"].shape) == ("", shape)


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("A = Slice(X, zero, many, two) B = Slice(X, zero, many, back)", 64),
        ("A = Slice(X, one, end, two) B = Slice(X, zero, back, two)", 127),
        (
            "A = Conv<pads = [1, 1], strides = [2]>(X, W) B = MaxPool<kernel_shape = [1], strides = [2]>(X)",
            64,
        ),
        (
            "A = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(X) "
            "B = Slice(X, zero, end, two, two)",
            64,
        ),
        ("A = ConvTranspose<strides = [2]>(X, W) B = Relu(A)", 257),
    ],
)
def test_a_derived_extent_stays_symbolic_and_equal_ones_fuse(body, size):
    graph = imported(f"{body} Y = Add(A, B)")
    *_, extent = graph.types["Y"].shape
    assert not graph.nodes[-1].opaque
    assert not isinstance(extent, int)
    assert size_of(extent, graph.sizes) == size


def test_a_slice_of_one_element_may_still_broadcast():
    graph = imported("T = ConstantOfShape(one) A = Slice(T, zero, l) Y = Add(X, A)")
    assert graph.nodes[-1].opaque


def test_a_data_dependent_extent_gets_its_own_symbol():
    graph = imported("A = NonZero(X) B = Neg(A) Y = Add(A, B)")
    assert [node.kind for node in graph.nodes] == ["opaque", "pointwise", "pointwise"]


def test_different_symbols_are_taken_to_be_equal_only_if_their_sizes_are():
    proto = parse("g (float[N,4] A, float[M,4] B) => (float[K,4] Y) { S = Sub(A, B) Y = Relu(S) }")
    assert [node.kind for node in graph_of(proto, symbolic=True).nodes] == ["pointwise", "pointwise"]
    graph = graph_of(proto, {"N": 1, "M": 5}, symbolic=True)
    assert [node.kind for node in graph.nodes] == ["opaque", "pointwise"]
    assert_types_hold(proto, graph, {"N": 1, "M": 5}, {"N": 5, "M": 1})


@pytest.mark.parametrize("reader", ["S = Shape(A) Y = Reshape(X, S)", "Y = CastLike(X, A)"])
def test_every_edge_of_the_model_is_kept(reader):
    graph = graph_of(parse(f"g (float[4] X) => (float[4] Y) {{ A = Relu(X) {reader} }}"), symbolic=True)
    assert "A" in graph.consumers


def test_a_stale_declared_shape_does_not_fix_an_extent():
    text = "g (float[N,4] X) => (float[1,4] Y) <float[1,4] A> { A = custom.Same(X) Y = Relu(A) }"
    assert not isinstance(graph_of(parse(text), symbolic=True).types["Y"].shape[0], int)


@pytest.mark.slow
@pytest.mark.parametrize("optimised", [False, True])
def test_dynamic_bert_needs_no_symbol_but_its_own(optimised, tmp_path):
    proto = with_zero_weights(ROOT / "data" / "zoo" / "bert_dynamic.onnx")
    if optimised:
        session(proto, save_optimised_to=tmp_path / "m.onnx")
        proto = onnx.load(tmp_path / "m.onnx")
    graph = graph_of(proto, symbolic=True)
    assert graph.sizes == {"batch": 1, "sequence": 128}
    assert_types_hold(proto, graph, {"batch": 1, "sequence": 7}, {"batch": 3, "sequence": 61})


def test_an_extent_is_never_given_as_a_symbol_that_has_no_size_yet():
    extents = Extents({"N": 4}, {"b[0]": symbol("a[0]"), "a[0]": symbol("later[0]")})
    extents.named("a[0]", 7)
    assert extents.size(extents.named("b[0]", 7)) == 7
