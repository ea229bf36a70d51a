"""The MLflow store: one folder, with a SQLite database and the runs' files."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from opgraph.errors import FusemineError

if TYPE_CHECKING:
    from mlflow import MlflowClient

CANDIDATES = "fusemine candidates"
DISCOVERIES = "fusemine discoveries"


@dataclass(frozen=True)
class Store:
    folder: Path
    """Absolute."""

    @property
    def database(self) -> Path:
        return self.folder / "mlflow.sqlite"

    @property
    def tracking_uri(self) -> str:
        return _sqlite_uri(self.database)

    @property
    def artifacts_uri(self) -> str:
        return (self.folder / "artifacts").as_uri()

    def exists(self) -> bool:
        return self.database.exists()

    @contextmanager
    def client(self) -> Iterator[MlflowClient]:
        """Makes the store if there is none. MLflow's errors leave as `FusemineError`."""
        quieten_mlflow()
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            if not self.exists():
                self._create()
            self._follow_folder()
            yield MlflowClient(self.tracking_uri, self.tracking_uri)
        except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
            raise FusemineError(
                f"{self.database}: MLflow cannot use its store: {error}\n"
                f"If it is damaged, move {self.folder} away; the labels and the library are not in it."
            ) from error

    def _create(self) -> None:
        """MLflow cannot mend a schema that was cut short, so the database appears only once it is whole."""
        from mlflow import MlflowClient

        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            draft = Path(scratch, self.database.name)
            MlflowClient(_sqlite_uri(draft), _sqlite_uri(draft)).search_experiments()
            if not self.exists():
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

    def experiment(self, client: MlflowClient, name: str) -> str:
        """The id of the experiment, which is made or restored if need be."""
        found = client.get_experiment_by_name(name)
        if found is None:
            return client.create_experiment(name, self.artifacts_uri)
        if found.lifecycle_stage != "active":
            client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)


def quieten_mlflow() -> None:
    """MLflow reads these as it is imported."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")


def _sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(os.fsencode(database))}"
