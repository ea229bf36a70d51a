from collections import Counter

import numpy as np
import onnx
import pytest

from opgraph.numpy_interpreter import evaluate
from opgraph.ops.table import OPS
from tests.node_cases import node_cases
from tests.opgraph.onnx_runs import graph_of, parse, session
from tests.random_graphs import random_feeds

CONSTANTS = """
    float[4] w = {1, 2, 3, 4}, float[3] c = {1, 2, 3}, float half = {0.5}, int64 last = {-1}, bool yes = {1},
    int64[0] none = {}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64[1] far = {-99},
    int64[2] pair = {1, 3}, int64[3] rows = {0, -1, 2}, int64[3] twice = {2, 1, 2}, int64[2] crop = {-1, 0}
"""


def model(body, opset=18):
    proto = parse(f"g (float[2,3,4] X) => (float Y) <{CONSTANTS}> {{ {body} }}", opset)
    proto.graph.output[0].ClearField("type")
    return proto


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "Y = Clip<min = -1.0, max = 0.5>(X)"),
        (9, "Y = Clip<max = 0.5>(X)"),
        (11, 'Y = Clip(X, "", half)'),
        (9, "Y = Slice<starts = [-3, 1], ends = [99, 2], axes = [2, 0]>(X)"),
        (13, "Y = Slice(X, back, far, one, back)"),
        (13, "Y = Slice(X, far, far, back, back)"),
        (13, "two = Add(one, one) Y = Slice(X, one, two)"),
        (11, "A, Y = Split<axis = -1, split = [1, 3]>(X)"),
        (13, "A, Y = Split<axis = 2>(X, pair)"),
        (13, "A, Y = Split(X)"),
        (18, "A, Y = Split<axis = 1, num_outputs = 2>(X)"),
        (9, "Y = Pad<pads = [0, 1, 0, 0, 0, 2], value = 1.5>(X)"),
        (18, "Y = Pad(X, pair, half, back)"),
        (11, "A = Unsqueeze<axes = [-1, 0]>(X) Y = Squeeze<axes = [0]>(A)"),
        (13, "A = Unsqueeze(X, pair) Y = Squeeze(A)"),
        (11, "Y = ReduceMean<axes = [-1, 0], keepdims = 0>(X)"),
        (11, "Y = ReduceMax(X)"),
        (18, "Y = ReduceSum(X, none)"),
        (18, "Y = ReduceSum<noop_with_empty_axes = 1>(X, none)"),
        (11, "Y = Softmax(X)"),
        (11, "Y = LogSoftmax<axis = -2>(X)"),
        (13, "Y = Softmax<axis = 1>(X)"),
        (13, "Y = Reshape(X, rows)"),
        (13, "Y = Flatten<axis = -1>(X)"),
        (13, "Y = Flatten<axis = 3>(X)"),
        (13, "Y = Tile(X, twice)"),
        (13, "A = ReduceMax<axes = [2]>(X) Y = Expand(A, twice)"),
        (13, "Y = Transpose(X)"),
        (13, "Y = Concat<axis = -2>(X, X)"),
        (15, "Y = CastLike(X, last)"),
        (9, "Y, mask = Dropout<ratio = 0.5>(X)"),
        (13, "Y = Dropout(X, half)"),
        (13, "Y = Gather<axis = 1>(X, last)"),
        (13, "Y = Gather<axis = -2>(X, rows)"),
        (13, "Y = Gather(X, back)"),
        (13, "Y = MatMul(X, w)"),
        (13, "Y = MatMul(c, X)"),
        (13, "Y = MatMul(w, w)"),
        (13, "Y = com.microsoft.FusedMatMul<transB = 1, transBatchA = 1, transBatchB = 1>(X, X)"),
        (13, "Y = com.microsoft.FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(X, X)"),
        (13, "Y = com.microsoft.FusedMatMul<transA = 1, alpha = 0.5>(c, X)"),
        (9, "A = Flatten(X) Y = Gemm<transB = 1, beta = 0.0>(A, A, half)"),
        (9, "Y = BatchNormalization<momentum = 0.5>(X, c, c, c, c)"),
        (13, "Y = InstanceNormalization(X, c, c)"),
        (13, "Y = GlobalMaxPool(X)"),
        (17, "Y, mean, deviation = LayerNormalization(X, w)"),
        (13, "Y = LayerNormalization(X, w, w)"),
        (13, "Y = SimplifiedLayerNormalization(X, w)"),
        (23, "Y = RMSNormalization(X, w)"),
        (13, "Y = com.microsoft.Gelu(X)"),
        (13, "Y = com.microsoft.QuickGelu(X)"),
        (13, 'A, "", "", B = com.microsoft.SkipLayerNormalization(X, X, w, "", w) Y = Sub(A, B)'),
        (13, 'A, "", "", Y = com.microsoft.SkipSimplifiedLayerNormalization(X, X, w, w)'),
    ],
)
def test_each_spelling_means_what_onnx_runtime_runs(opset, body):
    proto = model(body, opset)
    graph = graph_of(proto)
    assert [node.opaque for node in graph.nodes if node.opaque] == []
    assert all(node.attrs.keys() == OPS[node.op].attrs.keys() for node in graph.nodes)
    feeds = random_feeds(graph, 0)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    feeds_and_weights = feeds | {name: weights[name] for name in graph.consumers.keys() & weights.keys()}
    [got], [wanted] = evaluate(graph, feeds_and_weights), session(proto).run(None, feeds)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("Y = custom.Relu(X)", "unknown op"),
        ("Y = QuickGelu(X)", "unknown op"),
        ("Y = GatherAt<axis = 0, index = 0>(X)", "unknown op"),
        ("Y = Gather(X, pair)", "out of range"),
        ("Y = NchwcGlobalMaxPool(X)", "unknown op"),
        ("Y = com.microsoft.nchwc.ReorderInput(X)", "unknown op"),
        ("A = custom.Mystery(X) Y = Relu(A)", "unknown shape"),
        ("A = Cast<to = 11>(X) Y = Relu(A)", "unknown type f64"),
        ("Y = Add<broadcast = 1>(X, X)", "unknown attribute"),
        ('Y = Gelu<approximate = "fast">(X)', "unknown attribute value"),
        ('Y = Elu<alpha = "one">(X)', "unknown attribute value"),
        ('Y = Pad<mode = "wrap">(X, pair, "", one)', "unknown attribute value"),
        ("Y = Softmax<axis = 3>(X)", "unknown attribute value"),
        ("Y = ReduceSum<axes = [0, -3]>(X)", "unknown attribute value"),
        ("Y = Slice(X, zero, one, zero, zero)", "unknown attribute value"),
        ("Y = LayerNormalization<stash_type = 11>(X, w)", "unknown attribute value"),
        ('Y = Pad(X, crop, "", one)', "do not widen"),
        ("A, Y = LayerNormalization(X, w)", "extra outputs"),
        ("A, Y = Dropout(X)", "extra outputs"),
        ("Y = Dropout(X, half, yes)", "random"),
        ("Y = BatchNormalization<training_mode = 1>(X, c, c, c, c)", "training"),
        ("Y = ReduceL2<noop_with_empty_axes = 1>(X)", "disagree"),
        ("Y = Reshape<allowzero = 1>(X, rows)", "empty"),
        ("Y = Add(X, c)", "broadcast"),
        ("Y = Relu()", "operands"),
    ],
)
def test_what_has_no_certain_meaning_is_opaque(body, reason):
    assert reason in graph_of(model(body)).nodes[-1].opaque


