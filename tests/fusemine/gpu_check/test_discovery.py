"""Discoveries that measure, from end to end, on the stand-in. Its times are made up, and say so."""

import json
import os
import subprocess
import sys

import pytest

import fusemine
from gpu_profiler.labels.parquet import read_labels
from tests.cuda_harness.standing_in import FOLDER, fake_driver
from tests.fusemine.running import ROOT, run_json, write_graph

HOME = ("--workspace", "home", "--target", "cuda", "--budget", 0)
_WITHOUT_LEARNING = 'import sys; sys.modules.update(dict.fromkeys(["xgboost", "mlflow", "lark"]))'
_SMALL_PROBES = """
from gpu_profiler.backends.cuda.backend import BACKEND
BACKEND.cached_elements, BACKEND.streamed_elements = 256, 1024
"""
_CHECK = """
import sys
from functools import partial
from fusemine.gpu_check import __main__ as gpu_check
from fusemine.gpu_check.collect import label_models, time_regions
from fusemine.gpu_check.isolation import Step
steps = [Step("labels", label_models, 0.6), Step("plans", time_regions, 1)]
gpu_check.check = partial(gpu_check.check, steps=steps)
sys.exit(gpu_check.main())
"""


@pytest.fixture
def gpu_host(tmp_path, tmp_path_factory):
    """The variables of a process that finds a driver and the stand-in."""
    fake_driver(tmp_path, version=13000)
    return {
        "LD_LIBRARY_PATH": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(str, (FOLDER, ROOT))),
        "STAND_IN_FOLDER": str(tmp_path_factory.getbasetemp()),
        # The harness is slow, so larger sweeps are refused.
        "STAND_IN_MEMORY_BYTES": str(128 << 10),
    }


@pytest.fixture
def model(tmp_path):
    body = "p = MatMul(x, w) a = Add(p, b) r = Relu(a) e = Exp(r) s = Mul(e, x) y = Softmax(s)".replace(
        ") ", ")\n"
    )
    return write_graph(
        tmp_path / "block.onnxtxt", "(float[24,32] x, float[32,32] w, float[32] b) => (float[24,32] y)", body
    )


def assert_made_up(labels_file):
    labels, _ = read_labels(labels_file)
    assert labels and all(
        "NOT A GPU" in x.device.name and "stand-in" in x.versions["runtime"] for x in labels
    )
    return labels


@pytest.mark.slow
def test_from_a_model_through_review_to_an_export(tmp_path, gpu_host, model):
    from mlflow import MlflowClient

    found = run_json(tmp_path, "discover", model, "--budget", 60, **gpu_host)
    assert (found["target"], found["failures"]) == ("cuda", 0) and found["candidates"]
    labels = assert_made_up(tmp_path / ".fusemine" / "labels.sqlite")
    assert {x.sample.group.types["x0"].dtype for x in labels} == {"f32", "f16", "bf16"}

    client = MlflowClient(found["tracking_uri"])
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    candidate = next(each for each in runs if "rule_id" in each.data.params)
    client.set_tag(candidate.info.run_id, "review", "approved")
    assert run_json(tmp_path, "export", "-o", "out.rules", **gpu_host) == {"rules": 1}
    [rule] = fusemine.load_rules(tmp_path / "out.rules")
    assert (rule.id, rule.target) == (candidate.data.params["rule_id"], "cuda")
    assert "NOT A GPU" in rule.evidence.device and rule.evidence.types


@pytest.mark.slow
def test_the_check_brings_home_all_that_discover_and_evaluate_need(tmp_path, gpu_host, model):
    (tmp_path / "sitecustomize.py").write_text(_WITHOUT_LEARNING + _SMALL_PROBES)
    gpu_host["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    command = [sys.executable, "-c", _CHECK, model, "--out", "home", "--budget", "90"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | gpu_host, check=True)
    (tmp_path / "sitecustomize.py").write_text(_SMALL_PROBES)
    labels = assert_made_up(tmp_path / "home" / "labels.parquet")
    assert json.loads((tmp_path / "home" / "report.json").read_text())["baseline"].startswith("cuBLAS")

    found = run_json(tmp_path, "discover", model, *HOME)
    assert found["candidates"] and found["samples"] == len(labels)
    (tmp_path / "own.rules").write_text("rule all for cuda { pattern any -> any rewrite fuse }")
    at_home = os.pathsep.join(map(str, (ROOT, tmp_path)))
    judged = run_json(tmp_path, "evaluate", model, "--rules", "own.rules", *HOME, PYTHONPATH=at_home)
    assert judged["measured"] == 0 and "NOT A GPU" in judged["device"]
    assert judged["regret"]["rules"] < judged["regret"]["never"]
