"""The child process that runs kernels, so that a crash or a hang costs one trial."""

from __future__ import annotations

import errno
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from gpu_profiler.measure.device import Device, KernelFault
from gpu_profiler.measure.measure import Job, Outcome, run_job
from hostutil.children import ONE_THREAD, parent, start_child
from hostutil.errors import FusemineError

_ENVIRONMENT = {
    # An idle BLAS thread would spin beside the timer.
    **ONE_THREAD,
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
        self._connection: Connection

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
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process, self._connection = start_child(__name__, _ENVIRONMENT, self._log, own_group=True)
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


if __name__ == "__main__":
    _serve(parent())
