"""Runs the command line as a user does: in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ABSENT_ON_GPU_HOSTS = (
    *("xgboost", "mlflow", "lark", "onnx_shape_inference", "scipy", "sklearn"),
    *("matplotlib", "pandas", "rich", "pyarrow"),
)
_BLOCKER = """
import sys
class Blocker:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in {names!r}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Blocker())
"""


def start(folder, *words, without=(), **variables):
    """`without` names modules that the process, and its children, cannot import."""
    paths = [ROOT]
    if without:
        paths.append(folder.with_name(f"{folder.name}-blocker"))
        paths[-1].mkdir(exist_ok=True)
        (paths[-1] / "sitecustomize.py").write_text(_BLOCKER.format(names=tuple(without)))
    environment = {name: value for name, value in os.environ.items() if name != "FUSEMINE_WORKSPACE"}
    return subprocess.Popen(
        [sys.executable, "-m", "fusemine", *map(str, words)],
        cwd=folder,
        env={**environment, "PYTHONPATH": os.pathsep.join(map(str, paths)), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(folder, *words, **options):
    process = start(folder, *words, **options)
    out, err = process.communicate()
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def run_json(folder, *words, **options):
    done = run(folder, *words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout, parse_constant=_refuse)


def error_of(folder, *words, **options):
    done = run(folder, *words, **options)
    assert done.returncode != 0
    return done.stderr


def write_graph(path, signature, body):
    path.write_text(f'<ir_version: 9, opset_import: ["" : 18]>\ng {signature} {{\n{body}\n}}\n')
    return path


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
