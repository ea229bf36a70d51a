"""Composite ops mean in parts what they mean to ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from opgraph.files.read_model import model_of
from opgraph.fusion.find_attention import attention_cores
from opgraph.onnx_io.importer import import_decomposed
from tests.opgraph.onnx_runs import nchwc_block, parse, session

RUNS = ({"B": 2, "L": 5, "K": 7, "P": 3, "T": 10}, {"B": 1, "L": 1, "K": 1, "P": 4, "T": 5})
_MASKS = (0, 0.5, -1e9, -np.inf, np.finfo(np.float32).min)


def drawn(value, sizes, rng):
    tensor = value.type.tensor_type
    shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind != "f":
        return rng.integers(*((0, 2) if len(shape) > 1 and value.name == "mask" else (1, 5)), shape).astype(
            dtype
        )
    return (rng.choice(_MASKS, shape) if value.name == "mask" else rng.normal(size=shape)).astype(dtype)


def decomposed(inputs, line, opset=23):
    """The graph, once its parts have given the op's own results."""
    proto = parse(f"g ({inputs}) => ({line.split(' = ')[0]}) {{ {line} }}", opset, 10)
    model = model_of(onnx.ModelProto.FromString(proto.SerializeToString()))
    imported = import_decomposed(model, RUNS[0], symbolic=True, nchwc_block=nchwc_block())
    assert [each.original.op_type for each in imported.composites] == [proto.graph.node[0].op_type]
    stock, parts = session(proto), session(ir.to_proto(model))
    for seed, sizes in enumerate(RUNS * 2):
        rng = np.random.default_rng(seed)
        feeds = {value.name: drawn(value, sizes, rng) for value in proto.graph.input}
        for got, wanted in zip(parts.run(None, feeds), stock.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-3, 1e-3, strict=True, err_msg=f"{inputs}: {line}")
    unfusable = {node.op for node in imported.graph.nodes if node.opaque not in ("", "shape arithmetic")}
    assert unfusable <= {"Range"}, line
    return imported.graph


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("has_past", [False, True])
def test_attention(is_flat, has_past):
    keys = "T" if has_past else "K"
    masks = ["", f"bool[L,{keys}]", f"bool[B,1,L,{keys}]", f"float[B,4,L,{keys}]"]
    extras = itertools.cycle(["", ", scale = 0.3", ", softcap = 1.5"])
    for mask, is_causal, shared in itertools.product(masks, (0, 1), (4, 2)):
        inputs = f"float[B,4,L,8] q, float[B,{shared},K,8] k, float[B,{shared},K,6] v"
        attrs = f"is_causal = {is_causal}{next(extras)}"
        if is_flat:
            inputs = f"float[B,L,32] q, float[B,K,{shared * 8}] k, float[B,K,{shared * 6}] v"
            attrs += f", q_num_heads = 4, kv_num_heads = {shared}"
        inputs += f", {mask} mask" * bool(mask)
        line = f"y = Attention<{attrs}>(q, k, v, {'mask' if mask else chr(34) * 2})"
        if has_past:
            inputs += f", float[B,{shared},P,8] past_k, float[B,{shared},P,6] past_v"
            line = f"y, all_k, all_v{line[1:-1]}, past_k, past_v)"
        assert len(attention_cores(decomposed(inputs, line))) == 1


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("mask", ["", "int32[B]", "int32[B,L]", "int32[B,L,L]"])
def test_the_attention_ops_of_onnx_runtime(mask, opset):
    given, name = (f", {mask} mask", "mask") if mask else ("", '""')
    for inputs, line in (
        ("float[8,24] w, float[24] b", f"Attention<num_heads = 2>(x, w, b, {name})"),
        (
            "float[8,20] w, float[20] b, float[1,2,L,L] bias",
            f'Attention<num_heads = 2, scale = 0.2, qkv_hidden_sizes = [8, 8, 4]>(x, w, b, {name}, "", bias)',
        ),
        (
            "float[B,L,8] k, float[B,L,4] v, float[20] b",
            f"MultiHeadAttention<num_heads = 2>(x, k, v, b, {name})",
        ),
    ):
        graph = decomposed(f"float[B,L,8] x, {inputs}{given}", f"y = com.microsoft.{line}", opset)
        assert len(attention_cores(graph)) == 1


@pytest.mark.parametrize("x", ["float[B,3,L,8] x", "float[B,L,24] x"])
@pytest.mark.parametrize(("turned", "interleaved"), [(8, 0), (8, 1), (4, 0), (4, 1)])
def test_rotary_embedding(x, turned, interleaved):
    attrs = f"interleaved = {interleaved}, num_heads = 3, rotary_embedding_dim = {turned % 8}"
    tables = f"{x}, float[9,{turned // 2}] cos, float[9,{turned // 2}] sin"
    decomposed(f"{tables}, int64[B,L] at", f"y = RotaryEmbedding<{attrs}>(x, cos, sin, at)")
    decomposed(f"{tables}, int64[B,L] at", f"y = com.microsoft.RotaryEmbedding<{attrs}>(x, at, cos, sin)", 11)
    decomposed(tables.replace("[9,", "[B,L,"), f"y = RotaryEmbedding<{attrs}>(x, cos, sin)")


