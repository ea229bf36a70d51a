"""Keeps a `FileCache` to a fixed size, by removing the entries that were used least recently."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

LIMIT_BYTES = 2 << 30

_EVERY_S = 3600
"""Listing a full cache takes seconds, which not every command should pay."""
_ENTRY_NAME = re.compile(r"[0-9a-f]{24,}\.")
"""Each layout of the cache has named its files by a hash. Any other file stays."""
_BLOCK_BYTES = 512


@dataclass
class _Entry:
    """The files of one folder that bear one hash, and the links to them."""

    files: list[str] = field(default_factory=list)
    nbytes: int = 0
    used_ns: int = 0


@contextmanager
def in_use(root: Path) -> Iterator[None]:
    """Nothing is pruned while any process is in this block. The last one to leave prunes, if that is due.

    Each holds a shared lock, which the system releases however it ends. Without locks, none prunes.
    """
    with ExitStack() as stack:
        lock = None
        with suppress(OSError):
            lock = stack.enter_context((root / "lock").open("a+b"))
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
        if lock and _is_due(stamp := root / "pruned"):
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _prune(root)
                stamp.touch()


def _is_due(stamp: Path) -> bool:
    try:
        return abs(time.time() - stamp.stat().st_mtime) > _EVERY_S
    except OSError:
        return True


def _prune(root: Path) -> None:
    entries = sorted(_entries(root), key=lambda entry: entry.used_ns)
    excess_bytes = sum(entry.nbytes for entry in entries) - LIMIT_BYTES
    removed: list[Path] = []
    for entry in entries:
        if excess_bytes <= 0:
            break
        excess_bytes -= entry.nbytes
        removed += map(Path, entry.files)
    for file in removed:
        with suppress(OSError):
            file.unlink()
    for folder in {file.parent for file in removed}:
        with suppress(OSError):  # At the first folder that is not empty. The root holds the lock.
            for emptied in (folder, *folder.parents):
                emptied.rmdir()


def _entries(root: Path) -> Iterator[_Entry]:
    for folder, _, names in os.walk(root):
        by_hash: defaultdict[str, _Entry] = defaultdict(_Entry)
        for name in filter(_ENTRY_NAME.match, names):
            file = f"{folder}/{name}"
            with suppress(OSError):
                status = os.lstat(file)
                target = Path(file).readlink().name if stat.S_ISLNK(status.st_mode) else name
                entry = by_hash[target.partition(".")[0]]
                entry.files.append(file)
                entry.nbytes += max(status.st_size, status.st_blocks * _BLOCK_BYTES)
                entry.used_ns = max(entry.used_ns, status.st_mtime_ns)
        yield from by_hash.values()
