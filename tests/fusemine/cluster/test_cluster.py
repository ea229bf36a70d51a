"""`--scheduler`, with a real scheduler and workers on loopback."""

import json
import resource
import shutil
import signal
import socket
from pathlib import Path

import pytest

from fusemine.cluster import scheduler
from fusemine.cluster import workers as worker_pool
from fusemine.cluster.timing import pick_device
from fusemine.cluster.worker_tasks import Wanted
from fusemine.workspace import shipped
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from hostutil.errors import FusemineError
from tests.fusemine.cluster.dask_cluster import DaskCluster, until, without_fusemine
from tests.fusemine.running import ROOT, error_of, run, run_json, start, write_graph
from tests.gpu_profiler.labelled import chain

MODELS = [shipped.ZOO / f"{name}.onnx" for name in ("preprocessing", "dlrm")]


@pytest.fixture
def cluster(tmp_path):
    with DaskCluster(tmp_path) as cluster:
        yield cluster


@pytest.mark.slow
def test_only_the_flag_needs_dask(tmp_path):
    graph = write_graph(tmp_path / "g.onnxtxt", "(float[64] x) => (float[64] y)", "t = Abs(x)\ny = Neg(t)")
    words, absent = ("profile", graph, "--target", "cpu", "--budget", 0), ("dask", "distributed")
    assert run(tmp_path, *words, without=absent).returncode == 0
    assert "[cluster]" in error_of(tmp_path, *words, "--scheduler", "127.0.0.1:1", without=absent)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{port}", "nonsense://127.0.0.1:{port}", " "])
def test_an_address_without_a_scheduler_is_an_error(address, monkeypatch):
    monkeypatch.setattr(scheduler, "_ANSWER_S", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(FusemineError, match=r"--scheduler.*tcp://HOST:8786"):
            scheduler.connect(address.format(port=deaf.getsockname()[1])).__enter__()


@pytest.mark.slow
def test_plain_workers_mine_and_time_and_a_killed_one_costs_nothing(tmp_path, cluster):
    (doomed, first), (_, second) = cluster.add_worker(), cluster.add_worker("--resources", "device=2")
    remote = ("--scheduler", cluster.address)
    done = run(tmp_path, "mine", *MODELS, "--json", *remote)
    assert "2 workers mined 2 graphs" in done.stderr
    assert json.loads(done.stdout) == run_json(tmp_path, "mine", *MODELS, "--workspace", "alone")

    graph = write_graph(tmp_path / "g.onnxtxt", "(float[64] x) => (float[64] y)", "t = Abs(x)\ny = Neg(t)")
    words = ("profile", graph, "--target", "cpu", "--budget", 600)
    # Without a compiler, the client cannot be the one that measures.
    process = start(tmp_path, *words, "--json", *remote, CC="no-such-cc")
    until(lambda: cluster.tasks_on(first, "time_batch") or process.poll() is not None)
    assert not cluster.tasks_on(second, "time_batch"), "two workers on one host time in turn"
    assert cluster.workers()[first]["resources"] == {"device": 1}
    cluster.kill(doomed)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert f"The worker {first} was lost" in err
    counts = json.loads(out)
    with LabelStore(tmp_path / ".fusemine" / "labels.sqlite") as store:
        assert store.devices() == {open_device("cpu", 1, 0, tmp_path).info: counts["measured"]}
    assert list(Path(cluster.workers()[second]["local_directory"]).rglob("*.so"))
    assert not list((tmp_path / ".fusemine").rglob("*.so"))
    alone = run_json(tmp_path, *words)
    assert (alone["measured"], alone["reused"], counts["failures"]) == (0, counts["measured"], 0)


@pytest.mark.slow
def test_workers_that_cannot_be_used_are_named_with_the_cause(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(worker_pool, "JOIN_S", 0.5)
    told = []

    def joined():
        return worker_pool.join(cluster.address, Wanted(("cpu",)), told.append)

    with pytest.raises(FusemineError, match=f"dask worker {cluster.address}"):
        joined().__enter__()

    other = tmp_path / "other"
    for package in ROOT.glob("*/__init__.py"):
        if package.parent.name != "tests":
            shutil.copytree(package.parent, other / package.parent.name)
    with (other / "kernelgen" / "__init__.py").open("a") as file:
        file.write("# A later version.\n")
    _, newer = cluster.add_worker("--no-nanny", PYTHONPATH=str(other))
    _, bare = cluster.add_worker("--no-nanny", PYTHONPATH=without_fusemine(tmp_path))
    with pytest.raises(FusemineError) as refusal:
        joined().__enter__()
    assert f"{newer}: it runs another fusemine" in str(refusal.value)
    assert f"{bare}: fusemine is not installed there" in str(refusal.value)

    cluster.add_worker("--no-nanny", "--resources", "device=0")
    with joined() as workers, pytest.raises(FusemineError, match="started with --resources device=0"):
        pick_device(workers, "cpu", {})


@pytest.mark.slow
def test_devices_are_not_mixed_and_losing_everything_is_an_error(tmp_path, cluster, monkeypatch):
    narrow = {"CC": "cc -mno-avx"}
    here = open_device("cpu", 1, 0, tmp_path).info
    if "128-bit" in here.name:
        pytest.skip("needs a CPU with AVX2")
    (process, usual), (_, odd) = cluster.add_worker("--no-nanny"), cluster.add_worker("--no-nanny", **narrow)
    told, store = [], LabelStore()
    with worker_pool.join(cluster.address, Wanted(("cpu",)), told.append) as workers:
        until(lambda: len(workers.offers()) == 2)
        device = pick_device(workers, "cpu", {here: 1})
        assert any(odd in note and "devices are never mixed" in note for note in told)
        assert profile(map(chain, range(64, 70)), device, store).measured == 6
        assert (store.devices(), list(device.timed)) == ({here: 6}, [usual])

        monkeypatch.setattr("fusemine.cluster.timing.JOIN_S", 0.5)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(
            FusemineError, match=r"(?s)no worker with .* is left.*cannot write the kernel cache"
        ):
            profile([chain(70)], device, store)
        cluster.scheduler.send_signal(signal.SIGKILL)
        with pytest.raises(FusemineError, match="the scheduler was lost"):
            until(lambda: not workers.offers())
