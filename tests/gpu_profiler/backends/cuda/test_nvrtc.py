import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fusemine.gpu_check import cases, family_cases
from gpu_profiler.backends.cuda import listing as cuda_listing
from gpu_profiler.backends.cuda import nvrtc
from gpu_profiler.backends.cuda.device import resources_of
from gpu_profiler.backends.cuda.nvrtc import CudaCompileError, NvrtcMissing, compile_cuda
from gpu_profiler.backends.cuda.occupancy import occupancy, read_resources
from kernelgen.cuda.kernel import TENSOR_CORES, cuda_kernel
from kernelgen.lower.group import can_lower
from opgraph.fusion.families import FAMILIES
from tests.gpu_profiler.backends.cuda.zoo_kernels import every, report, zoo_groups
from tests.random_graphs import random_group

_TWO_KERNELS = """
extern "C" __global__ void lean(float *x) { x[0] = 1; }
extern "C" __global__ void __launch_bounds__(1024, 2) lean_not(volatile float *x) {
    __shared__ float shared[100];
    float kept[80];
#pragma unroll
    for (int at = 0; at < 80; at++) kept[at] = x[at];
    shared[threadIdx.x] = kept[0];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < 80; at++) x[at] = kept[79 - at] + shared[at];
}
"""


def test_resources_are_read_for_each_function(tmp_path):
    log = compile_cuda(_TWO_KERNELS, 80, tmp_path).log
    lean, heavy = (read_resources(log, name, 1024, 80) for name in ("lean", "lean_not"))
    assert (lean.spill_bytes, lean.shared_bytes, lean.occupancy) == (0, 0, 1)
    assert (heavy.registers, heavy.shared_bytes) == (32, 400) and heavy.spill_bytes > 100


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "threads", "sm", "expected"),
    [
        (32, 0, 256, 80, 1),
        (33, 0, 256, 80, 0.75),
        (128, 0, 256, 90, 0.25),
        (16, 0, 32, 80, 0.5),
        (16, 0, 1024, 86, 2 / 3),
        (16, 40 << 10, 256, 80, 0.5),
        (16, 0, 1024, 121, 2 / 3),
        (65, 0, 1024, 90, 0),
        (16, 49 << 10, 256, 90, 0),
        (16, 0, 2048, 90, 0),
    ],
)
def test_occupancy(registers, shared_bytes, threads, sm, expected):
    assert occupancy(registers, shared_bytes, threads, sm) == pytest.approx(expected)


