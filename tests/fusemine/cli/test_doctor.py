import json
import subprocess

import pytest

from fusemine.api import doctor
from tests.fusemine.running import run


def by_name(folder):
    return {check.name: check for check in doctor.checkup(folder)}


def driver_that(tmp_path, monkeypatch, error, gpus):
    source = f"""
        int cuInit(int flags) {{ return {error}; }}
        int cuDriverGetVersion(int *version) {{ *version = 12080; return 0; }}
        int cuDeviceGetCount(int *count) {{ *count = {gpus}; return 0; }}"""
    library = tmp_path / "driver.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=source.encode(), check=True
    )
    monkeypatch.setattr(doctor, "_DRIVER", str(library))


def test_a_machine_without_a_gpu_is_healthy_and_nothing_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_DRIVER", str(tmp_path / "absent.so"))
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
    ("error", "gpus", "status", "found"),
    [(0, 2, "ok", "CUDA 12.8, 2 GPUs"), (100, 0, "absent", "no GPU"), (803, 0, "fault", "error 803")],
)
def test_the_drivers_answers_are_told_apart(tmp_path, monkeypatch, error, gpus, status, found):
    driver_that(tmp_path, monkeypatch, error, gpus)
    driver = by_name(tmp_path)["driver"]
    assert driver.status == status
    assert found in driver.found
