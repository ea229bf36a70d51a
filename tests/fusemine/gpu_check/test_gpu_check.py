"""gpu-check's own logic, on the stand-in. Its times are made up, and stay in the test's folder."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest

from fusemine.gpu_check import __main__ as gpu_check
from fusemine.gpu_check import cases, collect, family_cases, isolation, kernel_tests, steps
from fusemine.gpu_check.findings import Finding
from fusemine.gpu_check.isolation import Setting, Step, each_case, findings_of
from gpu_profiler.backends.cuda.driver import has_gpu
from gpu_profiler.backends.cuda.open_device import open_cuda
from gpu_profiler.labels.parquet import read_labels
from kernelgen.cuda.kernel import cuda_kernel
from opgraph.fusion.families import FAMILIES
from opgraph.fusion.sample import op_by_op
from tests.cuda_harness.standing_in import stand_in
from tests.fusemine.running import ROOT
from tests.gpu_profiler.backends.cuda.test_device import SabotagedDevice
from tests.gpu_profiler.backends.cuda.zoo_kernels import EVERYTHING

__all__ = ["stand_in"]


def findings_in(folder):
    return json.loads((folder / "report.json").read_text())["findings"]


def test_no_gpu_is_a_clear_error(stand_in, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("STAND_IN_GPUS", "0")
    assert gpu_check.main(["--out", str(tmp_path / "out")]) == 1
    assert "no CUDA device answers" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_bad_rule_file_stops_it_before_the_gpu_is_used(tmp_path, capsys):
    (tmp_path / "bad.rules").write_text("rule {")
    assert gpu_check.main(["--out", str(tmp_path / "out"), "--rules", str(tmp_path / "bad.rules")]) == 1
    assert "bad.rules:1" in capsys.readouterr().err


def small_families(setting):
    """The real samples would take the harness hours."""
    groups = [family_cases.matmul_gelu("f32", 5, 8, 6), family_cases.embedding_sum("f32", 9, 4, 2, 3)]
    family_cases.family_samples = lambda: {group.family: op_by_op(group) for group in groups}
    yield from steps.each_family(setting)


def test_there_is_a_sample_of_each_family_and_each_has_kernels():
    samples = family_cases.family_samples().values()
    assert {sample.group.family for sample in samples} == set(FAMILIES) - {"pointwise", "reduce", "layout"}
    assert all(cuda_kernel(sample.group, EVERYTHING, tuned=False).variants for sample in samples)


@pytest.mark.slow
def test_every_step_that_needs_no_model_runs(stand_in, tmp_path, monkeypatch):
    quick = [
        replace(step, run=small_families) if step.run is steps.each_family else step
        for step in steps.STEPS
        if step.run not in (collect.label_models, collect.time_regions)
    ]
    monkeypatch.setattr(gpu_check, "check", partial(gpu_check.check, steps=quick))
    assert gpu_check.main(["--out", str(tmp_path), "--budget", "9000"]) == 0
    findings = findings_in(tmp_path)
    assert [*dict.fromkeys(one["step"] for one in findings)] == [*(s.title for s in quick), "Labels"]
    assert sum(one["remark"] == "right" for one in findings) == len(kernel_tests.tested_groups())
    assert sum("rival_us" in one["figures"] for one in findings) == 2 * len(cases.baseline_cases(1))
    families = [one["remark"] for one in findings if "fused_peak_mb" in one["figures"]]
    assert ["against cuBLAS" in remark for remark in families] == [True, False]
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
    [finding] = findings_in(tmp_path)
    assert finding["subject"] == "labels.sqlite" and f"discover --workspace {tmp_path}" in finding["remark"]
    assert read_labels(tmp_path / "labels.sqlite") == ([], {})


def cases_that_go_wrong(setting):
    def run(name, go_wrong):
        go_wrong()
        yield Finding(name, {"process": os.getpid()})

    ways = {"a": int, "raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": lambda: time.sleep(600)}
    return each_case(setting, {**ways, "b": int}, run)


@pytest.mark.slow
def test_each_case_runs_whatever_became_of_the_last(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "CASE_S", 2)
    setting = Setting(open_cuda(0, tmp_path), [], tmp_path, time.monotonic() + 900)
    findings = list(findings_of(Step("cases", cases_that_go_wrong, 1), setting))
    assert [one.subject for one in findings if one.failed] == ["raises", "dies", "hangs"]
    assert len({one.figures["process"] for one in findings if not one.failed}) == 2


def sabotaged_tests(setting):
    groups = {"illegal access": cases.bias_relu("f32", 5, 8), "next": cases.bias_relu("f32", 2, 4)}
    kernel_tests.tested_groups = lambda: groups
    return kernel_tests.verify_kernels(replace(setting, device=SabotagedDevice(**vars(setting.device))))


@pytest.mark.slow
def test_the_gpu_tests_go_on_after_a_crash_and_the_report_shows_it_whole(stand_in, tmp_path):
    assert (
        gpu_check.check(open_cuda(0, tmp_path), [], tmp_path, 900, [Step("tests", sabotaged_tests, 1)]) == 1
    )
    crashed, following, _ = findings_in(tmp_path)
    assert "700" in crashed["remark"] and following["remark"] == "right"
    report = (tmp_path / "report.md").read_text()
    assert all(part in report for part in ("Traceback", "NVRTC's log", "fm_store(4096 + &v"))


def test_a_wrong_kernel_fails_the_gpu_tests(stand_in, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(kernel_tests, "tested_groups", lambda: {"relu": cases.bias_relu("f32", 2, 4)})
    monkeypatch.setattr(stand_in.RawKernel, "__call__", lambda *_: None)
    folder = tmp_path_factory.getbasetemp()
    _, finding = kernel_tests.verify_kernels(
        Setting(open_cuda(0, folder), [], folder, time.monotonic() + 900)
    )
    assert finding.failed and "mismatch" in finding.remark


@pytest.mark.gpu
@pytest.mark.slow
def test_every_schedule_on_a_real_gpu(tmp_path):
    if not has_gpu():
        pytest.skip("no GPU")
    findings = list(
        findings_of(steps.STEPS[0], Setting(open_cuda(0, tmp_path), [], tmp_path, time.monotonic() + 600))
    )
    assert [one for one in findings if one.failed] == [] and len(findings) == len(
        kernel_tests.tested_groups()
    )


def test_it_starts_with_little_but_cupy():
    absent = "pyarrow typer rich networkx pandas scipy sklearn xgboost mlflow lark pytest onnxruntime"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); "
    script += "import fusemine.gpu_check.__main__; assert 'onnx' not in sys.modules; "
    script += "import discovery.sampling.label_budget, gpu_profiler.measure.timing_process; "
    script += "del sys.modules['networkx']; "
    script += "import discovery.evaluation.evaluator, fusemine.gpu_check.likely_policies"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
