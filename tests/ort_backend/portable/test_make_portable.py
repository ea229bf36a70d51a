"""One result of `apply --portable`, on each instruction set and in each block size."""

import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import fusemine
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cpu.compiler import ISAS, Compiler, find_compiler
from hostutil.errors import FusemineError
from ort_backend.emit import custom_op_library
from ort_backend.emit.replace_groups import without_fallbacks
from ort_backend.portable.plain_ops import in_plain_ops
from ort_backend.sessions import nchwc_block
from tests.ort_backend.applied import (
    assert_same_answers,
    kernels_only,
    model_of,
    normal,
    saved,
    session_of,
)
from tests.ort_backend.emulated import emulate, needs_qemu

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="a portable result is for x86-64")
FEEDS = {"x": normal(2, 24, 6, 6)}


def network():
    """Its channels are padded in one block size only, and each instruction set has its own panels."""
    return model_of(
        """g (float[N,24,6,6] x) => (float[N,300] y, float[N,40,6,6] image) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, bias)
            b = Conv<group = 72, pads = [1, 1, 1, 1]>(a, w2)
            c = Relu(b)
            image = Conv(c, w3)
            pooled = GlobalAveragePool(image)
            flat = Flatten(pooled)
            scores = MatMul(flat, w4)
            y = Tanh(scores)
        }""",
        w1=normal(72, 24, 3, 3) / 15,
        bias=normal(72),
        w2=normal(72, 1, 3, 3) / 3,
        w3=normal(40, 72, 1, 1) / 8,
        w4=normal(40, 300) / 6,
    )


def apply(path, name="portable.onnx", **options):
    return fusemine.apply(
        path, path.with_name(name), workspace=path.parent / "workspace", measure=False, **options
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The results beside it share compiled kernels."""
    folder = tmp_path_factory.mktemp("portable")
    Workspace.at(folder / "workspace").create()
    return saved(network(), folder / "network.onnx")


@pytest.fixture(scope="module")
def applied(source):
    return apply(source, portable=True)


def runnable():
    return list(ISAS)[: list(ISAS).index(find_compiler(portable=True).isa) + 1]


def assert_right(session, source):
    for got, wanted in zip(session.run(None, FEEDS), session_of(source).run(None, FEEDS), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


def in_other_block(applied):
    """Plain ops answer for ONNX Runtime's blocked ones, and so for the one that tells the block size."""
    return in_plain_ops(onnx.load(applied.model), 24 - nchwc_block())


@pytest.mark.parametrize("cap", ["", *ISAS, "SSE2"])
def test_the_best_instruction_set_under_the_cap_runs_and_is_right(source, applied, cap, monkeypatch, capfd):
    monkeypatch.setenv("FUSEMINE_MAX_ISA", cap)
    monkeypatch.setenv("FUSEMINE_TRACE", "1")
    assert_right(kernels_only(applied, optimise=True), source)
    best = cap.lower() if cap.lower() in runnable() else runnable()[-1]
    assert re.findall(r"kernel for (\w+)", capfd.readouterr().err) == [best] * applied.groups != []


def test_an_unknown_cap_is_an_error_that_names_the_choices(applied, monkeypatch):
    monkeypatch.setenv("FUSEMINE_MAX_ISA", "avx3")
    with pytest.raises(Exception, match=r"FUSEMINE_MAX_ISA is 'avx3'\. Set it to sse2, avx2 or avx512"):
        session_of(applied.model, applied.library)


def test_it_is_right_at_other_sizes_without_the_library_and_unoptimised(source, applied):
    assert_same_answers(source, applied, FEEDS, {"x": normal(1, 24, 6, 6)}, {"x": normal(0, 24, 6, 6)})
    for library in (applied.library, None):
        assert_right(session_of(applied.model, library), source)


def test_the_other_block_size_has_kernels_too_and_is_right_without_them(source, applied, monkeypatch, capfd):
    model = in_other_block(applied)
    assert_right(session_of(model, optimise=True), source)
    monkeypatch.setenv("FUSEMINE_TRACE", "1")
    session_of(applied.model, applied.library, optimise=True)
    here = set(re.findall(r"FusedConv\w+", capfd.readouterr().err))
    assert_right(session_of(without_fallbacks(model), applied.library, optimise=True), source)
    there = set(re.findall(r"FusedConv\w+", capfd.readouterr().err))
    assert len(there) == len(here) > 0 and there.isdisjoint(here)


def test_threads_that_race_to_repack_all_get_the_answer(source, applied, monkeypatch):
    monkeypatch.setenv("FUSEMINE_MAX_ISA", "sse2")
    session = session_of(in_other_block(applied), applied.library, optimise=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_right, [session] * 4, [source] * 4))


def test_once_loaded_it_is_the_native_result_and_it_stores_each_weight_once(source, applied, tmp_path):
    def loaded(each):
        options = ort.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 4
        options.register_custom_ops_library(str(each.library))
        ort.InferenceSession(each.model, options)
        return [
            node.op_type
            for node in onnx.load(tmp_path / "loaded.onnx").graph.node
            if node.op_type != "Reshape"
        ]

    def large_weights(each):
        return {t.raw_data for t in onnx.load(each.model).graph.initializer if len(t.raw_data) >= 1024}

    native = apply(source, "native.onnx")
    assert sorted(loaded(applied)) == sorted(loaded(native))
    assert large_weights(applied) == large_weights(native)
    assert applied.groups == native.groups and not any("unfused" in note for note in applied.notes)


