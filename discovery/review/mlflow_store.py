"""Where the runs are kept: in a folder with a SQLite database and their files, or in a team's MLflow."""

from __future__ import annotations

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from discovery.review.team_server import Unreachable, cause_of, is_served, named_uri, reach, without_secrets
from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

CANDIDATES = "fusemine candidates"
DISCOVERIES = "fusemine discoveries"

_NOT_GENAI = {"mlflow.experimentKind": "custom_model_development"}


@dataclass(frozen=True)
class Store:
    folder: Path
    """Absolute."""
    team: str = field(default_factory=named_uri, repr=False)
    """The URI of a team's MLflow, which is then used in place of the folder."""

    def __post_init__(self) -> None:
        if self.team.startswith("sqlite:///") and Path(unquote(self.team[10:])).resolve() == (
            self.database.resolve()
        ):
            object.__setattr__(self, "team", "")

    @property
    def own(self) -> Store:
        """The folder's store."""
        return replace(self, team="")

    @property
    def database(self) -> Path:
        return self.folder / "mlflow.sqlite"

    @property
    def tracking_uri(self) -> str:
        """Without a password, so that it may be printed."""
        return without_secrets(self.team) or _sqlite_uri(self.database)

    @property
    def artifacts_uri(self) -> str:
        return (self.folder / "artifacts").as_uri()

    def exists(self) -> bool:
        return bool(self.team) or self.database.exists()

    def check(self) -> None:
        """Raises `Unreachable` within seconds if a team's MLflow cannot be used."""
        if self.team:
            with self.client() as client:
                client.get_experiment_by_name(CANDIDATES)

    @contextmanager
    def client(self) -> Iterator[MlflowClient]:
        """Makes the store if there is none. MLflow's errors leave as `FusemineError`."""
        quieten_mlflow()
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from requests import RequestException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            if self.team:
                reach(self.team)
            else:
                if not self.exists():
                    self._create()
                self._follow_folder()
            uri = self.team or self.tracking_uri
            yield MlflowClient(uri, uri)
        except (MlflowException, RequestException, SQLAlchemyError, sqlite3.Error) as error:
            if self.team:
                raise Unreachable(self.team, cause_of(error)) from error
            raise FusemineError(
                f"{self.database}: MLflow cannot use its store: {error}\n{self._remedy(str(error))}"
            ) from error

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """One process of this workspace at a time."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def experiment(self, client: MlflowClient, name: str) -> str:
        """The id of the experiment, which is made or restored if need be."""
        from mlflow.exceptions import MlflowException

        found = client.get_experiment_by_name(name)
        if found is None:
            try:
                return client.create_experiment(
                    name, None if is_served(self.team) else self.artifacts_uri, _NOT_GENAI
                )
            except MlflowException:
                if (found := client.get_experiment_by_name(name)) is None:  # Or else another process made it.
                    raise
        if found.lifecycle_stage != "active":
            client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def attach(self, run: Run, texts: Mapping[str, str]) -> None:
        """Writes artifacts, by name. Call it while a client is open."""
        with scratch_folder() as scratch:
            folder = _folder_of(run) or scratch
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                write_atomically(folder / name, text)
            if not _folder_of(run):
                self.repository(run).log_artifacts(str(scratch))

    def read(self, run: Run, name: str) -> str | None:
        """An artifact's text, or None if the run has no such file. Call it while a client is open."""
        from mlflow.exceptions import MlflowException

        if folder := _folder_of(run):
            return _text_of(folder / name)
        repository = self.repository(run)
        with scratch_folder() as scratch:
            try:
                return _text_of(Path(repository.download_artifacts(name, str(scratch))))
            except MlflowException:
                if any(file.path == name for file in repository.list_artifacts()):
                    raise
                return None

    def repository(self, run: Run) -> Any:
        """Not the client's, which remembers places by run id, and so mixes up a store and its copy."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(run.info.artifact_uri, self.team or self.tracking_uri)

    def _remedy(self, said: str) -> str:
        if "disk is full" in said or "disk I/O error" in said:
            return "Free some space on its disk, and try again."
        if "locked" in said or "readonly" in said:
            return "Try again once it can be written."
        return f"If it is damaged, move {self.folder} away; the labels and the library are not in it."

    def _create(self) -> None:
        """MLflow cannot mend a schema that was cut short, so the database appears only once it is whole."""
        from mlflow import MlflowClient

        with self.locked("creating"):
            if self.exists():
                return
            with scratch_folder(self.folder) as scratch:
                draft = scratch / self.database.name
                MlflowClient(_sqlite_uri(draft), _sqlite_uri(draft)).search_experiments()
                draft.replace(self.database)

    def _follow_folder(self) -> None:
        """MLflow keeps absolute paths, and has no call to change them after a move or a copy."""
        with closing(sqlite3.connect(self.database, timeout=30)) as database, database:
            for experiment, old in database.execute(
                "SELECT experiment_id, artifact_location FROM experiments"
                " WHERE name IN (?, ?) AND artifact_location != ?",
                (CANDIDATES, DISCOVERIES, self.artifacts_uri),
            ).fetchall():
                database.execute(
                    "UPDATE runs SET artifact_uri = ? || substr(artifact_uri, ?) WHERE experiment_id = ?",
                    (self.artifacts_uri, len(old) + 1, experiment),
                )
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    (self.artifacts_uri, experiment),
                )


def quieten_mlflow() -> None:
    """MLflow reads this as it is imported."""
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")


def _folder_of(run: Run) -> Path | None:
    """None if its files are not on this machine."""
    place = urlsplit(run.info.artifact_uri)
    return Path(unquote(place.path, errors="surrogateescape")) if place.scheme == "file" else None


def _text_of(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None


def _sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(os.fsencode(database))}"
