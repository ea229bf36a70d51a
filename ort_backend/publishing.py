"""The files of an applied model, which appear together or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from opgraph.errors import FusemineError
from ort_backend.library import is_kernel_library


@dataclass(frozen=True)
class Files:
    model: Path

    @property
    def library(self) -> Path:
        return self.model.with_suffix(".so")

    @property
    def data(self) -> Path:
        return self.model.with_name(f"{self.model.name}.data")

    def __iter__(self) -> Iterator[Path]:
        return iter((self.model, self.library, self.data))


def check_destination(files: Files, inputs: Sequence[Path]) -> None:
    """Refuses what would be found out only after the work, and all that would touch `inputs`."""
    if files.model.suffix.lower() != ".onnx":
        raise FusemineError(f"{files.model}: the output's name must end in .onnx")
    if not files.model.parent.is_dir():
        raise FusemineError(f"{files.model}: there is no folder {files.model.parent}; make it first")
    for file in files:
        if file.exists() and not file.is_file():
            raise FusemineError(f"{file}: something other than a file is in the way; choose another output")
        for source in inputs:
            if file.exists() and source.exists() and file.samefile(source):
                raise FusemineError(
                    f"{file}: writing it would replace the input {source}; choose another output"
                )


@contextmanager
def staging(files: Files) -> Iterator[Files]:
    """Yields where to write the files. They move into place unless the block raises."""
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".fusemine-", dir=files.model.parent)
    except OSError as error:
        raise FusemineError(f"{files.model}: cannot write there: {error.strerror}") from error
    with scratch as folder:
        staged, earlier = (Files(Path(folder, side, files.model.name)) for side in ("new", "old"))
        staged.model.parent.mkdir()
        earlier.model.parent.mkdir()
        yield staged
        _publish(staged, files, earlier)


def _publish(staged: Files, files: Files, earlier: Files) -> None:
    """The old model leaves first and the new one comes last: none ever meets the other's weights."""
    sides = list(zip(staged, files, earlier, strict=True))
    stale = files.library if is_kernel_library(files.library) else None
    moves = [(file, old) for new, file, old in sides if file.exists() and (new.exists() or file == stale)]
    moves += [(new, file) for new, file, _ in reversed(sides) if new.exists()]
    with ExitStack() as undo:
        for source, target in moves:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
