"""Right and wrong kernels are written here in float32 NumPy, which rounds as a real kernel does."""

from fractions import Fraction

import numpy as np
import onnxruntime
import pytest

from gpu_profiler.measure.verify import Verifier
from opgraph.numpy_interpreter import evaluate
from opgraph.onnx_io.exporter import to_onnx
from opgraph.ops import numpy_pointwise
from opgraph.ops.tensors import DTYPES
from tests.graphs import Builder

ROWS = {"axes": (1,)}


def group_of(build, *shapes, dtype="f32"):
    b = Builder()
    build(b.op, *(b.input(*shape, dtype=dtype) for shape in shapes))
    return b.group()


def rounded_at_each_op(group, feeds):
    """What the op-by-op side gives at best."""

    def rounded(node, _, result):
        return numpy_pointwise.cast(result, group.types[node.outputs[0]].dtype)

    outputs = evaluate(group, feeds, rounded)
    return [out.astype(DTYPES[group.types[v].dtype]) for out, v in zip(outputs, group.outputs, strict=True)]


TOUCHY = {
    "cancellation": lambda op, x, y: op("Sub", op("Add", op("Mul", x, y), 1000.0), 1000.0),
    "floor": lambda op, x, y: op("Floor", op("Mul", op("Add", x, y), 3000.7)),
    "cast": lambda op, x, y: op("Cast", op("Mul", op("Add", x, y), 999.3), to="i32"),
    "cast to half": lambda op, x, y: op("Cast", op("Cast", op("Mul", x, y), to="f16"), to="f32"),
    "comparison": lambda op, x, y: op("Less", op("Sub", op("Add", x, y), y), x),
    "sine": lambda op, x, y: op("Sin", op("Mul", op("Mul", x, y), 1000.0)),
    "power": lambda op, x, y: op("Pow", op("Add", x, 1.0), op("Mul", y, 3.0)),
    "pole": lambda op, x, y: op("Div", x, op("Sub", op("Exp", y), op("Exp", x))),
    "centred sum": lambda op, x, y: op("ReduceSum", op("Sub", x, op("ReduceMean", x, **ROWS)), **ROWS),
    "peak": lambda op, x, y: op("Softmax", op("Mul", op("Mul", x, y), 50.0), **ROWS),
}


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("name", TOUCHY)
def test_rounding_is_not_a_mismatch(name, dtype):
    verifier = Verifier(group_of(TOUCHY[name], (32, 512), (32, 512), dtype=dtype))
    assert verifier.mismatch(rounded_at_each_op(verifier.graph, verifier.feeds)) == ""


def test_a_long_sum_in_float32_passes_and_a_dropped_element_does_not():
    verifier = Verifier(group_of(lambda op, x: op("ReduceSum", x, **ROWS), (4, 50_000)))
    [x] = verifier.inputs
    assert verifier.mismatch([np.cumsum(x, axis=1)[:, -1]]) == ""
    assert "wrong" in verifier.mismatch([x[:, :-1].sum(axis=1)])


def test_an_op_that_cancels_inside_passes_where_all_its_results_are_small():
    verifier = Verifier(group_of(lambda op, x: op("Gelu", op("Sub", op("Mul", x, 0.1), 3.7)), (999,)))
    x = verifier.inputs[0] * np.float32(0.1) - np.float32(3.7)
    assert verifier.mismatch([x / 2 * (1 + numpy_pointwise.erf(x / np.sqrt(2)).astype(np.float32))]) == ""


@pytest.mark.parametrize("extent", [2, 3])
@pytest.mark.parametrize("norm", ["LayerNormalization", "SkipLayerNormalization"])
def test_a_norm_of_rows_with_little_spread_may_round_their_mean(norm, extent):
    terms = [(40_000, extent)] * (1 + norm.startswith("Skip"))
    group = group_of(lambda op, *xs: op(norm, *xs, epsilon=1e-12, **ROWS), *terms, (extent,), (extent,))
    verifier = Verifier(group)
    *xs, scale, bias = verifier.inputs
    centred = sum(xs) - sum(xs).mean(1, keepdims=True)
    normed = centred / np.sqrt((centred * centred).mean(1, keepdims=True) + np.float32(1e-12))
    assert verifier.mismatch([normed * scale + bias]) == ""
    assert "wrong" in verifier.mismatch([normed * scale * np.float32(1.0001) + bias])


@pytest.mark.parametrize("before", ["Neg", "Relu"])
@pytest.mark.parametrize("coordinates", ["align_corners", "half_pixel", "asymmetric"])
@pytest.mark.parametrize(("extent", "count"), [(148, 296), (296, 518), (1000, 3000), (1500, 700)])
def test_a_linear_resize_may_round_its_positions_as_onnx_runtime_does(extent, count, coordinates, before):
    down, up = Fraction(extent, count).as_integer_ratio()
    resize = {"mode": "linear", "coordinates": coordinates, "up": (1, 1, 2, up), "down": (1, 1, 1, down)}
    verifier = Verifier(group_of(lambda op, x: op("Resize", op(before, x), **resize), (1, 8, 5, extent)))
    session = onnxruntime.InferenceSession(to_onnx(verifier.graph).SerializeToString())
    (result,) = session.run(None, {session.get_inputs()[0].name: verifier.inputs[0]})
    assert verifier.mismatch([result]) == ""
    hundredth_of_a_pixel_on = result + np.float32(0.01) * (np.roll(result, -1, 3) - result)
    assert "wrong" in verifier.mismatch([hundredth_of_a_pixel_on])


