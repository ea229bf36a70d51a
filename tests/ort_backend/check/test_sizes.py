"""The sizes at which a model is compared, and what becomes of one that cannot be."""

import numpy as np
import onnx
import pytest

import fusemine
from ort_backend.bench.bench import seeded_feeds
from tests.ort_backend.applied import assert_same_answers, fuse_all, model_of, normal, saved, session_of
from tests.ort_backend.check.test_models import sabotage

slow = pytest.mark.slow


def decoder(past, step, total):
    return model_of(
        f"""g (float[batch,2,{step},16] q, float[batch,2,{past},16] k0, float[batch,1,1,{total}] mask)
            => (float[batch,2,?,16] y, float[batch,2,?,16] k1) {{
            k1 = Concat<axis = 2>(k0, q)
            t = Transpose<perm = [0, 1, 3, 2]>(k1)
            s = MatMul(q, t)
            m = Add(s, mask)
            p = Softmax(m)
            a = MatMul(p, k1)
            r = Atan(a)
            e = Sin(r)
            y = Neg(e)
        }}"""
    )


@pytest.mark.parametrize(
    "names",
    [
        ("past", "step", "total"),
        pytest.param(("past", "step", '"past + 1"'), marks=slow),
        pytest.param(("past", "step", '"past + step"'), marks=slow),
        pytest.param(("n", "n", "n"), marks=slow),
        pytest.param(("?", "?", "?"), marks=slow),
        pytest.param(("past", "1", "total"), marks=slow),
    ],
)
def test_a_decoder_is_compared_and_right_at_a_decode_step(tmp_path, names):
    path = saved(decoder(*names), tmp_path / "decoder.onnx")
    applied = fuse_all(path)
    assert applied.groups and not any("runs at no" in note for note in applied.notes)
    steps = [sizes.get("q[2]", sizes.get(names[1], 1)) for sizes in applied.compared_at]
    assert 1 in steps
    feeds = [
        {"q": normal(1, 2, 1, 16), "k0": normal(1, 2, n, 16), "mask": normal(1, 1, 1, n + 1)} for n in (0, 9)
    ]
    assert_same_answers(path, applied, *feeds)


@slow
def test_a_kernel_that_is_wrong_only_at_a_decode_step_is_dropped(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", "if (sizes[1] == 1) ((float *)buffers[1])[0] += 1")
    applied = fuse_all(saved(decoder("past", "step", "total"), tmp_path / "decoder.onnx"))
    assert any(note.startswith("Left unfused: Sin Neg") for note in applied.notes)


@pytest.mark.parametrize("side", [224, pytest.param(36, marks=slow)])
def test_sizes_are_found_at_which_the_model_runs(tmp_path, side):
    model = model_of(
        """g (float[n,c,h,w] x) => (float[n,4] y) {
            v = Conv(x, k)
            t = Sin(v)
            a = Abs(t)
            f = Flatten(a)
            y = MatMul(f, m)
        }""",
        k=normal(1, 3, 1, 1),
        m=normal(side * side, 4) / side,
    )
    path = saved(model, tmp_path / "m.onnx")
    applied = fuse_all(path)
    assert applied.groups and applied.compared_at[0] == {"n": 1, "c": 3, "h": side, "w": side}
    assert_same_answers(path, applied, {"x": normal(2, 3, side, side)})


def picky():
    """Its input is a shape, so made-up ones do not fit."""
    text = "g (float[6] x, int64[2] s) => (float[?,?] y) { e = Exp(x) n = Neg(e) y = Reshape(n, s) }"
    return model_of(text), {"x": normal(6), "s": np.array([2, 3])}


def of_sequences():
    text = (
        "g (seq(float[6]) xs) => (float[?] y) { x = ConcatFromSequence<axis = 0>(xs) e = Exp(x) y = Neg(e) }"
    )
    return model_of(text), {"xs": [normal(6)]}


@pytest.mark.parametrize("make", [picky, of_sequences])
def test_a_model_that_cannot_be_compared_stays_as_it_is(tmp_path, make):
    model, feeds = make()
    applied = fuse_all(saved(model, tmp_path / "m.onnx"))
    assert (applied.groups, applied.library, applied.compared_at, applied.max_error) == (0, None, (), None)
    assert applied.notes[0].startswith("The model was left as it is")
    assert [n.op_type for n in onnx.load(applied.model).graph.node] == [n.op_type for n in model.graph.node]
    np.testing.assert_array_equal(*(session_of(each).run(None, feeds) for each in (applied.model, model)))


@slow
def test_the_user_s_inputs_get_such_a_model_fused_and_unfit_ones_are_an_error(tmp_path):
    model, feeds = picky()
    path = saved(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "good.npz", **feeds)
    np.savez(tmp_path / "bad.npz", **feeds | {"s": np.array([4, 4])})
    assert fuse_all(path, inputs=tmp_path / "good.npz").groups == 1
    with pytest.raises(fusemine.FusemineError, match="does not run on those inputs"):
        fuse_all(path, inputs=tmp_path / "bad.npz")


def feeds_of(tmp_path, text, **weights):
    return seeded_feeds(saved(model_of(text, **weights), tmp_path / "m.onnx"), {})


def test_made_up_inputs_suit_their_use(tmp_path):
    feeds = feeds_of(
        tmp_path,
        """g (int64[b,n] ids, int64[b] ids_lengths, float[1] speed, int64 mode, int64 steps)
            => (float[b,n,4] y, bool z, float[1] w) <int64 seven = {7}> {
            y = Gather(table, ids)
            z = Equal(mode, seven)
            w = Loop(steps, , speed) <body = step (int64 i, bool c, float[1] v) => (bool d, float[1] u) {
                d = Identity(c) u = Neg(v)
            }>
        }""",
        table=normal(9, 4),
    )
    assert set(feeds["ids"].flat) == set(range(9)) and feeds["ids_lengths"].tolist() == [128]
    assert (feeds["mode"], feeds["steps"]) == (7, 3) and 0.7 < feeds["speed"] < 1.3


@pytest.mark.parametrize(("state", "samples"), [("", 16000), (", float[2,?,8] state", 512)])
def test_sound_is_long_enough_and_a_state_has_the_batch_s_size(tmp_path, state, samples):
    feeds = feeds_of(
        tmp_path,
        f"g (float[?,1,?] x, int64 sr{state}) => (float[?,?,?] y) {{ y = Conv<strides = [128]>(x, w) }}",
        w=normal(4, 1, 256),
    )
    assert feeds["x"].shape == (1, 1, samples) and feeds["sr"] == 16000
    assert not state or feeds["state"].shape == (2, 1, 8)


@slow
def test_a_wrong_guess_at_an_input_s_use_is_taken_back(tmp_path):
    text = """g (float[1,n] x, int64[1] length) => (float[1,1] y) {
        e = Exp(x) m = Neg(e) y = Gather<axis = 1>(m, at) at = Abs(length)
    }"""
    assert fuse_all(saved(model_of(text), tmp_path / "m.onnx")).groups


def test_what_becomes_a_one_hot_code_takes_all_its_values(tmp_path):
    text = "g (int64[1,200,1] bytes) => (bool[1,200,5] y) { y = Equal(bytes, codes) }"
    assert set(feeds_of(tmp_path, text, codes=np.arange(5))["bytes"].flat) == set(range(5))
