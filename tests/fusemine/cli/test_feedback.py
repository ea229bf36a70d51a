"""Latencies and fresh timings revoke rules, in a real workspace."""

import time
from dataclasses import replace

import pytest

import fusemine
from fusemine.approval.reopen import turned_down
from fusemine.approval.rules_in_use import rules_in_use
from fusemine.cli import feedback, labels, library, rules
from fusemine.cli.explain import explain
from fusemine.workspace.mined_models import record_models
from fusemine.workspace.workspace import Workspace
from gpu_profiler import profile
from gpu_profiler.labels.store import LabelStore
from rule_export.language.parser import parse_rules
from rule_export.library.library import Library
from tests.discovery.made_up import DEVICE, ZOO, mining_of, store_of

CHAIN, ROWS = parse_rules("""
    rule chain for cpu { pattern pointwise -> pointwise rewrite fuse }
    rule rows for cpu { pattern pointwise -> reduce rewrite fuse }""")
HEADER = "rule,model,node,dims,device,fused_us,unfused_us,noise_pct\n"
GATE = """<ir_version: 8, opset_import: ["" : 17]>
gate (float[n,64] x, float[n,64] z) => (float[n,64] y) { a = Tanh(x) y = Mul(a, z) }"""


@pytest.fixture
def workspace(tmp_path):
    made = Workspace.at(tmp_path / "work")
    made.create()
    Library(made.library).change(add=[CHAIN, ROWS], who="me", why="a start")
    (tmp_path / "gate.onnxtxt").write_text(GATE)
    return made


def imported(workspace, *rows):
    path = workspace.root.parent / "week.csv"
    path.write_text(HEADER + "\n".join(rows))
    return labels.import_(workspace, path)


def statuses(workspace):
    return {item["id"]: item["status"] for item in rules.list_(workspace)}


def latencies(workspace):
    with LabelStore(workspace.labels) as store:
        return store.latencies()


def test_a_loss_in_production_revokes_the_rule_once_with_its_evidence(workspace):
    rows = [*(f"CHAIN,,,,fleet,{12 + n / 10},10," for n in range(5)), f"{ROWS.id[:5]},,,,fleet,12,10,25"]
    result = imported(workspace, *rows)
    assert (result["labels"], result["revoked"]) == (2, [CHAIN.id])
    assert statuses(workspace) == {CHAIN.id: "revoked", ROWS.id: "approved"}
    last = Library(workspace.library).versions()[-1]
    assert last.number == 2 and all(word in last.why for word in ("fleet", "week.csv", "0.82x"))
    stored = latencies(workspace)
    assert not imported(workspace, *rows)["revoked"]
    assert (Library(workspace.library).version(), latencies(workspace)) == (2, stored)
    assert [(each.rule, each.revoked) for each in turned_down(workspace)] == [(CHAIN, True)]


def test_devices_are_judged_apart(workspace):
    assert imported(workspace, "chain,,,,old,12,10,1", "chain,,,,new,100,900,1")["revoked"] == [CHAIN.id]


def test_a_starter_rule_that_loses_is_no_longer_used(workspace):
    starter = rules_in_use(workspace).starter[0]
    assert imported(workspace, f"{starter.id},,,,fleet,20,10,1")["revoked"] == [starter.id]
    assert starter not in rules_in_use(workspace).starter


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("chian,,,,fleet,12,10,1", "no rule has the id or name 'chian'"),
        ("rows,,,,fleet,12,10,", "its noise is unknown"),
        (",absent.onnx,y,,fleet,12,10,1", "there is no model"),
        (",gate.onnxtxt,y,,fleet,12,10,1", ".* the column dims"),
        (",gate.onnxtxt,x,n=8,fleet,12,10,1", "no fused node"),
        ("rows,gate.onnxtxt,y,n=8,fleet,12,10,1", "'y' was fused by chain"),
    ],
)
def test_one_bad_row_imports_and_revokes_nothing(workspace, row, complaint):
    with pytest.raises(fusemine.FusemineError, match=rf"week\.csv:3: {complaint}"):
        imported(workspace, "chain,,,,fleet,20,10,1", row)
    assert not latencies(workspace) and Library(workspace.library).version() == 1


def test_a_node_that_explain_shows_becomes_a_label_at_the_sizes_that_it_ran_at(workspace, tmp_path):
    [group] = explain(workspace, tmp_path / "gate.onnxtxt", dim=["n=8"])["groups"]
    assert imported(workspace, f",gate.onnxtxt,{group['at']},n=8,fleet,20,10,1")["revoked"] == [CHAIN.id]
    [latency] = latencies(workspace)
    assert (latency.source, latency.sample.group.types["x0"].shape) == ("week.csv:2", (8, 64))
    assert imported(workspace, "chain,gate.onnxtxt,y,n=8,fleet,20,10,1")["labels"] == 1
    assert latencies(workspace) == [latency]


@pytest.mark.slow
def test_measuring_revokes_only_a_library_rule_that_loses_twice(workspace, tmp_path, monkeypatch):
    """The kernels are built and run, and then given made-up times, since real ones need a calm machine."""
    record_models(workspace, [tmp_path / "gate.onnxtxt"], {"n": 8})
    fused_us, real_label = [], profile._label

    def made_up(*arguments):
        times = {"fused_rounds_us": (fused_us.pop(0),), "unfused_rounds_us": (10.0,), "subtracted_us": 0.0}
        return replace(real_label(*arguments), **times, disturbance=0.0)

    def measured(*times_us, revoking=True):
        fused_us[:] = times_us
        options = {"target": "auto", "threads": 1, "gpu": 0, "budget_s": 3000}
        result = feedback.measure_rules(workspace, [CHAIN, ROWS], revoking=revoking, **options)
        return [each["verdict"] for each in result["measured"]], result["revoked"]

    monkeypatch.setattr(profile, "_label", made_up)
    assert measured(20.0, 10.0) == measured(20.0, 20.0, revoking=False) == (["loss", None], [])
    assert measured(20.0, 30.0) == (["loss", None], [CHAIN.id])
    assert statuses(workspace) == {CHAIN.id: "revoked", ROWS.id: "approved"}
    with LabelStore(workspace.labels) as store:
        [device] = store.devices()
        [label] = store.labels(device)
        assert label.fused_us == 30 and label.sample.key in store.origins()
    assert str(device) in Library(workspace.library).versions()[-1].why


@pytest.mark.slow
def test_a_rejected_rule_is_proposed_again_only_with_new_evidence(tmp_path):
    workspace = Workspace.at(tmp_path)
    with LabelStore(workspace.labels) as store:
        store_of(mining_of("lstm"), count=120, store=store)

    def candidates():
        return fusemine.discover(ZOO / "lstm.onnx", target="cpu", budget_s=0, workspace=tmp_path).candidates

    best = candidates()[0]
    library.reject(workspace, [best.id])
    assert best.id not in {rule.id for rule in candidates()} and statuses(workspace)[best.id] == "rejected"
    with LabelStore(workspace.labels) as store:
        for label in store.labels(DEVICE):
            quicker = (2.0,) * 5 if label.verdict == "win" else label.fused_rounds_us
            store.add(replace(label, fused_rounds_us=quicker, measured_at=time.time()))
    assert best.id in {rule.id for rule in candidates()} and statuses(workspace)[best.id] == "pending"
