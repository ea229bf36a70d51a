"""What must survive `apply`, and which models must get through its comparison."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import fusemine
from ort_backend.emit import custom_op_library, emit_model
from rule_export.language.parser import parse_rules
from tests.ort_backend.applied import (
    assert_same_answers,
    fuse_all,
    model_of,
    normal,
    rows,
    saved,
    session_of,
)

slow = pytest.mark.slow


def test_interface_metadata_and_external_data_survive(tmp_path):
    model = model_of(
        """g (int64[batch,tokens] ids, float[24] gain) => (float[batch,tokens,24] z, float[who,knows] flat)
        <int64[2] shape = {-1, 24}> {
            e = Gather(table, ids)
            m = Mul(e, gain)
            flat = Reshape(m, shape)
            t = Tanh(m)
            z = Add(t, e)
            dead = Neg(unused)
        }""",
        table=normal(50, 24),
        gain=normal(24),
        unused=normal(900),
    )
    model.doc_string, model.producer_name, model.model_version = "doc", "me", 7
    onnx.helper.set_model_props(model, {"author": "someone"})
    (tmp_path / "in").mkdir()
    path = saved(model, tmp_path / "in" / "m.onnx", save_as_external_data=True, location="weights")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    applied = fusemine.apply(
        path, tmp_path / "fast.onnx", fuse_all=True, workspace=tmp_path / "none", measure=False
    )
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "fast.onnx",
        "fast.onnx.data",
        "fast.so",
        "in",
    ]
    result = onnx.load(applied.model)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert (result.doc_string, result.producer_name, result.model_version) == ("doc", "me", 7)
    assert result.metadata_props == model.metadata_props
    assert {tensor.name for tensor in result.graph.initializer} == {"table", "gain", "shape"}
    onnx.checker.check_model(applied.model, full_check=True)
    ids = np.arange(6).reshape(2, 3)
    assert_same_answers(path, applied, {"ids": ids}, {"ids": ids, "gain": normal(24, seed=1)})


@slow
def test_old_opsets_and_computed_parameters_go_into_the_fallback(tmp_path):
    model = model_of(
        """g (float[4,6] x, int64[1] eight, int64[1] three) => (float[8,3] y)
        <int64[1] eight = {8}, int64[1] three = {3}> {
            shape = Concat<axis = 0>(eight, three)
            c = Clip<min = -0.5>(x)
            r = Reshape(c, shape)
            y = LayerNormalization(r, gain)
        }""",
        '["" : 9]',
        ir_version=3,
        gain=normal(3),
    )
    path = saved(model, tmp_path / "old.onnx")
    applied = fuse_all(path, raw=True)
    assert applied.nodes_after == 1
    assert_same_answers(path, applied, {"x": normal(4, 6)})


@slow
def test_a_rule_takes_over_one_of_the_runtime_s_own_fused_ops(tmp_path):
    model = model_of(
        """g (float[1,n,64] x, float[1,n,64] skip) => (float[1,n,64] y) {
            s = Add(x, skip)
            y = LayerNormalization(s, gain, bias)
        }""",
        gain=normal(64),
        bias=normal(64, seed=1),
    )
    path = saved(model, tmp_path / "skip.onnx")
    rules = parse_rules(
        "rule own for cpu { pattern SkipLayerNormalization(x, skip, gain, bias) rewrite fuse }"
    )
    applied = fusemine.apply(
        path, tmp_path / "fast.onnx", rules=rules, workspace=tmp_path / "none", measure=False
    )
    assert [node.domain for node in onnx.load(applied.model).graph.node] == [applied.domain]
    assert_same_answers(path, applied, {"x": normal(1, 9, 64), "skip": normal(1, 9, 64, seed=1)})


@slow
@pytest.mark.parametrize("raw", [False, True])
def test_float16_models_work(tmp_path, raw):
    model = model_of(
        "g (float16[n,40] x) => (float16[n,40] y) { m = MatMul(x, w) e = Tanh(m) y = Mul(e, x) }",
        w=(normal(40, 40) / 6).astype(np.float16),
    )
    path = saved(model, tmp_path / "half.onnx")
    applied = fuse_all(path, raw=raw)
    assert applied.groups
    assert_same_answers(path, applied, {"x": normal(3, 40).astype(np.float16)}, tolerance=5e-3)


@slow
def test_random_ops_nans_and_a_single_possible_size_get_through(tmp_path):
    model = model_of(
        """g (float[n] x) => (float[n] noisy, float[n] partly_nan, float[2,64] fixed) <int64[2] s = {2, 64}> {
            r = RandomNormalLike(x)
            a = Add(x, r)
            noisy = Tanh(a)
            l = Log(x)
            partly_nan = Neg(l)
            fixed = Reshape(x, s)
        }"""
    )
    applied = fuse_all(saved(model, tmp_path / "odd.onnx"), dims={"n": 128})
    assert applied.groups == 2 and applied.compared_at == ({"n": 128},)
    assert applied.max_error < 1e-5
    assert any("no second size" in note for note in applied.notes)


@slow
def test_a_group_whose_last_bits_change_an_output_is_dropped_and_no_other(tmp_path):
    model = model_of(
        """g (float[64,64] x) => (float[64,64] y, float[64,64] z) <float big = {1e9}> {
            t = Tanh(x)
            m = Mul(t, big)
            y = Tan(m)
            a = Atan(x)
            e = Exp(a)
            z = Neg(e)
        }"""
    )
    path = saved(model, tmp_path / "chaos.onnx")
    applied = fuse_all(path)
    [note] = applied.notes
    assert applied.groups == 1 and note.startswith(
        "Left unfused: Tanh Mul at m: with it, the output 'y' differs"
    )
    assert_same_answers(path, applied, {"x": normal(64, 64)})


@slow
def test_a_difference_stays_where_the_runtime_differs_from_itself_as_much(tmp_path):
    model = model_of(
        """g (float[256,64] x, float[256,64] r) => (float[256,64] y) <float big = {1e9}> {
            s = Sigmoid(x)
            p = Mul(x, s)
            n = Add(p, r)
            l = LayerNormalization(n, gain, bias)
            m = Mul(l, big)
            t = Tan(m)
            y = Atan(t)
        }""".replace("256,64", "1,256,64"),
        gain=normal(64),
        bias=normal(64, seed=1),
    )
    applied = fuse_all(saved(model, tmp_path / "chaos.onnx"))
    [note] = applied.notes
    assert applied.groups == 1 and "amplifies rounding" in note and "from itself" in note


@slow
def test_a_quantised_model_gets_through(tmp_path):
    quantize_dynamic(rows(), tmp_path / "int8.onnx")
    applied = fuse_all(tmp_path / "int8.onnx")
    assert applied.groups
    assert_same_answers(tmp_path / "int8.onnx", applied, {"x": normal(3, 40), "y": normal(3, 40, seed=1)})


@slow
def test_a_group_on_wrongly_declared_shapes_is_left_unfused(tmp_path):
    model = model_of(
        """g (float[n] x, float[n] one) => (float[n] y, float[n] z) {
            a = Sub(x, one)
            y = Exp(a)
            e = Exp(x)
            z = Neg(e)
        }"""
    )
    np.savez(tmp_path / "inputs.npz", x=normal(9), one=normal(1))
    path = saved(model, tmp_path / "lies.onnx")
    applied = fuse_all(path, raw=True, inputs=tmp_path / "inputs.npz")
    assert applied.groups == 1 and any("Left unfused: Sub Exp at y" in note for note in applied.notes)
    assert_same_answers(path, applied, {"x": normal(9), "one": normal(1)})


def test_independent_parts_may_be_fed_different_sizes_under_one_name(tmp_path):
    model = model_of(
        """g (float[n,8] a, float[n,8] b) => (float[n,8] y, float[n,8] z) {
            c = Exp(a)
            y = Neg(c)
            d = Exp(b)
            z = Neg(d)
        }"""
    )
    path = saved(model, tmp_path / "pair.onnx")
    applied = fuse_all(path)
    assert applied.groups == 1
    assert_same_answers(path, applied, {"a": normal(3, 8), "b": normal(50, 8)})


def sabotage(monkeypatch, op, statement):
    """Kernels of groups that hold `op` run `statement` once they are done."""
    sound = emit_model.fused_op

    def unsound(group, lanes):
        made = sound(group, lanes)
        if all(node.op != op for node in group.nodes):
            return made
        name, arguments = (
            made.kernel.name,
            "void *const *buffers, const int64_t *sizes, int64_t part, int64_t parts",
        )
        source = made.kernel.source.replace(name, f"sound_{name}")
        source += (
            f"int {name}({arguments}) {{ sound_{name}(buffers, sizes, part, parts); {statement}; return 0; }}"
        )
        return replace(made, kernel=replace(made.kernel, source=source))

    monkeypatch.setattr(emit_model, "fused_op", unsound)


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("if (sizes[0] > 1) ((float *)buffers[2])[3] += 1e-3f", "agrees with neither"),
        pytest.param("__builtin_trap()", "died: Illegal instruction", marks=slow),
    ],
)
def test_a_bad_kernel_costs_only_its_group(tmp_path, monkeypatch, statement, complaint):
    path = saved(rows(), tmp_path / "rows.onnx")
    sabotage(monkeypatch, "Softmax", statement)
    applied = fuse_all(path)
    [note] = (note for note in applied.notes if note.startswith("Left unfused"))
    assert "Softmax at z" in note and complaint in note
    assert_same_answers(path, applied, {"x": normal(3, 40), "y": normal(3, 40, seed=1)})


@slow
def test_a_kernel_that_does_not_compile_costs_only_its_group(tmp_path, monkeypatch):
    text = "g (float[9] x) => (float[9] y, float[9] z) { a = Sin(x) y = Neg(a) b = Exp(x) z = Abs(b) }"
    path = saved(model_of(text), tmp_path / "two.onnx")
    sabotage(monkeypatch, "Sin", "this is not C")
    applied = fuse_all(path)
    assert applied.groups == 1 and any("Left unfused: Sin Neg at y" in note for note in applied.notes)
    assert_same_answers(path, applied, {"x": normal(9)})


PEAK_OF_APPLY = """
import resource, sys, fusemine
fusemine.apply(sys.argv[1], sys.argv[2], fuse_all=True, raw=sys.argv[3] == "True", workspace=sys.argv[4],
               measure=False)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
