import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from gpu_profiler.backends.cpu.compiler import find_compiler
from gpu_profiler.backends.cpu.run_numpy import compile_c_kernels, run_c_kernel
from gpu_profiler.measure.verify import Verifier
from kernelgen.cpu.kernel import c_kernel, c_source
from kernelgen.lower.group import can_lower
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.tensors import DTYPES
from tests.graphs import Builder
from tests.random_graphs import random_group

WIDTHS = {4: set(), 8: {"AVX2"}, 16: {"AVX2", "AVX512VL"}}


def with_lanes(lanes):
    """This machine's compiler, generating for any width."""
    compiler = find_compiler()
    return replace(compiler, macros=frozenset(compiler.macros - WIDTHS[16] | WIDTHS[lanes]))


def swapped(b, x):
    rank = len(b.types[x].shape)
    return b.op("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2))


def rolled(b, x, axis, by):
    first, rest = b.op("Split", x, axis=axis, sizes=(by, b.types[x].shape[axis] - by))
    return b.op("Concat", rest, first, axis=axis)


def layer_norm(b, x):
    *rows, width = b.types[x].shape
    return b.op("LayerNormalization", x, b.input(width), b.input(width), axes=(len(rows),))


def with_inner_output(b, inner, outer):
    return [inner, outer(b, inner)]


# Each reaches a different schedule, at sizes that take several tasks and leave tails.
SHAPES = {
    "long chain": lambda b: b.op("Tanh", b.op("Add", b.input(3, 9001), b.input(9001))),
    "bare transpose": lambda b: swapped(b, b.input(2, 131, 259)),
    "tiled load": lambda b: b.op("Add", swapped(b, b.input(259, 35)), b.input(35, 259)),
    "tiled store": lambda b: with_inner_output(b, b.op("Exp", b.input(133, 141)), swapped),
    "dynamic transpose": lambda b: b.op("Relu", swapped(b, b.input("N", "L"))),
    "tiled rows": lambda b: layer_norm(b, swapped(b, b.input(2, 97, 53))),
    "tiled rows, then broadcast": lambda b: b.op(
        "Mul",
        b.op("Unsqueeze", b.op("Softmax", b.input(3, 10, 8), axes=(1,)), axes=(3,)),
        b.input(3, 10, 8, 32),
    ),
    "tiled pieces": lambda b: layer_norm(b, swapped(b, b.input(2, 1801, 19))),
    "tiled pieces, stored": lambda b: with_inner_output(
        b, b.op("Exp", swapped(b, b.input(2309, 16))), lambda b, x: b.op("ReduceMean", x, axes=(1,))
    ),
    "dynamic tiled pieces": lambda b: b.op(
        "Softmax", b.op("Add", swapped(b, b.input("L", 21)), b.input(21, "L")), axes=(1,)
    ),
    "shared by many rows": lambda b: b.op("Add", b.op("Sin", b.input(1, 523)), b.input(301, 523)),
    "columns, stored as rows": lambda b: with_inner_output(
        b, b.op("Exp", swapped(b, b.input(3, 49, 16))), lambda b, x: b.op("ReduceMean", x, axes=(2,))
    ),
    "many columns, stored as rows": lambda b: with_inner_output(
        b, b.op("Erf", swapped(b, b.input(2, 19, 531))), lambda b, x: b.op("ReduceMax", x, axes=(2,))
    ),
    "dynamic columns, stored as rows": lambda b: b.op("Softmax", swapped(b, b.input("N", "L")), axes=(1,)),
    "kept row": lambda b: b.op("Softmax", b.op("Add", b.input(70, 197), b.input(197)), axes=(1,)),
    "dynamic kept row": lambda b: b.op("Softmax", b.op("Erf", b.input("N", "L")), axes=(1,)),
    "sum as output": lambda b: with_inner_output(b, b.op("Add", b.input(9, 77), b.input(9, 77)), layer_norm),
    "sum read back": lambda b: with_inner_output(
        b, b.op("Add", b.input(35, 96), b.input(35, 96)), layer_norm
    ),
    "long sum read back": lambda b: with_inner_output(b, b.op("Erf", b.input(5, 1024)), layer_norm),
    "columns": lambda b: b.op("ReduceSum", b.op("Abs", b.input(37, 1061)), axes=(0,)),
    "column softmax": lambda b: b.op("Softmax", b.input(3, 50, 700), axes=(1,)),
    "outer and inner axes": lambda b: b.op("ReduceMax", b.input(5, 7, 67), axes=(0, 2)),
    "whole tensor": lambda b: b.op("ReduceMean", b.op("Abs", b.input(100_003)), axes=(0,)),
    "concat into norm": lambda b: layer_norm(b, b.op("Concat", b.input(40, 33), b.input(40, 70), axis=1)),
    "pieced output": lambda b: with_inner_output(
        b,
        b.op("Exp", b.op("Concat", b.input(1, 40), b.input(19, 40), axis=0)),
        lambda b, x: b.op("ReduceMean", x, axes=(1,)),
    ),
    "moved halves": lambda b: rolled(b, b.input(5, "N", 43, dtype="f16"), 2, 3),
    "growing cache": lambda b: b.op("Neg", b.op("Concat", b.input(4, "L", 8), b.input(4, 1, 8), axis=1)),
    "pad": lambda b: b.op("Pad", b.op("Exp", b.input(20, 9, 17)), pads=(0, 1, 2, 0, 3, 1), value=-2.0),
    "shifted windows": lambda b: rolled(
        b,
        b.op("Reshape", b.op("Transpose", b.input(2, 2, 7, 7, 9), perm=(0, 2, 1, 3, 4)), shape=(14, 14, 9)),
        0,
        11,
    ),
    "tangled": lambda b: rolled(
        b, swapped(b, b.op("Reshape", swapped(b, b.input(100, 77)), shape=(100, 77))), 1, 9
    ),
    "norm then broadcast": lambda b: b.op(
        "Sub", b.op("Softmax", b.op("Tanh", b.input(4, 19, 1)), axes=(1,)), b.input(23)
    ),
}


def shaped_group(name):
    b = Builder()
    outputs = SHAPES[name](b)
    return b.group(*(outputs if isinstance(outputs, list) else [outputs]), N=37, L=601)


def wrong_kernels(groups, cache, compiler):
    compile_c_kernels(groups.values(), cache, compiler)
    found = {}
    for turn, (name, group) in enumerate(groups.items()):
        verifier = Verifier(group.sized())
        if mismatch := verifier.mismatch(run_c_kernel(group, verifier.inputs, cache, 1 + turn % 5, compiler)):
            found[name] = mismatch
    return found


def random_groups(seeds):
    groups = {seed: random_group(seed, dynamic=seed % 4 == 0, nchwc_block=8) for seed in seeds}
    lowered = {seed: group for seed, group in groups.items() if can_lower(group)}
    assert len(lowered) >= 0.95 * len(groups)
    return lowered


@pytest.mark.parametrize("lanes", [8, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 16))])
def test_every_schedule_is_right(lanes, tmp_path):
    assert wrong_kernels({name: shaped_group(name) for name in SHAPES}, tmp_path, with_lanes(lanes)) == {}


