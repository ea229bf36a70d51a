"""The whole path, with real measurements."""

import json
import shlex
import signal
import time

import pytest

import fusemine
from fusemine.workspace import shipped
from gpu_profiler.labels.store import LabelStore
from tests.fusemine.running import ABSENT_ON_GPU_HOSTS, error_of, run, run_json, start, write_graph

MODELS = [shipped.ZOO / f"{name}.onnx" for name in ("preprocessing", "lstm", "adamw")]


def test_the_public_names_are_few_and_all_there():
    assert [getattr(fusemine, name).__name__ for name in dir(fusemine)] == sorted(fusemine.__all__)
    assert not hasattr(fusemine, "approve")


@pytest.mark.slow
def test_profile_needs_few_libraries_and_its_labels_travel(tmp_path):
    graph = write_graph(tmp_path / "g.onnxtxt", "(float[64] x) => (float[64] y)", "t = Abs(x)\ny = Neg(t)")
    counts = run_json(
        tmp_path, "profile", graph, "--target", "cpu", "--budget", 60, without=ABSENT_ON_GPU_HOSTS
    )
    assert counts["measured"] > 0
    assert (counts["reused"], counts["failures"]) == (0, 0)
    carried = {"labels": counts["measured"]}
    assert run_json(tmp_path, "labels", "export", "l.parquet") == carried
    assert run_json(tmp_path, "labels", "import", "l.parquet", "--workspace", "other") == carried


@pytest.mark.slow
def test_ctrl_c_says_what_was_kept(tmp_path):
    database = tmp_path / ".fusemine" / "labels.sqlite"

    def stored():
        with LabelStore(database if database.exists() else None) as store:
            return sum(store.devices().values())

    process = start(tmp_path, "profile", *MODELS, "--target", "cpu")
    while process.poll() is None and not stored():
        time.sleep(0.5)
    process.send_signal(signal.SIGTERM)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert f"Kept {stored()} label" in err
    assert "Traceback" not in err


@pytest.mark.slow
def test_too_few_labels_says_how_to_get_more(tmp_path):
    assert "--budget" in error_of(tmp_path, "discover", MODELS[0], "--target", "cpu", "--budget", 0.001)


@pytest.mark.slow
def test_from_models_to_an_exported_rule(tmp_path):
    from mlflow import MlflowClient

    home = ("--workspace", tmp_path / "my wörk")
    done = run(tmp_path, "discover", *MODELS, "--target", "cpu", "--budget", 40, "--json", *home)
    found = json.loads(done.stdout)
    assert found["samples"] == found["wins"] + found["ties"] + found["losses"]
    assert found["failures"] == 0
    assert {"auc", "coverage", "speedup"} <= found.keys()
    assert shlex.split(done.stderr.splitlines()[-1])[-2:] == list(map(str, home))

    client = MlflowClient(found["tracking_uri"])
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    candidates = [candidate for candidate in runs if "rule_id" in candidate.data.params]
    assert len(candidates) == len(runs) - 1 == found["candidates"] > 0
    client.set_tag(candidates[0].info.run_id, "review", "approved")
    assert run_json(tmp_path, "export", "-o", "out.rules", *home) == {"rules": 1}
    [exported] = fusemine.load_rules(tmp_path / "out.rules")
    assert exported.id == candidates[0].data.params["rule_id"]

    again = fusemine.discover(MODELS, budget_s=0, workspace=home[1])
    assert (again.target, again.samples) == ("cpu", found["samples"])
    assert fusemine.load_rules(workspace=home[1]) == [exported]
