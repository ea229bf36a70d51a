"""Installs as a user does, and runs outside the checkout. pip needs its index for this."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fusemine.running import ROOT
from tests.programs import program

pytestmark = pytest.mark.slow

NOT_SOURCES = shutil.ignore_patterns(".*", "__pycache__", "dist", "gpu-check", "tests")
RUNS_THE_SAME = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./fast.so")
feeds = {"x": numpy.random.default_rng(0).standard_normal((256, 1024), numpy.float32)}
[fused], [stock] = (onnxruntime.InferenceSession(m, options).run(None, feeds) for m in sys.argv[1:])
numpy.testing.assert_allclose(fused, stock, rtol=1e-4, atol=1e-5)
"""
WRITES_A_MODEL = """
import onnx
model = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["" : 18]>
g (float[256, 1024] x) => (float[256, 1024] y) { t = Tanh(x)  s = Add(t, x)  y = Mul(s, t) }''')
onnx.save(model, "small.onnx")
"""


def output_of(folder, *words):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "FUSEMINE_WORKSPACE")}
    done = subprocess.run(list(map(str, words)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def repository_of_the_checkout(folder):
    """With its uncommitted changes."""
    shutil.copytree(ROOT, folder, ignore=NOT_SOURCES)
    shutil.copy(ROOT / ".gitignore", folder)
    git = [program("git", "--version"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "all"]):
        output_of(folder, *git, *words)
    return folder


def files_in(folder):
    return {p.relative_to(folder) for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}


def use(home, environment):
    def fusemine(*words):
        return json.loads(output_of(home, environment / "bin" / "fusemine", *words, "--json"))

    python = environment / "bin" / "python"
    package = Path(output_of(home, python, "-c", "import fusemine; print(fusemine.__path__[0])").strip())
    assert package.is_relative_to(environment)
    assert files_in(package / "data") == files_in(ROOT / "data")
    for name in (path.parent.name for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests"):
        assert files_in(package.with_name(name)) >= files_in(ROOT / name)

    assert {check["name"]: check["status"] for check in fusemine("doctor")["checks"]}["compiler"] == "ok"
    output_of(home, python, "-c", WRITES_A_MODEL)
    assert fusemine("apply", "small.onnx", "-o", "fast.onnx")["groups"] >= 1
    output_of(home, python, "-c", RUNS_THE_SAME, "fast.onnx", "small.onnx")
    assert fusemine("time", "small.onnx", "--target", "cpu")["fused_us"] > 0
    found = fusemine("discover", "--target", "cpu", "--budget", 0)
    assert found["samples"] > 1000
    assert len(fusemine("rules", "list")) >= found["candidates"] > 10


@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_a_wheel_and_a_git_url_work_outside_the_checkout(tmp_path, version):
    python = program(f"python{version}", "-c", "import ensurepip")
    repository = repository_of_the_checkout(tmp_path / "repository")
    environment, home = tmp_path / "environment", tmp_path / "home"
    home.mkdir()
    output_of(home, sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    output_of(home, python, "-m", "venv", environment)
    pip = [environment / "bin" / "python", "-m", "pip"]
    try:
        for source in (wheel, f"git+{repository.as_uri()}"):
            output_of(home, *pip, "uninstall", "--yes", "fusemine")
            output_of(home, *pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", source)
            use(home, environment)
    finally:
        shutil.rmtree(environment)  # A gigabyte, and pytest keeps its last three folders.
