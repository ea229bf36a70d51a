"""The C kernels of windows, depthwise convolutions, gathers and horizontal groups."""

import random
import shutil
import subprocess

import numpy as np
import pytest

from gpu_profiler.backends.cpu.compiler import find_compiler
from kernelgen.cpu.kernel import c_kernel, c_source
from kernelgen.lower.group import can_lower
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.layout import ShapeError
from opgraph.ops.resize import SOURCES
from tests.graphs import Builder
from tests.kernelgen.cpu.test_kernel import with_lanes
from tests.kernelgen.fenced import FencedKernels
from tests.kernelgen.looped_groups import looped_group
from tests.random_families import random_family_group
from tests.random_graphs import random_feeds


def depthwise(b, x, *taps, block=None, **attrs):
    channels = b.types[x].shape[1]
    dtype = b.types[x].dtype
    attrs = {"pads": tuple(n // 2 for n in taps * 2), **attrs} | ({"block": block} if block else {})
    weights = b.weight(channels, 1, *taps, dtype=dtype), b.weight(channels, dtype=dtype)
    return b.op("NchwcConv" if block else "Conv", x, *weights, group=channels, **attrs)


def pooled(b, op, x, taps, stride, pad, **attrs):
    return b.op(op, x, kernel_shape=(taps, taps), strides=(stride, stride), pads=(pad,) * 4, **attrs)


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))


def looked_up(b, table, ids, dtype="f32", axis=0):
    return b.op("Gather", b.input(*table, dtype=dtype), b.input(*ids, dtype="i64"), axis=axis)


def bag(b, table, ids, **options):
    return b.op("ReduceSum", looked_up(b, table, ids, **options), axes=(1,), keepdims=0)


def updates(b, sizes):
    rate = b.input(1)
    for size in sizes:
        mean = b.op("Add", b.op("Mul", b.input(size), 0.9), b.input(size))
        yield from (mean, b.op("Sub", b.input(size), b.op("Mul", mean, rate)))


def with_producer(b, x, window):
    return [x, window(x)]


# Each reaches a different schedule, at sizes that leave edges and tails.
SHAPES = {
    "blocked 3x3": lambda b: b.op("Relu", depthwise(b, b.input(2, 16, 9, 29), 3, 3, block=8)),
    "blocked 5x5, stride 2": lambda b: silu(
        b, depthwise(b, b.input(1, 32, 14, 14), 5, 5, block=16, strides=(2, 2))
    ),
    "blocked, run-time image": lambda b: depthwise(b, b.input(1, 8, "N", "L"), 3, 3, block=8),
    "blocked into planes": lambda b: b.op(
        "ReorderOutput", depthwise(b, b.input(1, 16, 29, 19), 3, 3, block=8), block=8, channels_last=0
    ),
    "planes into blocks": lambda b: depthwise(
        b, b.op("ReorderInput", b.input(1, 16, 9, 19), block=8, channels_last=0), 3, 3, block=8
    ),
    "planar 7x7": lambda b: depthwise(b, b.input(1, 3, 19, 21), 7, 7),
    "planar, stride 2": lambda b: depthwise(b, b.input("N", 3, 18, 37), 3, 3, strides=(2, 2)),
    "planar halves": lambda b: depthwise(b, b.input(1, 2, 6, 27, dtype="f16"), 3, 3),
    "short signal": lambda b: b.op("Tanh", depthwise(b, silu(b, b.input(2, 1, 3)), 7, pads=(3, 6))),
    "long signal": lambda b: depthwise(b, b.input(1, 3, 203), 4, pads=(3, 0)),
    "wide dilation": lambda b: depthwise(
        b, b.input(1, 8, 2, 90), 1, 3, block=8, dilations=(1, 30), pads=(0, 30) * 2
    ),
    "producer into max": lambda b: pooled(b, "MaxPool", b.op("Tanh", b.input(1, 3, 23, 41)), 3, 2, 1),
    "blocked producer": lambda b: depthwise(b, silu(b, b.input(1, 16, 41, 149)), 3, 3, block=8),
    "tall producer": lambda b: depthwise(b, silu(b, b.input(1, 2, 53, 1203)), 5, 5),
    "run-time producer": lambda b: depthwise(b, silu(b, b.input(1, 2, "N", "L")), 3, 3),
    "producer as output": lambda b: with_producer(
        b, b.op("Relu", b.input(1, 8, 6, 36)), lambda x: pooled(b, "NchwcMaxPool", x, 2, 2, 0, block=8)
    ),
    "counted average": lambda b: pooled(b, "AveragePool", b.input(2, 2, 11, 35), 3, 1, 1),
    "global average": lambda b: b.op("NchwcGlobalAveragePool", b.input(2, 88, 9, 9), block=8),
    "nearest": lambda b: b.op("Resize", b.op("Exp", b.input(1, 3, 5, 19)), up=(1, 1, 2, 2)),
    "nearest, run-time rows": lambda b: b.op("Resize", b.op("Exp", b.input(2, "N", "L")), up=(1, 2, 2)),
    "nearest by three": lambda b: b.op("Resize", b.op("Exp", b.input(2, 5, 19)), up=(1, 3, 3)),
    "linear": lambda b: b.op("Resize", b.input(1, 3, 5, 19), up=(1, 1, 2, 2), mode="linear"),
    "shrunk": lambda b: b.op("Resize", b.input(2, 9, 63), up=(1, 2, 2), down=(1, 3, 3), mode="linear"),
    "bag": lambda b: bag(b, (50, 64), ("N", 21)),
    "wide bag of halves": lambda b: bag(b, (9, 203), (3, "L"), dtype="f16"),
    "narrow bag": lambda b: bag(b, (9, 3), (19, 5)),
    "embedding norm": lambda b: b.op(
        "LayerNormalization",
        b.op("Add", looked_up(b, (30, 77), (2, 19)), looked_up(b, (5, 77), (2, 19))),
        b.input(77),
        axes=(2,),
    ),
    "two bags": lambda b: b.op("Sub", bag(b, (9, 70), (3, 5)), bag(b, (7, 70), (3, 5))),
    "shared mask": lambda b: b.op(
        "Softmax",
        b.op("Where", looked_up(b, (9,), ("N", 1, 43), dtype="bool"), b.input("N", 37, 43), -9.0),
        axes=(2,),
    ),
    "shared run-time row": lambda b: b.op("Mul", b.input("N", "L"), b.op("Exp", b.input("L"))),
    "picked columns": lambda b: b.op("Neg", looked_up(b, (3, 81), (37,), axis=1)),
    "updates": lambda b: list(updates(b, [100] * 5 + [9001] * 2 + [7])),
}


