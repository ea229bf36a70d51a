"""Child interpreters that talk to their parent over a socket, and end with it.

They are not `multiprocessing`'s, which would run the caller's script again, or fork its threads.
"""

from __future__ import annotations

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import IO

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def start_child(
    module: str, environment: Mapping[str, str], log: IO[bytes] | int, *, own_group: bool
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Runs `module` as a program, which calls `parent`.

    In a process group of its own it does not hear Ctrl-C. The caller does, and stops it.
    """
    ours, theirs = socket.socketpair()
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with ours, theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            env={**os.environ, **environment, "PYTHONPATH": search_path},
            process_group=0 if own_group else None,
        )
        return child, Connection(ours.detach())


def parent() -> Connection:
    """In the child. From here on it leaves no core file, and ends when the parent does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return Connection(int(sys.argv[1]))


def _end_with_parent() -> None:
    """Standard input closes however the parent ends, and this thread runs even while a kernel hangs."""
    os.read(sys.stdin.fileno(), 1)
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
