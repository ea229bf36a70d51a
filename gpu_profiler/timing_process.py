"""The child process that runs kernels, so that a crash or a hang costs one trial.

It is a fresh interpreter and not `multiprocessing`'s, which would run the caller's script again.
"""

from __future__ import annotations

import errno
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from gpu_profiler.device import Device, KernelFault
from gpu_profiler.measurement import Job, Outcome, run_job
from opgraph.errors import FusemineError

_ENVIRONMENT = {
    # An idle BLAS thread would spin beside the timer.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # glibc then keeps the reference's temporaries: fresh pages cost more than the arithmetic on them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_START_S = 120
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TimingProcess:
    """Gives one outcome for each job submitted, in order. It starts when it is first given work."""

    def __init__(self, device: Device[Any]) -> None:
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> TimingProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def submit(self, jobs: Sequence[Job]) -> None:
        """All earlier jobs have been answered, or dropped by `stop`."""
        if self._process and self._process.poll() is not None:
            self.stop()
        if self._process is None:
            self._start()
        with suppress(ConnectionError):  # It has just died, which `outcome` will find.
            self._connection.send(list(jobs))

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def outcome(self, timeout_s: float) -> Outcome | None:
        """The next job's, or None if it is not ready in time. After a crash, the other jobs are dropped."""
        if not self._connection.poll(max(0.0, timeout_s)):
            return None
        try:
            outcome: Outcome | FusemineError = self._connection.recv()
        except (EOFError, ConnectionError):
            outcome = self._cause_of_death()
        if isinstance(outcome, KernelFault):
            if outcome.kind in ("crash", "out_of_memory"):
                self.stop()
        elif isinstance(outcome, FusemineError):
            raise outcome
        return outcome

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()
            self._connection.close()
            self._log.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            # In a process group of its own it does not hear Ctrl-C. The parent does, and stops it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": search_path},
                process_group=0,
            )
        try:
            self._connection.send(self._device)
            if not self._connection.poll(_START_S):
                raise FusemineError(f"the timing process did not start within {_START_S} s")
            self._connection.recv()
        except (EOFError, ConnectionError):
            raise FusemineError(f"the timing process did not start: {self._cause_of_death()}") from None

    def _cause_of_death(self) -> KernelFault:
        assert self._process
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return KernelFault("out_of_memory", "the system killed the timing process")
        self._log.seek(0)
        last_words = self._log.read()[-600:].decode(errors="replace").strip()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return KernelFault("crash", f"{cause}\n{last_words}".strip())


def _serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    device = connection.recv()
    connection.send("ready")
    while True:
        for job in connection.recv():
            try:
                connection.send(run_job(job, device))
            except FusemineError as error:
                connection.send(FusemineError(str(error)))
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                where = error.filename or "the timing process cannot write"
                connection.send(FusemineError(f"{where}: {error.strerror}. Make room, and run it again."))


def _end_with_parent() -> None:
    """Standard input closes however the parent ends, and this thread runs even while a kernel hangs."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
