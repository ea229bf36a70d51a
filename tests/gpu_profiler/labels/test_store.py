import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_profiler.labels.label import Failure, Origin
from gpu_profiler.labels.parquet import export_labels, import_labels, read_labels
from gpu_profiler.labels.production_latency import Latency
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from tests.gpu_profiler.labelled import DEVICE, VERSIONS, chain, label

ORIGINS = {chain(8).key: [Origin("bert.onnx", "bert", 3, True), Origin("vit.onnx", "vit", 1, False)]}
LATENCY = Latency(
    (5.0,),
    (4.0,),
    device=DEVICE,
    rule="abc",
    sample=chain(8),
    stated_noise=0.1,
    source="a.csv:2",
    imported_at=1.0,
)


@pytest.fixture
def exported(tmp_path):
    with LabelStore() as store:
        store.merge([label(8), label(16), label(8, device=replace(DEVICE, threads=2))], ORIGINS)
        assert export_labels(store, tmp_path / "labels.parquet") == 3
    return tmp_path / "labels.parquet"


def test_a_label_is_on_disk_as_soon_as_it_is_added(tmp_path):
    with LabelStore(tmp_path / "new" / "labels.db") as writer, LabelStore(writer.path) as reader:
        writer.add(label())
        assert reader.labels(DEVICE) == [label()]
        assert reader.labels(DEVICE)[0].device.name == DEVICE.name


def test_devices_and_thread_counts_are_kept_apart():
    others = [replace(DEVICE, threads=2), replace(DEVICE, target="cuda", fingerprint="gpu")]
    with LabelStore() as store:
        store.merge([label(8), label(16), *(label(8, device=device) for device in others)], {})
        assert store.devices() == {DEVICE: 2, others[0]: 1, others[1]: 1}
        assert store.devices("cuda") == {others[1]: 1}
        assert store.labels(others[0]) == [label(8, device=others[0])]


def test_a_failure_and_a_label_replace_each_other():
    failure = Failure(chain(), DEVICE, "mismatch", "wrong", VERSIONS, "g")
    with LabelStore() as store:
        store.add(label())
        store.add_failure(failure)
        assert (store.labels(DEVICE), store.failures(DEVICE)) == ([], [failure])
        store.add(label())
        assert (store.labels(DEVICE), store.failures(DEVICE)) == ([label()], [])


@pytest.mark.slow
def test_two_processes_create_and_fill_one_store(tmp_path):
    script = (
        "import sys, pathlib; from gpu_profiler.labels.store import LabelStore; "
        "from tests.gpu_profiler.labelled import label; store = LabelStore(pathlib.Path(sys.argv[1])); "
        "[store.add(label(n)) for n in range(int(sys.argv[2]), 61, 2)]"
    )
    root = Path(__file__).parents[3]
    writers = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "db", n], cwd=root) for n in "12"]
    assert [writer.wait() for writer in writers] == [0, 0]
    with LabelStore(tmp_path / "db") as store:
        assert store.devices() == {DEVICE: 60}


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("PRAGMA user_version = 99", "Upgrade fusemine"),
        ("PRAGMA application_id = 7", "not a label store"),
        ("UPDATE labels SET sample = '{}'", "damaged"),
    ],
)
def test_a_store_that_cannot_be_read_says_why(tmp_path, statement, complaint):
    with LabelStore(tmp_path / "db") as store:
        store.add(label())
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as db:
        db.execute(statement)
    with pytest.raises(FusemineError, match=f"db: .*{complaint}"), LabelStore(tmp_path / "db") as store:
        store.labels(DEVICE)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "db").write_text("notes " * 100)
    with pytest.raises(FusemineError, match="damaged"):
        LabelStore(tmp_path / "db")
    assert (tmp_path / "db").read_text() == "notes " * 100


def test_import_gives_back_labels_and_origins_and_is_idempotent(exported):
    with LabelStore() as store:
        assert [import_labels(store, exported) for _ in range(2)] == [3, 3]
        assert store.labels(DEVICE) == sorted([label(8), label(16)], key=lambda found: found.sample.key)
        assert store.origins() == ORIGINS
        assert store.merge(*read_labels(exported)) == 0


def test_import_keeps_the_later_measurement(exported):
    with LabelStore() as store:
        store.merge([label(8, measured_at=200.0), label(16, measured_at=50.0)], {})
        import_labels(store, exported)
        assert [store.label(DEVICE, chain(n).key).measured_at for n in (8, 16)] == [200, 100]


