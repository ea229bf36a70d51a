"""Cache entries with a checksum beside each, so that a damaged one is made again and never used."""

from __future__ import annotations

import hashlib
from pathlib import Path


def publish(draft: Path, entry: Path) -> None:
    """Moves a finished file into the cache. If that is cut short, or two race, the entry is made again."""
    checksum = _checksum_file(draft)
    checksum.write_bytes(_checksum(draft))
    checksum.replace(_checksum_file(entry))
    draft.replace(entry)


def is_intact(entry: Path) -> bool:
    """Whether it is there, with the bytes that were published."""
    try:
        return _checksum_file(entry).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
