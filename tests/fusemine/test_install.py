"""Installs as a user does, and runs outside the checkout. It needs the package index."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from fusemine.workspace.shipped import ZOO_CORE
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
    assert fusemine.discover("small.onnx", target="cpu", budget_s=40, scheduler=one.scheduler_address).samples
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


@contextmanager
def environment_for(folder, version, constraints, source):
    """Has what `source` depends on, from uv, which is ten times as quick. fusemine is left to pip."""
    environment = folder / "environment"
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", environment / "bin" / "python"]
    output_of(folder, program(f"python{version}", "-c", "import ensurepip"), "-m", "venv", environment)
    try:
        output_of(folder, *uv, "-c", constraints, source)
        yield environment
    finally:
        shutil.rmtree(environment)  # A gigabyte, and pytest keeps its last three folders.


def pip_install(environment, constraints, source):
    """Gives the content of each file that was installed, but for the notes on where it came from."""
    pip = [environment / "bin" / "python", "-m", "pip"]
    output_of(environment, *pip, "uninstall", "--yes", "fusemine")
    output_of(environment, *pip, "install", "--no-compile", "-c", constraints, source)
    [record] = environment.glob("lib/*/site-packages/fusemine-*.dist-info/RECORD")
    names = {line.split(",")[0] for line in record.read_text().splitlines()}
    return {
        n: (record.parents[1] / n).read_bytes()
        for n in names
        if not n.endswith(("/RECORD", "/direct_url.json"))
    }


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
    assert fusemine("apply", "small.onnx", "-o", "fast.onnx", "--no-measure")["groups"] >= 1
    output_of(home, python, "-c", RUNS_THE_SAME, "fast.onnx", "small.onnx")
    assert fusemine("time", "small.onnx", "--target", "cpu")["fused_us"] > 0
    core = [package / "data" / "zoo" / path.name for path in ZOO_CORE]
    found = fusemine("discover", *core, "--target", "cpu", "--budget", 0)
    assert found["samples"] > 1000
    assert len(fusemine("rules", "list")) >= found["candidates"] > 10


@pytest.mark.parametrize(("version", "used"), [("3.11", "wheel"), ("3.12", "git")])
def test_a_wheel_and_a_git_url_work_outside_the_checkout(tmp_path, version, used):
    """Both install the same bytes, so each Python runs one of them."""
    repository, home = repository_of_the_checkout(tmp_path / "repository"), tmp_path / "home"
    home.mkdir()
    output_of(
        home, sys.executable, "-m", "build", "--installer", "uv", "--outdir", tmp_path / "dist", repository
    )
    [wheel] = (tmp_path / "dist").glob("*.whl")
    git, constraints = f"git+{repository.as_uri()}", ROOT / "constraints.txt"
    with environment_for(tmp_path, version, constraints, wheel) as environment:
        sources = (git, wheel) if used == "wheel" else (wheel, git)
        first, last = (pip_install(environment, constraints, source) for source in sources)
        assert [name for name in first | last if first.get(name) != last.get(name)] == []
        use(home, environment)


def lowest_versions():
    """Each declared floor, as a pin."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["cluster"], *extras["onnxscript"]]
    return "".join("{}=={}\n".format(*re.match(r"([\w-]+).*?>=([\d.]+)", each).groups()) for each in declared)


def test_the_lowest_declared_versions_do_the_main_job(tmp_path):
    wanted = f"{repository_of_the_checkout(tmp_path / 'repository')}[cluster,onnxscript]"
    home, lowest = tmp_path / "home", tmp_path / "lowest.txt"
    home.mkdir()
    lowest.write_text(lowest_versions())
    with environment_for(tmp_path, "3.11", lowest, wanted) as environment:
        python, fusemine = environment / "bin" / "python", environment / "bin" / "fusemine"
        pip_install(environment, lowest, wanted)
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
