"""The check that a SQLite file is one of our stores, in a version that can be read."""

from __future__ import annotations

import sqlite3

from hostutil.errors import FusemineError


def require_format(db: sqlite3.Connection, path: object, name: str, application_id: int, newest: int) -> None:
    [(application, version)] = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    if application != application_id:
        raise FusemineError(f"{path}: this database is not a {name}. Move it away.")
    if version > newest:
        raise FusemineError(
            f"{path}: the {name} has version {version}, and this fusemine reads up to "
            f"{newest}. Upgrade fusemine."
        )
