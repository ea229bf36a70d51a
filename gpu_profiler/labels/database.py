"""The SQLite file beneath the label store: its transactions, and its errors in a user's words."""

from __future__ import annotations

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from hostutil.errors import FusemineError

_LOCK_WAIT_S = 60


class LabelDatabase(ABC):
    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        with self._explained():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path or ":memory:", timeout=_LOCK_WAIT_S, isolation_level=None)
            self._db.row_factory = sqlite3.Row
            try:
                self._set_up()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    @abstractmethod
    def _set_up(self) -> None:
        """Makes the tables of a new file, and checks the format of any other."""

    def _select(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        with self._explained():
            return [dict(row) for row in self._db.execute(query, parameters)]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explained(self, *also: type[Exception]) -> Iterator[None]:
        damage: tuple[type[Exception], ...] = (sqlite3.DatabaseError, *also)
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise FusemineError(
                f"{self.path}: cannot use the label store: {error}. Check that its folder can be written."
            ) from error
        except damage as error:
            raise FusemineError(
                f"{self.path}: the label store is damaged: {error}. Move it away to start a new one."
            ) from error
