"""Private folders for work in progress. One that a killed run leaves is removed by the next run."""

from __future__ import annotations

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _SUFFIX = ".fusemine-", ".draft"
"""A workspace's .gitignore holds this suffix."""


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder that only this user can enter, by default in the system's. Raises `OSError`.

    Its owner holds a lock in it, which the system releases however the owner ends.
    """
    parent = parent or Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    folder, lock = _claimed(parent)
    try:
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        shutil.rmtree(folder / "files", ignore_errors=True)
        os.close(lock)  # NFS cannot remove a file that is open.
        shutil.rmtree(folder, ignore_errors=True)


def _claimed(parent: Path) -> tuple[Path, int]:
    """Until it is locked, another run may take a new folder for abandoned. Then one more is made."""
    while True:
        folder = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent))
        with suppress(FileNotFoundError):
            lock = _open_lock(folder)
            with suppress(OSError):  # Where there are no locks, no run can take one to remove it.
                fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock), (folder / "lock").stat()):
                    return folder, lock
            os.close(lock)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError):
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                with os.fdopen(_open_lock(folder)) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


def _open_lock(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
