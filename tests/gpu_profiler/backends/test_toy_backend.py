"""A whole backend in one file: kernels are NumPy's, run for real, and a discovery learns from their times."""

import time
from dataclasses import dataclass

import numpy as np
import pytest

import fusemine
from fusemine.cli import kernel
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.backend import Backend
from gpu_profiler.labels.label import DeviceInfo, KernelInfo
from gpu_profiler.measure.guarded_buffers import HostMemory
from gpu_profiler.measure.timer_lock import HOST
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.tensors import DTYPES
from opgraph.targets import TARGETS, Limits, Target
from tests.fusemine.running import ROOT, write_graph


@dataclass(frozen=True)
class Kernel:
    hash: str


class Side:
    def __init__(self, arena, calls):
        self.arena, self.calls = arena, calls
        self.kernels = [KernelInfo(call.kernel.hash) for call in calls]

    def time_us(self, repeats):
        started = time.perf_counter()
        for call in self.calls * repeats:
            group = call.group
            arrays = {
                name: self.arena.read(offset, group.types[name].nbytes).view(DTYPES[group.types[name].dtype])
                for name, offset in zip((*group.inputs, *group.outputs), call.offsets, strict=True)
            }
            feeds = {name: arrays[name].reshape(group.types[name].extents) for name in group.inputs}
            for name, result in zip(group.outputs, evaluate(group, feeds), strict=True):
                arrays[name][:] = result.ravel()
        return (time.perf_counter() - started) * 1e6 / repeats


class Arena(HostMemory):
    def bind_sides(self, fused, unfused):
        return Side(self, list(fused)), Side(self, list(unfused)), None


class Device:
    info = DeviceInfo("toy", "NumPy", "numpy")
    versions = dict.fromkeys(("compiler", "runtime", "timer"), np.__version__)
    lock_name, memory_bytes = HOST, 1 << 21

    def has_vendor_op(self, group):
        return False

    def kernel(self, group):
        return Kernel(group.key)

    def compile(self, kernels, timeout_s):
        return {}

    def arena(self, nbytes):
        return Arena(np.empty(nbytes, np.uint8))


class Toy(Backend):
    source_suffix = "py"

    def open(self, threads, index, cache_dir):
        return Device()

    def source(self, group, device_name=""):
        return "\n".join(f"{node.outputs[0]} = {node.op}{node.inputs}" for node in group.nodes)


BACKEND = Toy()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "toy", Target(__name__, Limits(max_ops=3)))
    body = "a = Sub(x, y) b = Abs(a) c = Mul(b, x) d = Neg(c) e = Add(d, y) z = Relu(e)"
    return write_graph(tmp_path / "m.onnxtxt", "(float[8,64] x, float[8,64] y) => (float[8,64] z)", body)


@pytest.mark.slow
def test_a_discovery_runs_on_it_and_its_rules_pass_the_gates(model, tmp_path):
    from fusemine.cli import library
    from gpu_profiler.labels.store import LabelStore

    workspace = Workspace.at(tmp_path / "workspace")
    found = fusemine.discover(model, target="toy", budget_s=6, workspace=workspace.root)
    assert (found.target, found.device, found.failures) == ("toy", "NumPy (toy)", 0)
    assert found.candidates and {rule.target for rule in found.candidates} == {"toy"}
    with LabelStore(workspace.labels) as store:
        assert max(len(label.sample.group.working_nodes) for label in store.labels(Device.info)) == 3
    assert any(file.read_text().startswith("v0 = ") for file in workspace.mlflow.rglob("kernel.py.txt"))
    (workspace.root / "workspace.json").write_text('{"format": 1, "regression_models": ["../m.onnxtxt"]}')
    [[decided]] = library.approve(workspace, [found.candidates[0].id])
    assert decided["status"] == "approved" and "NumPy (toy)" in decided["gates"][1]["reason"]


def test_the_commands_take_its_name_and_hold_to_its_limits(model, tmp_path):
    small = write_graph(tmp_path / "s.onnxtxt", "(float[8] x) => (float[8] y)", "a = Abs(x) y = Neg(a)")
    assert "= Neg(" in kernel.kernel(Workspace.at(tmp_path), small, "toy")["source"]
    with pytest.raises(fusemine.FusemineError, match="a kernel holds 3"):
        kernel.kernel(Workspace.at(tmp_path), model, "toy")


def test_discovery_names_no_target():
    sources = {file: file.read_text() for file in (ROOT / "discovery").rglob("*.py")}
    named = [f"{quote}{name}{quote}" for name in TARGETS for quote in "\"'"]
    named += [f"{package}.{name}" for name in TARGETS for package in ("backends", "kernelgen")]
    assert [(file.name, word) for file, text in sources.items() for word in named if word in text] == []
