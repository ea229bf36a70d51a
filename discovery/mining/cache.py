"""Extracts on disk, by the content of their models. Any number of runs may share them."""

from __future__ import annotations

import hashlib
import json
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from discovery.mining.mine_file import Setting, miner_version
from hostutil.file_cache import CacheError, FileCache, Kind
from opgraph.files.external_data import data_files
from opgraph.files.read_model import model_bytes, parsed_model
from opgraph.pytorch.pt2_files import is_pt2

_CONTENT, _EXTRACT = Kind("mining", ".content"), Kind("mining", ".extract")
_SETTLED_NS = 2 * 10**9
"""The coarsest clock that a file system keeps. A younger file could change again and keep its stamp."""

Stamp = list[int] | None
"""What changes whenever a file does. None if it is absent."""


@dataclass(frozen=True)
class Content:
    """What a model's files held, and how to tell without reading them that they still do."""

    digest: str
    stamps: Mapping[str, Stamp]
    """Of the model, then of each file of external data."""
    stamped_ns: int

    @property
    def is_current(self) -> bool:
        return all(stamp_of(file) == stamp for file, stamp in self.stamps.items())

    @property
    def sizes(self) -> list[int]:
        """Of the files that are present."""
        return [stamp[0] for stamp in self.stamps.values() if stamp]


def stamp_of(file: str | Path) -> Stamp:
    """Unlike the time of modification, the time of change cannot be set back."""
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        return None
    stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    return stamp if stat.S_ISREG(status.st_mode) else None


def file_bytes(file: Path) -> int:
    return stamp[0] if (stamp := stamp_of(file)) else 0


def content_of(path: Path, with_weights: bool) -> Content:
    """Raises `ModelError`. Of external data, only small constants count unless `with_weights`."""
    stamped_ns, stamps = time.time_ns(), {path.absolute(): stamp_of(path)}
    data = [] if is_pt2(path) else data_files(parsed_model(path), path.absolute().parent)
    stamps |= {file: stamp_of(file) for file in data}
    present = [file for file in data if stamps[file]]
    digest = hashlib.sha256(json.dumps([path.suffix.lower(), [bool(stamps[file]) for file in data]]).encode())
    if present and not with_weights:
        digest.update(model_bytes(path))
    else:
        for file in (path, *present):
            with file.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return Content(digest.hexdigest(), {str(file): stamp for file, stamp in stamps.items()}, stamped_ns)


class MiningCache:
    """An entry that is damaged is taken for absent, and one that cannot be written is left out."""

    def __init__(self, cache_dir: Path) -> None:
        self._files = FileCache(cache_dir)
        self.failure = ""
        """Why an entry could not be written, if one could not."""

    def content(self, path: Path, setting: Setting) -> Content | None:
        """As it was last read, if none of the model's files has changed since."""
        if data := self._read(_CONTENT, _content_key(path, setting)):
            content = Content(**json.loads(data))
            return content if content.is_current else None
        return None

    def keep_content(self, path: Path, setting: Setting, content: Content) -> None:
        changed_ns = (max(stamp[2:]) for stamp in content.stamps.values() if stamp)
        if all(content.stamped_ns - at_ns > _SETTLED_NS for at_ns in changed_ns):
            self._write(_CONTENT, _content_key(path, setting), json.dumps(asdict(content)).encode())

    def extract(self, content: Content, setting: Setting) -> bytes | None:
        return self._read(_EXTRACT, _extract_key(content, setting))

    def keep_extract(self, content: Content, setting: Setting, extract: bytes) -> None:
        """Unless the model changed while it was mined."""
        if content.is_current:
            self._write(_EXTRACT, _extract_key(content, setting), extract)

    def _read(self, kind: Kind, key: object) -> bytes | None:
        with suppress(OSError):
            if entry := self._files.get(kind, key):
                return entry.read_bytes()
        return None

    def _write(self, kind: Kind, key: object, data: bytes) -> None:
        try:
            self._files.put(kind, key, data)
        except CacheError as error:
            self.failure = str(error)


def _content_key(path: Path, setting: Setting) -> object:
    return [miner_version(setting.optimised), str(path.absolute())]


def _extract_key(content: Content, setting: Setting) -> object:
    versions = miner_version(setting.optimised) + setting.compiler_version
    return [versions, content.digest, setting.target, dict(setting.dims)]
