"""The label store: one SQLite file, committed as labels are made, that several processes may share."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from gpu_profiler.labels.database import LabelDatabase
from gpu_profiler.labels.label import NOISY, DeviceInfo, Failure, Label, Origin
from gpu_profiler.labels.production_latency import Latency
from gpu_profiler.labels.record import (
    LABEL_COLUMNS,
    MALFORMED,
    OPTIONAL_COLUMNS,
    compact_json,
    device_of,
    label_of,
    record_of,
)
from hostutil.sqlite_format import require_format
from opgraph.fusion.sample import Sample

FORMAT_VERSION, OLDEST_VERSION = 4, 3
"""Version 4 adds samples of free size, so what an earlier file holds means the same in it."""

_APPLICATION_ID = int.from_bytes(b"fmlb")
_SQL_TYPES = {str: "TEXT", int: "INTEGER", float: "REAL", list: "TEXT"}
_LISTS = [name for name, kind in LABEL_COLUMNS.items() if kind is list]
_KEY = "fingerprint, threads, sample_key"
_ON_DEVICE = "fingerprint = ? AND threads = ?"
_TABLES = {
    "labels": "".join(f"{name} {_SQL_TYPES[kind]} NOT NULL, " for name, kind in LABEL_COLUMNS.items())
    + "".join(f"{name} {_SQL_TYPES[kind]}, " for name, kind in OPTIONAL_COLUMNS.items())
    + f"PRIMARY KEY ({_KEY})",
    "failures": f"{_KEY}, sample, kind, message, versions, generator, PRIMARY KEY ({_KEY})",
    "origins": "sample_key, model, architecture, count, own_shapes,"
    " PRIMARY KEY (sample_key, model, own_shapes)",
    "latencies": "subject PRIMARY KEY, record",
}
_COLUMNS = LABEL_COLUMNS | OPTIONAL_COLUMNS
_ADD_LABEL = (
    f"INSERT INTO labels ({', '.join(_COLUMNS)}) VALUES ({', '.join(f':{name}' for name in _COLUMNS)})"
    + " ON CONFLICT DO UPDATE SET "
    + ", ".join(f"{name} = excluded.{name}" for name in _COLUMNS)
)

Origins = Mapping[str, Iterable[Origin]]
"""By sample key."""


class LabelStore(LabelDatabase):
    """A device has at most one label or one failure for a sample. Without a path, it lives in memory."""

    def add(self, label: Label) -> None:
        with self._transaction():
            self._insert(label, _ADD_LABEL)

    def add_failure(self, failure: Failure) -> None:
        """An earlier label of the sample goes: it describes kernels that are no longer the ones in use."""
        key = (*_device_key(failure.device), failure.sample.key)
        sample, versions = compact_json(failure.sample.to_json()), compact_json(dict(failure.versions))
        with self._transaction():
            self._make_room_for(failure.sample)
            self._db.execute(f"DELETE FROM labels WHERE ({_KEY}) = (?, ?, ?)", key)
            self._db.execute(
                "REPLACE INTO failures VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*key, sample, failure.kind, failure.message, versions, failure.generator),
            )

    def add_origins(self, origins: Origins) -> None:
        """Adds to what other models gave. Mining a model again replaces its counts."""
        with self._transaction():
            self._insert_origins(origins)

    def merge(self, labels: Iterable[Label], origins: Origins, latencies: Iterable[Latency] = ()) -> int:
        """Takes all or nothing, and gives how many were new. Of two that time one thing, the later stays."""
        with self._transaction():
            added = sum(
                self._insert(label, f"{_ADD_LABEL} WHERE excluded.measured_at > measured_at")
                for label in labels
            )
            self._insert_origins(origins)
            return added + self._insert_latencies(latencies)

    def devices(self, target: str | None = None) -> dict[DeviceInfo, int]:
        """How many labels each device has, the most first."""
        rows = self._select(
            "SELECT target, device_name, fingerprint, threads, COUNT(*) AS labels FROM labels"
            " GROUP BY fingerprint, threads ORDER BY labels DESC, fingerprint, threads"
        )
        return {device_of(row): row["labels"] for row in rows if target in (None, row["target"])}

    def labels(self, device: DeviceInfo) -> list[Label]:
        """In the order of their samples' keys."""
        rows = self._select(
            f"SELECT * FROM labels WHERE {_ON_DEVICE} ORDER BY sample_key", *_device_key(device)
        )
        return self._labels_of(rows)

    def label(self, device: DeviceInfo, sample_key: str) -> Label | None:
        rows = self._select(
            f"SELECT * FROM labels WHERE ({_KEY}) = (?, ?, ?)", *_device_key(device), sample_key
        )
        return next(iter(self._labels_of(rows)), None)

    def keys_made_with(self, device: DeviceInfo, versions: Mapping[str, str], generator: str) -> set[str]:
        """The keys of the samples that exactly these tools labelled."""
        query = f"SELECT sample_key FROM labels WHERE {_ON_DEVICE} AND versions = ? AND generator = ?"
        rows = self._select(query, *_device_key(device), compact_json(dict(versions)), generator)
        return {row["sample_key"] for row in rows}

    def noisy_keys(self, device: DeviceInfo) -> set[str]:
        """The keys of the samples whose timing other work disturbed."""
        query = f"SELECT sample_key FROM labels WHERE {_ON_DEVICE} AND disturbance > ?"
        return {row["sample_key"] for row in self._select(query, *_device_key(device), NOISY)}

    def latencies(self) -> list[Latency]:
        """Of every device. They stand beside its labels, and never replace one."""
        rows = self._select("SELECT * FROM latencies ORDER BY subject")
        with self._explained(*MALFORMED):
            return [Latency.from_json(json.loads(row["record"])) for row in rows]

    def failures(self, device: DeviceInfo) -> list[Failure]:
        rows = self._select(f"SELECT * FROM failures WHERE {_ON_DEVICE} ORDER BY 3", *_device_key(device))
        with self._explained(*MALFORMED):
            return [
                Failure(
                    Sample.from_json(json.loads(row["sample"])),
                    device,
                    row["kind"],
                    row["message"],
                    json.loads(row["versions"]),
                    row["generator"],
                )
                for row in rows
            ]

    def origins(self) -> dict[str, list[Origin]]:
        """By sample key."""
        origins = defaultdict(list)
        for row in self._select("SELECT * FROM origins ORDER BY sample_key, model, own_shapes"):
            origin = Origin(row["model"], row["architecture"], row["count"], bool(row["own_shapes"]))
            origins[row["sample_key"]].append(origin)
        return dict(origins)

    def _set_up(self) -> None:
        if not self._select("SELECT name FROM sqlite_master"):
            with self._transaction():
                for table, columns in _TABLES.items():
                    self._db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        require_format(self._db, self.path, "label store", _APPLICATION_ID, FORMAT_VERSION, OLDEST_VERSION)

    def _make_room_for(self, sample: Sample) -> None:
        """A store keeps an earlier version for as long as that can hold its samples."""
        if sample.free and self._db.execute("PRAGMA user_version").fetchone()[0] < FORMAT_VERSION:
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _insert(self, label: Label, statement: str) -> int:
        self._make_room_for(label.sample)
        record = record_of(label)
        added = self._db.execute(
            statement, {**record, **{n: compact_json(record[n]) for n in _LISTS}}
        ).rowcount
        key = (*_device_key(label.device), label.sample.key)
        self._db.execute(f"DELETE FROM failures WHERE ({_KEY}) = (?, ?, ?)", key)
        return added

    def _insert_latencies(self, latencies: Iterable[Latency]) -> int:
        stored = {latency.subject: latency for latency in self.latencies()}
        new = [each for each in latencies if each.supersedes(stored.get(each.subject))]
        for latency in new:
            row = latency.subject, compact_json(latency.to_json())
            self._db.execute("REPLACE INTO latencies VALUES (?, ?)", row)
        return len(new)

    def _insert_origins(self, origins: Origins) -> None:
        rows = (
            (key, origin.model, origin.architecture, int(origin.count), bool(origin.own_shapes))
            for key, found in origins.items()
            for origin in found
        )
        self._db.executemany("REPLACE INTO origins VALUES (?, ?, ?, ?, ?)", rows)

    def _labels_of(self, rows: Iterable[Mapping[str, Any]]) -> list[Label]:
        with self._explained(*MALFORMED):
            return [label_of({**row, **{name: json.loads(row[name]) for name in _LISTS}}) for row in rows]


def _device_key(device: DeviceInfo) -> tuple[str, int]:
    return device.fingerprint, device.threads
