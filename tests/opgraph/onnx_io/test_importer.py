import random

import onnx
import onnx_ir as ir
import pytest

from hostutil.errors import FusemineError
from opgraph.files.read_model import model_of, read_model
from opgraph.onnx_io.importer import import_model, load
from opgraph.ops.table import OPS
from tests.opgraph.onnx_runs import (
    CASES,
    LIGHT,
    ROOT,
    ZOO,
    assert_types_hold,
    graph_of,
    nchwc_block,
    parse,
    session,
    with_zero_weights,
)


def ops(graph):
    return [node.op for node in graph.nodes]


def stem(path):
    return path.stem


@pytest.mark.parametrize("path", [*ZOO, *LIGHT, *CASES], ids=stem)
def test_every_value_gets_a_static_type(path):
    graph = load(path).graph
    assert graph.nodes
    assert all(graph.types[name].is_static for name in [*graph.consumers, *graph.outputs])
    assert all(graph.producer.get(name, -1) < readers[0] for name, readers in graph.consumers.items())
    assert not {"Shape", "Constant", "ConstantOfShape"} & set(ops(graph))


@pytest.mark.slow
@pytest.mark.parametrize("path", [*ZOO, *LIGHT], ids=stem)
def test_types_hold_after_onnx_runtime_has_optimised(path, tmp_path):
    session(with_zero_weights(path), save_optimised_to=tmp_path / "m.onnx")
    proto = onnx.load(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()
    del proto.graph.value_info[:]
    graph = graph_of(proto, symbolic=True, nchwc_block=nchwc_block())
    assert graph.sizes.keys() <= {"batch", "sequence"}
    assert_types_hold(proto, graph)


def test_shape_arithmetic_folds_and_dead_nodes_go():
    graph = graph_of(
        parse("""g (float[N,6] X) => (float[?,?,?] Y)
            <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}> {
            S = Shape(X) rows = Gather(S, zero) width = Gather(S, one) half = Div(width, two)
            target = Concat<axis = 0>(rows, two, half) R = Reshape(X, target)
            count = Size(X) scale = Cast<to = 1>(count) root = Sqrt(scale)
            dead = Exp(X) Y = Div(R, root) }"""),
        {"N": 24},
    )
    assert ops(graph) == ["Reshape", "Div"]
    assert (str(graph.types["Y"]), graph.literals) == ("f32[24,2,3]", {"root": 12})


def test_a_huge_constant_is_a_weight_that_is_never_made():
    graph = graph_of(
        parse("""g (float[1] X) => (float[?,?] Y) <int64[2] shape = {1000000, 1000000}> {
            W = ConstantOfShape(shape) T = Transpose(W) Y = Add(X, T) }""")
    )
    assert (ops(graph), graph.types["T"].elements) == (["Add"], 10**12)


@pytest.mark.parametrize("source", ["RandomUniform<shape = [1]>()", "Bernoulli(c)", "custom.Noise(c)"])
def test_what_may_be_random_is_not_folded(source):
    text = (
        f"g (float[1] X) => (float[1] Y) <float[1] c = {{0.5}}, float[1] R> {{ R = {source} Y = Add(X, R) }}"
    )
    assert [node.kind for node in graph_of(parse(text)).nodes] == ["opaque", "pointwise"]


@pytest.mark.parametrize(("ir_version", "inputs", "literals"), [(3, ("X",), {"S": 2}), (4, ("X", "S"), {})])
def test_an_initializer_that_is_an_input_is_constant_only_in_ir_3(ir_version, inputs, literals):
    text = "g (float[3] X, float S) => (float[3] Y) <float S = {2}> { Y = Mul(X, S) }"
    graph = graph_of(parse(text, 9, ir_version))
    assert (graph.inputs, graph.literals) == (inputs, literals)


def test_a_default_parameter_gives_a_static_type_but_is_not_baked_in():
    text = "g (float[6] X, int64[2] S) => (float[?,?] Y) <int64[2] S = {2, 3}> { Y = Reshape(X, S) }"
    graph = graph_of(parse(text))
    assert (graph.nodes[0].opaque, graph.types["Y"].shape) == ("run-time parameter", (2, 3))


def test_a_subgraph_reads_what_it_captures():
    graph = load(ROOT / "tests" / "cases" / "graphs" / "branch_captures_value.onnxtxt").graph
    assert graph.nodes[-1].inputs == ("C", "T", "P", "Q")


def test_functions_are_inlined_and_origins_are_the_models_nodes():
    model = model_of(
        onnx.parser.parse_model((ROOT / "tests/cases/graphs/local_function.onnxtxt").read_text())
    )
    imported = import_model(model)
    assert [node.attrs["alpha"] for node in imported.graph.nodes] == pytest.approx([0.1, 0.5])
    assert list(imported.origins) == list(model.graph)


def test_import_leaves_an_ordered_model_as_it_was():
    model = read_model(ROOT / "data" / "zoo" / "bert_dynamic.onnx")
    before = ir.to_proto(model)
    import_model(model, symbolic=True)
    assert ir.to_proto(model) == before


def test_declared_types_count_only_where_inference_is_silent():
    graph = graph_of(
        parse("""g (float[N,4] X) => (float[9,9] Y) <float[9,9] A, float[N,2] B> {
            A = Softplus(X) B = custom.Halve(A) Y = Relu(B) }"""),
        {"N": 3},
    )
    assert [graph.types[name].shape for name in "ABY"] == [(3, 4), (3, 2), (3, 2)]


def test_sizes_come_from_the_caller_or_are_stated_defaults():
    proto = parse("g (float[B,S,W] X, float[?,?] U, float[B,T] V) => (float[B,S,W] Y) { Y = Relu(X) }")
    proto.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "2 * W + 1"
    imported = import_model(ir.from_proto(proto), {"W": 7, "absent": 3})
    assert imported.defaulted == {"B": 1, "S": 128, "U[0]": 1, "U[1]": 128}
    assert imported.dims == {**imported.defaulted, "W": 7, "2 * W + 1": 15}
    assert imported.graph.types["Y"].shape == (1, 128, 7)
    with pytest.raises(FusemineError, match="W=0"):
        import_model(ir.from_proto(proto), {"W": 0})


@pytest.mark.parametrize("count", [1500, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_malformed_node_is_never_an_error(count):
    rng, fusable = random.Random(count), 0
    names = [
        *OPS,
        *[
            "Shape",
            "Size",
            "Range",
            "ConstantOfShape",
            "Upsample",
            "Mod",
            "Constant",
            "Dropout",
        ],
    ]
    attrs = [
        "axis",
        "axes",
        "to",
        "perm",
        "alpha",
        "keepdims",
        "pads",
        "value",
        "starts",
        "ends",
        "split",
        "min",
        "strides",
        "kernel_shape",
        "start",
    ]
    values = (-1, 0, 1, 2, 2**62, 0.5, "x", [0], [1, 0], [-1, 2**62], [0.5], ["x"], [0, 0, 0, 1])
    start = parse("""g (float[N,4] X, float[1,2,N,3] I, int64[2] U) => (float Y)
        <float f = {2}, float[2] v = {1, 0}, int64 i = {0}, int64[1] j = {-1},
         int64[2] k = {2, 4611686018427387904},
         int64[0] e = {}, string s = {"s"}, bool b = {1}> { S = Shape(X) }""")
    for _ in range(count):
        proto = onnx.ModelProto()
        proto.CopyFrom(start)
        operands = rng.choices([*"XXXIUSSfvijkesb", ""], k=rng.choice((0, 1, 1, 1, 2, 2, 3, 4)))
        chosen = {name: rng.choice(values) for name in rng.sample(attrs, rng.choice((0, 0, 1, 1, 2)))}
        outputs = rng.choice((["Y"], ["Y"], ["Y", "Z"], ["", "Y"]))
        proto.graph.node.append(onnx.helper.make_node(rng.choice(names), operands, outputs, **chosen))
        graph = graph_of(proto, symbolic=rng.random() < 0.5)
        fusable += any(not node.opaque for node in graph.nodes)
    assert fusable > count / 100
