"""The plan store: one SQLite file of timings, committed as they are made."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from discovery.evaluation.policies.plan_space import Plan
from gpu_profiler.labels.label import DeviceInfo, Timing
from hostutil.errors import FusemineError
from hostutil.sqlite_format import require_format

FORMAT_VERSION = 2

Attempt = int | Plan
"""0 is the timing that picks the best plan, and 1 the fresh one. A plan is the rival of a paired timing."""

_APPLICATION_ID = int.from_bytes(b"fmpl")
_LOCK_WAIT_S = 60
_KEY = "fingerprint, threads, region, plan, attempt"
_VALUES = "plan_rounds_us, unfused_rounds_us, subtracted_us, kernels, versions, generator"


@dataclass(frozen=True)
class Timed:
    plan: Plan
    attempt: Attempt
    timing: Timing
    """Its unfused side is the rival, or else one kernel for each op of the region."""
    kernels: str
    """A hash of both sides' kernels."""
    versions: str
    generator: str
    """As in a label."""


class PlanStore:
    """Without a path, it lives in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        with self._explained():
            self._db = sqlite3.connect(path or ":memory:", timeout=_LOCK_WAIT_S)
            try:
                self._set_up()
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def add(self, device: DeviceInfo, region: str, timed: Timed) -> None:
        """`region` is the key of its group."""
        timing = timed.timing
        attempt = timed.attempt if isinstance(timed.attempt, int) else json.dumps(timed.attempt)
        row = (
            *(device.fingerprint, device.threads, region, json.dumps(timed.plan), attempt),
            *(json.dumps(timing.fused_rounds_us), json.dumps(timing.unfused_rounds_us), timing.subtracted_us),
            *(timed.kernels, timed.versions, timed.generator),
        )
        with self._explained(), self._db:
            self._db.execute(f"REPLACE INTO timings VALUES ({', '.join('?' * len(row))})", row)

    def count(self, device: DeviceInfo) -> int:
        with self._explained():
            [(found,)] = self._db.execute(
                "SELECT count(*) FROM timings WHERE fingerprint = ? AND threads = ?",
                (device.fingerprint, device.threads),
            )
        return int(found)

    def timings(self, device: DeviceInfo, region: str) -> list[Timed]:
        with self._explained():
            rows = self._db.execute(
                f"SELECT plan, attempt, {_VALUES} FROM timings"
                " WHERE fingerprint = ? AND threads = ? AND region = ? ORDER BY plan, attempt",
                (device.fingerprint, device.threads, region),
            )
            return [
                Timed(
                    _plan(plan),
                    attempt if isinstance(attempt, int) else _plan(attempt),
                    Timing(tuple(json.loads(own_us)), tuple(json.loads(unfused_us)), subtracted_us),
                    *tools,
                )
                for plan, attempt, own_us, unfused_us, subtracted_us, *tools in rows
            ]

    def _set_up(self) -> None:
        if not self._db.execute("SELECT name FROM sqlite_master").fetchall():
            self._db.executescript(
                "BEGIN IMMEDIATE;"
                f"CREATE TABLE IF NOT EXISTS timings ({_KEY}, {_VALUES}, PRIMARY KEY ({_KEY}));"
                f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
            )
        require_format(self._db, self.path, "plan store", _APPLICATION_ID, FORMAT_VERSION)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise FusemineError(
                f"{self.path}: the plan store cannot be used: {error}. "
                "If it is damaged, delete it: it holds only timings that `evaluate` makes again."
            ) from error


def _plan(text: str) -> Plan:
    return tuple(map(tuple, json.loads(text)))
