"""Families, what each may hold, and the attention and folds that are found by structure."""

from dataclasses import replace

import numpy as np
import pytest

from opgraph.fusion.conv_fold import fold_of
from opgraph.fusion.families import connected_parts, family_of
from opgraph.fusion.find_attention import attention_cores
from opgraph.fusion.group import Group, cut
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.numpy_interpreter import evaluate
from opgraph.onnx_io.importer import load
from opgraph.targets import TARGETS
from tests.graphs import Builder
from tests.opgraph.onnx_runs import ROOT
from tests.random_graphs import random_feeds


def linear(b, x=None):
    return b.op("MatMul", x or b.input(4, 8), b.weight(8, 8))


def conv(b, x=None, **attrs):
    return b.op("Conv", x or b.input(1, 4, 4, 4), b.weight(4, 4, 1, 1), **attrs)


def pool(b, x=None):
    return b.op("MaxPool", x or b.input(1, 4, 4, 4), kernel_shape=(2, 2))


def lookup(b, table=None, ids=None):
    return b.op("Gather", table or b.weight(9, 8), ids or b.input(4, dtype="i64"))


def softmax(b, x, axis=1):
    return b.op("Softmax", x, axes=(axis,))


def attention(b, between=softmax):
    return b.op("MatMul", between(b, b.op("MatMul", b.input(8, 3), b.input(3, 8))), b.input(8, 5))


def spelled(b, x, raise_by="Exp"):
    raised = b.op(raise_by, b.op("Sub", x, b.op("ReduceMax", x, axes=(1,))))
    return b.op("Div", raised, b.op("ReduceSum", raised, axes=(1,)))


def guarded(b, x):
    weights = b.op("Cast", softmax(b, b.op("Where", b.input(8, dtype="bool"), x, -np.inf)), to="f32")
    return b.op("Where", b.op("IsNaN", weights), 0, weights)


def regrouped(b, x):
    return b.op("Reshape", softmax(b, b.op("Reshape", x, shape=(2, 4, 8)), 2), shape=(8, 8))


def leaked(b, x):
    b.op("Neg", x)
    return softmax(b, x)


def gated(b):
    x = b.input(4, 8)
    return b.op("Mul", b.op("Sigmoid", linear(b, x)), linear(b, x))


def graph_from(build):
    b = Builder()
    build(b)
    return b.graph()


def verdict(graph, target="cpu"):
    return why_illegal(Planner(graph), graph.working_nodes, TARGETS[target].limits)


@pytest.mark.parametrize(
    ("family", "build"),
    [
        ("attention", lambda b: b.op("Transpose", attention(b, guarded), perm=(1, 0))),
        ("batched_matmul", gated),
        ("batched_matmul", lambda b: (linear(b), b.op("Relu", linear(b)))),
        ("matmul_epilogue", lambda b: b.op("Gelu", linear(b, b.op("Neg", b.input(4, 8))))),
        ("conv", lambda b: b.op("Relu", conv(b))),
        ("window", lambda b: b.op("Neg", pool(b, b.op("Relu", b.input(1, 4, 4, 4))))),
        ("gather", lambda b: softmax(b, b.op("Add", lookup(b), lookup(b)))),
        ("gather", lambda b: lookup(b, ids=b.op("GatherAt", b.input(4, 2, dtype="i32"), axis=1, index=0))),
        ("horizontal", lambda b: (softmax(b, b.input(3, 5)), softmax(b, b.input(7, 2), 0))),
        ("pointwise", lambda b: b.op("Neg", b.op("Flatten", b.op("Relu", b.input(2, 3)), axis=0))),
    ],
)
def test_a_legal_group_has_the_first_family_that_fits(family, build):
    graph = graph_from(build)
    assert verdict(graph) == ""
    assert family_of(graph, range(len(graph.nodes))) == cut(graph, graph.working_nodes).group.family == family


@pytest.mark.parametrize(
    ("reason", "build"),
    [
        ("reads another", lambda b: linear(b, b.op("Relu", linear(b)))),
        ("reads another", lambda b: b.op("MatMul", attention(b), b.weight(5, 2))),
        ("reads another", lambda b: softmax(b, attention(b))),
        ("or as attention", lambda b: softmax(b, linear(b))),
        ("or as attention", lambda b: linear(b, lookup(b))),
        ("independent ops", lambda b: (linear(b), b.op("Relu", b.input(4)))),
        ("a convolution", lambda b: conv(b, conv(b))),
        ("a convolution", lambda b: pool(b, conv(b))),
        ("a convolution", lambda b: (conv(b), conv(b))),
        ("a window", lambda b: pool(b, pool(b))),
        ("a window", lambda b: softmax(b, pool(b))),
        ("another gather", lambda b: lookup(b, lookup(b))),
        ("a reduction", lambda b: lookup(b, softmax(b, b.input(9, 8)))),
        ("computed", lambda b: lookup(b, ids=b.op("Add", b.input(4, dtype="i64"), 1))),
    ],
)
def test_other_mixes_are_illegal(reason, build):
    assert reason in verdict(graph_from(build))


def test_limits_hold_for_each_part_and_for_the_whole():
    def updates(count, length):
        b = Builder()
        for _ in range(count):
            x = b.input(4)
            for _ in range(length):
                x = b.op("Add", x, b.input(4))
        return b.graph()

    assert len(connected_parts(updates(64, 8), range(512))) == 64
    assert verdict(updates(64, 8)) == ""
    assert "640 tensors" in verdict(updates(64, 8), "cuda")
    assert "65 ops" in verdict(updates(2, 65))
    assert "2112 ops" in verdict(updates(33, 64))


