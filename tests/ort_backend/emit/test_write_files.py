"""Bad input changes nothing, and files appear together."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

import fusemine
from fusemine.workspace import shipped
from ort_backend.emit.write_files import Files, staging
from tests.ort_backend.applied import fuse_all, model_of, normal, rows, saved


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def refusal(path, *arguments, **options):
    before = contents(path.parent)
    with pytest.raises(fusemine.FusemineError) as caught:
        fuse_all(path, *arguments, **options)
    assert contents(path.parent) == before
    return str(caught.value)


def test_no_output_may_be_an_input_by_any_name(tmp_path):
    path = saved(rows(), tmp_path / "m.onnx", save_as_external_data=True, location="fast.onnx.data")
    (tmp_path / "soft.onnx").symlink_to(path)
    (tmp_path / "hard.so").hardlink_to(path)
    for name in ("m.onnx", "soft.onnx", "hard.onnx", "fast.onnx"):
        assert "would replace the input" in refusal(path, name)


def test_outputs_that_cannot_be_written_are_refused(tmp_path):
    path = saved(rows(), tmp_path / "m.onnx")
    assert "must end in .onnx" in refusal(path, "fast.so")
    with pytest.raises(fusemine.FusemineError, match="there is no folder"):
        fusemine.apply(path, tmp_path / "absent" / "fast.onnx", fuse_all=True)
    (tmp_path / "fast.so").mkdir()
    with pytest.raises(fusemine.FusemineError, match="in the way"):
        fuse_all(path)


def test_a_weightless_model_is_refused_by_the_name_of_its_missing_file(tmp_path):
    with pytest.raises(fusemine.FusemineError, match=r"weights are missing.*lstm\.weights"):
        fusemine.apply(shipped.ZOO / "lstm.onnx", tmp_path / "fast.onnx", fuse_all=True)
    assert not contents(tmp_path)


@pytest.mark.parametrize("raw", [False, True])
def test_a_truncated_data_file_is_refused(tmp_path, raw):
    path = saved(rows(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").write_bytes(b"short")
    assert str(tmp_path) in refusal(path, raw=raw)


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"x": normal(2, 40)}, "no array for the input 'y'"),
        ({"x": normal(2, 40), "y": normal(2, 40), "z": normal(1)}, "no input 'z'"),
        ({"x": normal(2, 41), "y": normal(2, 40)}, "'x' is float32[2, 41], but the model takes"),
        ({"x": np.array([{}])}, "not a usable .npz file"),
    ],
)
def test_unfit_inputs_are_refused(tmp_path, arrays, complaint):
    np.savez(tmp_path / "inputs.npz", **arrays)
    assert complaint in refusal(saved(rows(), tmp_path / "m.onnx"), inputs=tmp_path / "inputs.npz")


def test_a_model_that_the_runtime_cannot_load_is_refused(tmp_path):
    model = model_of("g (float[4] x) => (float[4] y) { y = mine.Op(x) }", '["" : 18, "mine" : 1]')
    assert "cannot load it" in refusal(saved(model, tmp_path / "m.onnx"))


def test_a_compiler_that_builds_nothing_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -nostdinc")
    assert "building its kernels failed" in refusal(saved(rows(), tmp_path / "m.onnx"))


OUR_LIBRARY = b"\x7fELF fusemine: %s runs as a kernel"


def publish(files, sources=()):
    with staging(files, sources) as staged:
        for file in staged:
            file.write_bytes(OUR_LIBRARY)


def test_only_a_library_of_ours_is_removed_when_nothing_is_fused(tmp_path):
    files = Files(tmp_path / "fast.onnx")
    for earlier, stays in ((OUR_LIBRARY, False), (b"\x7fELF of the user's", True), (OUR_LIBRARY[4:], True)):
        files.library.write_bytes(earlier)
        with staging(files) as staged:
            staged.model.write_text("new")
        assert files.library.exists() == stays


@pytest.mark.parametrize("name", ["fast.so", "fast.onnx.data"])
def test_a_file_that_was_not_named_is_replaced_only_if_it_is_ours(tmp_path, name):
    path = saved(rows(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / name).write_text("mine, which mentions FUSEMINE_TRACE and is longer than any mark")
    assert f"{name}: fast.onnx needs this name" in refusal(path)
    with pytest.raises(fusemine.FusemineError, match="did not write"):
        publish(Files(tmp_path / "fast.onnx"))
    (tmp_path / name).unlink()
    for _ in range(2):
        publish(Files(tmp_path / "fast.onnx"))


def test_weights_without_a_mark_are_ours_if_they_are_those_of_an_applied_model(tmp_path):
    model, files = rows(), Files(tmp_path / "fast.onnx")
    saved(model, files.model, save_as_external_data=True, location=files.data.name)
    with pytest.raises(fusemine.FusemineError, match="did not write"):
        publish(files)
    model.opset_import.add(domain="fusemine.0123", version=1)
    files.model.write_bytes(model.SerializeToString())
    publish(files)


@pytest.mark.parametrize(
    ("model", "weights", "replaced", "wanted"),
    [
        (0o600, 0o644, None, 0o600),
        (0o644, 0o640, None, 0o640),
        (0o644, 0o644, 0o600, 0o600),
        (0o444, 0o666, 0o666, 0o644),
    ],
)
def test_a_result_is_no_more_readable_than_its_source_or_what_it_replaces(
    tmp_path, model, weights, replaced, wanted
):
    files, sources = Files(tmp_path / "fast.onnx"), {tmp_path / "m.onnx": model, tmp_path / "w": weights}
    for file, mode in (sources | ({files.model: replaced} if replaced else {})).items():
        file.touch()
        file.chmod(mode)
    umask = os.umask(0o022)
    try:
        publish(files, list(sources))
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [wanted] * 3


def test_applying_keeps_a_private_model_private(tmp_path):
    path = saved(rows(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").chmod(0o600)
    assert not any(file.stat().st_mode & 0o077 for file in Files(fuse_all(path).model))


@pytest.mark.parametrize("value", ['"cc', "cc \\"])
def test_a_compiler_s_name_that_cannot_be_read_is_an_error(tmp_path, monkeypatch, value):
    monkeypatch.setenv("CC", value)
    assert "CC is" in refusal(saved(rows(), tmp_path / "m.onnx"))


@pytest.mark.parametrize("failing_move", range(6))
def test_a_failure_while_files_move_brings_the_earlier_ones_back(tmp_path, monkeypatch, failing_move):
    files, replace, moves = Files(tmp_path / "fast.onnx"), Path.replace, iter(range(99))
    publish(files)
    before = contents(tmp_path)

    def move(source, target):
        if next(moves) == failing_move:
            raise OSError("the disk is full")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(OSError, match="full"), staging(files) as staged:
        for file in staged:
            file.write_text("new")
    assert contents(tmp_path) == before
