"""Nothing leaks, and no file is lost, whatever is mistyped or killed."""

import os
import signal
import subprocess
import sys
import time

import pytest

from fusemine import FusemineError
from fusemine.cli import export, labels, library
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.labels.store import LabelStore
from rule_export.language.printer import format_rules
from rule_export.library.library import Library
from tests.discovery.review.made_up import RULES, basis_of
from tests.fusemine.running import ROOT, start
from tests.ort_backend.applied import rows, saved

WATCHER = """
import os, sys
SWITCHES = {"onnxruntime": ("ORT_DISABLE_TELEMETRY", "1"), "mlflow": ("MLFLOW_DISABLE_TELEMETRY", "true")}
class Watcher:
    def find_spec(self, name, *_):
        if name in SWITCHES:
            variable, off = SWITCHES[name]
            with open(os.environ["WATCHED"], "a") as log:
                print(name, os.environ.get(variable) == off, file=log)
            os.environ[variable] = off
sys.meta_path.insert(0, Watcher())
"""


@pytest.mark.parametrize(
    "program",
    [
        "import fusemine; fusemine.apply('m.onnx', 'fast.onnx', rules=[])",
        "import ort_backend.sessions",
        "import gpu_profiler.backends.cpu.ort_session",
        # As a cluster's worker does.
        "from discovery.mining.mine_file import miner_version; miner_version(True)",
        "import discovery.review.mlflow_store, mlflow",
    ],
)
def test_telemetry_is_off_before_the_import_that_reads_its_switch(tmp_path, program):
    saved(rows(), tmp_path / "m.onnx")
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    environment |= {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "WATCHED": str(tmp_path / "log")}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert {line.split()[1] for line in (tmp_path / "log").read_text().splitlines()} == {"True"}


@pytest.mark.parametrize("format_name", ["rules", "json", "onnxscript", "tvm"])
@pytest.mark.parametrize("is_there", [False, True])
def test_the_wrong_workspace_empties_no_export(tmp_path, format_name, is_there):
    workspace, good = Workspace.at(tmp_path / "typo"), tmp_path / "good"
    if is_there:
        workspace.create()
    good.write_text("rules")
    with pytest.raises(FusemineError, match="typo"):
        export.export(workspace, format_name, good)
    with pytest.raises(FusemineError, match="typo"):
        labels.export(workspace, good)
    assert good.read_text() == "rules" and workspace.root.exists() == is_there


def test_a_missing_workspace_is_named_and_not_made(tmp_path, capsys):
    workspace = Workspace.at(tmp_path / "typo")
    for command in (lambda: export.export(workspace), lambda: library.rollback(workspace, "0")):
        with pytest.raises(FusemineError, match="typo: no workspace is here"):
            command()
    assert not capsys.readouterr().out and not workspace.root.exists()
    with pytest.raises(FusemineError, match="~nobody-at-all"):
        Workspace.at("~nobody-at-all/work")


def test_a_library_that_was_emptied_empties_its_export_and_a_private_one_stays_private(tmp_path):
    workspace, file = Workspace.at(tmp_path), tmp_path / "team.rules"
    Library(workspace.library).change(add=RULES, who="Ada", why="a start")
    workspace.library.chmod(0o600)
    export.export(workspace, "rules", file)
    library.rollback(workspace)
    export.export(workspace, "rules", file)
    assert file.read_text() == format_rules([])
    assert not any(each.stat().st_mode & 0o077 for each in (file, *tmp_path.glob("*/000002*")))


def test_labels_replace_only_an_earlier_export(tmp_path):
    workspace = Workspace.at(tmp_path / "work")
    workspace.create()
    with LabelStore(workspace.labels) as store:
        store.add(basis_of(RULES[0]).labels["label"].iloc[0])
    for name in ("latencies.csv", "latencies", "latencies.parquet"):
        (tmp_path / name).write_text("rule,device")
        with pytest.raises(FusemineError, match=name):
            labels.export(workspace, tmp_path / name)
        assert (tmp_path / name).read_text() == "rule,device"
    with pytest.raises(FusemineError, match="no Parquet"):
        labels.export(workspace, tmp_path / "new.CSV")
    for _ in range(2):
        assert labels.export(workspace, tmp_path / "labels.pq") == {"labels": 1}


def test_the_cache_is_its_owner_s_alone(tmp_path):
    workspace = Workspace.at(tmp_path)
    workspace.create()
    (tmp_path / "cache").mkdir(0o755)
    with workspace.cache() as cache:
        assert cache == tmp_path / "cache" and not cache.stat().st_mode & 0o077


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize(
    "words", [("apply", "m.onnx", "-o", "fast.onnx"), ("bench", shipped.ZOO / "lstm.onnx")]
)
def test_no_copy_of_the_weights_outlasts_a_signal_and_the_next_run(tmp_path, ending, words):
    saved(rows(), tmp_path / "m.onnx")
    running = start(tmp_path, *words, "--fuse-all", TMPDIR=str(tmp_path))
    while not any(".data" in name for _, _, names in os.walk(tmp_path) for name in names):
        assert running.poll() is None
        time.sleep(0.01)
    running.send_signal(ending)
    running.communicate()
    assert bool(list(tmp_path.glob(".fusemine-*"))) == (ending == signal.SIGKILL)
    start(tmp_path, "apply", "m.onnx", "-o", "other.onnx", "--no-starter", TMPDIR=str(tmp_path)).communicate()
    assert not list(tmp_path.glob(".fusemine-*"))
