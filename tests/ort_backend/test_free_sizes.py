"""Ops whose extents follow from free sizes run as kernels, and answer as ONNX Runtime does at any size."""

import numpy as np
import onnx
import pytest

import fusemine
from tests.ort_backend.applied import (
    assert_same_answers,
    fuse_all,
    kernels_only,
    model_of,
    normal,
    saved,
    session_of,
)

INTS = {"zero": [0], "one": [1], "two": [2], "four": [4], "back": [-1], "end": [2**63 - 1], "last": -1}
WEIGHTS = {
    "w": normal(4, 4, 3, 3) / 6,
    "taps": normal(4, 1, 3, 3) / 3,
    "spread": normal(4, 3, 4, 2) / 3,
    "pads": np.int64([0, 0, 2, 1, 0, 0, 1, 3]),
    "matrix": normal(8, 8) / 3,
    "table": normal(150, 8),
    "twice": np.float32([1, 1, 2, 2]),
    "half": np.float32([1, 1, 0.5, 1.5]),
    **{name: np.int64(value) for name, value in INTS.items()},
}
IMAGES = [(1, 4, 1, 1), (1, 4, 2, 5), (2, 4, 3, 3), (1, 4, 4, 6), (0, 4, 6, 6), (3, 4, 9, 16), (1, 4, 34, 22)]
ROWS = [(1, 1, 8), (2, 2, 8), (3, 7, 8), (2, 0, 8), (1, 150, 8), (2, 151, 8)]
NEAREST = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
HALVED = "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"
SHAPE = "s = Shape(x) b = Gather(s, zero) l = Gather(s, one)"

ON_IMAGES = {
    "strided": "a = Conv<strides = [2, 3], pads = [1, 1, 1, 1]>(x, w) y = Tanh(a)",
    "valid": "a = Sin(x) c = Conv<dilations = [1, 2]>(a, w) y = Abs(c)",
    "depthwise": "a = Conv<group = 4, strides = [2, 2], pads = [0, 0, 1, 1]>(x, taps) y = Abs(a)",
    "overhanging": "a = AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x) y = Sin(a)",
    "transposed": "a = ConvTranspose<strides = [2, 2], pads = [1, 0, 1, 0]>(x, spread) y = Sin(a)",
    "reflected": 'a = Pad<mode = "reflect">(x, pads) y = Sin(a)',
    "edged": 'a = Sin(x) y = Pad<mode = "edge">(a, pads)',
    "linear": 'a = Resize<mode = "linear">(x, "", twice) y = Sin(a)',
    "shrunk": 'a = Resize<mode = "linear">(x, "", half) y = Sin(a)',
    "pyramid": f'c = Cos(x) a = {HALVED}(c) u = {NEAREST}(a, "", twice) y = Add(u, x)',
    "sized": f'c = Cos(x) a = {HALVED}(c) s = Shape(x) u = {NEAREST}(a, "", "", s) y = Add(u, x)',
}
ON_ROWS = {
    "heads": f"""{SHAPE} flat = Flatten<axis = 2>(x) m = MatMul(flat, matrix)
        t = Concat<axis = 0>(back, l, two, four) r = Reshape(m, t) y = Transpose<perm = [0, 2, 1, 3]>(r)""",
    "positions": f"{SHAPE} a = Slice(table, zero, l) y = Add(x, a)",
    "expanded": f"{SHAPE} t = Concat<axis = 0>(l, b, l, one) a = Expand(x, t) y = Sin(a)",
    "differences": "a = Slice(x, one, end, one) c = Slice(x, zero, back, one) y = Sub(a, c)",
    "last": "a = Sin(x) y = Gather<axis = 1>(a, last)",
    "pairs": "a = Sin(x) t = Constant<value_ints = [0, -1, 16]>() r = Reshape(a, t) y = Transpose(r)",
}


def answers(session, feeds):
    try:
        return session.run(None, feeds)
    except Exception:
        return None


