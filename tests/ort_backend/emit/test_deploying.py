"""An applied model, in other hands and on other machines."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from gpu_profiler.backends.cpu.compiler import find_compiler
from ort_backend.emit import replace_groups
from ort_backend.sessions import NCHWC_DOMAIN, nchwc_block
from tests.ort_backend.applied import (
    assert_same_answers,
    convolutions,
    fuse_all,
    kernels_only,
    normal,
    rows,
    saved,
    session_of,
)
from tests.ort_backend.emulated import emulate, needs_qemu

FEEDS = {"x": normal(5, 40), "y": normal(5, 40, seed=1)}
IMAGE = {"x": normal(1, 16, 8, 8)}
needs_blocks = pytest.mark.skipif(not nchwc_block(), reason="ONNX Runtime has no NCHWc layout here")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(rows(), tmp_path_factory.mktemp("rows") / "rows.onnx")


@pytest.fixture(scope="module")
def applied(source):
    return fuse_all(source)


@pytest.fixture(scope="module")
def blocked(tmp_path_factory):
    return fuse_all(saved(convolutions(), tmp_path_factory.mktemp("blocked") / "source.onnx"))


def test_dynamic_sizes_stay_dynamic_from_empty_to_parallel(source, applied):
    assert len(applied.compared_at) == 2
    sizes = (0, 1, 7, 5000)
    assert_same_answers(source, applied, *({"x": normal(n, 40), "y": normal(n, 40, seed=1)} for n in sizes))


@pytest.mark.parametrize("threads", [1, 3])
def test_answers_hold_while_the_runtime_learns_whether_to_split_work(source, applied, threads):
    feeds = {"x": normal(900, 40), "y": normal(900, 40, seed=1)}
    session, [wanted] = kernels_only(applied, threads=threads), session_of(source).run(None, feeds)
    for _ in range(70):
        assert np.allclose(session.run(None, feeds)[0], wanted, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 40), (5, 1), (40,), (3, 5, 40), (5, 39), (0, 40)])
def test_shapes_that_a_kernel_was_not_made_for_get_the_runtime_s_answer_or_error(source, applied, shape):
    def outcome(path, library=None):
        model = replace_groups.without_fallbacks(onnx.load(path))
        for value in (model.graph.input[1], *model.graph.output):
            value.type.tensor_type.ClearField("shape")
        try:
            return session_of(model, library).run(None, FEEDS | {"y": normal(*shape)})[0]
        except Exception as error:
            assert "broadcast" in str(error)
            return np.empty(0)

    np.testing.assert_allclose(
        outcome(applied.model, applied.library), outcome(source), atol=1e-6, strict=True
    )


def test_a_library_that_was_replaced_is_loaded_anew(applied, blocked, tmp_path, monkeypatch):
    def kernels_of(each, path):
        return session_of(replace_groups.without_fallbacks(onnx.load(each.model)), path)

    def place(each, folder):
        folder.mkdir(exist_ok=True)
        Path(shutil.copy(each.library, folder / "new")).replace(folder / "fast.so")

    monkeypatch.chdir(tmp_path)
    sessions = []
    for path in (tmp_path / "fast.so", "./fast.so"):
        for each in (applied, blocked, applied, blocked):
            place(each, tmp_path)
            sessions.append(kernels_of(each, path))
    place(applied, tmp_path / "other")
    monkeypatch.chdir(tmp_path / "other")
    sessions.append(kernels_of(applied, "./fast.so"))
    for session in sessions[::2]:
        np.testing.assert_allclose(session.run(None, FEEDS)[0].sum(1), 1, rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the versions are x86-64's")
def test_a_library_needs_no_new_glibc_for_its_loader_calls(applied):
    symbols = subprocess.run(["objdump", "-T", applied.library], capture_output=True, text=True).stdout
    assert re.findall(r"GLIBC_([\d.]+)\)? +(?:dl\w+|stat)$", symbols, re.M) == ["2.2.5"] * 4


def test_models_share_a_process_and_its_options_even_with_equal_kernels(source, applied, blocked, tmp_path):
    twin = shutil.copy(applied.library, tmp_path / "twin.so")
    options = ort.SessionOptions()
    for library in (applied.library, blocked.library, twin, applied.library):
        options.register_custom_ops_library(str(library))
    for each, feeds in ((applied, FEEDS), (blocked, IMAGE)):
        [got] = ort.InferenceSession(
            replace_groups.without_fallbacks(onnx.load(each.model)).SerializeToString(), options
        ).run(None, feeds)
        np.testing.assert_allclose(got, session_of(each.model).run(None, feeds)[0], atol=1e-5)


def test_a_user_can_tell_kernels_from_fallbacks(source, applied, blocked, monkeypatch, capfd):
    monkeypatch.setenv("FUSEMINE_TRACE", "1")
    stale = session_of(applied.model, blocked.library)
    assert not capfd.readouterr().err
    with pytest.raises(RuntimeError):
        stale.get_session_options().get_session_config_entry(applied.domain)
    np.testing.assert_allclose(stale.run(None, FEEDS)[0], session_of(source).run(None, FEEDS)[0], atol=1e-6)
    right = session_of(applied.model, applied.library)
    assert capfd.readouterr().err.count("runs as a kernel") == applied.groups == 1
    assert right.get_session_options().get_session_config_entry(applied.domain) == "loaded"


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes_and_can_be_applied_again(blocked):
    source = blocked.model.with_name("source.onnx")
    again = fuse_all(source, "again.onnx")
    assert again.model.read_bytes() == blocked.model.read_bytes()
    assert again.library.read_bytes() == blocked.library.read_bytes()
    twice = fuse_all(blocked.model, "twice.onnx")
    assert twice.groups == blocked.groups
    assert_same_answers(source, twice, IMAGE)


@needs_blocks
def test_the_block_check_costs_nothing_once_loaded(blocked, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    options.register_custom_ops_library(str(blocked.library))
    ort.InferenceSession(blocked.model, options)
    before, after = (onnx.load(path).graph.node for path in (blocked.model, tmp_path / "loaded.onnx"))
    working = [node.op_type for node in before if not node.output[0].startswith("fusemine.block_check")]
    assert len(working) < len(before)
    assert [node.op_type for node in after] == working


def for_block(applied, block):
    """The model as a machine with that block size would have marked it."""
    model = onnx.load(applied.model)
    del model.graph.node[-len(replace_groups.block_check(block)) :]
    model.graph.node.extend(replace_groups.block_check(block))
    return saved(model, applied.model.with_name(f"block{block}.onnx"))


@needs_blocks
@pytest.mark.parametrize("optimise", [False, True])
def test_another_block_size_fails_at_load_with_or_without_the_library(blocked, optimise):
    functions = onnx.load(blocked.model).functions
    assert (NCHWC_DOMAIN, "Conv") in {(node.domain, node.op_type) for f in functions for node in f.node}
    other = for_block(blocked, 24 - nchwc_block())
    for library in (blocked.library, None):
        with pytest.raises(Exception, match="made for CPUs whose NCHWc block size is"):
            session_of(other, library, optimise=optimise)


@pytest.mark.slow
@needs_qemu
def test_on_haswell_a_native_result_is_never_wrong(blocked, tmp_path):
    for_avx512 = for_block(blocked, 16)
    loads = [(for_avx512, None), (for_avx512, blocked.library), (blocked.model, blocked.library)]
    bare, with_library, native = emulate("Haswell", tmp_path, convolutions(), IMAGE, *loads)
    assert "block size is 16" in bare
    if find_compiler().macros & {"AVX512F", "SSE4A", "AVXVNNI", "GFNI"}:
        assert "which this CPU lacks" in with_library
        assert "which this CPU lacks" in native
    else:
        assert "block size is 16" in with_library
        assert native == "right"
