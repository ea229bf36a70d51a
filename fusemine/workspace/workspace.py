"""The workspace: one folder that holds a user's labels, caches, MLflow store and library."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hostutil.atomic_files import write_atomically
from hostutil.cache_pruning import in_use
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder

FORMAT = 1
DEFAULT = Path(".fusemine")
VARIABLE = "FUSEMINE_WORKSPACE"

_OWNER_ONLY = 0o700
_NOT_FOR_GIT = """\
# Measurements and caches stay on this machine. The library and its history are for git.
/*.sqlite*
/cache/
/mlflow/
/models.json
/library.history/*lock
/library.history/pending
.*.draft
"""


@dataclass(frozen=True)
class Workspace:
    """Nothing is written until `create` is called, so that reading leaves no folder behind."""

    root: Path

    @staticmethod
    def at(folder: str | os.PathLike[str] | None = None) -> Workspace:
        """The workspace in `folder`, or else in the one that the environment or the default names."""
        workspace = Workspace(_expanded(folder or os.environ.get(VARIABLE) or DEFAULT).absolute())
        workspace._check_format()
        return workspace

    @property
    def is_default(self) -> bool:
        """Whether a command finds it without `--workspace`, in this environment or another."""
        return self.root == DEFAULT.absolute() and not os.environ.get(VARIABLE)

    @property
    def labels(self) -> Path:
        return self.root / "labels.sqlite"

    @property
    def plans(self) -> Path:
        return self.root / "plans.sqlite"

    @property
    def library(self) -> Path:
        return self.root / "library.rules"

    @property
    def mlflow(self) -> Path:
        return self.root / "mlflow"

    @property
    def regression_models(self) -> list[Path] | None:
        """The files and folders that the gates use in place of the zoo, if the workspace names any."""
        settings = json.loads(self._marker.read_bytes()) if self._marker.exists() else {}
        if (paths := settings.get("regression_models")) is None:
            return None
        if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
            raise FusemineError(f"{self._marker}: regression_models should be a list of files and folders")
        return [self.root / _expanded(path) for path in paths]

    @property
    def _marker(self) -> Path:
        return self.root / "workspace.json"

    @property
    def exists(self) -> bool:
        return any(part.exists() for part in (self._marker, self.library, self.labels, self.mlflow))

    def require(self) -> None:
        if not self.exists:
            raise FusemineError(
                f"{self.root}: no workspace is here, so nothing was written; name yours with --workspace"
            )

    def create(self) -> None:
        if self._marker.exists():
            return
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if not (ignored := self.root / ".gitignore").exists():
                ignored.write_text(_NOT_FOR_GIT)
            write_atomically(self._marker, json.dumps({"format": FORMAT}) + "\n")
        except OSError as error:
            raise FusemineError(
                f"{self.root}: cannot make a workspace here: {error.strerror}; "
                "name another folder with --workspace"
            ) from error

    @contextmanager
    def cache(self) -> Iterator[Path]:
        """A folder for built kernels and optimised graphs. Without a workspace, a temporary one.

        Those show a model's structure and constants, so the folder is for its owner alone. An entry lasts
        until the block ends, and may then be pruned.
        """
        folder = self.root / "cache"
        with suppress(OSError):
            if self._marker.exists():
                folder.mkdir(_OWNER_ONLY, exist_ok=True)
                folder.chmod(_OWNER_ONLY)
        if self._marker.exists() and os.access(folder, os.W_OK):
            with in_use(folder):
                yield folder
        else:
            with scratch_folder() as temporary:
                yield temporary

    def refuse_as_output(self, path: Path) -> None:
        """Raises if writing `path` would destroy a part of the workspace."""
        others = (self.library.with_suffix(".history"), self.root / "models.json", self._marker)
        parts = (self.labels, self.plans, self.library, self.mlflow, *others)
        if any(path.resolve().is_relative_to(part.resolve()) for part in parts):
            raise FusemineError(f"{path}: is a part of the workspace; write to another file")

    def _check_format(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise FusemineError(f"{self.root}: a workspace is a folder, and this is a file")
        if not self._marker.exists():
            return
        try:
            found = json.loads(self._marker.read_bytes())["format"]
            is_newer = found > FORMAT
        except (ValueError, LookupError, TypeError) as error:
            raise FusemineError(f'{self._marker}: damaged; it should hold {{"format": {FORMAT}}}') from error
        if is_newer:
            raise FusemineError(
                f"{self.root}: the workspace has format {found}, and this fusemine reads up to {FORMAT}; "
                "upgrade fusemine, or name another folder with --workspace"
            )


def _expanded(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise FusemineError(f"{path}: there is no such user's home folder") from None
