import numpy as np
import onnx
import pytest

from fusemine.workspace import shipped
from ort_backend.bench.bench import node_times_us, outside_ms, seeded_feeds, with_weights
from ort_backend.bench.paired_timing import summary
from ort_backend.check.differences import apart, largest_error
from ort_backend.load import optimize
from ort_backend.load.optimize_cache import optimised_graph, optimised_structure
from tests.ort_backend.applied import model_of, saved, session_of

LSTM = shipped.ZOO / "lstm.onnx"


def test_the_optimised_graph_holds_the_runtime_s_ops_and_is_cached_by_content(tmp_path, monkeypatch):
    swish = model_of("g (float[n,8] x) => (float[n,8] y) { s = Sigmoid(x) y = Mul(x, s) }")
    graph = optimised_graph(saved(swish, tmp_path / "a.onnx"), {"n": 3}, tmp_path)
    assert [node.op for node in graph.nodes] == ["QuickGelu"] and graph.sizes == {"n": 3}
    optimised_structure(tmp_path / "a.onnx", tmp_path).write_bytes(b"damaged")
    assert optimised_graph(tmp_path / "a.onnx", {"n": 3}, tmp_path).nodes == graph.nodes
    monkeypatch.delattr(optimize, "optimise")
    assert optimised_graph(saved(swish, tmp_path / "b.onnx"), {"n": 5}, tmp_path).sizes == {"n": 5}


def test_a_weightless_model_is_cached_without_weights_and_profiled_by_node_name(tmp_path):
    graph = optimised_graph(LSTM, {}, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 100_000
    assert node_times_us(LSTM, {}, tmp_path).keys() == {node.name for node in graph.nodes}


@pytest.mark.parametrize(
    "name", ["mobilenet_v2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("resnet50", "t5"))]
)
def test_drawn_weights_keep_a_deep_model_finite_and_normal(tmp_path, name):
    path, is_drawn = with_weights(shipped.ZOO / f"{name}.onnx", tmp_path, seed=0)
    assert is_drawn
    for output in session_of(path).run(None, seeded_feeds(path, {})):
        assert 1e-3 < output.std() < 1e3


def test_both_sides_draw_the_same_random_numbers(tmp_path):
    model = model_of("g (float[8] x) => (float[8] y) { y = RandomNormalLike(x) }")
    path, is_drawn = with_weights(saved(model, tmp_path / "m.onnx"), tmp_path, seed=0)
    assert not is_drawn and [attr.name for attr in onnx.load(path).graph.node[0].attribute] == ["seed"]


def test_a_huge_mask_value_excuses_nothing_else():
    wanted = np.array([-3e38, -3e38, -3e38, 0.5, np.nan, np.inf], np.float32)
    got = np.array([-3e38, -3e38, -3e38, 0.501, np.nan, np.nan], np.float32)
    assert apart(got, wanted).tolist() == [False, False, False, True, False, True]
    assert largest_error({"y": got[:5]}, {"y": wanted[:5]}, ["y"]) == pytest.approx(1e-3, rel=1e-3)
    assert largest_error({"y": got}, {"y": wanted}, ["y"]) == np.inf


def test_the_speedup_ignores_drift_and_outliers_and_its_interval_allows_for_placement():
    random = np.random.default_rng(0)

    def load(bias):
        drift = random.normal(0, 0.3, (40, 1))
        logs = np.log([11, 10 * bias]) + drift + random.normal(0, 0.002, (40, 2))
        logs[0, 1] += 3
        return logs

    steady, placed = (summary([load(bias) for bias in biases]) for biases in ([1] * 4, [0.97, 1, 1, 1.03]))
    assert 1.095 < steady.speedup.low <= steady.speedup.value <= steady.speedup.high < 1.105
    assert steady.speedup.value == pytest.approx(steady.baseline_ms.value / steady.other_ms.value)
    assert placed.speedup.low < 1.09 and placed.speedup.high > 1.11


def test_the_runtime_s_own_matmuls_and_convolutions_are_inside():
    assert outside_ms({"FusedMatMul": 4, "Conv": 2, "MatMulIntegerToFloat": 8, "Softmax": 1}) == 1


def test_our_matmul_kernels_hide_no_time_of_the_ops_that_they_took_in():
    stock = {"Gemm": 10, "Gelu": 4, "Softmax": 1}
    assert outside_ms({"Gemm": 2, "FusedMatmulEpilogue_1": 11, "FusedReduce_2": 1}, stock) == 3 + 1
    assert outside_ms({"Gemm": 2, "FusedAttention_1": 7, "FusedReduce_2": 1}, stock) == 1
