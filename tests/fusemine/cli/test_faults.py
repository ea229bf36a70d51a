"""Commands that are killed, that run out of disk, or that share a workspace."""

import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpu_profiler.labels.store import LabelStore
from tests.fusemine.cluster.dask_cluster import until
from tests.fusemine.killing import MODELS, Run, label_keys, statuses

pytestmark = pytest.mark.slow

PROFILE = ("profile", *MODELS, "--target", "cpu", "--budget", 600)
LEARN = ("discover", *MODELS, "--target", "cpu", "--budget", 0)


def kill_when(has_come, workspace, *words):
    before, run = label_keys(workspace), Run(workspace, *words)
    until(lambda: run.process.poll() is not None or has_come(run), 600)
    assert run.process.poll() is None, run.shown
    assert run.kill() == []
    after = label_keys(workspace)
    assert before <= after
    assert len(after - before) >= run.measured


def is_compiling(run):
    with suppress(psutil.NoSuchProcess):
        return any(process.name().startswith(("cc1", "clang")) for process in run.descendants())


def candidate_runs(workspace):
    from mlflow import MlflowClient

    from discovery.review.mlflow_store import CANDIDATES, Store

    client = MlflowClient(Store(workspace / "mlflow").tracking_uri)
    return client.search_runs([client.get_experiment_by_name(CANDIDATES).experiment_id])


def test_a_kill_at_each_stage_loses_nothing_finished(tmp_path):
    kill_when(lambda run: run.stage == "mining", tmp_path, *PROFILE)
    kill_when(is_compiling, tmp_path, *PROFILE)
    kill_when(lambda run: run.measured >= 60, tmp_path, *PROFILE)
    kill_when(lambda _: any(tmp_path.glob("mlflow/*/files/*.sqlite")), tmp_path, *LEARN)
    kill_when(lambda run: run.stage == "learning", tmp_path, *LEARN)
    kill_when(lambda _: any(tmp_path.glob("mlflow/**/rule.txt")), tmp_path, *LEARN)
    found = Run(tmp_path, *LEARN).finish()
    assert found["samples"] == len(label_keys(tmp_path)) >= 60
    first, second, *_ = queue = statuses(tmp_path)
    assert len(candidate_runs(tmp_path)) == len(queue) >= found["candidates"]

    Run(tmp_path, "rules", "reject", first).finish()
    database = tmp_path / "mlflow" / "mlflow.sqlite"
    written_at = database.stat().st_mtime_ns
    run = Run(tmp_path, "rules", "reject", second)
    until(lambda: database.stat().st_mtime_ns != written_at)
    assert run.kill() == []
    assert statuses(tmp_path)[first] == "rejected"
    Run(tmp_path, "rules", "reject", second).finish()


def test_two_discoveries_share_a_new_workspace(tmp_path):
    runs = [Run(tmp_path, *PROFILE) for _ in range(2)]
    until(lambda: all(run.measured >= 10 for run in runs) and len(label_keys(tmp_path)) >= 40, 600)
    for run in runs:
        assert run.process.poll() is None, run.shown
        run.kill()
    with LabelStore(tmp_path / "labels.sqlite") as store:
        [device] = store.devices()
        assert store.failures(device) == []
    found = [run.finish() for run in [Run(tmp_path, *LEARN) for _ in range(2)]]
    assert len(candidate_runs(tmp_path)) == len(statuses(tmp_path)) >= found[0]["candidates"] > 0


def test_a_full_disk_stops_the_run_and_blames_no_sample(tmp_path):
    """The disk is a small tmpfs, in a mount namespace that ends with the shell."""
    disk, kept = tmp_path / "disk", tmp_path / "kept"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", str(disk)]
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", *mount]).returncode:
        pytest.skip("needs user namespaces")
    copy = shlex.join(["cp", "-a", str(disk), str(kept)])
    script = f'{shlex.join(mount)}; "$@"; status=$?; {copy}; exit $status'
    run = Run(disk, *PROFILE, prefix=["unshare", "-Urm", "sh", "-c", script, "sh"])
    until(lambda: run.measured or run.process.poll() is not None, 600)
    with Path(f"/proc/{run.process.pid}/root{disk}/filler").open("wb", buffering=0) as filler:
        while run.process.poll() is None:
            try:
                filler.write(bytes(4096))
            except OSError:
                time.sleep(0.01)
    run.process.communicate()
    assert run.process.returncode == 1
    last_words = until(lambda: run.shown.partition("error: ")[2])
    assert str(disk) in last_words
    assert "No space left" in last_words or "disk is full" in last_words
    assert "Traceback" not in run.shown
    assert len(label_keys(kept)) >= run.measured > 0
    kill_when(lambda run: run.measured >= 10, kept, *PROFILE)
    with LabelStore(kept / "labels.sqlite") as store:
        assert [store.failures(device) for device in store.devices()] == [[]]