def test_random_groups_are_right(tmp_path):
    assert wrong_kernels(random_groups(range(70, 90)), tmp_path, find_compiler()) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "seeds"), [(8, range(300)), (4, range(300, 340)), (16, range(340, 380))])
def test_many_random_groups_are_right(lanes, seeds, tmp_path):
    assert wrong_kernels(random_groups(seeds), tmp_path, with_lanes(lanes)) == {}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_gives_right_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    groups = random_groups(range(400, 440)) | {name: shaped_group(name) for name in SHAPES}
    assert wrong_kernels(groups, tmp_path, find_compiler()) == {}


@pytest.mark.slow
@pytest.mark.skipif("x86_64" not in find_compiler().macros, reason="needs an x86 compiler")
@pytest.mark.parametrize("program", ["gcc", "clang"])
def test_avx512_kernels_compile(program, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    groups = [*random_groups(range(20)).values(), *map(shaped_group, SHAPES)]
    source = c_source((c_kernel(group, 16) for group in groups), 16)
    command = [program, "-O2", "-march=skylake-avx512", "-Werror", "-S", "-x", "c", "-", "-o", "-"]
    assert "%zmm" in subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_half_types_convert_exactly(dtype, lanes, tmp_path):
    every_half = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])
    with np.errstate(all="ignore"):
        wide = every_half.astype(np.float32)
        floats = np.concatenate(
            [wide, wide[:-1] / 2 + wide[1:] / 2, wide * 1.0003, [65520, 1e30]], dtype=np.float32
        )
        narrow = floats.astype(DTYPES[dtype]).astype(np.float32)
    b = Builder()
    b.op("Cast", b.input(floats.size), to=dtype)
    b.op("Cast", b.input(every_half.size, dtype=dtype), to="f32")
    group = b.group()
    arrays = [floats if group.types[x].dtype == "f32" else every_half for x in group.inputs]
    for output in run_c_kernel(group, arrays, tmp_path, compiler=with_lanes(lanes)):
        np.testing.assert_array_equal(
            output.astype(np.float32), wide if output.dtype == np.float32 else narrow
        )


@pytest.mark.parametrize("axis", [0, 1])
def test_max_and_min_pass_nan_on_from_any_position(axis, tmp_path):
    b = Builder()
    x = b.input(67, 67)
    group = b.group(b.op("Sub", b.op("ReduceMax", x, axes=(axis,)), b.op("ReduceMin", x, axes=(axis,))))
    data = np.random.default_rng(0).standard_normal((67, 67), np.float32)
    np.fill_diagonal(data, np.nan)
    assert np.isnan(run_c_kernel(group, [data], tmp_path)[0]).all()


def test_a_long_sum_stays_accurate(tmp_path):
    b = Builder()
    group = b.group(b.op("ReduceSum", b.input(1 << 23), axes=(0,)))
    data = np.full(1 << 23, 0.1, np.float32)
    np.testing.assert_allclose(
        run_c_kernel(group, [data], tmp_path)[0], evaluate(group, {"x0": data})[0], rtol=2e-5
    )