print(1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
"""


@slow
@pytest.mark.parametrize("raw", [False, True])
def test_external_data_over_2_gb(tmp_path, raw):
    table_rows, width = 300_000, 1024
    table_bytes = table_rows * width * 4
    model = model_of(
        f"g (int64[n] ids) => (float[n,{width}] y)"
        "{ a = Gather(t0, ids) b = Gather(t1, ids) s = Sub(a, b) m = MatMul(s, w) y = Tanh(m) }",
        w=np.eye(width, dtype=np.float32),
    )
    with (tmp_path / "weights").open("wb") as data:
        for at in range(2):
            data.seek((at + 1) * table_bytes - width * 4)
            data.write(normal(width, seed=at).tobytes())
            tensor = model.graph.initializer.add(
                name=f"t{at}", data_type=1, dims=[table_rows, width], data_location=1
            )
            for key, value in {
                "location": "weights",
                "offset": at * table_bytes,
                "length": table_bytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
    path, output = saved(model, tmp_path / "big.onnx"), tmp_path / "fast.onnx"
    command = [sys.executable, "-c", PEAK_OF_APPLY, path, output, str(raw), tmp_path / "none"]
    peaks = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert max(map(int, peaks)) < 3 * table_bytes
    (tmp_path / "weights").unlink()
    [got] = session_of(output, output.with_suffix(".so")).run(None, {"ids": np.array([table_rows - 1])})
    assert (tmp_path / "fast.onnx.data").stat().st_size < 2 * table_bytes + 1.5 * width * width * 4
    (tmp_path / "fast.onnx.data").unlink()
    np.testing.assert_allclose(got[0], np.tanh(normal(width) - normal(width, seed=1)), atol=1e-5)


@slow
def test_a_portable_kernel_is_checked_on_its_own_for_each_instruction_set(tmp_path, monkeypatch):
    sound = custom_op_library.c_kernel

    def idle_at_baseline(group, lanes):
        kernel = sound(group, lanes)
        idle = kernel.source.replace("parts) {", "parts) { return 0;", 1)
        return replace(kernel, source=idle) if lanes == 4 else kernel

    monkeypatch.setattr(custom_op_library, "c_kernel", idle_at_baseline)
    text = "g (float[99] x) => (float[99] y) { a = Sin(x) y = Neg(a) }"
    applied = fuse_all(saved(model_of(text), tmp_path / "m.onnx"), portable=True)
    assert any("for sse2, the kernel agrees with neither" in note for note in applied.notes)
