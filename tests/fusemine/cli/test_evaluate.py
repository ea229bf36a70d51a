"""`evaluate` on real kernels and timings. Nothing here depends on how fast they are."""

import pytest

from tests.fusemine.running import error_of, run, run_json, write_graph

POLICIES = ["never", "always", "no_recompute", "tvm", "xla", "inductor", "roofline", "classifier", "rules"]


@pytest.fixture
def model(tmp_path):
    signature = "(float[24,40] x, float[40,56] w, float[24,56] z) => (float[24,56] y)"
    return write_graph(tmp_path / "gate.onnxtxt", signature, "m = MatMul(x, w) a = Tanh(m) y = Mul(a, z)")


@pytest.mark.slow
def test_bad_input_is_named(tmp_path, model):
    assert "absent.onnx" in error_of(tmp_path, "evaluate", "absent.onnx")
    assert "no timed plans" in error_of(tmp_path, "evaluate", model, "--budget", 0, "--target", "cpu")


@pytest.mark.slow
def test_a_model_is_judged_and_other_rules_reuse_its_timings(tmp_path, model):
    first = run_json(tmp_path, "evaluate", model, "--target", "cpu", "--budget", 200)
    assert list(first["regret"]) == list(first["with_matmuls"]["regret"]) == POLICIES
    assert first["reach"]["exhausted"] == first["with_matmuls"]["reach"]["exhausted"] == 1
    assert first["rules"] > 0 and 0 <= first["coverage"] <= 1 and first["measured"] >= 7
    assert (first["held_out"], first["trained_on"]) == (False, {})

    (tmp_path / "all.rules").write_text("rule all for cpu { pattern any -> any  rewrite fuse }")
    same = ("evaluate", model, "--target", "cpu", "--budget", 0, "--rules", "all.rules")
    again = run_json(tmp_path, *same)
    assert (again["measured"], again["rules"], again["coverage"]) == (0, 1, 1)
    assert again["regret"]["rules"] == first["regret"]["always"]
    assert "Judged 1 of 1 distinct regions" in run(tmp_path, *same).stdout
