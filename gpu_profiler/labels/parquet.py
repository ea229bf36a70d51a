"""Parquet files, which move labels and their origins between machines."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

from gpu_profiler.labels.label import DeviceInfo, Label, Origin
from gpu_profiler.labels.production_latency import Latency
from gpu_profiler.labels.record import (
    LABEL_COLUMNS,
    MALFORMED,
    OPTIONAL_COLUMNS,
    compact_json,
    label_of,
    record_of,
)
from gpu_profiler.labels.store import FORMAT_VERSION, OLDEST_VERSION, LabelStore
from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError

_VERSION_KEY = b"fusemine.labels.version"
_LATENCIES_KEY = b"fusemine.latencies"
_PARQUET_MAGIC = b"PAR1"
_SQLITE_MAGIC = b"SQLite format 3\0"
_OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".xlsx", ".sqlite", ".db", ".rules", ".onnx")
_COLUMNS = LABEL_COLUMNS | OPTIONAL_COLUMNS | {"origins": str}
_REMEDY = "Nothing was imported. Write it again with `fusemine labels export`."

Labelled = tuple[list[Label], dict[str, list[Origin]]]


def export_labels(
    store: LabelStore, path: Path, devices: Iterable[DeviceInfo] | None = None, sources: Iterable[Path] = ()
) -> int:
    """Writes the labels of `devices`, or of all, and gives their number. Each row names its device."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    _refuse_other_files(path)
    origins, chosen = store.origins(), list(store.devices() if devices is None else devices)
    rows = [
        {**record_of(label), "origins": compact_json(list(map(astuple, origins.get(label.sample.key, []))))}
        for device in chosen
        for label in store.labels(device)
    ]
    # Like samples side by side compress far better.
    rows.sort(key=lambda row: (row["fingerprint"], row["threads"], row["sample"].partition('"nodes"')[2]))
    types = {str: pa.string(), int: pa.int64(), float: pa.float64(), list: pa.list_(pa.float64())}
    schema = pa.schema({name: types[kind] for name, kind in _COLUMNS.items()})
    latencies = [each for each in store.latencies() if devices is None or any(map(each.is_on, chosen))]
    metadata = {
        _VERSION_KEY: str(FORMAT_VERSION),
        _LATENCIES_KEY: compact_json([latency.to_json() for latency in latencies]),
    }
    table = pa.Table.from_pylist(rows, schema.with_metadata(metadata))
    content = io.BytesIO()
    pq.write_table(table, content, compression="zstd", compression_level=15, write_page_checksum=True)
    try:
        write_atomically(path, content.getvalue(), sources)
    except OSError as error:
        raise FusemineError(f"{path}: cannot write the labels: {error.strerror or error}") from error
    return len(rows) + len(latencies)


def _refuse_other_files(path: Path) -> None:
    """`labels export` is one word from `labels import`, which also takes CSV files and stores."""
    advice = f"Labels are written as Parquet, so give a new name such as {path.stem}.parquet"
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise FusemineError(f"{path}: its name says that it is no Parquet file. {advice}")
    if path.is_file() and path.stat().st_size:
        try:
            with _opened(path):
                pass
        except FusemineError:
            raise FusemineError(
                f"{path}: is not an earlier export, and was left as it is. {advice}"
            ) from None


def import_labels(store: LabelStore, path: Path) -> int:
    """Adds a file's labels, all or none, and gives how many it holds. A second import changes nothing."""
    (labels, origins), latencies = read_labels(path), read_latencies(path)
    store.merge(labels, origins, latencies)
    return len(labels) + len(latencies)


def is_exported(path: Path) -> bool:
    """Whether it is meant as a Parquet file or a label store, by its name or its first bytes."""
    if path.is_fifo():  # Reading its start would take that away.
        return False
    return _start_of(path).startswith((_PARQUET_MAGIC, _SQLITE_MAGIC)) or path.suffix.lower() == ".parquet"


def read_labels(path: Path) -> Labelled:
    """The labels of a Parquet file, or of the store of a host that had no pyarrow, and their origins."""
    if _start_of(path) == _SQLITE_MAGIC:
        with LabelStore(path) as store:
            return [label for device in store.devices() for label in store.labels(device)], store.origins()
    labels, origins = [], {}
    for at, row in enumerate(_rows(path), start=1):
        try:
            labels.append(label_of(row))
            origins[row["sample_key"]] = [_origin(*fields) for fields in json.loads(row["origins"])]
        except MALFORMED as error:
            raise FusemineError(f"{path}: label {at} is damaged: {error}. {_REMEDY}") from error
    return labels, origins


def read_latencies(path: Path) -> list[Latency]:
    """The latencies from production that such a file holds beside its labels."""
    if _start_of(path) == _SQLITE_MAGIC:
        with LabelStore(path) as store:
            return store.latencies()
    with _opened(path) as parquet:
        text = parquet.schema_arrow.metadata.get(_LATENCIES_KEY, b"[]")
    try:
        return list(map(Latency.from_json, json.loads(text)))
    except MALFORMED as error:
        raise FusemineError(f"{path}: its latencies are damaged: {error}. {_REMEDY}") from error


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(_SQLITE_MAGIC))
    except OSError as error:
        raise FusemineError(f"{path}: cannot read the labels: {error.strerror}") from error


def _rows(path: Path) -> list[dict[str, Any]]:
    with _opened(path) as parquet:
        return list(parquet.read(use_threads=False).to_pylist())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            version = (parquet.schema_arrow.metadata or {}).get(_VERSION_KEY, b"")
            if not version.isdigit():
                raise FusemineError(f"{path}: this Parquet file does not hold fusemine's labels. {_REMEDY}")
            if int(version) > FORMAT_VERSION:
                raise FusemineError(
                    f"{path}: the labels have version {int(version)}, and this fusemine reads up to "
                    f"{FORMAT_VERSION}. Upgrade fusemine."
                )
            if int(version) < OLDEST_VERSION:
                raise FusemineError(
                    f"{path}: the labels have version {int(version)}, from before the first release, and "
                    f"this fusemine reads them from version {OLDEST_VERSION}. Measure them again."
                )
            if missing := _COLUMNS.keys() - parquet.schema_arrow.names:
                raise FusemineError(f"{path}: it is damaged: it has no column {min(missing)}. {_REMEDY}")
            yield parquet
    except (pa.ArrowException, OSError, ValueError) as error:
        raise FusemineError(f"{path}: not a Parquet file, or a damaged one ({error}). {_REMEDY}") from error


def _origin(*fields: Any) -> Origin:
    if tuple(map(type, fields)) != (str, str, int, bool) or not 0 <= fields[2] < 2**63:
        raise ValueError("an origin is not a model, an architecture, a count and a flag")
    return Origin(*fields)
