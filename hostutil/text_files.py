"""Reads text as editors, shells and spreadsheets save it."""

from __future__ import annotations

import json
import os
from pathlib import Path

from hostutil.errors import FusemineError

LFS_POINTER = b"version https://git-lfs"


def read_text(path: str | os.PathLike[str], what: str, max_bytes: int) -> str:
    """The text of a file or pipe, as `decoded` gives it. `what` is for messages, as in "a rule file"."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise FusemineError(f"{path}: cannot read it: {error.strerror}; give the path of {what}") from None
    if len(data) > max_bytes:
        raise FusemineError(f"{path}: it is over {max_bytes >> 20} MiB, the limit for {what}; split it")
    if data.startswith(LFS_POINTER):
        raise FusemineError(f"{path}: it is a Git LFS pointer; fetch the file with `git lfs pull`")
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FusemineError(f"{path}:{line}: it is not UTF-8 text; give {what}, saved as UTF-8") from None


def decoded(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, less any BOM, and with every line end as a line feed."""
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
