"""A .pt2 file stands for its ONNX export, which a child process makes once and the user's cache keeps."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from hostutil.errors import FusemineError, ModelError
from hostutil.user_cache import get_or_build_files, source_digest
from hostutil.worker import Crash, Worker

_EXTRA = ("torch", "onnxscript", "xxhash")
_BASE_LIMIT_S, _LIMIT_S_PER_GB = 600, 300
"""Far more than a sound model takes. A formula for a size can be made to take for ever."""


def is_pt2(file: Path) -> bool:
    return file.suffix.lower() == ".pt2" and os.path.isfile(file)  # noqa: PTH113  It never raises.


def onnx_file(path: str | os.PathLike[str]) -> Path:
    """`path` itself, unless it is a .pt2 file. Raises `ModelError`, which names that file."""
    file = Path(path)
    if not is_pt2(file):
        return file
    try:
        versions = exporter_versions()
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        key = [digest, versions, source_digest([Path(__file__).parent])]
        return get_or_build_files("export", key, lambda stem: _export(file, stem)).stem.with_suffix(".onnx")
    except ModelError as error:
        raise ModelError(f"{file}: {error}") from None
    except OSError as error:
        raise ModelError(f"{file}: it cannot be exported: {error.strerror}") from None


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """For the errors that name no file."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{file}: {error}") from None


@contextmanager
def called(name: object, export: Path) -> Iterator[None]:
    """Errors speak of the user's model by its `name`, and not of the file that it was exported to."""
    try:
        yield
    except FusemineError as error:
        if str(name) == str(export) or str(export) not in str(error):
            raise
        kind = ModelError if isinstance(error, ModelError) else FusemineError
        raise kind(str(error).replace(str(export), str(name))) from error


def exporter_versions() -> list[str]:
    """Of the packages that an export depends on. Raises `ModelError` if one is missing."""
    try:
        if all(map(find_spec, _EXTRA)):
            return [metadata.version(name) for name in (*_EXTRA, "onnx", "onnx-ir")]
    except ImportError:
        pass
    raise ModelError("a PyTorch model needs the extra `torch`: pip install 'fusemine[torch]'")


def _export(file: Path, stem: Path) -> str:
    limit_s = int(_BASE_LIMIT_S + _LIMIT_S_PER_GB * file.stat().st_size / 1e9)
    try:
        with Worker(_exporter) as worker:
            worker.call(file, stem.with_suffix(".onnx"), timeout_s=limit_s)
    except TimeoutError:
        raise ModelError(f"PyTorch did not export it within {limit_s} s") from None
    except Crash as crash:
        raise ModelError(f"PyTorch could not export it: {crash}") from None
    return ""


def _exporter() -> Callable[[Path, Path], None]:
    from opgraph.pytorch.export import export_file

    return export_file