def shaped_group(name):
    b = Builder()
    outputs = SHAPES[name](b)
    return b.group(*(outputs if isinstance(outputs, list) else [outputs]), N=5, L=27)


def wide_window(seed):
    """A window over an image that is wider than a strip of vectors."""
    rng = random.Random(seed)

    def pick(*choices):
        return rng.choice(choices)

    while True:
        b, block = Builder(), pick(None, None, 8, 16)
        image = [
            pick(rng.randint(1, 9), rng.randint(10, 70), "L") for _ in range(2 if block else pick(1, 2, 2))
        ]
        x = b.input(pick(1, 2, "N"), block * pick(1, 2) if block else pick(1, 2, 5), *image)
        x = pick(lambda x: x, lambda x: x, lambda x, b=b: b.op("Abs", x), lambda x, b=b: silu(b, x))(x)
        taps = tuple(pick(1, 2, 3, 3, 5, 7) for _ in image)
        attrs = {
            "strides": tuple(pick(1, 1, 1, 2, 2, 3) for _ in taps),
            "dilations": tuple(pick(1, 1, 1, 2) for _ in taps),
            "pads": tuple(pick(0, n // 2, n // 2, n - 1) for n in taps * 2),
        }
        prefix, blocking = ("Nchwc", {"block": block}) if block else ("", {})
        try:
            match pick("Conv", "Conv", "MaxPool", "AveragePool", "Resize"):
                case "Conv":
                    y = depthwise(b, x, *taps, block=block, **attrs)
                case "Resize":
                    up, down = zip(
                        (1, 1), (1, 1), *(pick((2, 1), (4, 1), (5, 3), (2, 3)) for _ in image), strict=True
                    )
                    how = {"mode": pick("nearest", "linear"), "coordinates": pick(*SOURCES)}
                    y = b.op("NchwcUpsample" if block else "Resize", x, up=up, down=down, **how, **blocking)
                case op:
                    y = b.op(prefix + op, x, kernel_shape=taps, ceil_mode=pick(0, 1), **attrs, **blocking)
            if block and pick(0, 1):
                y = b.op("ReorderOutput", y, block=block, channels_last=pick(0, 0, 1))
            group = b.group(pick(lambda y: y, lambda y, b=b: b.op("Tanh", y))(y), N=2, L=rng.randint(14, 40))
        except ShapeError:
            continue
        if can_lower(group):
            return group


def wrong_kernels(groups, cache, compiler):
    kernels, found = FencedKernels(groups.values(), cache, compiler), {}
    for turn, (name, group) in enumerate(groups.items()):
        feeds = random_feeds(group, turn)
        wanted = evaluate(group.sized(), feeds)
        for at_end in (True, False):
            status, outputs = kernels.run(group, list(feeds.values()), 1 + turn % 4 * at_end, at_end)
            error = 2e-2 if any(tensor.dtype == "f16" for tensor in group.types.values()) else 1e-4
            pairs = zip(outputs, wanted, strict=True)
            if status or not all(np.allclose(got, want, error, error, equal_nan=True) for got, want in pairs):
                found[name] = status or "mismatch"
    return found


def small_groups(seeds):
    groups = {
        (kind, seed): looped_group(kind, seed) for kind in ("pool", "resize", "gather") for seed in seeds
    }
    for family in ("window", "gather", "horizontal"):
        groups |= {
            (family, "mixed", seed): random_family_group(family, seed, seed % 3 == 0, 8) for seed in seeds
        }
    return {name: group for name, group in groups.items() if can_lower(group)}


@pytest.mark.parametrize("lanes", [8, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 16))])
def test_every_schedule_is_right(lanes, tmp_path):
    assert wrong_kernels({name: shaped_group(name) for name in SHAPES}, tmp_path, with_lanes(lanes)) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "seeds"), [(8, range(40)), (4, range(64, 80)), (16, range(80, 86))])
