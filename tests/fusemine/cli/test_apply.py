"""`apply`, `explain` and `bench`, from the command line."""

import subprocess
import sys

import pytest

from fusemine.workspace import shipped
from tests.fusemine.running import error_of, run, run_json, write_graph

RULES = """
rule small for cpu {
  pattern  pointwise -> pointwise
  guard    elements <= 64
  rewrite  fuse
}
"""


@pytest.fixture
def folder(tmp_path):
    body = "e = Exp(x) y = Neg(e) s = Sin(w) a = Abs(s) z = Softmax(a) m = MatMul(z, z)"
    write_graph(tmp_path / "m.onnxtxt", "(float[n] x, float[16,16] w) => (float[n] y, float[16,16] m)", body)
    (tmp_path / "my.rules").write_text(RULES)
    return tmp_path


@pytest.mark.slow
def test_the_printed_lines_load_the_kernels_from_any_folder(folder):
    (folder / "it's fast.py").touch()
    done = run(
        folder,
        "apply",
        "m.onnxtxt",
        "-o",
        "it's fast.onnx",
        "--rules",
        "my.rules",
        "--dim",
        "n=8",
        "--no-measure",
    )
    assert "1 rule from my.rules" in done.stdout and "Fused 1 group: 6 nodes became 5" in done.stdout
    assert "n=8 and at n=5" in done.stdout and "in place of" in done.stderr
    lines = done.stdout.split("\n\n")[1]
    loaded = subprocess.run(
        [sys.executable, "-c", lines],
        cwd=folder.parent,
        env={"FUSEMINE_TRACE": "1"},
        capture_output=True,
        text=True,
    )
    assert loaded.returncode == 0 and "runs as a kernel" in loaded.stderr


@pytest.mark.slow
def test_without_rules_nothing_is_fused_and_a_stale_library_goes(folder):
    first = run_json(folder, "apply", "m.onnxtxt", "-o", "fast.onnx", "--fuse-all", "--raw", "--no-measure")
    assert (first["groups"], first["nodes_before"], first["nodes_after"]) == (2, 6, 3)
    second = run_json(folder, "apply", "m.onnxtxt", "-o", "fast.onnx", "--no-starter")
    assert (second["groups"], second["library"]) == (0, None)
    assert sorted(file.name for file in folder.iterdir()) == ["fast.onnx", "m.onnxtxt", "my.rules"]


def test_a_bad_rule_file_changes_nothing(folder):
    (folder / "my.rules").write_text(RULES.replace("elements", "elemints"))
    assert "my.rules:4:12" in error_of(folder, "apply", "m.onnxtxt", "-o", "fast.onnx", "--rules", "my.rules")
    assert sorted(file.name for file in folder.iterdir()) == ["m.onnxtxt", "my.rules"]


@pytest.mark.slow
def test_apply_compares_random_outputs_and_bench_claims_no_error_for_them(tmp_path):
    body = "r = RandomNormalLike(x) a = Add(x, r) y = Tanh(a)"
    write_graph(tmp_path / "m.onnxtxt", "(float[64] x) => (float[64] y)", body)
    done = run(tmp_path, "apply", "m.onnxtxt", "-o", "fast.onnx", "--fuse-all", "--no-measure")
    assert "largest error" in done.stdout
    done = run(tmp_path, "bench", "m.onnxtxt", "--fuse-all", "--seconds", 0)
    assert "Largest error: unknown" in done.stdout


@pytest.mark.slow
def test_bench_measures_a_weightless_model(tmp_path):
    result = run_json(
        tmp_path, "bench", shipped.ZOO / "lstm.onnx", "--fuse-all", "--threads", 2, "--seconds", 0
    )
    assert result["groups"] and result["max_error"] < 1e-4
    assert result["speedup"] == pytest.approx(result["baseline_ms"] / result["fused_ms"])
    assert result["speedup_interval"][0] <= result["speedup"] <= result["speedup_interval"][1]
    for side in ("baseline", "fused"):
        assert result[f"{side}_peak_bytes"] > 8e6 and 0 < result[f"{side}_outside_share"] < 1
    assert not list(tmp_path.iterdir())