def test_the_library_holds_code_for_every_instruction_set_and_says_what_was_not_verified(applied):
    code = subprocess.run(
        ["objdump", "-d", applied.library], capture_output=True, text=True, check=True
    ).stdout
    widest = {}
    for name, body in re.findall(r"<fm_\w+?_(sse2|avx2|avx512)>:\n(.*?)\n\n", code, re.S):
        widest[name] = max(widest.get(name, ""), *re.findall(r"%([xyz])mm", body), "")
    assert widest == {"sse2": "x", "avx2": "y", "avx512": "z"}
    assert any("avx512, so those were not verified" in note for note in applied.notes) == (
        "avx512" not in runnable()
    )


def test_a_model_that_is_laid_out_already_is_refused(applied):
    with pytest.raises(FusemineError, match="start from the original model"):
        apply(applied.model, "again.onnx", portable=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "complaint"), [("{ return 0;", "for sse2, "), ("{ nonsense", "compiler failed")]
)
def test_a_kernel_that_fails_for_one_instruction_set_costs_its_group(source, monkeypatch, damage, complaint):
    sound = custom_op_library.c_kernel

    def unsound(group, lanes):
        kernel = sound(group, lanes)
        if lanes == 4 and any(node.op == "Softmax" for node in group.nodes):
            return replace(kernel, source=kernel.source.replace("parts) {", f"parts) {damage}", 1))
        return kernel

    monkeypatch.setattr(custom_op_library, "c_kernel", unsound)
    model = model_of(
        """g (float[3,40] x) => (float[3,40] y) {
            a = Abs(x)
            s = Softmax(a)
            h = Hardmax(s)
            n = Neg(h)
            y = Sin(n)
        }"""
    )
    path = saved(model, source.with_name("softmax.onnx"))
    applied = apply(path, "softmax_fast.onnx", portable=True, fuse_all=True)
    assert applied.groups and any(complaint in note and "Softmax" in note for note in applied.notes)
    monkeypatch.setenv("FUSEMINE_MAX_ISA", "sse2")
    assert_same_answers(path, applied, {"x": normal(3, 40)})


@pytest.mark.slow
def test_a_twin_with_a_wrong_kernel_is_left_to_the_runtime_and_still_shares_the_weights(source, monkeypatch):
    sound, home = custom_op_library.c_kernel, nchwc_block()

    def unsound(group, lanes):
        kernel = sound(group, lanes)
        if group.family != "conv" or any(node.attrs.get("block") == home for node in group.nodes):
            return kernel
        return replace(kernel, source=kernel.source.replace("parts) {", "parts) { return 0;", 1))

    monkeypatch.setattr(custom_op_library, "c_kernel", unsound)
    applied = apply(source, "unsound.onnx", portable=True)
    assert any(
        "3 of the groups stay unfused. For the first, the kernel agrees with neither" in note
        for note in applied.notes
    )
    assert applied.model.stat().st_size < 1.3 * apply(source, "native.onnx").model.stat().st_size
    for model in (in_other_block(applied), applied.model):
        assert_right(session_of(model, applied.library, optimise=True), source)


@pytest.mark.slow
def test_blocked_ops_in_a_loop_get_a_twin_too(tmp_path):
    model = model_of(
        """g (float[2,24,6,6] x) => (float[2,24,6,6] y, float[2,24,6,6] x) <int64 n = {3}, bool go = {1}> {
            y = Loop(n, go, x) <body = b (int64 i, bool on, float[2,24,6,6] h) => (bool still, next) {
                still = Identity(on)
                a = Conv<pads = [1, 1, 1, 1]>(h, w)
                next = Sin(a)
            }>
        }""",
        w=normal(24, 24, 3, 3) / 15,
    )
    path = saved(model, tmp_path / "loop.onnx")
    applied = apply(path, portable=True)
    assert applied.groups and not any("stay unfused" in note for note in applied.notes)
    assert applied.model.stat().st_size < 1.8 * apply(path, "native.onnx").model.stat().st_size
    for model in (in_other_block(applied), applied.model):
        for library in (applied.library, None):
            assert_right(session_of(model, library, optimise=True), path)


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes(source, applied):
    again = apply(source, "again.onnx", portable=True)
    assert again.model.read_bytes() == applied.model.read_bytes()
    assert again.library.read_bytes() == applied.library.read_bytes()


@pytest.mark.slow
def test_the_source_for_avx512_is_right_where_only_avx2_runs_it(source, monkeypatch, capfd):
    """qemu has no AVX-512. This runs those kernels' schedules and repacking, though not their intrinsics."""

    class Wide(Compiler):
        lanes = 16

    if runnable()[-1] != "avx2":
        pytest.skip("this CPU runs AVX-512 itself, or not even AVX2")
    real, avx2 = Compiler.for_isa, find_compiler(portable=True)
    wide = Wide(avx2.command, avx2.version, avx2.macros, "avx512")
    monkeypatch.setattr(Compiler, "for_isa", lambda self, isa: wide if isa == "avx512" else real(self, isa))
    monkeypatch.setattr("fusemine.api.apply.find_compiler", lambda portable: avx2)
    applied = apply(source, "wide.onnx", portable=True)
    monkeypatch.setenv("FUSEMINE_TRACE", "1")
    assert_right(
        session_of(without_fallbacks(in_other_block(applied)), applied.library, optimise=True), source
    )
    assert re.findall(r"FusedConv\w+ .* for (\w+)", capfd.readouterr().err) == ["avx512"] * 3


@pytest.mark.slow
@needs_qemu
@pytest.mark.parametrize(
    ("cpu", "isa"),
    [("Nehalem", "sse2"), ("Haswell,-xsave", "sse2"), ("Haswell", "avx2")],
)
def test_an_emulated_cpu_gets_its_own_kernels(source, applied, tmp_path, cpu, isa):
    loads = [(applied.model, applied.library), (applied.model, None)]
    assert emulate(cpu, tmp_path, source, FEEDS, *loads) == [f"right with {isa}", "right"]