def test_random_groups_are_right(lanes, seeds, tmp_path):
    groups = small_groups(seeds[::4]) | {seed: wide_window(seed) for seed in seeds}
    assert wrong_kernels(groups, tmp_path, with_lanes(lanes)) == {}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_gives_right_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    assert (
        wrong_kernels({name: shaped_group(name) for name in list(SHAPES)[::2]}, tmp_path, find_compiler())
        == {}
    )


@pytest.mark.slow
@pytest.mark.skipif("x86_64" not in find_compiler().macros, reason="needs an x86 compiler")
def test_avx512_kernels_compile():
    source = c_source((c_kernel(shaped_group(name), 16) for name in SHAPES), 16)
    command = [find_compiler().command[0], "-O1", "-march=skylake-avx512", "-Werror", "-S", "-xc", "-", "-o-"]
    assert "%zmm" in subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


@pytest.mark.parametrize("dtype", ["i32", "i64"])
def test_an_index_out_of_range_is_reported_and_not_followed(dtype, tmp_path):
    b = Builder()
    rows = b.op("Gather", b.input("V", 16), b.input(3, 2000, dtype=dtype))
    group = b.group(b.op("ReduceSum", rows, axes=(1,)), V=10)
    kernels = FencedKernels([group], tmp_path, find_compiler())
    symbol, ids = group.symbols[0], np.zeros((3, 2000), dtype.replace("i", "int"))

    def status(count, place, index, **options):
        changed, table = ids.copy(), np.ones((count, 16), np.float32)
        changed.flat[place] = index
        arrays = [table if group.types[name].dtype == "f32" else changed for name in group.inputs]
        return kernels.run(group, arrays, 3, sizes={symbol: count}, **options)[0]

    limits = np.iinfo(ids.dtype)
    assert [status(10, 7, index) for index in (9, -1, -10)] == [0, 0, 0]
    for place in (0, 4095, 4096, 5999):
        assert {status(10, place, index) for index in (10, -11, limits.max, limits.min)} == {2}
    assert [status(0, 0, 0, only=part) for part in range(3)] == [2, 2, 2]


def test_a_max_pool_passes_nan_on(tmp_path):
    b = Builder()
    group = b.group(pooled(b, "MaxPool", b.input(1, 1, 30, 30), 3, 2, 1))
    image = np.random.default_rng(0).standard_normal((1, 1, 30, 30), np.float32)
    np.fill_diagonal(image[0, 0], np.nan)
    _, [got] = FencedKernels([group], tmp_path, find_compiler()).run(group, [image])
    np.testing.assert_array_equal(got, evaluate(group, {"x0": image})[0])


@pytest.mark.parametrize(
    ("name", "call"),
    [("blocked producer", "fm_sigmoid("), ("nearest", "fm_exp(")],
)
def test_a_producer_is_not_computed_again_for_each_tap(name, call):
    assert c_kernel(shaped_group(name), 8).source.count(call) == 1


@pytest.mark.parametrize("lanes", [8, 16])
def test_repeated_rows_share_their_producer(lanes):
    source = c_kernel(shaped_group("nearest by three"), lanes).source
    before, _, within = source.partition("for (int64_t i1 = 0; i1 < 3;")
    assert "fm_exp(" in before and "fm_store_f32(&v1" in within and "fm_exp(" not in within


@pytest.mark.parametrize(
    "name", ["blocked 3x3", "blocked into planes", "planar, stride 2", "nearest", "linear", "shrunk", "bag"]
)
def test_common_windows_and_bags_move_whole_vectors(name):
    source = c_kernel(shaped_group(name), 8).source
    assert "FM_EACH_LANE" not in source
    assert "fm_scatter" not in source


def updates_group(sizes):
    b = Builder()
    return b.group(*updates(b, sizes))


def test_equal_parts_share_one_body():
    def loop_count(sizes):
        return c_kernel(updates_group(sizes), 8).source.count("for (")

    assert loop_count([64] * 20) == loop_count([64] * 2) < loop_count([64, 128])


@pytest.mark.parametrize("sizes", [[64] * 8, range(64, 72)])
def test_small_parts_are_shared_out_evenly(sizes, tmp_path):
    group = updates_group(sizes)
    kernels, arrays = FencedKernels([group], tmp_path, find_compiler()), random_feeds(group, 0).values()
    for part in range(4):
        _, outputs = kernels.run(group, arrays, 4, only=part)
        assert sum(not np.isnan(output).any() for output in outputs) == len(outputs) // 4
