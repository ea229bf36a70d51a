import json
import subprocess
import sys

import pytest

from fusemine.api.dims import parse_dims
from fusemine.terminal import console, progress
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from tests.fusemine.running import ROOT, error_of, run, run_json, write_graph

HEAVY = ("numpy", "onnx", "onnx_ir", "pandas", "mlflow", "lark", "rich", "sympy")


def test_help_names_every_command_and_imports_nothing_heavy(tmp_path):
    done = run(tmp_path, "--help", without=HEAVY)
    commands = {line.split()[0] for line in done.stdout.partition("Commands:\n")[2].splitlines()}
    assert commands == {
        *("discover", "mine", "profile", "labels", "time", "kernel"),
        *("review", "rules", "export", "apply", "explain", "bench", "evaluate", "doctor"),
    }


def test_json_is_alone_on_standard_output_and_strict():
    script = """
import ctypes, os, numpy, pathlib
from fusemine.terminal.console import json_output
with json_output() as emit:
    print("python")
    os.system("echo child")
    ctypes.CDLL(None).puts(b"buffered C")
    emit({"a": [float("nan"), numpy.float32("inf"), numpy.int64(3)], "b": pathlib.Path("p")})
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert json.loads(done.stdout) == {"a": [None, None, 3], "b": "p"}
    assert done.stderr.splitlines() == ["python", "child", "buffered C"]


def test_names_stay_text(capsys):
    console.table(["name", ">n"], [["[red]é\x1b[2J\u202e\nx", 7]])
    assert capsys.readouterr().out.splitlines()[1] == r"[red]é\x1b[2J\u202e x  7"


def test_a_log_gets_few_progress_lines_with_the_time_left(capsys, monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with progress.ProgressLine() as report:
        for done in range(100):
            report("labelling", done, 100, f"{done} measured")
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "labelling: 20% (1 min 20 s left) 20 measured"
    assert lines[4:] == ["labelling: done in 1 min 40 s"]


def test_dims_are_read():
    assert parse_dims(["batch=8", "a=b + 1 = 3", "batch=8"]) == {"batch": 8, "a=b + 1": 3}


@pytest.mark.parametrize("given", ["n", "n=", "=3", "n=0", "n=-1", "n=1.5", "n=²", f"n={2**63}", "n=1 n=2"])
def test_bad_dims_are_refused(given):
    with pytest.raises(FusemineError, match="--dim"):
        parse_dims(given.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("discover --target tpu", "tpu"),
        ("discover --budget -1", "--budget"),
        pytest.param("discover --budget inf", "budget inf", marks=pytest.mark.slow),
        ("discover --seed -1", "--seed"),
        ("profile --threads 0", "--threads"),
        ("profile --device -1", "--device"),
        ("discover absent.onnx", "absent.onnx"),
        pytest.param("labels import absent.parquet", "absent.parquet", marks=pytest.mark.slow),
        ("export --format yaml -o out", "unknown; use"),
        pytest.param("export -o out.rules", "no workspace is here", marks=pytest.mark.slow),
        pytest.param("export -o .fusemine/labels.sqlite", "part of the workspace", marks=pytest.mark.slow),
        pytest.param("rules approve abc", "'abc'", marks=pytest.mark.slow),
        pytest.param("review", "no candidates", marks=pytest.mark.slow),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, words, cause):
    assert cause in error_of(tmp_path, *words.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_output_in_a_missing_folder_is_named(tmp_path):
    Workspace(tmp_path / ".fusemine").create()
    assert "absent/out.rules" in error_of(tmp_path, "export", "-o", "absent/out.rules")
    assert not (tmp_path / "absent").exists()


def test_a_missing_library_is_named(tmp_path):
    assert "needs the Python module numpy" in error_of(tmp_path, "mine", without=["numpy"])


@pytest.mark.slow
def test_mine_skips_bad_files_and_states_default_sizes(tmp_path):
    write_graph(tmp_path / "a.onnxtxt", "(float[N, 8] x) => (float[N, 8] y)", "t = Exp(x)\ny = Neg(t)")
    (tmp_path / "bad \x1b[2J.onnx").write_text("no model")
    done = run(tmp_path, "mine", ".", "--json")
    found = json.loads(done.stdout)
    assert (found["models"], found["groups"], found["families"]) == (1, 1, {"pointwise": 1})
    assert [bad["path"] for bad in found["skipped"]] == ["bad \x1b[2J.onnx"]
    assert "default sizes N=" in done.stderr
    assert "\x1b" not in done.stderr
    again = run(tmp_path, "mine", ".", "--json")
    assert again.stdout == done.stdout
    assert "From the cache: 1 of 1 model." in again.stderr


@pytest.mark.slow
def test_reading_an_absent_workspace_needs_no_mlflow_and_makes_none(tmp_path):
    assert run_json(tmp_path, "rules", "list", without=["mlflow"]) == []
    assert run_json(tmp_path, "export", without=["mlflow"]) == {"rules": 0}
    assert not list(tmp_path.iterdir())
