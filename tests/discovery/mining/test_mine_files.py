"""The cache, the child processes and the hook for a cluster, as `mine` uses them."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from discovery.mining import cache as mining_cache
from discovery.mining.mine import mine, survey
from discovery.mining.mine_file import mine_file, run_mining_job
from hostutil.worker import Worker
from tests.discovery.made_up import ZOO


def write(path, op="Neg"):
    path.parent.mkdir(exist_ok=True)
    body = f"(float[N,32] x) => (float[N,32] y) {{ a = {op}(x) y = Exp(a) }}"
    path.write_text(f'<ir_version: 8, opset_import: ["" : 17]>\ng {body}')
    return path


def whole(mining):
    kinds = (mining.merges, mining.patterns, mining.single_ops)
    models = [(model.name, model.architecture, model.defaulted) for model in mining.models]
    return kinds, models, list(mining.families.items()), mining.unknown_ops, mining.notes, mining.skipped


def first_ops(mining):
    return [mined.sample.group.nodes[0].op for mined in mining.merges]


@pytest.fixture
def models(tmp_path):
    write(tmp_path / "models" / "neg.onnxtxt")
    write(tmp_path / "models" / "root.onnxtxt", "Abs")
    shutil.copy(ZOO / "preprocessing.onnx", tmp_path / "models")
    return tmp_path / "models"


@pytest.fixture
def no_racing_writes(monkeypatch):
    """Files that the test has only just written are stamped like old ones."""
    monkeypatch.setattr(mining_cache, "_SETTLED_NS", -(10**9))


def test_fresh_cached_and_remote_results_are_identical(models, tmp_path, no_racing_writes, monkeypatch):
    (models / "weights.safetensors").write_bytes(b'\x10\0\0\0\0\0\0\0{"w":{"a":1234}}')
    fresh = mine([models], cache_dir=tmp_path / "one")
    assert fresh.single_ops and not fresh.cached
    assert "safetensors file" in fresh.skipped[0].reason
    sent = []

    def remote(job):
        sent.append(run_mining_job(pickle.loads(pickle.dumps(job))))
        return sent[-1]

    assert whole(mine([models], cache_dir=tmp_path / "two", jobs=2, remote=remote)) == whole(fresh)
    assert len(sent) == 6
    (models / "weights.safetensors").unlink()
    monkeypatch.setattr(subprocess, "Popen", None)  # No model is read, so no process starts.
    cached = mine([models], cache_dir=tmp_path / "one", jobs=2)
    assert cached.cached == 3 and whole(cached) == whole(replace(fresh, skipped=()))


def test_the_cache_goes_by_content_sizes_and_target(tmp_path, no_racing_writes):
    path, cache = write(tmp_path / "m.onnxtxt"), tmp_path / "cache"
    before = path.stat()
    mine([path], target="cuda", cache_dir=cache)
    shutil.copy(path, tmp_path / "renamed.onnxtxt")
    os.utime(write(path, "Abs"), ns=(before.st_atime_ns, before.st_mtime_ns))
    both = mine([tmp_path], target="cuda", cache_dir=cache)
    assert (both.cached, first_ops(both)) == (1, ["Abs", "Neg"])
    assert not survey([path], {"N": 3}, target="cuda", cache_dir=cache).cached
    assert not survey([path], target="cpu", cache_dir=cache).cached


def test_a_constant_in_external_data_is_part_of_the_content(tmp_path, no_racing_writes):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[8] x) => (float[8] y) { a = Mul(x, c) y = Exp(a) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "c"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)

    def baked():
        mining = mine(
            [tmp_path / "m.onnx"], target="cuda", cache_dir=tmp_path / "cache", remote=run_mining_job
        )
        return [literal.item() for literal in mining.merges[0].sample.group.literals.values()]

    assert baked() == [2]
    (tmp_path / "m.data").write_bytes(np.float32(3).tobytes())
    assert baked() == [3]
    (tmp_path / "m.data").unlink()
    assert baked() == []


def test_damaged_entries_are_mined_again_by_two_runs_at_once(models, tmp_path, no_racing_writes):
    def run(_=None):
        return mine([models], target="cuda", cache_dir=tmp_path / "cache")

    fresh = run()
    first, second, third = sorted((tmp_path / "cache").rglob("*.extract"))
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-1])
    third.write_bytes(third.read_bytes().replace(b'"unknown_shapes": 0', b'"unknown_shapes": 7'))
    next((tmp_path / "cache").rglob("*.content")).write_bytes(b"")
    with ThreadPoolExecutor() as threads:
        for again in threads.map(run, range(2)):
            assert whole(again) == whole(fresh) and not again.unknown_shapes
    assert run().cached == 3


def test_a_cache_that_cannot_be_written_and_a_failing_cluster_lose_nothing(models, tmp_path):
    (tmp_path / "cache").touch()
    found = survey(
        [models],
        cache_dir=tmp_path / "cache",
        remote=lambda p: run_mining_job(replace(p, version="old")),
    )
    assert len(found.models) == 3 and "the cache failed" in found.notes[0]


@pytest.mark.slow
def test_child_processes_give_what_this_one_does(models):
    assert whole(mine([models], jobs=2)) == whole(mine([models], jobs=0))


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_that_model_alone(models, monkeypatch):
    call, killed = Worker.call, []

    def sabotaged(worker, path, task, timeout_s):
        if task.func is mine_file:
            if path.stem == "root":
                os.kill(worker._child.pid, signal.SIGSTOP)
                timeout_s = 1
            elif path.stem == "neg":
                os.kill(worker._child.pid, signal.SIGSEGV)
            elif not killed:
                killed.append(path.stem)
                os.kill(worker._child.pid, signal.SIGKILL)
        return call(worker, path, task, timeout_s=timeout_s)

    monkeypatch.setattr(Worker, "call", sabotaged)
    found = survey([models], jobs=1)
    assert [model.name for model in found.models] == killed == ["preprocessing"]
    crashed, hung = (bad.reason for bad in found.skipped)
    assert "neg.onnxtxt: mining it ended the process twice: Segmentation fault" in crashed
    assert "root.onnxtxt: mining it did not end within" in hung


@pytest.mark.slow
def test_a_script_needs_no_guard_and_may_have_threads(models, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, threading, pathlib\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "from discovery.mining.mine import mine\n"
        "print('started')\n"
        "print(len(mine([pathlib.Path('models')], jobs=2).models))\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(ZOO.parents[1])}
    command = [sys.executable, "-W", "error", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n3\n", "")