def test_a_store_can_be_imported_in_place_of_parquet(tmp_path):
    with LabelStore(tmp_path / "db") as store:
        store.merge([label(8)], ORIGINS)
    assert read_labels(tmp_path / "db") == ([label(8)], ORIGINS)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("sample", "[1]"),
        ("sample_key", "another"),
        ("fused_rounds_us", [1.0, float("nan"), 1.0]),
        ("fused_rounds_us", [1.0, None, 1.0]),
        ("unfused_rounds_us", [1.0]),
        ("kernels", "[]"),
        ("kernels", '[{"hash": "h", "resources": 3}]'),
        ("threads", None),
        ("disturbance", float("nan")),
        ("target", "tpu"),
        ("origins", '[["model", 1]]'),
    ],
)
def test_one_damaged_label_stops_the_whole_import(exported, column, value):
    table = pq.read_table(exported)
    rows = table.to_pylist()
    rows[-1][column] = value
    pq.write_table(pa.Table.from_pylist(rows, table.schema), exported)
    with LabelStore() as store:
        with pytest.raises(FusemineError, match=r"labels\.parquet: label 3 is damaged"):
            import_labels(store, exported)
        assert (store.devices(), store.origins()) == ({}, {})


def test_a_changed_byte_is_refused_or_harmless(exported):
    intact, expected, refusals = exported.read_bytes(), read_labels(exported), 0
    for at in range(0, len(intact), 41):
        exported.write_bytes(intact[:at] + bytes([intact[at] ^ 0x10]) + intact[at + 1 :])
        try:
            assert read_labels(exported) == expected
        except FusemineError:
            refusals += 1
    assert refusals > 10


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(b""), "not a Parquet file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: pq.write_table(pa.table({"a": [1]}), path), "does not hold fusemine's labels"),
        (
            lambda path: pq.write_table(
                pa.table({"a": [1]}, metadata={"fusemine.labels.version": "99"}), path
            ),
            "Upgrade fusemine",
        ),
    ],
)
def test_a_foreign_file_is_refused(exported, spoil, complaint):
    spoil(exported)
    with pytest.raises(FusemineError, match=complaint):
        read_labels(exported)


def test_a_failed_export_leaves_no_file(tmp_path):
    (tmp_path / "taken").mkdir()
    for path in (tmp_path / "taken", tmp_path / "absent" / "labels.parquet"):
        with LabelStore() as store, pytest.raises(FusemineError, match="cannot write"):
            export_labels(store, path)
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


def test_labels_without_peak_memory_or_disturbance_are_stored_and_exported_whole(tmp_path):
    bare = label(8, fused_peak_bytes=None, unfused_peak_bytes=None, disturbance=None)
    with LabelStore(tmp_path / "labels.db") as store:
        store.merge([bare, label(16, disturbance=2.0), label(32, disturbance=0.0)], {})
        assert store.noisy_keys(DEVICE) == {chain(16).key}
        export_labels(store, tmp_path / "labels.parquet")
    for name in ("labels.db", "labels.parquet"):
        assert bare in read_labels(tmp_path / name)[0]


def test_labels_from_before_the_first_release_are_refused_and_left_alone(exported, tmp_path):
    pq.write_table(
        pq.read_table(exported).replace_schema_metadata({"fusemine.labels.version": "2"}), exported
    )
    with LabelStore(tmp_path / "old.db") as store, closing(sqlite3.connect(store.path)) as db:
        db.execute("PRAGMA user_version = 2")
    for path in (exported, store.path):
        before = path.read_bytes()
        with pytest.raises(FusemineError, match=rf"{path.name}: .* version 2, from before the first release"):
            read_labels(path)
        assert path.read_bytes() == before


def test_latencies_travel_with_the_labels_and_replace_none(tmp_path):
    later = replace(LATENCY, fused_rounds_us=(7.0,), imported_at=2.0)
    with LabelStore() as store, LabelStore() as other:
        store.merge([label(8)], ORIGINS, [LATENCY])
        assert (
            export_labels(store, tmp_path / "l.parquet") == import_labels(other, tmp_path / "l.parquet") == 2
        )
        assert (other.labels(DEVICE), other.latencies()) == ([label(8)], [LATENCY])
        again = replace(LATENCY, source="copy.csv:2", imported_at=5.0)
        assert [other.merge([], {}, [each]) for each in (again, later, LATENCY)] == [0, 1, 0]
        assert other.latencies() == [later]


def test_a_store_of_the_released_version_keeps_it_until_it_holds_a_free_size(tmp_path):
    def version():
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    LabelStore(tmp_path / "db").close()
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("PRAGMA user_version = 3")
    fixed, free = label(16), label("length")
    assert fixed.sample.group == free.sample.group
    with LabelStore(tmp_path / "db") as store:
        store.add(fixed)
        assert version() == 3
        store.add(free)
        assert version() == 4
        export_labels(store, tmp_path / "l.parquet")
    assert sorted(read_labels(tmp_path / "l.parquet")[0], key=lambda x: bool(x.sample.free)) == [fixed, free]
