import json

import pytest

from fusemine.api import doctor
from tests.cuda_harness.standing_in import machine, stand_in
from tests.fusemine.running import run

__all__ = ["machine", "stand_in"]


def by_name(folder):
    return {check.name: check for check in doctor.checkup(folder)}


def test_a_machine_without_a_gpu_is_healthy_and_nothing_is_made(tmp_path, machine):
    machine()
    checks = by_name(tmp_path / "workspace")
    assert "fault" not in {check.status for check in checks.values()}
    assert (checks["compiler"].status, checks["driver"].status) == ("ok", "absent")
    assert "NVIDIA's driver" in checks["driver"].remedy
    assert not list(tmp_path.iterdir())


def test_every_fault_is_reported_with_its_remedy(tmp_path):
    (tmp_path / ".fusemine").mkdir()
    (tmp_path / ".fusemine" / "workspace.json").write_text("{")
    done = run(tmp_path, "doctor", "--json", without=["cupy"], CC="no-such-compiler")
    assert done.returncode == 1
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert (checks["compiler"]["status"], checks["workspace"]["status"]) == ("fault", "fault")
    assert "apt install" in checks["compiler"]["remedy"]
    assert "workspace.json" in checks["workspace"]["found"]
    assert "pip install" in checks["cupy"]["remedy"]


def test_a_compiler_without_headers_and_damaged_files_are_faults(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -nostdinc")
    (tmp_path / "labels.sqlite").write_text("no database, though long enough to be one" * 20)
    (tmp_path / "library.rules").write_text("rule {")
    checks = by_name(tmp_path)
    for name, cause in {
        "compiler": "math.h",
        "labels": "labels.sqlite",
        "library": "library.rules:1",
    }.items():
        assert checks[name].status == "fault"
        assert cause in checks[name].found


@pytest.mark.parametrize(
    ("answers", "status", "found"),
    [
        ({"sms": (80, 90)}, "ok", "CUDA 12.8, 2 GPUs"),
        ({"error": 100}, "absent", "no GPU"),
        ({"error": 803}, "fault", "error 803"),
        ({"version": 11080}, "fault", "only CUDA 11.8"),
        ({"has_card": True}, "fault", "no CUDA driver"),
    ],
)
def test_the_drivers_answers_are_told_apart(tmp_path, machine, answers, status, found):
    machine(**answers)
    driver = by_name(tmp_path)["driver"]
    assert driver.status == status
    assert found in driver.found


def test_it_names_the_baseline_that_labels_would_have(tmp_path, machine, stand_in):
    machine(version=13000)
    assert "cuBLAS 13.0.0, cuDNN 9.0.0, TF32, on STAND-IN" in by_name(tmp_path)["cupy"].found