def test_a_default_attribute_equals_its_spelled_out_form():
    first, second = graph_of(model("A = LeakyRelu(X) Y = LeakyRelu<alpha = 0.01>(A)")).nodes
    assert first.attrs == second.attrs


@pytest.mark.slow
def test_onnx_node_cases_get_their_types_and_results():
    evaluated, wrong = Counter(), []
    for case in node_cases():
        given, wanted = case.data_sets[0]
        if not all(isinstance(array, np.ndarray | np.generic) for array in (*given, *wanted)):
            continue
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        feeds = {value.name: np.asarray(array) for value, array in zip(proto.graph.input, given, strict=True)}
        # Parameters come as inputs, and must be constants to be settled.
        for value in list(proto.graph.input)[1:]:
            if feeds[value.name].dtype in (np.int64, np.bool_) or feeds[value.name].shape == ():
                proto.graph.initializer.append(
                    onnx.numpy_helper.from_array(feeds.pop(value.name), value.name)
                )
                proto.graph.input.remove(value)
        for value in proto.graph.output:
            value.ClearField("type")
        graph = graph_of(proto)
        shapes = {name: np.shape(array) for name, array in zip(graph.outputs, wanted, strict=True)}
        if any(graph.types[name].shape != shape for name, shape in shapes.items() if name in graph.types):
            wrong.append((case.name, "shape"))
        known = {*feeds, *graph.producer, *graph.literals}
        if any(node.opaque for node in graph.nodes) or not known >= {*graph.consumers, *graph.outputs}:
            continue
        evaluated.update(node.op for node in graph.nodes)
        for got, array in zip(evaluate(graph, feeds), wanted, strict=True):
            slack = 2e-2 if array.dtype.itemsize == 2 else 1e-3
            if not np.allclose(got, array.astype(np.float64), slack, slack / 10, equal_nan=True):
                wrong.append((case.name, "result"))
    assert wrong == []
    assert len(evaluated) >= 75