@pytest.mark.parametrize("between", [softmax, spelled, guarded, regrouped])
def test_a_core_holds_all_from_one_matmul_to_the_next(between):
    graph = graph_from(lambda b: b.op("Neg", attention(b, between)))
    [core] = attention_cores(graph)
    assert core.nodes == graph.working_nodes[:-1]
    assert (core.scores, core.mix) == (0, len(graph.nodes) - 2)
    assert graph.nodes[core.softmax].op in ("Softmax", "ReduceSum")


@pytest.mark.parametrize(
    "between",
    [
        leaked,
        lambda b, x: b.op("Relu", x),
        lambda b, x: softmax(b, x, 0),
        lambda b, x: softmax(b, softmax(b, x)),
        lambda b, x: spelled(b, x, "Tanh"),
        lambda b, x: b.op("Transpose", softmax(b, x), perm=(1, 0)),
        lambda b, x: b.op("Reshape", softmax(b, b.op("Reshape", x, shape=(4, 16))), shape=(8, 8)),
        lambda b, x: b.op("Reshape", softmax(b, b.op("Reshape", x, shape=(64, 1))), shape=(8, 8)),
        lambda b, x: softmax(b, b.opaque("Mystery", x, like=x)),
    ],
)
def test_anything_else_between_two_matmuls_is_no_core(between):
    assert attention_cores(graph_from(lambda b: attention(b, between))) == []


def test_weights_that_are_an_output_make_no_core():
    graph = graph_from(attention)
    assert attention_cores(replace(graph, outputs=(*graph.outputs, *graph.nodes[1].outputs))) == []


@pytest.mark.parametrize("name", ["bert", "gpt2_torchscript", "llama_decode", "t5"])
def test_every_softmax_of_a_transformer_lies_in_a_legal_core(name):
    graph = load(ROOT / "data" / "zoo" / f"{name}.onnx").graph
    cores = attention_cores(graph)
    assert (
        [core.softmax for core in cores]
        == [at for at, n in enumerate(graph.nodes) if n.op == "Softmax"]
        != []
    )
    assert {why_illegal(Planner(graph), core.nodes, TARGETS["cpu"].limits) for core in cores} == {""}


def test_constants_are_in_the_key_only_where_a_kernel_can_use_them():
    def group(build, constant):
        b = Builder()
        build(b, b.input(8, 8), (b.weight if constant else b.input)(8, 8))
        return b.group()

    def product(b, x, w):
        return b.op("MatMul", x, w)

    def residual(b, x, w):
        return b.op("Add", b.op("MatMul", x, x), w)

    packed = group(product, True)
    assert packed.constants == packed.with_shapes([(2, 3), (3, 4)]).constants == {"x1"}
    assert packed != group(product, False)
    assert group(residual, True) == group(residual, False)
    assert "constants" not in group(product, False).to_json()
    with pytest.raises(ValueError, match="constants"):
        Group.from_json(packed.to_json() | {"constants": ["v0"]})


def normalised(b, x):
    return b.op("BatchNormalization", x, *(b.weight(4) for _ in range(4)), epsilon=4.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda b: normalised(b, conv(b, pads=(1, 0, 1, 0))),
        lambda b: normalised(b, b.op("Conv", b.input("N", 4, "T"), b.weight(4, 1, 1), b.weight(4), group=4)),
        lambda b: b.op("Sub", b.weight(4, 1, 1), b.op("Div", b.op("Mul", 3, conv(b)), b.weight(1, 4, 1, 1))),
    ],
)
def test_a_folded_convolution_gives_what_its_group_gives(build):
    graph = graph_from(build)
    group = cut(graph, graph.working_nodes).group
    fold, feeds = fold_of(group), random_feeds(group, 0)
    untouched = {name: array.copy() for name, array in feeds.items()}
    assert [node.op for node in fold.conv.nodes] == ["Conv"]
    assert fold.conv.constants == set(fold.conv.inputs[1:])
    [got], [wanted] = evaluate(fold.conv.sized(), fold.operands(feeds)), evaluate(group.sized(), untouched)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-4)
    assert all((feeds[name] == untouched[name]).all() for name in feeds)


@pytest.mark.parametrize(
    "build",
    [
        conv,
        lambda b: b.op("Relu", normalised(b, conv(b))),
        lambda b: b.op("Mul", conv(b), b.weight(4)),
        lambda b: b.op("Mul", conv(b), b.weight(4, 1, 1, 1)),
        lambda b: b.op("Mul", conv(b), b.input(4, 1, 1)),
        lambda b: b.op("Div", b.weight(4, 1, 1), conv(b)),
        lambda b: b.op("Mul", *[conv(b)] * 2),
        lambda b: [b.op("Mul", x, scale) for x in [conv(b)] for scale in (2, 3)],
        lambda b: normalised(b, conv(b, b.op("Relu", b.input(1, 4, 4, 4)))),
        lambda b: normalised(b, b.op("Conv", b.input(1, 4, 4), b.input(4, 4, 1))),
        lambda b: normalised(b, b.op("FusedConv", b.input(1, 4, 4), b.weight(4, 4, 1), activation="Relu")),
    ],
)
def test_nothing_else_folds(build):
    graph = graph_from(build)
    assert fold_of(cut(graph, graph.working_nodes).group) is None
