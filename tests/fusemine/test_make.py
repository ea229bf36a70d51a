"""What `make` would run. Nothing is installed."""

import os
import shutil
import subprocess

import pytest

from tests.cuda_harness.standing_in import fake_driver
from tests.fusemine.running import ROOT


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "LD_LIBRARY_PATH": str(tmp_path)}
    return lambda *words: subprocess.run(
        ["make", *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def test_variables_pass_through(make):
    planned = make("-n", "discover", "MODELS=a.onnx zoo", "TARGET=cpu", "BUDGET=5").stdout
    assert ".venv/bin/fusemine discover a.onnx zoo --target cpu --budget 5\n" in planned


def test_a_missing_compiler_stops_it_before_the_install(make, tmp_path):
    done = make("discover", "TARGET=cpu", "CC=no-such-compiler")
    assert done.returncode != 0
    assert "apt install" in done.stdout
    assert not (tmp_path / ".venv").exists()


def test_changed_pins_install_again(make, tmp_path):
    (tmp_path / ".venv").mkdir()
    make("--touch", "lint")
    assert "pip install" not in make("-n", "test").stdout
    (tmp_path / "constraints.txt").write_text("numpy==2.0.0\n")
    assert "pip install" in make("-n", "test").stdout


@pytest.mark.parametrize(("version", "extras"), [(13000, "[cuda]"), (12040, "[cuda12]"), (11080, "")])
def test_the_driver_chooses_the_extra(make, tmp_path, version, extras):
    fake_driver(tmp_path, version)
    assert f"-e '.{extras}'" in make("-n", "discover").stdout


def test_gpu_check_installs_nothing(make):
    planned = make("-n", "gpu-check", "OUT=my report").stdout
    assert '--out "my report"' in planned
    assert "venv" not in planned


def test_uv_installs_only_when_asked_for(make):
    assert "uv pip install" not in make("-n", "test").stdout
    assert "uv pip install" in make("-n", "test", "INSTALLER=uv").stdout