def test_a_source_is_compiled_once_even_by_racing_threads(tmp_path, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        [cubin] = set(pool.map(lambda _: compile_cuda(_TWO_KERNELS, 90, tmp_path), range(3)))
    suffixes = sorted(file.suffix for file in cubin.path.parent.iterdir() if file.suffix != ".sha256")
    assert suffixes == [".cu", ".cubin", ".log", ".ptx"]
    monkeypatch.delattr(nvrtc, "_run_nvrtc")
    assert compile_cuda(_TWO_KERNELS, 90, tmp_path) == cubin


@pytest.mark.parametrize("suffix", [".cubin", ".log"])
def test_a_damaged_entry_is_compiled_again(tmp_path, suffix):
    entry = compile_cuda(_TWO_KERNELS, 90, tmp_path).path.with_suffix(suffix)
    size = entry.stat().st_size
    entry.write_bytes(b"x" * size)
    compile_cuda(_TWO_KERNELS, 90, tmp_path)
    assert b"lean_not" in entry.read_bytes()


def test_threads_may_race_to_load_the_compiler(tmp_path):
    script = """
import sys, pathlib, concurrent.futures
from gpu_profiler.backends.cuda.nvrtc import compile_cuda
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda n: compile_cuda(f"// {n}", 90, pathlib.Path(sys.argv[1])), range(8)))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[4])
    assert len(list(tmp_path.rglob("*.cubin"))) == 8


@pytest.mark.parametrize(("source", "sm", "cause"), [("nonsense", 90, "error"), ("", 20, "gpu-architecture")])
def test_an_error_gives_the_cause_and_leaves_nothing(tmp_path, source, sm, cause):
    with pytest.raises(CudaCompileError, match=f"sm_{sm}.*{cause}"):
        compile_cuda(source, sm, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("make", [cases.swiglu, cases.bias_relu, cases.layer_norm])
def test_aligned_data_moves_128_bits_at_a_time(tmp_path, make, dtype):
    ptx = compile_cuda(cuda_kernel(make(dtype, 4096, 1024)).source, 90, tmp_path).ptx
    moves = re.findall(r"\b(ld|st)\.(?:global|local)(?:\.nc)?(\S+)", ptx)
    assert {kind for kind, _ in moves} == {"ld", "st"}
    assert {width for _, width in moves} <= {".v4.f32", ".v4.u32", ".v4.b32", ".v2.u64", ".v2.b64"}


@pytest.mark.parametrize(("name", "sm"), [("gate and up", 80), ("attention for one query, float16", 90)])
def test_products_compile_to_plain_multiply_adds_without_spills(tmp_path, name, sm):
    kernel = cuda_kernel(family_cases.family_cases()[name], tuned=False)
    cubin = compile_cuda(kernel.source, sm, tmp_path)
    assert "fma.rn.f32" in cubin.ptx and "mma" not in cubin.ptx and ".local" not in cubin.ptx
    assert resources_of(kernel.variants[0], cubin, sm).spill_bytes == 0


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("f16", "m16n8k16.row.col.f32.f16"),
        ("bf16", "m16n8k16.row.col.f32.bf16"),
        ("f32", "m16n8k8.row.col.f32.tf32"),
    ],
)
def test_tensor_core_products_copy_their_operands_and_keep_their_totals_in_registers(
    tmp_path, dtype, instruction
):
    for group in (
        family_cases.matmul_gelu(dtype, 512, 256, 128),
        family_cases.attention(dtype, 2, 256, 256, 64),
    ):
        kernel = cuda_kernel(group, TENSOR_CORES, tuned=False)
        cubin = compile_cuda(kernel.source, 80, tmp_path)
        assert f"mma.sync.aligned.{instruction}" in cubin.ptx and "cp.async.cg" in cubin.ptx
        assert ("ldmatrix" in cubin.ptx) == (dtype != "f32") and ".local" not in cubin.ptx
        resources = resources_of(kernel.variants[0], cubin, 80)
        assert (
            resources.spill_bytes == 0 and resources.registers <= 168 and resources.shared_bytes <= 44 << 10
        )


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 90])
def test_each_family_compiles_at_a_models_sizes_without_spills(tmp_path, sm):
    assert report([sample.group for sample in family_cases.family_samples().values()], sm, tmp_path, 2) == 0


def test_arithmetic_is_neither_contracted_nor_flushed(tmp_path):
    group = cases.chain("f32", [(64,)] * 2, cases.node("Mul", "x0 x1"), cases.node("Add", "v0 x1"))
    ptx = compile_cuda(cuda_kernel(group).source, 90, tmp_path).ptx
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma" not in ptx and ".ftz" not in ptx


def test_a_listing_has_source_always_and_resources_with_nvrtc(tmp_path, monkeypatch):
    group = cases.softmax("f32", 64, 2048)
    listing = cuda_listing.cuda_listing(group, tmp_path)
    assert listing.source.count("__global__") == 1 and list(listing.resources) == ["sm_80", "sm_90"]
    assert listing.resources["sm_90"].shared_bytes > 0

    def missing():
        raise NvrtcMissing

    monkeypatch.setattr(nvrtc, "nvrtc_version", missing)
    assert cuda_listing.cuda_listing(group, tmp_path) == cuda_listing.Listing(listing.source, {})


@pytest.mark.slow
def test_a_broad_sample_of_the_zoo_compiles_without_spills(tmp_path):
    groups = list(filter(can_lower, every(40, zoo_groups())))
    assert len(groups) > 80 and {group.family for group in groups} == set(FAMILIES)
    assert [report(groups, sm, tmp_path, jobs=2) for sm in (80, 90)] == [0, 0]


@pytest.mark.slow
def test_random_groups_of_every_type_compile(tmp_path):
    for group in filter(can_lower, (random_group(seed, dynamic=seed % 3 == 0) for seed in range(80))):
        kernel = cuda_kernel(group)
        cubin = compile_cuda(kernel.source, 90, tmp_path)
        assert all(resources_of(variant, cubin, 90).occupancy for variant in kernel.variants)
