"""Models whose kernels take packed weights, or whose weights are folded."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.ort_backend.applied import (
    assert_same_answers,
    fuse_all,
    kernels_only,
    model_of,
    normal,
    saved,
    session_of,
)


def layers(opsets='["" : 18]'):
    """`w` has two readers that pack it alike, and `tied` one that packs it and one that is opaque."""
    return model_of(
        """g (float[N,70] x) => (float[N,50] y, float[70,50] z) {
            a = MatMul(x, w)
            b = Tanh(a)
            j = LpNormalization(b)
            c = MatMul(j, w)
            d = Tanh(c)
            k = LpNormalization(d)
            e = MatMul(k, tied)
            y = Sigmoid(e)
            z = LpNormalization(tied)
        }""",
        opsets,
        w=normal(70, 70) / 8,
        tied=normal(70, 50) / 8,
    )


def initializers(applied):
    return sorted(t.name for t in onnx.load(applied.model, load_external_data=False).graph.initializer)


@pytest.fixture(scope="module")
def applied_layers(tmp_path_factory):
    path = saved(layers(), tmp_path_factory.mktemp("layers") / "layers.onnx")
    return path, fuse_all(path, raw=True, dims={"N": 12})


def test_a_weight_is_stored_once_packed_and_its_original_only_if_it_is_still_read(applied_layers):
    path, applied = applied_layers
    assert initializers(applied) == ["tied", "tied.packed", "w.packed"]
    assert_same_answers(path, applied, {"x": normal(1, 70)}, {"x": normal(131, 70)})


def test_without_the_library_the_unpacking_is_folded_away(applied_layers, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 4
    ort.InferenceSession(applied_layers[1].model, options)
    ops = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
    assert ops.count("MatMul") == 3
    assert not {"Transpose", "Reshape", "Slice"}.intersection(ops)


@pytest.mark.slow
def test_external_data_holds_no_replaced_weight_and_old_opsets_unpack_too(tmp_path):
    path = saved(layers('["" : 9]'), tmp_path / "layers.onnx", save_as_external_data=True, location="weights")
    applied = fuse_all(path, raw=True, dims={"N": 12})
    tensors = onnx.load(applied.model).graph.initializer
    spare_bytes = (tmp_path / "fast.onnx.data").stat().st_size - sum(len(t.raw_data) for t in tensors)
    assert initializers(applied) == ["tied", "tied.packed", "w.packed"]
    assert 0 <= spare_bytes < 2 * 4096
    assert_same_answers(path, applied, {"x": normal(5, 70)})


def test_a_weight_that_can_be_overridden_is_not_packed(tmp_path):
    model = model_of(
        "g (float[9,40] x, float[40,40] w) => (float[9,40] y) { m = MatMul(x, w) \n y = Tanh(m) }",
        w=normal(40, 40) / 6,
    )
    path = saved(model, tmp_path / "model.onnx")
    applied = fuse_all(path, raw=True)
    assert (applied.groups, initializers(applied)) == (1, ["w"])
    assert_same_answers(
        path, applied, {"x": normal(9, 40)}, {"x": normal(9, 40), "w": normal(40, 40, seed=1)}
    )


def shared_convolutions(variance):
    return model_of(
        """g (float[1,8,6,6] x, float[1,8,6,6] u) => (float[1,8,6,6] y, float[1,8,4,4] z) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            y = BatchNormalization(a, scale, bias, mean, variance)
            b = Conv(u, w, bias)
            z = Mul(b, gain)
        }""",
        w=normal(8, 8, 3, 3) / 8,
        gain=normal(8, 1, 1),
        variance=np.full(8, variance, np.float32),
        **{name: normal(8, seed=seed) for seed, name in enumerate(("scale", "bias", "mean"))},
    )


def test_two_convolutions_that_share_weights_are_each_folded_and_need_no_library(tmp_path):
    path = saved(shared_convolutions(variance=2), tmp_path / "model.onnx")
    applied = fuse_all(path, raw=True)
    assert (applied.groups, applied.library) == (2, None)
    assert [node.op_type for node in onnx.load(applied.model).graph.node] == ["Conv", "Conv"]
    assert initializers(applied) == ["y.bias", "y.weight", "z.bias", "z.weight"]
    assert_same_answers(path, applied, {"x": normal(1, 8, 6, 6), "u": normal(1, 8, 6, 6, seed=1)})


def test_weights_that_would_not_be_finite_are_not_folded(tmp_path):
    applied = fuse_all(saved(shared_convolutions(variance=-1), tmp_path / "model.onnx"), raw=True)
    assert applied.groups == 1
    assert "would not be finite" in applied.notes[0]


def test_an_index_out_of_range_is_the_same_kind_of_error_as_without_kernels(tmp_path):
    model = model_of(
        """g (int64[N,5] ids) => (float[N,24] y) {
            rows = Gather(table, ids)
            y = ReduceMean<keepdims = 0>(rows, axes)
        }""",
        table=normal(100, 24),
        axes=np.array([1]),
    )
    path = saved(model, tmp_path / "model.onnx")
    applied = fuse_all(path, raw=True)
    assert applied.groups == 1
    ids = np.arange(-100, 100).repeat(100).reshape(-1, 5)
    assert_same_answers(path, applied, {"ids": ids})
    for session in (session_of(path), kernels_only(applied, threads=2)):
        for bad in (100, -101, 2**40, -(2**63)):
            ids[-1, -1] = bad
            with pytest.raises(
                ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="out of data bounds"
            ):
                session.run(None, {"ids": ids})


@pytest.mark.slow
def test_empty_tables_sums_and_keys_give_what_they_give_without_kernels(tmp_path):
    model = model_of(
        """g (float[R,8] table, int64[I] ids, float[5,K] a, float[K,20] b, float[2,5,8] q, float[2,8,S] k,
              float[2,S,8] v) => (float[I,8] rows, float[5,20] product, float[2,5,8] mixed) {
            picked = Gather(table, ids)
            rows = Neg(picked)
            m = MatMul(a, b)
            product = Sigmoid(m)
            scores = MatMul(q, k)
            weights = Softmax(scores)
            mixed = MatMul(weights, v)
        }"""
    )
    path = saved(model, tmp_path / "model.onnx")
    applied = fuse_all(path, raw=True)
    assert applied.groups == 3
    shapes = {"table": (0, 8), "a": (5, 0), "b": (0, 20), "q": (2, 5, 8), "k": (2, 8, 0), "v": (2, 0, 8)}
    feeds = {name: normal(*shape) for name, shape in shapes.items()}
    assert_same_answers(path, applied, feeds | {"ids": np.zeros(0, np.int64)})
    with pytest.raises(Exception, match="out of data bounds"):
        kernels_only(applied, threads=2).run(None, feeds | {"ids": np.zeros(100_000, np.int64)})
