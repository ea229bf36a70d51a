"""What a kernel does with shapes that it was not made for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fusemine
from rule_export.language.parser import parse_rules
from tests.ort_backend.applied import fuse_all, kernels_only, model_of, normal, saved, session_of

pytestmark = pytest.mark.usefixtures("comparing_in_this_process")


def assert_alike(stock, fused, feeds):
    for got, wanted in zip(fused.run(None, feeds), stock.run(None, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


def test_it_answers_at_changing_shapes_from_many_threads_and_gives_the_runtime_s_error(
    tmp_path, monkeypatch, capfd
):
    model = model_of(
        """g (float[n,48] x, float[n,40] b) => (float[?,40] y, float[?,40] m) {
            m = MatMul(x, w) s = Sub(m, b) y = Tanh(s)
        }""",
        w=normal(48, 40) / 7,
    )
    applied = fuse_all(saved(model, tmp_path / "m.onnx"))
    monkeypatch.setenv("FUSEMINE_TRACE", "1")
    stock, fused = session_of(model), kernels_only(applied, threads=2)
    sizes = [(5, 1), (5, 1), (1, 5), (1, 5), (3000, 1), (3000, 1), (1, 3000), (0, 1), (4, 4)]
    calls = [{"x": normal(n, 48, seed=at), "b": normal(k, 40)} for at, (n, k) in enumerate(sizes)]
    for feeds in calls:
        assert_alike(stock, fused, feeds)
    assert "leaves to ONNX Runtime's ops, on 1 thread" in capfd.readouterr().err
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda feeds: assert_alike(stock, fused, feeds), calls * 20))
    with pytest.raises(Exception, match="broadcast"):
        fused.run(None, {"x": normal(2, 48), "b": normal(3, 40)})
    assert_alike(stock, fused, calls[0])


def test_a_result_s_shape_may_follow_from_an_input_s_elements(tmp_path):
    model = model_of(
        """g (float[n,1] x, float[n,k] like) => (float[?,?] y) {
            shape = Shape(like) e = Exp(x) r = Expand(e, shape) y = Neg(r)
        }"""
    )
    applied = fuse_all(saved(model, tmp_path / "m.onnx"), raw=True)
    assert applied.nodes_after == 2
    stock, fused = session_of(model), kernels_only(applied)
    for shape in ((4, 3), (4, 3), (5, 3), (1, 7)):
        assert_alike(stock, fused, {"x": normal(1, 1), "like": normal(*shape)})


@pytest.mark.slow
def test_equal_groups_that_are_spelled_differently_fall_back_to_their_own_ops(tmp_path):
    model = model_of(
        """g (float[8] x) => (float[?] y, float[?] z)
        <int64[1] zero = {0}, int64[1] four = {4}, int64[1] back = {-4}> {
            a = Slice(x, zero, four) y = Sin(a) b = Slice(x, zero, back) z = Sin(b)
        }"""
    )
    rules = parse_rules("rule r for cpu { pattern Sin(Slice(x)) rewrite fuse }")
    path, output = saved(model, tmp_path / "m.onnx"), tmp_path / "fast.onnx"
    applied = fusemine.apply(path, output, rules=rules, raw=True, measure=False, workspace=tmp_path)
    assert applied.groups == 2
    result = onnx.load(output)
    for each in (model, result):
        each.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_alike(session_of(model), session_of(result, applied.library), {"x": normal(6)})
