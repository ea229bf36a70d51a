"""`explain`, from the command line."""

import re

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusemine.cli.explain import explain
from fusemine.explain.layout import COLUMNS, grid_places
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from tests.discovery.review.made_up import RULES as QUEUED
from tests.discovery.review.made_up import filled_store
from tests.fusemine.running import run, run_json, write_graph

RULES = """
rule long for cpu { pattern attention  guard sequence_length >= 32  rewrite fuse }
rule wide for cpu { pattern matmul || matmul  guard matmul_n >= 64  rewrite batch }
rule norm for cpu { pattern conv -> pointwise  rewrite fold }
"""
CHAIN = "rule chain for cpu { pattern pointwise -> pointwise  rewrite fuse }"
NEAR_AND_FAR = """
rule far for cpu { pattern any -> reduce  guard reduce_extent <= 8  rewrite fuse  priority 90 }
rule near for cpu { pattern any -> reduce  guard reduce_extent <= 256  rewrite fuse }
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
    unfused, fused = run(tmp_path, *words, "n=64").stdout.split("\nFused, costliest")
    assert "by long" in fused and "needs matmul_n >= 64" in " ".join(unfused.split())


def layers(count):
    """Each has unknown ops, a chain that `CHAIN` fuses, and a Softmax."""
    steps = (
        f"h{n} = Hardmax(x{n}) e{n} = Exp(h{n}) g{n} = Neg(e{n}) k{n} = Hardmax(g{n}) "
        f"a{n} = Abs(k{n}) x{n + 1} = Softmax(a{n})"
        for n in range(count)
    )
    return f"(float[256,512] x0) => (float[256,512] x{count})", "\n".join(steps)


def explained(folder, capsys, rules, **options):
    (folder / "my.rules").write_text(rules)
    result = explain(Workspace.at(folder / "ws"), folder / "m.onnxtxt", folder / "my.rules", **options)
    return result, capsys.readouterr().out


def test_it_leads_with_the_measured_share_and_gives_each_layer_s_ops_one_row_one_reason_and_a_step(
    tmp_path, capsys
):
    write_graph(tmp_path / "m.onnxtxt", *layers(3))
    result, said = explained(tmp_path, capsys, CHAIN + NEAR_AND_FAR)
    rows = {row["ops"][0]: row for row in result["unfused"]}
    assert {op: (row["count"], row["kind"]) for op, row in rows.items()} == {
        "Hardmax": (6, "unknown op"),
        "Abs": (3, "nearest rule"),
        "Softmax": (3, "nearest rule"),
    }
    assert rows["Abs"]["reason"] == (
        "with the Softmax after it, the guard needs reduce_extent <= 256, and reduce_extent is 512 (near)"
    )
    assert f"discover {tmp_path / 'm.onnxtxt'} --target=cpu" in rows["Abs"]["next"]
    shares = [row["share"] for row in result["unfused"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) + result["fused_share"] == pytest.approx(1)
    assert result["measured"] and result["total_ms"] > 0 and "stock ONNX Runtime" in result["time_basis"]
    _, first, *rest = said.splitlines()
    assert first == f"Fused: 3 groups, with {result['fused_share']:.0%} of the time."
    assert max(len(line) for line in rest if str(tmp_path) not in line) <= 100


def test_a_rule_for_another_kind_of_group_is_never_cited(tmp_path, capsys):
    write_graph(tmp_path / "m.onnxtxt", *layers(1))
    other = "rule other for cpu { pattern any -> any  guard family == gather  rewrite fuse }"
    result, said = explained(tmp_path, capsys, CHAIN + other, no_measure=True)
    assert {row["kind"] for row in result["unfused"]} == {"unknown op", "no rule"} and not result["refused"]
    assert "none fuses it with the Abs before it (pointwise -> reduce)" in said and "(other" not in said


def test_an_illegal_merge_is_the_reason_only_where_no_legal_one_is_left(tmp_path, capsys):
    signature = "(float[64,64] x, float[64,64] w) => (float[64,64] y)"
    write_graph(tmp_path / "m.onnxtxt", signature, "s = Softmax(x) m = MatMul(s, w) y = Sin(m)")
    result, _ = explained(tmp_path, capsys, CHAIN, raw=True)
    kinds = {row["ops"][0]: row["kind"] for row in result["unfused"]}
    assert kinds == {"Softmax": "illegal merge", "MatMul": "no rule", "Sin": "no rule"}


def test_for_cuda_its_rules_plan_and_no_time_passes_for_a_measurement(tmp_path, capsys):
    write_graph(tmp_path / "m.onnxtxt", *layers(2))
    rules = CHAIN + "rule rows for cuda { pattern pointwise -> reduce  rewrite fuse }"
    result, said = explained(tmp_path, capsys, rules, target="cuda", html=tmp_path / "plan.html")
    assert [(group["ops"], group["rules"]) for group in result["groups"]] == [
        (["Abs", "Softmax"], ["rows"])
    ] * 2
    assert (result["measured"], result["total_ms"]) == (False, None) and 0 < result["fused_share"] < 1
    assert "an estimate, and nothing was run" in said and " ms" not in said
    assert "__global__" in (tmp_path / "plan.html").read_text()


def test_a_model_that_does_not_run_gets_an_estimate(tmp_path, capsys):
    body = "s = Constant<value_ints = [7]>() e = Exp(x) n = Neg(e) y = Reshape(n, s)"
    write_graph(tmp_path / "m.onnxtxt", "(float[n] x) => (float[7] y)", body)
    result, said = explained(tmp_path, capsys, CHAIN, dim=["n=8"])
    assert not result["measured"] and "an estimate" in said


def test_a_pending_candidate_that_would_fuse_an_op_is_the_next_step(tmp_path):
    workspace = Workspace.at(tmp_path / "ws")
    workspace.create()
    filled_store(workspace.mlflow)
    model = write_graph(tmp_path / "m.onnxtxt", "(float[4096] x) => (float[4096] y)", "e = Exp(x) y = Neg(e)")
    rows = explain(workspace, model, no_starter=True, no_measure=True)["unfused"]
    assert len(rows) == 2 and all(f"rules show {QUEUED[0].id}" in row["next"] for row in rows)


def test_the_page_replaces_no_other_kind_of_file(tmp_path, capsys):
    model = write_graph(tmp_path / "m.onnxtxt", *layers(1))
    for page, cause in {model: "no .html file", tmp_path / "gone" / "p.html": "a folder that exists"}.items():
        with pytest.raises(FusemineError, match=cause):
            explained(tmp_path, capsys, CHAIN, html=page)
    assert "Hardmax" in model.read_text()


@given(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=40))
@settings(derandomize=True, deadline=None)
def test_any_graph_is_laid_out_downwards_and_without_overlap(drawn):
    producers = [sorted({each % at for each in own}) if at else [] for at, own in enumerate(drawn)]
    places = grid_places(producers)
    assert len(set(places)) == len(places) and all(0 <= column < COLUMNS for column, _ in places)
    assert all(places[each][1] < places[at][1] for at, own in enumerate(producers) for each in own)


@pytest.mark.slow
def test_the_page_of_a_large_model_shows_groups_rules_and_kernels_and_keeps_names_as_text(tmp_path, capsys):
    from tests.discovery.review.browser import chromium

    hostile = "</script><img src=x onerror=alert(1)><!--"
    model = onnx.parser.parse_model(write_graph(tmp_path / "m.onnxtxt", *layers(850)).read_text())
    for at, node in enumerate(model.graph.node):
        node.name = f"{hostile}{at}"
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "my.rules").write_text(CHAIN)
    page = tmp_path / "plan.html"
    explain(Workspace.at(tmp_path / "ws"), tmp_path / "m.onnx", tmp_path / "my.rules", raw=True, html=page)
    assert len(model.graph.node) > 5000 and not re.search(r"https?:|\bsrc=\"|@import", page.read_text())
    with chromium(tmp_path / "profile") as browser:
        browser.driver.get(page.as_uri())
        browser.click("//nav//button[contains(., '850 × Exp Neg')]")
        details = browser.find("//aside[h2='Exp Neg']").text
        assert all(part in details for part in (f"Nodes: {hostile}", "rule chain for cpu", "v0 = Exp(x0)"))
        chosen = browser.find("//*[contains(@class, 'chosen')]")
        assert browser.is_on_first_screen(chosen.find_element("css selector", "text"))
        script = "return [...document.querySelectorAll('rect')].map((box) => box.style.fill)"
        fills = browser.driver.execute_script(script)
        assert len(fills) == 850 * 5 and len(set(fills)) > 1 and not browser.all("//img")
        browser.click("//nav//button[contains(., 'Hardmax')]")
        browser.find("//aside/pre[.='unknown op: no kernel runs Hardmax']")
