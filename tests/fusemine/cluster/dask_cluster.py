"""A real scheduler and real workers on loopback, started as a user starts them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from tests.fusemine.running import ROOT

_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def without_fusemine(folder):
    """A search path on which importing fusemine fails, although it is installed."""
    (path := folder / "bare").mkdir(exist_ok=True)
    (path / "fusemine.py").write_text("raise ModuleNotFoundError(\"No module named 'fusemine'\")")
    return str(path)


class DaskCluster:
    """Every process has its own working and temporary folder. The scheduler cannot import fusemine."""

    def __init__(self, folder):
        self._folder, self._processes = folder, []

    def __enter__(self):
        from distributed import Client

        file = self._folder / "scheduler.json"
        bare = without_fusemine(self._folder)
        self.scheduler = self._start("scheduler", "--port", 0, "--scheduler-file", file, PYTHONPATH=bare)
        try:
            self.address = json.loads(until(lambda: file.exists() and file.read_text()))["address"]
            self.client = Client(self.address, set_as_default=False, timeout=60)
        except BaseException:
            self.kill(self.scheduler)
            raise
        return self

    def __exit__(self, *_):
        with suppress(Exception):
            self.client.close(timeout=5)
        for process in self._processes:
            self.kill(process)

    def add_worker(self, *flags, **variables):
        """Gives its nanny's process and its address."""
        before = self.workers()
        process = self._start("worker", self.address, *flags, **{"PYTHONPATH": str(ROOT), **variables})
        [address] = until(lambda: self.workers().keys() - before.keys())
        return process, address

    def workers(self):
        found = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return {address: facts for address, facts in found.items() if facts["status"] == "running"}

    def tasks_on(self, address, function):
        return [key for key in self.client.processing()[address] if f".{function}-" in key]

    def kill(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _start(self, *words, **variables):
        home = self._folder / f"{words[0]}{len(self._processes)}"
        home.mkdir()
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dask", *map(str, words), *_LOOPBACK],
                cwd=home,
                env={**os.environ, "TMPDIR": str(home), **variables},
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._processes.append(process)
        return process
