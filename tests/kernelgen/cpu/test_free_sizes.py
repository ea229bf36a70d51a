"""One kernel for every size: each choice that is made at run time, on both sides of where it turns."""

import random

import numpy as np
import pytest

from gpu_profiler.measure.verify import Verifier
from kernelgen.cpu.kernel import c_kernel
from opgraph.ops.dims import size_of
from tests.graphs import Builder
from tests.kernelgen.cpu.test_families import depthwise, pooled, silu
from tests.kernelgen.cpu.test_kernel import with_lanes
from tests.kernelgen.cpu.test_matmul import conv, heads, linear
from tests.kernelgen.fenced import FencedKernels

SHORT = (1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 23)
LONG = (*SHORT, 29, 57, 63, 64, 113, 225, 257, 530)
LONGEST = (*LONG, 4100, 8200)
MOST_PIXELS = 9000


def image(b, channels):
    return b.input("N", channels, "H", "W")


def blocked_conv(b, channels, filters, taps, stride=1):
    window = {"pads": (taps // 2,) * 4, "strides": (stride, stride)}
    return b.op("NchwcConv", image(b, channels), b.weight(filters, channels, taps, taps), block=8, **window)


def to_planes(b, x):
    return b.op("ReorderOutput", x, block=8, channels_last=0)


CASES = {
    "squares": lambda b: to_planes(b, blocked_conv(b, 32, 16, 3)),
    "shallow": lambda b: b.op("Relu", blocked_conv(b, 8, 48, 1)),
    "strided": lambda b: blocked_conv(b, 8, 16, 3, 2),
    "stem": lambda b: conv(b, image(b, 3), 16, 3, 5, 5, pads=(2, 2, 2, 2), strides=(2, 2)),
    "fixed width": lambda b: conv(b, b.input("N", 32, "H", 6), 16, 32, 3, 3, pads=(1, 1, 1, 1)),
    "dilated signal": lambda b: conv(b, silu(b, b.input("N", 8, "W")), 24, 8, 3, pads=(9, 9), dilations=(9,)),
    "keys": lambda b: heads(b, linear(b, b.input(3, "W", 8), 32), 8, (0, 2, 3, 1)),
    "product": lambda b: b.op("MatMul", b.input("N", "H"), b.input("H", "W")),
    "one column": lambda b: b.op("Relu", b.op("MatMul", b.input("N", "H", "W"), b.input("W", 1))),
    "tall product": lambda b: b.op("MatMul", b.input("H", "W"), b.input("W", "N")),
    "blocked depthwise": lambda b: to_planes(b, depthwise(b, image(b, 8), 5, 5, block=8)),
    "blocked depthwise, stride 2": lambda b: depthwise(b, image(b, 8), 3, 3, block=8, strides=(2, 2)),
    "planar depthwise": lambda b: depthwise(b, image(b, 2), 3, 3),
    "producer": lambda b: depthwise(b, silu(b, image(b, 8)), 3, 3, block=8),
    "depthwise signal": lambda b: depthwise(b, b.input("N", 2, "W"), 4, pads=(3, 0)),
    "max pool": lambda b: pooled(b, "MaxPool", image(b, 2), 3, 2, 1),
    "average pool": lambda b: pooled(b, "NchwcAveragePool", image(b, 8), 3, 1, 1, block=8),
    "global pool": lambda b: b.op("NchwcGlobalAveragePool", image(b, 24), block=8),
    "linear": lambda b: b.op("Resize", image(b, 2), up=(1, 1, 2, 2), mode="linear"),
    "transpose": lambda b: b.op("Transpose", b.input("N", "H", "W"), perm=(0, 2, 1)),
    "turned tanh": lambda b: b.op("Tanh", b.op("Transpose", b.input("N", "W", "H"), perm=(0, 2, 1))),
    "softmax": lambda b: b.op("Softmax", b.input("N", "H", "W"), axes=(2,)),
    "column maxima": lambda b: b.op("ReduceMax", b.input("N", "H", "W"), axes=(1,)),
    "scaled channels": lambda b: b.op("Mul", b.input("N", 19, "W"), b.input(19, 1)),
}


def group_of(name, **sizes):
    return (b := Builder()).group(CASES[name](b), **{"N": 2, "H": 9, "W": 9} | sizes)


def drawn_sizes(rng, count):
    while count:
        sizes = {"N": rng.choice((1, 1, 2, 5)), "H": rng.choice(LONG), "W": rng.choice(LONGEST)}
        if np.prod(list(sizes.values())) <= MOST_PIXELS:
            count -= 1
            yield sizes


@pytest.mark.parametrize(
    ("lanes", "count"), [(8, 8), *(pytest.param(n, 30, marks=pytest.mark.slow) for n in (4, 8, 16))]
)
def test_one_kernel_is_right_at_every_size(lanes, count, tmp_path):
    kernels = FencedKernels(list(map(group_of, CASES)), tmp_path, with_lanes(lanes))
    rng, wrong = random.Random(lanes * count), {}
    for name in CASES:
        for sizes in drawn_sizes(rng, count):
            group, parts = group_of(name, **sizes), rng.choice((1, 2, 7))
            if any(size_of(need, group.sizes) < 0 for need in group.needs):
                continue
            verifier = Verifier(group.sized())
            status, outputs = kernels.run(group, verifier.inputs, parts, at_end=rng.random() < 0.5)
            if problem := status or verifier.mismatch(outputs):
                wrong[name, *sizes.values(), parts] = problem
    assert wrong == {}


def test_a_free_image_takes_the_shortcuts_of_a_fixed_one():
    assert "winograd.h" in c_kernel(group_of("squares"), 8).headers
    assert "FM_TILE_SUMS" in c_kernel(group_of("shallow"), 8).source
    assert "FM_EACH_LANE" not in c_kernel(group_of("linear"), 8).source


def test_only_a_size_that_fills_lanes_has_a_version_for_one():
    counts = {name: c_kernel(group_of(name), 8).source.count("return status;") for name in CASES}
    assert (counts["product"], counts["scaled channels"], counts["softmax"]) == (3, 2, 1)
