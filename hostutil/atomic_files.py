"""Writes a file whole or not at all, and shows it to nobody who could not read what it was made from."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hostutil.scratch import scratch_folder


def write_atomically(path: Path, content: str | bytes, sources: Iterable[Path] = ()) -> None:
    """A reader sees the old file or the new one, also after a crash. Raises `OSError`.

    The file keeps its permissions, less those of whoever cannot read `sources`. A link to it stays a
    link. A pipe or a device is written as it is.
    """
    data = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links.
    with scratch_folder(path.parent) as scratch:
        draft = scratch / "draft"
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
        restrict(draft, [path, *sources])
        draft.replace(path)
    with suppress(OSError):  # Some file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def restrict(file: Path, like: Iterable[Path]) -> None:
    """Takes `file` away from all but its owner, where they cannot read each file of `like` that exists."""
    private = [found for found in map(Path.stat, filter(Path.is_file, like)) if not _is_public(found)]
    if not private:
        return
    with suppress(OSError):  # The owner may not be in that group.
        os.chown(file, -1, private[0].st_gid)
    own = file.stat()
    is_shared = all(found.st_mode & stat.S_IRGRP and found.st_gid == own.st_gid for found in private)
    mode = stat.S_IMODE(own.st_mode)
    if (kept := mode & (stat.S_IRWXU | stat.S_IRWXG * is_shared)) != mode:
        file.chmod(kept)


def _is_public(found: os.stat_result) -> bool:
    return bool(found.st_mode & stat.S_IRGRP and found.st_mode & stat.S_IROTH)