@pytest.mark.parametrize(("opset", "scales"), [(18, 2), (21, 6)])
def test_group_norm(opset, scales):
    inputs = f"float[B,6,L,P] x, float[{scales}] scale, float[{scales}] bias"
    decomposed(inputs, "y = GroupNormalization<num_groups = 2, epsilon = 0.1>(x, scale, bias)", opset)


@pytest.mark.parametrize(
    "line",
    [
        'y, "", "", scores = Attention(q, q, q)',
        "y, k, v = Attention(q, q, q)",
        'y = Attention(q, q, q, "", "", "", lengths)',
        "y = Attention<softmax_precision = 11>(q, q, q)",
        "y = Attention<is_causal = 1>(q, q, q, lengths)",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x)",
        "y = com.microsoft.RotaryEmbedding(q, lengths, table, table)",
    ],
)
def test_a_form_that_is_not_known_stays_whole(line):
    inputs = "float[1,2,L,8] q, float[1,L,8] x, int64[1] lengths, float[9,4] table"
    model = model_of(parse(f"g ({inputs}) => (y) {{ {line} }}", 24, 10))
    imported = import_decomposed(model, symbolic=True)
    assert [node.opaque for node in imported.graph.nodes] == ["unknown op"]
    assert not imported.composites and len(model.graph) == 1


@pytest.mark.skipif(not nchwc_block(), reason="ONNX Runtime has no blocked layout on this CPU")
@pytest.mark.parametrize("last", [0, 1])
def test_reorders_of_channels_that_fill_no_whole_block(last):
    reorder = f"y = com.microsoft.nchwc.Reorder{{}}<channels_last = {last}{{}}>(x)"
    decomposed("float[B,L,P,20] x" if last else "float[B,20,L,P] x", reorder.format("Input", ""))
    decomposed("float[B,32,L,P] x", reorder.format("Output", ", channels = 27"))


@pytest.mark.parametrize(("entries", "is_freed"), [("b, l", True), ("l, b", False), ("b, h", False)])
def test_a_reshape_copies_its_own_extents_without_reading_them(entries, is_freed):
    proto = parse(f"""g (float[B,H,L,2] x) => (y) <int64 first = {{0}}, int64[1] zero = {{0}},
            int64[1] two = {{2}}, int64[1] back = {{-1}}> {{
        a = Sin(x) s = Shape(a) g = Gather(s, first) b = Unsqueeze(g, zero) l = Slice(s, two, back)
        h = Shape<start = 1, end = 2>(a) t = Transpose<perm = [0, 2, 1, 3]>(a)
        shape = Concat<axis = 0>({entries}, back) y = Reshape(t, shape) }}""")
    model = model_of(onnx.ModelProto.FromString(proto.SerializeToString()))
    graph = import_decomposed(model, symbolic=True).graph
    assert (len(graph.consumers["a"]) == 1) == is_freed
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 3, 5, 2)).astype(np.float32)}
    got, wanted = (session(each).run(None, feeds)[0] for each in (ir.to_proto(model), proto))
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_extents_are_read_before_a_projection_and_not_inside_it():
    proto = parse("""g (float[B,L,2] x, float[8] bias) => (y) <
            float[2,8] w = {1, 2, 3, 4, 5, 6, 7, 8, 8, 7, 6, 5, 4, 3, 2, 1},
            int64[1] two = {2}, int64[1] last = {-1}, int64[4] heads = {0, 0, 2, 4}> {
        m = MatMul(x, w) a = Add(bias, m) r = Reshape(a, heads) t = Transpose<perm = [0, 2, 1, 3]>(r)
        s = Shape(t) l = Gather(s, two) d = Gather(s, last) shape = Concat<axis = 0>(last, d, l)
        e = Sin(t) y = Reshape(e, shape) }""")
    model = model_of(onnx.ModelProto.FromString(proto.SerializeToString()))
    graph = import_decomposed(model, symbolic=True).graph
    assert [node.inputs for node in graph.nodes if node.op == "Shape"] == [("x",)]
    feeds = {value.name: drawn(value, RUNS[0], np.random.default_rng(0)) for value in proto.graph.input}
    got, wanted = (session(each).run(None, feeds)[0] for each in (ir.to_proto(model), proto))
    np.testing.assert_array_equal(got, wanted, strict=True)
