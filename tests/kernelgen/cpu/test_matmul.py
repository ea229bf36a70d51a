import shutil
import subprocess

import numpy as np
import pytest

from gpu_profiler.backends.cpu.compiler import find_compiler
from gpu_profiler.backends.cpu.run_numpy import run_c_kernel
from gpu_profiler.measure.verify import Verifier
from kernelgen.cpu.kernel import c_kernel, c_source
from kernelgen.ir.packing import panels
from kernelgen.lower.group import can_lower
from opgraph.numpy_interpreter import evaluate
from tests.graphs import Builder
from tests.kernelgen.cpu.test_kernel import with_lanes
from tests.kernelgen.fenced import FencedKernels
from tests.kernelgen.looped_groups import looped_group
from tests.random_families import random_family_group


def linear(b, x, columns, dtype="f32"):
    product = b.op("MatMul", x, b.weight(b.types[x].shape[-1], columns, dtype=dtype))
    return b.op("Add", product, b.input(columns, dtype=dtype))


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))


def heads(b, x, width, perm):
    *rows, columns = (dim if isinstance(dim, int) else -1 for dim in b.types[x].shape)
    return b.op("Transpose", b.op("Reshape", x, shape=(*rows, columns // width, width)), perm=perm)


def qkv(b, x, width):
    perms = ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    return [
        heads(b, linear(b, x, count * width), width, perm)
        for count, perm in zip((4, 2, 2), perms, strict=True)
    ]


def gated(b, x, columns):
    return b.op("Mul", silu(b, linear(b, x, columns)), linear(b, x, columns))


def split(b, *sizes):
    parts = b.op("Split", linear(b, b.input(21, 40), sum(sizes)), axis=1, sizes=sizes)
    return [b.op("Neg", part) for part in parts]


def conv(b, x, *weight, **attrs):
    return b.op("Relu", b.op("Conv", x, b.weight(*weight), b.weight(weight[0]), **attrs))


def blocked(b, image, weight, block=8, **attrs):
    x = b.op("NchwcConv", b.input(*image), b.weight(*weight), b.weight(weight[0]), block=block, **attrs)
    return b.op("Add", silu(b, x), b.input(*(d if isinstance(d, int) else str(d) for d in b.types[x].shape)))


def weight_read_twice(b):
    weight = b.weight(24, 24)
    return b.op("Add", b.op("MatMul", b.input(24, 24), weight), weight)


# Each takes another way through the schedule, at sizes that leave tails.
CASES = {
    "tails": lambda b: silu(b, linear(b, b.input(29, 37), 75)),
    "one row": lambda b: linear(b, b.input(1, 132), 200),
    "row blocks": lambda b: b.op("Add", linear(b, b.input(601, 24), 48), b.input(601, 48)),
    "depth blocks": lambda b: linear(b, b.input(131, 1640), 210),
    "dynamic rows": lambda b: b.op("Tanh", linear(b, b.input("N", "L", 48), 40)),
    "dynamic all": lambda b: b.op("Neg", b.op("MatMul", b.input(2, "N", "L"), b.input(2, "L", "N"))),
    "staged left": lambda b: linear(b, b.op("Tanh", b.input(301, 128)), 24),
    "transposed left": lambda b: b.op("Gemm", b.input(50, 35), b.weight(200, 50), transA=1, transB=1),
    "weight on the left": lambda b: b.op("Relu", b.op("MatMul", b.weight(48, 40), b.input(3, 40, 53))),
    "batch of weights": lambda b: b.op("Relu", b.op("MatMul", b.input(3, 9, 20), b.weight(3, 20, 33))),
    "copied right": lambda b: b.op("FusedMatMul", b.input(2, 3, 49, 32), b.input(2, 1, 149, 32), transB=1),
    "computed right": lambda b: b.op("MatMul", b.input(11, 40), b.op("Abs", b.weight(40, 96))),
    "weight read twice": weight_read_twice,
    "half": lambda b: linear(b, b.input(19, 72, dtype="f16"), 50, "f16"),
    "bfloat": lambda b: linear(b, b.input(3, 40, dtype="bf16"), 64, "bf16"),
    "qkv": lambda b: qkv(b, b.op("Abs", b.input(2, 53, 40)), 16),
    "odd heads": lambda b: qkv(b, b.input(1, "L", 24), 10),
    "gate and up": lambda b: gated(b, b.input(100, 1600), 72),
    "two depths": lambda b: b.op("Add", linear(b, b.input(13, 24), 40), linear(b, b.input(13, 9), 40)),
    "equal parts": lambda b: split(b, 20, 20, 20),
    "unequal parts": lambda b: split(b, 384, 192, 30),
    "ragged parts": lambda b: split(b, 50, 21),
    "pointwise conv": lambda b: conv(b, b.input(2, 24, 9, 11), 200, 24, 1, 1),
    "padded conv": lambda b: conv(b, b.input("N", 12, 21, 19), 20, 12, 3, 3, pads=(1, 1, 1, 1)),
    "stem": lambda b: conv(b, b.input(1, 3, 45, 45), 32, 3, 7, 7, pads=(3, 3, 3, 3), strides=(2, 2)),
    "patches": lambda b: conv(b, b.input(2, 3, 20, 20), 24, 3, 4, 4, strides=(4, 4)),
    "dilated groups": lambda b: conv(
        b, b.input(1, 16, 12, 12), 24, 8, 3, 3, group=2, pads=(2, 0, 2, 1), dilations=(2, 3), strides=(1, 2)
    ),
    "long signal": lambda b: conv(b, b.input(1, 10, 1201), 17, 10, 3, pads=(1, 1), strides=(2,)),
    "blocked pointwise": lambda b: blocked(b, (1, 24, 7, 7), (208, 24, 1, 1)),
    "blocked windows": lambda b: blocked(b, (2, 32, 15, 15), (48, 32, 3, 3), 16, pads=(1, 1, 1, 1)),
    "squares": lambda b: conv(b, b.input(1, 32, 37, 29), 41, 32, 3, 3, pads=(1, 0, 2, 1)),
    "squares of many images": lambda b: blocked(b, ("N", 48, 7, 7), (32, 48, 3, 3), pads=(1, 1, 1, 1)),
    "squares in groups": lambda b: conv(b, b.input(2, 64, 12, 10), 64, 32, 3, 3, group=2),
    "shallow": lambda b: blocked(b, (1, 16, 19, 19), (192, 16, 1, 1), 16),
    "blocked strided": lambda b: blocked(b, ("N", 16, 14, 14), (24, 16, 1, 1), strides=(2, 2)),
}


def group_of(name, **sizes):
    b = Builder()
    result = CASES[name](b)
    return b.group(*([result] if isinstance(result, str) else result), **{"N": 3, "L": 101} | sizes)


def all_cases():
    return {name: group_of(name) for name in CASES}


def is_tiled(group, lanes=8):
    return "panels.h" in c_kernel(group, lanes).headers


def random_groups(seeds):
    groups = {}
    for seed in seeds:
        for kind in ("matmul", "siblings", "conv"):
            groups[kind, seed] = looped_group(kind, seed)
        for family in ("matmul_epilogue", "batched_matmul", "conv"):
            groups["family", family, seed] = random_family_group(family, seed, seed % 3 == 0, nchwc_block=8)
    tiled = {key: group for key, group in groups.items() if can_lower(group) and is_tiled(group)}
    assert len(tiled) >= len(groups) / 3
    return tiled


def wrong_kernels(groups, cache, compiler):
    """Every buffer touches a fence, so a stray read counts too."""
    kernels, found = FencedKernels(groups.values(), cache, compiler), {}
    for name, group in groups.items():
        verifier = Verifier(group.sized())
        for parts in (1, 3, 64):
            status, outputs = kernels.run(group, verifier.inputs, parts, at_end=parts != 3)
            if problem := status or verifier.mismatch(outputs):
                found[name, parts] = problem
    return found


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.mark.parametrize("lanes", [8, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 16))])
def test_every_way_through_the_schedule_is_right(lanes, cache):
    groups = all_cases()
    assert [name for name, group in groups.items() if not is_tiled(group, lanes)] == []
    assert wrong_kernels(groups, cache, with_lanes(lanes)) == {}


@pytest.mark.parametrize(("n", "length"), [(1, 1), (2, 5), (37, 7), (2, 701)])
def test_one_kernel_serves_every_size(n, length, cache):
    groups = {name: group_of(name, N=n, L=length) for name in CASES if group_of(name).symbols}
    assert wrong_kernels(groups, cache, with_lanes(8)) == {}


def test_a_product_of_no_depth_is_zero(cache):
    group = group_of("dynamic all")
    arrays = [np.empty(shape, np.float32) for shape in ((2, 5, 0), (2, 0, 5))]
    sizes = dict(zip(group.symbols, (5, 0), strict=True))
    status, [result] = FencedKernels([group], cache, with_lanes(8)).run(group, arrays, 2, sizes=sizes)
    assert status == 0
    np.testing.assert_array_equal(result, np.zeros((2, 5, 5)))


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3e38])
def test_winograd_gives_what_the_direct_sum_gives_beyond_the_finite(odd, cache):
    b = Builder()
    group = b.group(b.op("Conv", b.input(1, 32, 12, 12), b.weight(40, 32, 3, 3), pads=(1, 1, 1, 1)))
    assert "winograd.h" in c_kernel(group, 8).headers
    rng = np.random.default_rng(0)
    feeds = {x: rng.uniform(0.1, 0.2, group.types[x].extents).astype(np.float32) for x in group.inputs}
    [image] = set(feeds) - group.constants
    feeds[image][0, 7, 5, 5:7] = odd
    [result] = run_c_kernel(group, list(feeds.values()), cache, 1, with_lanes(8))
    np.testing.assert_allclose(result, evaluate(group, feeds)[0], rtol=1e-5)


