"""The check that a SQLite file is one of our stores, in a version that can be read."""

from __future__ import annotations

import sqlite3

from hostutil.errors import FusemineError


def require_format(
    db: sqlite3.Connection, path: object, name: str, application_id: int, version: int, oldest: int = 0
) -> None:
    """`oldest` is the first version that is still read, if that is an earlier one."""
    [(application, found)] = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    if application != application_id:
        raise FusemineError(f"{path}: this database is not a {name}. Move it away.")
    if found > version:
        raise FusemineError(
            f"{path}: the {name} has version {found}, and this fusemine reads up to "
            f"{version}. Upgrade fusemine."
        )
    if found < (oldest or version):
        raise FusemineError(
            f"{path}: the {name} has version {found}, from before the first release, and this fusemine "
            f"reads version {version}. Move it away to start a new one."
        )
