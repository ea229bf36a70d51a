"""The spellings of convolutions, pools and resizes, judged by ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest

from opgraph.fusion.group import cut
from opgraph.numpy_interpreter import evaluate
from tests.opgraph.onnx_runs import graph_of, nchwc_block, parse, session
from tests.random_graphs import random_feeds

CONSTANTS = """
    float[4] twice = {1, 1, 2, 2}, float[4] mixed = {1, 1, 0.75, 1.5}, float[4] odd = {1, 1, 1.3, 1},
    int64[4] sizes = {2, 4, 10, 4}, int64[2] pixels = {1, 13}, float[0] none = {}
"""
INPUTS = "float[2,4,7,6] X, float[6,4,3,2] W, float[6] B, float[4,1,1,1] D, float[4] S"


def model(body, opset=18, inputs=INPUTS):
    proto = parse(f"g ({inputs}) => (float Y) <{CONSTANTS}> {{ {body} }}", opset)
    proto.graph.output[0].ClearField("type")
    return proto


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "Y = Conv(X, W)"),
        (11, 'Y = Conv<auto_pad = "SAME_UPPER">(X, W, B)'),
        (11, 'Y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2], kernel_shape = [3, 2]>(X, W, B)'),
        (11, 'Y = Conv<auto_pad = "SAME_LOWER", strides = [3, 1]>(X, W, B)'),
        (11, 'Y = Conv<auto_pad = "VALID", dilations = [2, 3]>(X, W)'),
        (11, "Y = Conv<group = 4, pads = [2, 0, 0, 3]>(X, D)"),
        (9, "Y = MaxPool<kernel_shape = [2, 3]>(X)"),
        (12, "Y, unused = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(X)"),
        (12, 'Y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(X)'),
        (11, 'Y = AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER">(X)'),
        (11, 'Y = AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER", count_include_pad = 1>(X)'),
        (11, "Y = AveragePool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(X)"),
        (
            19,
            "Y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], "
            "ceil_mode=1, count_include_pad=1>(X)",
        ),
        (9, "Y = Upsample(X, twice)"),
        (9, 'Y = Upsample<mode = "linear">(X, twice)'),
        (10, "Y = Resize(X, twice)"),
        (10, 'Y = Resize<mode = "linear">(X, mixed)'),
        (11, "Y = Resize(X, none, mixed)"),
        (11, 'Y = Resize<mode = "linear", cubic_coeff_a = -0.75>(X, none, none, sizes)'),
        (
            13,
            'Y = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(X, "", twice)',
        ),
        (13, 'Y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(X, "", mixed)'),
        (18, 'Y = Resize<mode = "linear", axes = [-1, 2]>(X, "", "", pixels)'),
    ],
)
def test_each_spelling_means_what_onnx_runtime_runs(opset, body):
    proto = model(body, opset)
    graph = graph_of(proto)
    assert [node.opaque for node in graph.nodes] == [""]
    feeds = random_feeds(graph, 0)
    [got], [wanted] = evaluate(graph, feeds), session(proto).run(None, feeds)
    np.testing.assert_allclose(got.astype(np.float32), wanted, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("Y = Conv<kernel_shape = [3, 3]>(X, W)", "unknown attribute value"),
        ('Y = Conv<auto_pad = "SAME_UPPER", dilations = [2, 2]>(X, W)', "disagree"),
        ('Y = Conv<auto_pad = "SAME_UPPER", strides = [4, 4], group = 4>(X, D)', "disagree"),
        ('Y = Conv<auto_pad = "VALID", pads = [1, 1, 1, 1]>(X, W)', "disagree"),
        ("Y = Conv<strides = [0, 1]>(X, W)", "out of range"),
        ("Y = Conv<group = -4>(X, D)", "groups"),
        ('Y = Conv<activation = "Relu">(X, W)', "unknown attribute"),
        ('Y = com.microsoft.FusedConv<activation = "Clip">(X, W)', "without its parameters"),
        ('Y = com.microsoft.FusedConv<activation = "Mystery">(X, W)', "unknown attribute value"),
        ("Y = com.microsoft.nchwc.Conv(X, W)", "block size"),
        ("A, Y = MaxPool<kernel_shape = [2, 2]>(X)", "extra outputs"),
        (
            "Y = AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1>(X)",
            "disagree",
        ),
        ('Y = Resize<mode = "cubic">(X, "", twice)', "unknown attribute value"),
        ('Y = Resize<mode = "linear", antialias = 1>(X, "", mixed)', "unknown attribute value"),
        (
            'Y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(X, "", twice)',
            "unknown attribute",
        ),
        ('Y = Resize(X, "", odd)', "rounding"),
        ('Y = Resize(X, "", S)', "run-time parameter"),
    ],
)
def test_what_has_no_certain_meaning_is_opaque(body, reason):
    assert reason in graph_of(model(body)).nodes[-1].opaque


def test_run_time_extents_pass_through_ops_that_keep_multiply_or_divide_them():
    body = """
        A = Conv<auto_pad = "SAME_UPPER">(X, W) C = Resize(A, "", twice)
        Y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(A)
    """
    proto = model(body, inputs="float[N,4,H,6] X, float[6,4,3,2] W")
    proto.graph.output.add(name="C")
    graph = graph_of(proto, symbolic=True)
    assert [bool(node.opaque) for node in graph.nodes] == [False, False, False]
    assert [str(graph.types[name]) for name in "CY"] == ["f32[N,6,2 * H,12]", "f32[N,6,((H) / 2),3]"]


@pytest.mark.skipif(not nchwc_block(), reason="ONNX Runtime blocks no convolution on this CPU")
def test_a_network_means_the_same_once_onnx_runtime_has_blocked_it(tmp_path):
    proto = parse("""g (float[1,3,12,12] X) => (float[1,32,1,1] Y) <float[4] twice = {1, 1, 2, 2}> {
        A = Conv<pads = [1, 1, 1, 1]>(X, stem, bias) B = Relu(A)
        C = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(B)
        D = Conv<group = 32, pads = [1, 1, 1, 1]>(C, depthwise, bias) E = HardSigmoid(D)
        F = Conv(E, pointwise, bias) G = Add(F, C) H = Relu(G)
        I = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(H, "", twice)
        J = Conv<group = 2, strides = [2, 1]>(I, grouped) K = AveragePool<kernel_shape = [2, 2]>(J)
        Y = GlobalMaxPool(K) }""")
    rng = np.random.default_rng(0)
    shapes = {"stem": (32, 3, 3, 3), "bias": (32,), "depthwise": (32, 1, 3, 3)}
    for name, shape in (shapes | {"pointwise": (32, 32, 1, 1), "grouped": (32, 16, 2, 3)}).items():
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
        )
    feeds = {"X": rng.standard_normal((1, 3, 12, 12), np.float32)}
    [wanted] = session(proto, tmp_path / "blocked.onnx").run(None, feeds)
    blocked = onnx.load(tmp_path / "blocked.onnx")
    graph = graph_of(blocked, nchwc_block=nchwc_block())
    assert {node.op for node in graph.nodes if not node.op.startswith("Nchwc")} == {"ReorderOutput"}
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in blocked.graph.initializer}
    assert graph.constants == stored.keys()
    np.testing.assert_allclose(evaluate(graph, feeds | stored)[0], wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("inputs", "rest", "symbolic", "is_constant"),
    [
        ("", "<float[2,2] W = {1, 2, 3, 4}> {", True, True),
        ("", '<float[2,2] W = ["location": "absent"]> {', False, True),
        (", float[2,2] W = {1, 2, 3, 4}", "{", False, False),
        (", float[2,2] W", "{", False, False),
        ("", "<float[2,2] V = {1, 2, 3, 4}> { W = Transpose(V)", False, True),
        ("", "<float[2,2] V = {1, 2, 3, 4}> { W = Transpose(V)", True, False),
    ],
)
def test_a_weight_is_constant_unless_a_run_may_change_it(inputs, rest, symbolic, is_constant):
    proto = parse(f"g (float[3,2] X{inputs}) => (float[3,2] Y) {rest} Y = MatMul(X, W) }}")
    group = cut(graph_of(proto, symbolic=symbolic), [0]).group
    assert group.constants == ({"x1"} if is_constant else set())


@pytest.mark.parametrize("count", [500, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_malformed_window_is_never_an_error(count):
    rng, fusable = random.Random(count), 0
    numbers = (-1, 0, 1, 1, 2, 2, 3, 2**62, 0.5)
    words = ("linear", "SAME_UPPER", "align_corners", "Clip", "Relu", "ceil")
    starts = [
        ("Conv", "X W B", "strides dilations pads group auto_pad kernel_shape"),
        ("com.microsoft.nchwc.Conv", "X D", "group pads activation activation_params"),
        ("MaxPool<kernel_shape = [2, 2]>", "X", "strides dilations pads ceil_mode auto_pad"),
        ("AveragePool", "X", "kernel_shape kernel_shape pads ceil_mode count_include_pad"),
        ("Resize", "X none twice", "mode axes nearest_mode coordinate_transformation_mode"),
        ("Resize", "X none none sizes", "mode axes nearest_mode coordinate_transformation_mode"),
        ("com.microsoft.nchwc.Upsample", "X", "scales scales mode coordinate_transformation_mode"),
        ("com.microsoft.FusedGemm", "G G", "transA alpha activation activation_alpha"),
    ]
    inputs = INPUTS.replace("2,4,7,6", "2,4,H,6") + ", float[3,3] G"
    for _ in range(count):
        op, operands, names = rng.choice(starts)
        given = [
            x if rng.random() < 0.9 else rng.choice(("X", "B", "pixels", "none")) for x in operands.split()
        ]
        proto = model(f"Y = {op}({', '.join(given)})", inputs=inputs)
        for name in set(rng.choices(names.split(), k=rng.randint(0, 3))):
            value = rng.choice(
                [rng.choice(numbers), rng.choice(words), rng.choices(numbers, k=rng.choice((2, 4)))]
            )
            proto.graph.node[0].attribute.append(onnx.helper.make_attribute(name, value))
        graph = graph_of(proto, symbolic=rng.random() < 0.5, nchwc_block=4)
        fusable += any(not node.opaque for node in graph.nodes)
    assert fusable > count / 20