def assert_fused_and_right(tmp_path, inputs, bodies, all_feeds, **options):
    """Each body gets inputs of its own, since ONNX Runtime refuses some sizes, and one library serves all."""
    parts = [model_of(f"g ({inputs}) => (y) {{ {body} }}", **options, **WEIGHTS) for body in bodies.values()]
    parts = [onnx.compose.add_prefix(part, f"{name}_") for name, part in zip(bodies, parts, strict=True)]
    model = onnx.ModelProto(ir_version=parts[0].ir_version, opset_import=parts[0].opset_import)
    for part in parts:
        model.graph.MergeFrom(onnx.shape_inference.infer_shapes(part).graph)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = value.name.split("_")[0] + dim.dim_param
    path = saved(model, tmp_path / "model.onnx")
    applied = fuse_all(path, raw=True)
    left = {node.op_type for node in onnx.load(applied.model).graph.node if not node.domain}
    assert left <= {"Shape", "Gather", "Concat", "Constant", "Flatten"}, applied.notes
    stock, fused = session_of(path), kernels_only(applied)
    usual = {f"{name}_{x}": array for name in bodies for x, array in all_feeds[0].items()}
    for name in bodies:
        for feeds in all_feeds:
            feeds = usual | {f"{name}_{x}": array for x, array in feeds.items()}
            if (wanted := answers(stock, feeds)) is None:
                assert answers(fused, feeds) is None, name
                continue
            for got, expected in zip(fused.run(None, feeds), wanted, strict=True):
                np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True, err_msg=name)


@pytest.mark.parametrize(
    ("inputs", "bodies", "shapes"),
    [("float[N,4,H,W] x", ON_IMAGES, IMAGES[::-1]), ("float[B,L,8] x", ON_ROWS, [(2, 6, 8), *ROWS])],
    ids=["images", "rows"],
)
def test_derived_and_computed_extents_are_fused(inputs, bodies, shapes, tmp_path):
    assert_fused_and_right(tmp_path, inputs, bodies, [{"x": normal(*shape)} for shape in shapes])


def test_sizes_that_were_taken_to_be_equal_may_differ(tmp_path):
    bodies = {
        "named": "s = Sub(x, z) y = Sin(s)",
        "reshaped": "s = Shape(z) a = Sin(x) r = Reshape(a, s) y = Transpose(r)",
    }
    pairs = [((3, 6), (3, 6)), ((1, 6), (5, 6)), ((3, 6), (3, 1)), ((3, 6), (6, 3)), ((2, 6), (3, 6))]
    all_feeds = [{"x": normal(*first), "z": normal(*second, seed=1)} for first, second in pairs]
    assert_fused_and_right(tmp_path, "float[B,L] x, float[B,M] z", bodies, all_feeds)


def test_attention_is_fused_in_parts_or_else_kept_whole(tmp_path):
    text = """g (float[B,L,32] x, bool[B,1,L,L] mask, float[B,L,4] cos, float[B,L,4] sin) => (y) {
        q = RotaryEmbedding<num_heads = 4>(x, cos, sin)
        y = Attention<q_num_heads = 4, kv_num_heads = 4, is_causal = 1>(q, x, x, mask)
    }"""
    path = saved(model_of(text, '["" : 23]', 10), tmp_path / "model.onnx")
    feeds = [
        {
            "x": normal(b, n, 32),
            "mask": normal(b, 1, n, n) > 0,
            "cos": normal(b, n, 4),
            "sin": normal(b, n, 4),
        }
        for b, n in ((1, 1), (2, 19))
    ]
    applied = fuse_all(path)
    ops = [node.op_type.split("_")[0] for node in onnx.load(applied.model).graph.node]
    assert "FusedAttention" in ops and {"Attention", "RotaryEmbedding", "Softmax", "Mul"}.isdisjoint(ops)
    assert_same_answers(path, applied, *feeds)
    plain = fusemine.apply(
        path, tmp_path / "plain.onnx", rules=[], workspace=tmp_path / "none", measure=False
    )
    assert plain.nodes_before == plain.nodes_after == 2
    assert [node.op_type for node in onnx.load(plain.model).graph.node] == ["RotaryEmbedding", "Attention"]
