"""Runs commands on all cores, in a process group that ends with this process, however that ends."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

_TETHER = ("/bin/sh", "-c", "read line; kill -s KILL 0")
"""Leads the group. Its input closes when this process ends, even by `kill -9`."""
_KILL_EVERY_S = 0.05


def run_all(
    commands: Sequence[Sequence[str]], folder: Path, cores: int, timeout_s: float | None
) -> list[subprocess.CompletedProcess[bytes]]:
    """Raises `TimeoutError`. What a command says comes through a pipe, so a full disk cannot hide it."""
    if not commands:
        return []
    environment = {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}
    with (
        subprocess.Popen(_TETHER, stdin=subprocess.PIPE, process_group=0) as tether,
        ThreadPoolExecutor(cores) as pool,
    ):

        def run(command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
            return subprocess.run(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=tether.pid,
            )

        runs = [pool.submit(run, command) for command in commands]
        try:
            if wait(runs, None if timeout_s == math.inf else timeout_s).not_done:
                raise TimeoutError
        finally:
            started = [each for each in runs if not each.cancel()]
            # Again and again, since a thread may be about to start its command.
            while not all(each.done() for each in started):
                with contextlib.suppress(OSError):
                    os.killpg(tether.pid, signal.SIGKILL)
                wait(started, _KILL_EVERY_S)
    return [each.result() for each in runs]
