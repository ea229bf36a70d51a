"""Fusing inside If, Loop and Scan, and seeing what only a run shows."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusemine
from opgraph.files.protos import all_nodes, all_tensors, named_graphs
from rule_export.language.parser import parse_rules
from tests.fusemine.running import run, run_json
from tests.ort_backend.applied import assert_same_answers, fuse_all, model_of, normal, saved
from tests.ort_backend.check.test_models import sabotage

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("comparing_in_this_process")


def fused_bodies(applied):
    graphs = named_graphs(onnx.load(applied.model).graph)
    return {name for name, graph in graphs.items() if any(n.domain == applied.domain for n in graph.node)}


def branches():
    """Both name their values alike, and each has a weight `w` of its own. `shared` is the main graph's."""
    branch = """() => (float[n,40] r) {{ a = MatMul(t, w) b = {0}(a) c = MatMul(b, shared) r = {0}(c) }}"""
    model = model_of(
        f"""g (float[n,40] x, bool flag) => (float[n,40] y) {{
            e = Abs(x)
            t = Sqrt(e)
            y = If(flag) <then_branch = yes {branch.format("Sin")}, else_branch = no {branch.format("Cos")}>
        }}""",
        shared=normal(40, 40) / 6,
    )
    for seed, attr in enumerate(model.graph.node[-1].attribute, 1):
        attr.g.initializer.append(numpy_helper.from_array(normal(40, 40, seed=seed) / 6, "w"))
    return model


@pytest.mark.parametrize("raw", [False, pytest.param(True, marks=slow)])
def test_both_branches_fuse_with_their_own_weights(tmp_path, raw):
    path = saved(branches(), tmp_path / "m.onnx")
    applied = fuse_all(path, raw=raw)
    assert fused_bodies(applied) == {"", "then_branch of y", "else_branch of y"}
    weights = [tensor.name for tensor in all_tensors(onnx.load(applied.model)) if np.prod(tensor.dims) > 99]
    assert sorted(weights) == ["shared.packed", "w.packed", "w~1.packed"]
    onnx.checker.check_model(applied.model, full_check=True)
    feeds = [{"x": normal(n, 40), "flag": np.array(flag)} for n in (1, 7) for flag in (True, False)]
    assert_same_answers(path, applied, *feeds)
    assert fuse_all(path, "again.onnx", raw=raw).model.read_bytes() == applied.model.read_bytes()


def guarded(work):
    """No made-up input takes the first branch."""
    return model_of(
        f"""g (float[n,8] x) => (float[?,8] y) <float huge = {{1e6}}, int64[3] shape = {{-1, 11, 8}}> {{
            top = ReduceMax<keepdims = 0>(x)
            rare = Greater(top, huge)
            y = If(rare) <
                then_branch = yes () => (float[?,8] p) {{ {work} a = Sin(v) p = Neg(a) }},
                else_branch = no () => (float[?,8] q) {{ b = Exp(x) q = Abs(b) }}>
        }}"""
    )


RUNS, FAILS = "v = Atan(x)", "r = Reshape(x, shape) s = Atan(r) v = Flatten<axis = 2>(s)"


@pytest.mark.parametrize("work", [RUNS, pytest.param(FAILS, marks=slow)])
def test_a_bad_kernel_in_a_branch_that_is_never_taken_is_dropped(tmp_path, monkeypatch, work):
    path = saved(guarded(work), tmp_path / "m.onnx")
    sabotage(monkeypatch, "Sin", "((float *)buffers[1])[0] += 1e-2f")
    applied = fuse_all(path)
    assert any(note.startswith("Left unfused: Sin Neg") and "neither" in note for note in applied.notes)
    assert fused_bodies(applied) - {""} == {"else_branch of y"}


@slow
@pytest.mark.parametrize("work", [RUNS, FAILS])
def test_a_sound_kernel_there_ships(tmp_path, work):
    path = saved(guarded(work), tmp_path / "m.onnx")
    applied = fuse_all(path)
    assert "then_branch of y" in fused_bodies(applied)
    rare = normal(22, 8)
    rare[0, 0] = 2e6
    assert_same_answers(path, applied, {"x": rare}, {"x": normal(3, 8)})


def growing(declared):
    """What it carries gains a row in each iteration, and a branch inside reads the main graph's `x`."""
    return model_of(
        f"""g (float[1,8] x, int64 steps) => (float[?,8] rows, float[?,1,8] means)
        <int64[1] zero = {{0}}, int64 one = {{1}}> {{
            rows, means = Loop(steps, , x) <body = step (int64 i, bool c, float{declared} old)
                => (bool d, float[?,8] new, float[1,8] mean) {{
                d = Identity(c)
                a = Sin(old)
                b = Abs(a)
                mean = ReduceMean(b, zero)
                is_second = Equal(i, one)
                row = If(is_second) <
                    then_branch = yes () => (float[1,8] r) {{ e = Exp(mean) r = Sub(e, x) }},
                    else_branch = no () => (float[1,8] r) {{ e = Cos(mean) r = Mul(e, x) }}>
                new = Concat<axis = 0>(old, row)
            }}>
        }}"""
    )


