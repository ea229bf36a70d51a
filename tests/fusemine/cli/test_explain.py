"""`explain`, from the command line."""

import pytest

from tests.fusemine.running import run, run_json, write_graph

RULES = """
rule long for cpu { pattern attention  guard sequence_length >= 32  rewrite fuse }
rule wide for cpu { pattern matmul || matmul  guard matmul_n >= 64  rewrite batch }
rule norm for cpu { pattern conv -> pointwise  rewrite fold }
"""
SIGNATURE = """(float[n,8] x, float[8,8] a, float[8,8] b, float[8,8] c,
    float[1,2,4,4] image, float[2,2,1,1] w) => (float[n,8] y, float[1,2,4,4] z)"""
BODY = """q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) t = Transpose(k) s = MatMul(q, t)
    p = Softmax(s) y = MatMul(p, v) convolved = Conv(image, w) z = Neg(convolved)"""


def test_explain_names_the_rule_the_guard_and_what_is_uncovered(tmp_path):
    body = "e = Exp(x) y = Neg(e) s = Sin(w) a = Abs(s) z = Softmax(a) m = Hardmax(z)"
    write_graph(tmp_path / "m.onnxtxt", "(float[n] x, float[16,16] w) => (float[n] y, float[16,16] m)", body)
    rule = "rule small for cpu { pattern pointwise -> pointwise  guard elements <= 64  rewrite fuse }"
    (tmp_path / "my.rules").write_text(rule)
    result = run_json(tmp_path, "explain", "m.onnxtxt", "--rules", "my.rules", "--dim", "n=8")
    [group], [refused], [uncovered] = result["groups"], result["refused"], result["uncovered"]
    assert (group["ops"], group["family"], group["rules"]) == (["Exp", "Neg"], "pointwise", ["small"])
    assert (refused["kind"], refused["rule"]) == ("guard", "small") and "elements <= 64" in refused["reason"]
    assert uncovered["parts"] == [["Abs"], ["Softmax"]] and uncovered["bytes_saved"] > 0
    assert [opaque["op"] for opaque in result["opaque"]] == ["Hardmax"]


@pytest.mark.slow
def test_explain_names_families_and_why_attention_a_batch_and_a_fold_were_refused(tmp_path):
    write_graph(tmp_path / "m.onnxtxt", SIGNATURE, BODY)
    (tmp_path / "my.rules").write_text(RULES)
    words = ("explain", "m.onnxtxt", "--raw", "--rules", "my.rules", "--dim")
    short = run_json(tmp_path, *words, "n=16")
    reasons = {entry["pattern"]: entry["reason"] for entry in short["refused"] if entry["rule"]}
    assert not short["groups"]
    assert reasons["attention"] == "the guard needs sequence_length >= 32, and sequence_length is 16"
    assert reasons["matmul || matmul"] == "the guard needs matmul_n >= 64, and matmul_n is 8"
    assert reasons["conv -> pointwise"].startswith("'fold' needs a conv with constant weights")
    fused, refused, *_ = run(tmp_path, *words, "n=64").stdout.split("\nRefused")
    assert "attention" in fused and "3 x (MatMul)" in refused
