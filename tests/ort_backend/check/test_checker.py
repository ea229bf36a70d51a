import onnx_ir as ir
import pytest

from hostutil.worker import Worker
from ort_backend.check import checker
from ort_backend.check.crash_recovery import Attempts
from ort_backend.load.load_model import load_model
from ort_backend.load.optimize_model import optimise_model
from tests.ort_backend.applied import fuse_all, rows, saved


def calls_to(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_apply_starts_one_child_and_converts_only_the_files_that_it_reads(tmp_path, monkeypatch):
    path = saved(rows(), tmp_path / "m.onnx")
    children = calls_to(monkeypatch, Worker, "__init__")
    views = calls_to(monkeypatch, ir.serde, "deserialize_model")
    assert fuse_all(path).library
    assert (len(children), len(views)) == (1, 2)


@pytest.mark.parametrize("level", ["none", "all"])
def test_the_session_that_optimises_gives_the_outputs_of_the_original(tmp_path, monkeypatch, level):
    further_sessions = calls_to(monkeypatch, checker, "checking_session")
    monkeypatch.setattr("ort_backend.load.ort_optimizer.resource.setrlimit", lambda *_: None)
    child = checker._Child(Attempts(tmp_path / "step"))
    optimised = optimise_model(
        load_model(saved(rows(), tmp_path / "m.onnx"), level, {}), tmp_path / "d", child
    )
    assert (optimised.dims, further_sessions) == ({"batch": 1}, [])
