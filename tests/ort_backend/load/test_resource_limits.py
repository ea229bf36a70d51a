"""What a file only declares is refused before ONNX Runtime, or NumPy, allocates it."""

import numpy as np
import onnx
import pytest

import fusemine
from fusemine import FusemineError
from ort_backend.bench.bench import with_weights
from ort_backend.load.optimize import read_proto
from ort_backend.load.optimize_cache import optimised_graph
from ort_backend.load.ort_optimizer import LoadLimits, runtime_graph
from tests.ort_backend.applied import fuse_all, model_of, normal, saved

HUGE = "int64[2] huge = {65536, 32768}, int64 zero = {0}, int64 one = {1}, int64 many = {2147483648}"
FILLED = "ConstantOfShape(huge)"


def summing(made, extra=""):
    return model_of(
        f"""g (float[1,1] x, bool c) => (float[1,1] y) <{HUGE}> {{
            {extra} big = {made}
            f = Cast<to = 1>(big)
            sum = ReduceSum<keepdims = 0>(f)
            y = Add(x, sum)
        }}"""
    )


def branch(result):
    return f"b () => (float s) {{ inner = {result} s = ReduceSum<keepdims = 0>(inner) }}"


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        summing(FILLED),
        summing("Range(zero, many, one)"),
        summing("Expand(x, huge)"),
        summing("Tile(x, huge)"),
        summing("Neg(x)", f"dead = {FILLED}"),
        summing(f"If<then_branch = {branch(FILLED)}, else_branch = {branch('Neg(x)')}>(c)"),
        model_of("g (float[65536,32768] x) => (float[65536,32768] y) { y = Relu(x) }"),
    ],
    ids=["ConstantOfShape", "Range", "Expand", "Tile", "dead", "branch", "input"],
)
def test_a_model_that_would_make_a_huge_tensor_is_not_run(tmp_path, model, raw):
    with pytest.raises(FusemineError, match=r"m\.onnx: its tensor .* GB, and the limit is 4\.0 GB"):
        fuse_all(saved(model, tmp_path / "m.onnx"), raw=raw)


def test_sizes_count_as_they_are_given(tmp_path):
    path = saved(model_of("g (float[a,b,c,d,e,f] x) => (y) { y = Relu(x) }"), tmp_path / "m.onnx")
    for dims in ({}, dict.fromkeys("abcdef", 2) | {"a": 2**40}):
        with pytest.raises(FusemineError, match="--dim"):
            fuse_all(path, dims=dims)
    np.savez(tmp_path / "inputs.npz", x=normal(*[2] * 6))
    applied = fusemine.apply(
        path, tmp_path / "fast.onnx", rules=[], workspace=tmp_path / "none", inputs=tmp_path / "inputs.npz"
    )
    assert applied.compared_at[0] == dict.fromkeys("abcdef", 2)


def test_only_huge_constants_keep_a_model_from_being_optimised(tmp_path):
    assert optimised_graph(saved(summing("Expand(x, huge)"), tmp_path / "m.onnx"), {}, tmp_path).nodes
    with pytest.raises(FusemineError, match="its tensor 'big'"):
        optimised_graph(saved(summing(FILLED), tmp_path / "m.onnx"), {}, tmp_path)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"raw_data": bytes(4)}, "do not fill its shape"),
        ({"float_data": [1]}, "do not fill its shape"),
        ({}, "without their values.*the limit is 4.0 GB"),
        ({"data_location": "EXTERNAL", "external_data": [{"key": "location", "value": "absent"}]}, "limit"),
        (
            {"data_location": "EXTERNAL", "external_data": [{"key": "location", "value": "m.onnx"}]},
            "ends before",
        ),
    ],
)
def test_a_weight_that_is_only_declared_gets_no_huge_stand_in(tmp_path, fields, complaint):
    model = summing("Identity(w)")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[65536, 32768], **fields)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(FusemineError, match=complaint):
        with_weights(tmp_path / "m.onnx", tmp_path, seed=0)


def test_a_weight_that_was_stripped_of_its_values_counts_as_absent(tmp_path):
    model = summing("Identity(w)")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[40, 40])
    source, is_drawn = with_weights(saved(model, tmp_path / "m.onnx"), tmp_path, seed=0)
    [drawn] = (tensor for tensor in read_proto(source).graph.initializer if tensor.name == "w")
    assert is_drawn and onnx.numpy_helper.to_array(drawn).std() > 0
    with pytest.raises(FusemineError, match="weights are missing"):
        fuse_all(tmp_path / "m.onnx")


def test_the_optimiser_takes_no_more_memory_than_its_room(tmp_path):
    model = summing("ConstantOfShape(some)", "some = Constant<value_ints = [20000000]>()")
    path = saved(model, tmp_path / "m.onnx")

    def is_folded(room_bytes):
        try:
            return len(runtime_graph(path, path, "all", tmp_path, LoadLimits(room_bytes, 60)).graph.node) == 1
        except FusemineError:
            return False

    assert [is_folded(1 << 25), is_folded(1 << 30)] == [False, True]