def with_last(array, value):
    array.flat[-1] = value
    return array


def softmax(x):
    return numpy_pointwise.softmax(x, (1,))


FAULTS = {
    "unwritten tail": (lambda op, x, y: op("Add", x, y), lambda x, y: with_last(x + y, np.nan)),
    "wrong tail": (lambda op, x, y: op("Add", x, y), lambda x, y: with_last(x + y, 0)),
    "infinite tail": (lambda op, x, y: op("Add", x, y), lambda x, y: with_last(x + y, np.inf)),
    "swapped operands": (lambda op, x, y: op("Div", x, y), lambda x, y: y / x),
    "constant": (lambda op, x, y: op("Mul", op("Add", x, y), 0.7071), lambda x, y: (x + y) * 0.70715),
    "other gelu": (
        lambda op, x, y: op("Gelu", op("Add", x, y)),
        lambda x, y: numpy_pointwise.gelu(x + y, "tanh"),
    ),
    "softmax scale": (
        lambda op, x, y: op("Softmax", op("Add", x, y), **ROWS),
        lambda x, y: softmax(x + y) * 1.001,
    ),
    "softmax tail": (
        lambda op, x, y: op("Softmax", op("Add", x, y), **ROWS),
        lambda x, y: with_last(softmax(x + y), 0),
    ),
    "ceiling for floor": (lambda op, x, y: op("Floor", op("Mul", x, y)), lambda x, y: np.ceil(x * y)),
    "beside a mask": (
        lambda op, x, y: op("Where", op("Less", x, 1.0), -1e30, y),
        lambda x, y: np.where(x < 1, -1e30, y * 1.001),
    ),
    "lost mask": (
        lambda op, x, y: op("Where", op("Less", x, 1.0), -np.inf, y),
        lambda x, y: np.where(x < 1, -1e30, y),
    ),
    "lowest mask": (
        lambda op, x, y: op("Add", op("Where", op("Less", x, 1.0), np.finfo(np.float32).min, y), y),
        lambda x, y: y + y,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_kernel_is_caught(name):
    build, kernel = FAULTS[name]
    verifier = Verifier(group_of(build, (2, 30_001), (2, 30_001)))
    assert verifier.mismatch(rounded_at_each_op(verifier.graph, verifier.feeds)) == ""
    assert "wrong" in verifier.mismatch([kernel(*verifier.inputs).astype(np.float32)])


def test_a_fault_of_one_percent_is_caught_in_half_precision():
    verifier = Verifier(
        group_of(lambda op, x, y: op("Mul", op("Sigmoid", x), y), (999,), (999,), dtype="f16")
    )
    [right] = rounded_at_each_op(verifier.graph, verifier.feeds)
    assert "wrong" in verifier.mismatch([right * np.float16(1.01)])


def test_a_bool_must_be_written_as_zero_or_one():
    verifier = Verifier(group_of(lambda op, x: op("Less", x, 100.0), (64,)))
    assert verifier.mismatch([np.full(64, 1, np.uint8).view(bool)]) == ""
    assert "64 of 64" in verifier.mismatch([np.full(64, 255, np.uint8).view(bool)])


@pytest.mark.parametrize(
    "build",
    [
        lambda op, x, y: op("Mul", op("Sqrt", x), y),
        lambda op, x, y: op("Add", op("Log", op("Log", x)), y),
        lambda op, x, y: op("Mul", op("ReduceProd", x, **ROWS), y),
        lambda op, x, y: op("Add", op("Exp", op("Mul", x, 200.0)), y),
        lambda op, x, y: op("Add", op("Cast", op("Cast", x, to="u8"), to="f32"), y),
    ],
)
def test_only_the_inputs_that_need_it_leave_the_normal_draw(build):
    verifier = Verifier(group_of(build, (8, 512), (8, 512)))
    [output] = evaluate(verifier.graph, verifier.feeds)
    assert np.isfinite(output).all()
    assert np.abs(output).min() > 1e-30
    assert [bool((array < 0).any()) for array in verifier.inputs] == [False, True]


def test_inputs_follow_the_seed():
    group = group_of(lambda op, x: op("Neg", x), (100,))
    first, again, other = (Verifier(group, seed).inputs[0] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()


@pytest.mark.parametrize("rows", [2, 3, 40])
def test_indices_that_the_group_computes_stay_inside_their_table(rows):
    b = Builder()
    row, column = b.input(64, dtype="i64"), b.input(64, dtype="i64")
    b.op("Gather", b.input(rows * 128, 8), b.op("Add", b.op("Mul", row, 128), column))
    verifier = Verifier(b.group())
    (picked,) = evaluate(verifier.graph, verifier.feeds)
    assert len(np.unique(picked, axis=0)) > 1
    assert verifier.mismatch([picked.astype(np.float32)]) == ""
