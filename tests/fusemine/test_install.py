"""Installs as a user does, and runs outside the checkout. pip needs its index for this."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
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
ON_A_CLUSTER = """
import distributed, fusemine
local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
with distributed.LocalCluster(n_workers=1, processes=False, **local) as one:
    assert fusemine.discover("small.onnx", target="cpu", budget_s=20, scheduler=one.scheduler_address).samples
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


def lowest_versions():
    """Each declared floor, as a pin."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["cluster"], *extras["onnxscript"]]
    return "".join("{}=={}\n".format(*re.match(r"([\w-]+).*?>=([\d.]+)", each).groups()) for each in declared)


def test_the_lowest_declared_versions_do_the_main_job(tmp_path):
    repository = repository_of_the_checkout(tmp_path / "repository")
    environment, home = tmp_path / "environment", tmp_path / "home"
    python, fusemine = environment / "bin" / "python", environment / "bin" / "fusemine"
    home.mkdir()
    (home / "lowest.txt").write_text(lowest_versions())
    output_of(home, program("python3.11", "-c", "import ensurepip"), "-m", "venv", environment)
    try:
        wanted = f"{repository}[cluster,onnxscript]"
        output_of(home, python, "-m", "pip", "install", "--no-compile", "-c", "lowest.txt", wanted)
        use(home, environment)
        for words in (["--help"], ["rules", "approve", "--help"]):
            assert "Usage" in output_of(home, fusemine, *words)
        shutil.rmtree(home / ".fusemine")
        output_of(home, python, "-c", ON_A_CLUSTER)
        (home / ".fusemine" / "workspace.json").write_text(
            '{"format": 1, "regression_models": ["../small.onnx"]}'
        )
        (home / "mine.rules").write_text("rule mine for cpu { pattern pointwise -> pointwise rewrite fuse }")
        [queued] = json.loads(output_of(home, fusemine, "rules", "propose", "mine.rules", "--json"))
        output_of(home, fusemine, "rules", "approve", queued["id"])
        output_of(home, fusemine, "labels", "export", "labels.parquet")
        output_of(home, fusemine, "export", "--format", "onnxscript", "-o", "exported.py")
        output_of(
            home,
            python,
            "-c",
            "import onnx, exported; assert exported.rewrite(onnx.load('small.onnx')).functions",
        )
    finally:
        shutil.rmtree(environment)