@pytest.mark.parametrize(("tap", "others"), [(0, 1), (0, 0), (1e-9, 0), (1e-5, 1)])
def test_winograd_lets_no_large_pixel_through_a_small_tap(tap, others, cache):
    b = Builder()
    group = b.group(b.op("Conv", b.input(1, 32, 12, 12), b.weight(40, 32, 3, 3), pads=(1, 1, 1, 1)))
    rng = np.random.default_rng(0)
    feeds = {x: rng.uniform(0.1, 0.2, group.types[x].extents).astype(np.float32) for x in group.inputs}
    [image], [weights] = set(feeds) - group.constants, group.constants
    feeds[image] *= others
    feeds[image][:, :, 7:] = 1e6
    feeds[weights][:, :, 2] *= tap
    [result] = run_c_kernel(group, list(feeds.values()), cache, 1, with_lanes(8))
    np.testing.assert_allclose(result, evaluate(group, feeds)[0], rtol=1e-5)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_weights_are_packed_unless_they_are_needed_as_they_are(lanes):
    counts = {"tails": 1, "half": 1, "qkv": 3, "gate and up": 2, "equal parts": 1, "unequal parts": 1}
    counts |= {"blocked windows": 1, "batch of weights": 1, "computed right": 0, "weight read twice": 0}
    assert {name: len(c_kernel(group_of(name), lanes).packings) for name in counts} == counts


