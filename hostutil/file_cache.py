"""The cache of built files, addressed by what they are built from. Any number of runs may share it.

An entry is the file `KIND/HASH.SUFFIX`. Beside it lies its checksum, so that a damaged one is built again
and never used. The checksum's time of modification is that of the entry's last use.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hostutil.errors import NO_ROOM, FusemineError
from hostutil.scratch import scratch_folder


class CacheError(FusemineError):
    """The cache cannot be written."""


@dataclass(frozen=True)
class Kind:
    name: str
    """Of its folder, and in messages."""
    suffix: str


@dataclass(frozen=True)
class FileCache:
    """A key is any JSON value that holds all that the entry depends on. Writing raises `CacheError`."""

    root: Path

    def get_or_build(self, kind: Kind, key: object, build: Callable[[Path], Path]) -> Path:
        """`build` is given an empty folder, and gives the file that it has made there."""
        if entry := self.get(kind, key):
            return entry
        with self.scratch(kind) as scratch:
            return self.publish(kind, key, build(scratch))

    def get(self, kind: Kind, key: object) -> Path | None:
        return checked(self.path(kind, key))

    def path(self, kind: Kind, key: object) -> Path:
        """Where the entry lies, if there is one."""
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        return self.root.absolute() / kind.name / f"{name}{kind.suffix}"

    def put(self, kind: Kind, key: object, content: bytes) -> Path:
        with self.scratch(kind) as scratch:
            (draft := scratch / "draft").write_bytes(content)
            return self.publish(kind, key, draft)

    def link(self, kind: Kind, keys: Iterable[object], entry: Path) -> None:
        """Gives `entry` more keys. `kind` has its folder, and the path of each key resolves to it."""
        with self.scratch(kind) as scratch, self._writing(kind):
            for key in keys:
                (draft := scratch / "draft").symlink_to(entry.name)
                draft.replace(self.path(kind, key))

    @contextmanager
    def scratch(self, kind: Kind) -> Iterator[Path]:
        """A folder to build in. It is on the cache's disk, so that an entry appears whole or not at all."""
        with ExitStack() as stack:
            with self._writing(kind):
                self.root.mkdir(parents=True, exist_ok=True)
                folder = stack.enter_context(scratch_folder(self.root.absolute()))
            try:
                yield folder
            except OSError as error:
                if error.errno in NO_ROOM:
                    raise self._unwritable(kind, error) from error
                raise

    def publish(self, kind: Kind, key: object, draft: Path) -> Path:
        """Moves a file in from `scratch`. If that is cut short, or two race, the entry is built again."""
        entry = self.path(kind, key)
        with self._writing(kind):
            entry.parent.mkdir(exist_ok=True)
            _checksum_file(draft).write_bytes(_checksum(draft))
            _checksum_file(draft).replace(_checksum_file(entry))
            return draft.replace(entry)

    @contextmanager
    def _writing(self, kind: Kind) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unwritable(kind, error) from error

    def _unwritable(self, kind: Kind, error: OSError) -> CacheError:
        advice = " Make room, and run it again." if error.errno in NO_ROOM else ""
        return CacheError(f"{self.root}: cannot write the {kind.name} cache: {error.strerror}.{advice}")


def checked(entry: Path) -> Path | None:
    """`entry`, if it is there with the bytes that were published. That counts as a use."""
    try:
        if _checksum_file(entry).read_bytes() != _checksum(entry):
            return None
    except OSError:
        return None
    with suppress(OSError):  # A cache that cannot be written can still be read.
        os.utime(_checksum_file(entry))
    return entry


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
