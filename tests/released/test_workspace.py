"""A workspace that version 0.1.0 made opens whole. `said/` holds what that version printed and exported."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

import fusemine
from discovery.evaluation.timing_store import PlanStore
from discovery.review.mlflow_store import Store
from discovery.review.queue import read_queue, set_tags
from discovery.review.saved_view import queue_path
from fusemine.cli import export, labels, library, rules
from fusemine.workspace.workspace import Workspace
from gpu_profiler.labels.parquet import read_labels, read_latencies
from gpu_profiler.labels.store import LabelStore

APPROVED, REJECTED, PENDING = "84900522eb25", "95f1235b26e1", "cd8da6bceab5"


@pytest.fixture
def workspace(tmp_path):
    with tarfile.open(Path(__file__).with_name("workspace-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return Workspace.at(tmp_path / ".fusemine")


def said(workspace, name):
    return workspace.root.with_name("said") / name


def holds(now, then):
    """Later versions may add keys."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_the_queue_the_library_and_its_history_are_as_they_were(workspace):
    kept = {file: file.read_bytes() for file in workspace.root.glob("library*/**/*.rules")}
    kept[workspace.library] = workspace.library.read_bytes()
    for _ in range(2):
        assert holds(rules.list_(workspace), json.loads(said(workspace, "list.json").read_text()))
        assert holds(library.log(workspace), json.loads(said(workspace, "log.json").read_text()))
    assert holds(rules.show(workspace, APPROVED), json.loads(said(workspace, "show.json").read_text()))
    assert len(kept) == 5 and all(file.read_bytes() == content for file, content in kept.items())
    [rejected] = (entry for entry in read_queue(Store(workspace.mlflow)) if entry.id == REJECTED)
    assert rejected.tags["decided"] == "rejected by Grace: two labels are too few"
    assert "reviewer" not in rejected.tags


def test_it_exports_the_same_rules(workspace, tmp_path):
    export.export(workspace, "rules", tmp_path / "now.rules")
    assert (tmp_path / "now.rules").read_bytes() == said(workspace, "team.rules").read_bytes()
    assert len(fusemine.load_rules(said(workspace, "team.rules"))) == 2
    export.export(workspace, "json", tmp_path / "now.json")
    now, then = (json.loads(f.read_text()) for f in (tmp_path / "now.json", said(workspace, "rules.json")))
    assert holds(now, {key: then[key] for key in ("format", "version", "rules")})


def test_its_labels_and_latencies_are_all_there(workspace, tmp_path):
    labels.export(workspace, tmp_path / "now.parquet")
    now, then = tmp_path / "now.parquet", said(workspace, "labels.parquet")
    assert read_labels(now) == read_labels(then) and len(read_labels(then)[0]) > 200
    assert read_latencies(now) == read_latencies(then) and len(read_latencies(then)) == 1


def test_its_timed_plans_are_all_there(workspace):
    with closing(sqlite3.connect(workspace.plans)) as database:
        regions = [region for (region,) in database.execute("SELECT region FROM timings")]
    with LabelStore(workspace.labels) as store, PlanStore(workspace.plans) as plans:
        [device] = store.devices()
        assert sum(len(plans.timings(device, region)) for region in set(regions)) == len(regions) > 10


def test_it_takes_new_decisions(workspace):
    [entry] = (entry for entry in read_queue(Store(workspace.mlflow)) if entry.id == APPROVED)
    set_tags(Store(workspace.mlflow), entry.runs, {"review": "rejected"})
    assert len(fusemine.load_rules(workspace=workspace.root)) == 1
    assert library.rollback(workspace)["added"] == (APPROVED,)


def test_a_narrower_guard_shows_no_more_than_its_original(workspace, tmp_path):
    record = workspace.root / "models.json"
    before = rules.show(workspace, PENDING)["metrics"]

    def edited(guard):
        return library.edit(workspace, PENDING, f"dtype == f32 and {guard}")["metrics"]

    record.write_text(record.read_text().replace("/srv/team", str(tmp_path)))
    same, narrower = edited("elements >= 1"), edited("elements >= 1024")
    assert same["coverage"] == before["coverage"]
    assert all(same[f"unseen_{name}"] == before[name] for name in ("support", "speedup"))
    assert 0 < narrower["coverage"] < before["coverage"] and narrower["unseen_support"] <= before["support"]
    (tmp_path / "models" / "gate.onnxtxt").unlink()
    assert "coverage" not in edited("elements >= 2048")


def test_its_queue_gets_its_lists_and_states_and_keeps_its_pages(workspace):
    store = Store(workspace.mlflow)
    before = {entry.id: entry.tags["mlflow.note.content"] for entry in read_queue(store)}
    rules.list_(workspace)
    queue_path(store)
    now = {entry.id: entry.tags for entry in read_queue(store)}
    assert [now[key]["state"] for key in (APPROVED, REJECTED, PENDING)] == [
        "✔ approved",
        "✖ rejected",
        "○ pending",
    ]
    assert "In the library since version" in now[APPROVED]["mlflow.note.content"].partition("\n")[0]
    for key, tags in now.items():
        assert tags["kind"] in ("fusion", "single op") and tags["mlflow.note.content"].endswith(
            before[key][-500:]
        )