def test_siblings_compute_their_left_operand_once():
    b = Builder()
    x = b.op("Tanh", b.input(1, 64, 32))
    assert c_kernel(b.group(*qkv(b, x, 16)), 8).source.count("fm_tanh(") == 1


def test_scratch_does_not_grow_with_the_rows():
    def scratch_bytes(rows):
        b = Builder()
        return c_kernel(b.group(gated(b, b.op("Abs", b.input(rows, 512)), 2048)), 8).scratch_bytes

    assert 0 < scratch_bytes(4096) == scratch_bytes(65536) < 1 << 20


def test_a_packing_gives_zero_padded_panels_and_can_be_undone():
    weight = np.arange(1.0, 31.0).reshape(5, 6)
    packing = panels((5, 6), axes=(5, 6), order=(1, 0), depth=6, columns=5, width=4)
    packed = packing.pack(weight)
    assert packed.shape == packing.packed_shape == (1, 2, 6, 4)
    np.testing.assert_array_equal(packed[0, :, 2], [[3, 9, 15, 21], [27, 0, 0, 0]])
    np.testing.assert_array_equal(packing.unpack(packed), weight)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "seeds"), [(8, range(24)), (4, range(24, 28)), (16, range(28, 32))])
def test_random_groups_are_right(lanes, seeds, tmp_path):
    assert wrong_kernels(random_groups(seeds), tmp_path, with_lanes(lanes)) == {}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_gives_right_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    assert wrong_kernels(all_cases(), tmp_path, find_compiler()) == {}


@pytest.mark.slow
@pytest.mark.skipif("x86_64" not in find_compiler().macros, reason="needs an x86 compiler")
@pytest.mark.parametrize("program", ["gcc", "clang"])
def test_avx512_tiles_compile(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    names = ("tails", "one row", "half", "bfloat", "squares", "shallow")
    source = c_source((c_kernel(group_of(name), 16) for name in names), 16)
    command = [program, "-O2", "-march=skylake-avx512", "-Werror", "-c", "-x", "c", "-", "-o", "/dev/null"]
    assert subprocess.run(command, input=source, text=True, capture_output=True).stderr == ""