@pytest.mark.parametrize("declared", ["[?,8]", pytest.param("[1,8]", marks=slow)])
def test_a_loop_whose_state_grows_runs_its_kernels_in_every_iteration(tmp_path, monkeypatch, capfd, declared):
    path = saved(growing(declared), tmp_path / "m.onnx")
    applied = fuse_all(path)
    assert fused_bodies(applied) == {"body of rows", "then_branch of row", "else_branch of row"}
    monkeypatch.setenv("FUSEMINE_TRACE", "1")
    assert_same_answers(path, applied, *({"x": normal(1, 8), "steps": np.array(n)} for n in (1, 2, 9)))
    assert "leaves to" not in capfd.readouterr().err


@slow
def test_a_kernel_that_is_wrong_only_in_a_later_iteration_is_dropped(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", "if (sizes[0] == 3) return 1")
    applied = fuse_all(saved(growing("[?,8]"), tmp_path / "m.onnx"))
    assert any("fails when it is run" in note for note in applied.notes)


@slow
def test_a_scan_along_any_axis_and_the_ops_after_it_fuse(tmp_path):
    model = model_of(
        """g (float[b,t,16] x, float[b,16] h0) => (float[b,16] h, float[t,b,16] y) {
            h, all = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                body = cell (float[b,16] old, float[b,16] row) => (float[b,16] new, float[b,16] out) {
                m = MatMul(old, w)
                s = Add(m, row)
                new = Tanh(s)
                out = Neg(new)
            }>
            e = Exp(all)
            y = Sin(e)
        }""",
        w=normal(16, 16) / 4,
    )
    path = saved(model, tmp_path / "m.onnx")
    applied = fuse_all(path)
    assert fused_bodies(applied) == {"", "body of h"}
    assert_same_answers(path, applied, {"x": normal(2, 5, 16), "h0": normal(2, 16)})


@slow
def test_a_loop_that_collects_a_sequence_fuses_and_a_convolution_folds_in_it(tmp_path):
    model = model_of(
        """g (float[1,3,6] x) => (float[?,4,6] y) <int64 four = {4}, int64 one = {1}> {
            none = SequenceEmpty()
            all = Loop(four, , none) <body = step (int64 i, bool c, seq(float) old)
                => (bool d, seq(float) new) {
                d = Identity(c)
                v = Conv(x, w)
                s = Mul(v, gain)
                j = Cast<to = 1>(i)
                u = CumSum(s, one)
                k = Add(u, j)
                t = Sin(k)
                new = SequenceInsert(old, t)
            }>
            y = ConcatFromSequence<axis = 0>(all)
        }""",
        w=normal(4, 3, 1),
        gain=normal(4, 1),
    )
    path = saved(model, tmp_path / "m.onnx")
    applied = fuse_all(path, raw=True)
    assert not applied.notes and "gain" not in {t.name for t in all_tensors(onnx.load(applied.model))}
    assert_same_answers(path, applied, {"x": normal(1, 3, 6)})


def test_explain_and_mine_see_into_bodies(tmp_path):
    saved(branches(), tmp_path / "m.onnx")
    groups = run_json(tmp_path, "explain", "m.onnx", "--fuse-all")["groups"]
    assert {group["body"] for group in groups} == {None, "then_branch of y", "else_branch of y"}
    assert "matmul_epilogue" in run(tmp_path, "mine", "m.onnx").stdout


def test_rules_decide_for_the_length_that_a_run_gives(tmp_path):
    model = model_of(
        """g (float[4000] x) => (float[1,?] y) <float zero = {0}> {
            keep = Greater(x, zero)
            at = NonZero(keep)
            f = Cast<to = 1>(at)
            y = Sqrt(f)
        }"""
    )
    path = saved(model, tmp_path / "m.onnx")
    for bound, groups in ((">=", 1), ("<", 0)):
        rules = parse_rules(
            f"rule r for cpu {{ pattern Sqrt(Cast(x)) guard bytes_saved {bound} 8 KiB rewrite fuse }}"
        )
        applied = fusemine.apply(path, tmp_path / "fast.onnx", rules=rules, workspace=tmp_path, measure=False)
        assert applied.groups == groups


@slow
def test_outputs_that_random_ops_reach_are_compared_and_stay_random(tmp_path):
    model = model_of(
        """g (float[64,64] x) => (float[64,64] y) <float big = {1e9}> {
            r = RandomNormalLike(x)
            t = Tanh(r)
            m = Mul(t, big)
            y = Tan(m)
        }"""
    )
    applied = fuse_all(saved(model, tmp_path / "m.onnx"))
    assert applied.notes[0].startswith("Left unfused: Tanh Mul at m: with it, the output 'y' differs")
    assert all(attr.name != "seed" for node in all_nodes(onnx.load(applied.model)) for attr in node.attribute)
