"""One timer on a device at a time, across processes."""

from __future__ import annotations

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HOST = "cpu"
"""The lock of this machine's CPU, on which kernels are compiled too."""

_PATIENCE_S = 15.0
_POLL_S = 0.02


@contextmanager
def timer_lock(name: str, shared: bool = False) -> Iterator[float]:
    """Holds the device that `Device.lock_name` names, and gives the seconds that it waited.

    Work that would disturb a timer, and times nothing itself, holds it `shared` with other such work.
    A waiting process holds a second lock, which keeps the holder from taking the next turn as well.
    """
    started_at = time.monotonic()
    with ExitStack() as held:
        with _locked(f"{name}-queue", fcntl.LOCK_EX):
            held.enter_context(_locked(name, fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
        yield time.monotonic() - started_at


@contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    path = Path(tempfile.gettempdir()) / f"fusemine-{name}.lock"
    # Another user's file in a shared folder may be opened, but not with O_CREAT.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        if not _acquired(descriptor, mode, _PATIENCE_S):
            logging.getLogger(__name__).warning("Waiting for another process that is timing (%s)", path)
            fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _acquired(descriptor: int, mode: int, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_S)
        else:
            return True
    return False
