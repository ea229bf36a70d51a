"""Which models a workspace's discoveries mined, and at which sizes."""

from __future__ import annotations

import fcntl
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError

FORMAT = 1
FILE_NAME = "models.json"


@dataclass(frozen=True)
class MinedModel:
    path: Path
    dims: Mapping[str, int]
    """The sizes that `--dim` gave."""


def record_models(workspace: Workspace, files: Iterable[Path], dims: Mapping[str, int]) -> None:
    """Adds model files to those on record. One that was mined at other sizes is kept at both."""
    workspace.create()
    path = workspace.root / FILE_NAME
    try:
        folder = os.open(workspace.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            last = [MinedModel(file.resolve(), dims) for file in files]
            entries = sorted(
                {json.dumps(_entry(model), sort_keys=True) for model in (*_recorded(path), *last)}
            )
            document = {
                "format": FORMAT,
                "models": list(map(json.loads, entries)),
                "last": list(map(_entry, last)),
            }
            write_atomically(path, json.dumps(document, indent=2) + "\n")
        finally:
            os.close(folder)
    except OSError as error:
        raise FusemineError(f"{path}: cannot write it: {error.strerror}") from error


def mined_models(workspace: Workspace, warn: Callable[[str], None] = warnings.warn) -> list[MinedModel]:
    """Those on record whose files are still there, in a fixed order. The zoo's core if there are none.

    The shipped PyTorch programs are left out: the zoo has them too.
    """
    recorded = [
        m for m in _recorded(workspace.root / FILE_NAME) if m.path.parent != shipped.PROGRAMS.resolve()
    ]
    present = [model for model in recorded if model.path.is_file()]
    if gone := sorted({str(model.path) for model in recorded if model not in present}):
        instead = "" if present else "; the zoo stands in"
        warn(f"Mined models that are no longer there were left out{instead}: {', '.join(gone)}.")
    return present or [MinedModel(path, {}) for path in shipped.ZOO_CORE]


def last_mined(workspace: Workspace) -> list[MinedModel]:
    """Those of the last discovery whose files are still there. They have the same sizes."""
    found = _recorded(workspace.root / FILE_NAME, "last")
    return [model for model in found if model.dims == found[0].dims and model.path.is_file()]


def _entry(model: MinedModel) -> dict[str, object]:
    """The zoo's models go by name, since its folder moves with the installation."""
    in_zoo = model.path.parent == shipped.ZOO.resolve()
    return {"path": model.path.name if in_zoo else str(model.path), "dims": dict(model.dims)}


def _recorded(path: Path, key: str = "models") -> list[MinedModel]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise FusemineError(
                f"{path}: has format {document['format']}, and this fusemine reads up to {FORMAT}; "
                "upgrade fusemine"
            )
        return [
            MinedModel(shipped.ZOO.resolve() / entry["path"], {k: int(v) for k, v in entry["dims"].items()})
            for entry in document.get(key, document["models"])
        ]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise FusemineError(f"{path}: cannot read it: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FusemineError(f"{path}: damaged; delete it, and the next discovery writes it again") from error
