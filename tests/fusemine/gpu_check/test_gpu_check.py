"""gpu-check's own logic, on the stand-in. Its times are made up, and stay in the test's folder."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fusemine.gpu_check import __main__ as gpu_check
from fusemine.gpu_check import cases, family_cases, steps
from fusemine.gpu_check.findings import Finding
from fusemine.gpu_check.isolation import Setting, Step
from gpu_profiler.backends.cuda.device import driver_answers, open_cuda
from gpu_profiler.labels.parquet import read_labels
from kernelgen.cuda.kernel import cuda_kernel
from opgraph.fusion.families import FAMILIES
from opgraph.fusion.sample import op_by_op
from tests.cuda_harness.standing_in import stand_in

__all__ = ["stand_in"]

MODEL = Path(__file__).parents[2] / "cases" / "attention" / "scaled_softmax.onnxtxt"


def findings_in(folder):
    return json.loads((folder / "report.json").read_text())["findings"]


def test_no_gpu_is_a_clear_error(stand_in, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("STAND_IN_GPUS", "0")
    assert gpu_check.main(["--out", str(tmp_path / "out")]) == 1
    assert "no CUDA device answers" in capsys.readouterr().err and not (tmp_path / "out").exists()


def small_families(setting):
    """The real samples would take the harness hours."""
    groups = [family_cases.matmul_gelu("f32", 5, 8, 6), family_cases.embedding_sum("f32", 9, 4, 2, 3)]
    family_cases.family_samples = lambda: {group.family: op_by_op(group) for group in groups}
    yield from steps.each_family(setting)


def test_there_is_a_sample_of_each_family_and_each_has_kernels():
    samples = family_cases.family_samples().values()
    assert {sample.group.family for sample in samples} == set(FAMILIES) - {"pointwise", "reduce", "layout"}
    assert all(cuda_kernel(sample.group, tuned=False, cublas=True).variants for sample in samples)


@pytest.mark.slow
def test_every_step_runs(stand_in, tmp_path, monkeypatch):
    quick = [
        replace(step, run=small_families) if step.run is steps.each_family else step for step in steps.STEPS
    ]
    monkeypatch.setattr(gpu_check, "check", partial(gpu_check.check, steps=quick))
    assert gpu_check.main([str(MODEL), "--out", str(tmp_path), "--budget", "3000"]) == 0
    findings = findings_in(tmp_path)
    assert [*dict.fromkeys(one["step"] for one in findings)] == [*(s.title for s in steps.STEPS), "Labels"]
    assert sum(one["remark"] == "right" for one in findings) == len(steps.tested_groups())
    assert sum("rival_us" in one["figures"] for one in findings) == 2 * len(cases.baseline_cases(1))
    families = [one["remark"] for one in findings if "fused_peak_mb" in one["figures"]]
    assert ["without Tensor Cores" in remark for remark in families] == [True, False]
    labels, origins = read_labels(tmp_path / "labels.parquet")
    assert labels and all("NOT A GPU" in label.device.name and origins[label.sample.key] for label in labels)
    assert "NOT A GPU" in (tmp_path / "report.md").read_text()


def raises(setting):
    yield Finding("before raising")
    raise ValueError("broken")


def dies(setting):
    yield Finding("before dying")
    os._exit(3)


def hangs(setting):
    time.sleep(600)
    yield Finding("never")


def works(setting):
    yield Finding("last", {"answer_us": 42})


@pytest.mark.slow
def test_a_failing_step_loses_no_other(stand_in, tmp_path):
    failing = [Step("a", raises, 1), Step("b", dies, 1), Step("c", hangs, 0.005), Step("d", works, 1)]
    assert gpu_check.check(open_cuda(0, tmp_path), [], tmp_path, 100, failing) == 3
    assert [(one["step"], one["remark"] or one["subject"]) for one in findings_in(tmp_path)][:-1] == [
        ("a", "before raising"),
        ("a", "ValueError: broken"),
        ("b", "before dying"),
        ("b", "the process that ran it died: exit status 3"),
        ("c", "the step ran out of time"),
        ("d", "last"),
    ]


def test_without_pyarrow_the_store_is_what_to_import(stand_in, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert gpu_check.check(open_cuda(0, tmp_path), [], tmp_path, 100, []) == 0
    assert f"labels import {tmp_path / 'labels.sqlite'}" in findings_in(tmp_path)[0]["remark"]
    assert read_labels(tmp_path / "labels.sqlite") == ([], {})


def test_a_wrong_kernel_fails_the_gpu_tests(stand_in, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(steps, "tested_groups", lambda: {"relu": cases.bias_relu("f32", 2, 4)})
    monkeypatch.setattr(stand_in.RawKernel, "__call__", lambda *_: None)
    folder = tmp_path_factory.getbasetemp()
    [finding] = steps.verify_kernels(Setting(open_cuda(0, folder), [], folder, time.monotonic() + 100))
    assert finding.failed and "mismatch" in finding.remark


@pytest.mark.gpu
@pytest.mark.slow
def test_every_schedule_on_a_real_gpu(tmp_path):
    if not driver_answers():
        pytest.skip("no GPU")
    findings = steps.verify_kernels(Setting(open_cuda(0, tmp_path), [], tmp_path, time.monotonic() + 300))
    assert [one.remark for one in findings] == ["right"] * len(steps.tested_groups())


def test_it_starts_with_little_but_cupy():
    absent = "pyarrow typer rich networkx pandas scipy sklearn xgboost mlflow lark pytest onnxruntime"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); "
    script += "import fusemine.gpu_check.__main__; assert 'onnx' not in sys.modules; "
    script += "import discovery.sampling.label_budget, gpu_profiler.measure.timing_process"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=MODEL.parents[2])
