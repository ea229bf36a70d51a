"""The harness must catch what a GPU would punish."""

import numpy as np
import pytest

from tests.cuda_harness.grid import ORDERS, Grid, KernelFault, device_buffer

_SIGNATURE = 'extern "C" __global__ void {}(float *x, long long n) {{ int t = threadIdx.x; {} }}'
_BODIES = {
    "reverse": "__shared__ float s[128]; s[t] = x[t]; __syncthreads(); x[t] = s[127 - t];",
    "racy": "__shared__ float s[128]; s[t] = x[t]; x[t] = s[127 - t];",
    "swap": "x[t] = __shfl_xor_sync(0xffffffff, x[t], n);",
    "count": "x[blockIdx.x * blockDim.x + t] = blockIdx.x + gridDim.x;",
    "shifted_store": "x[t + n] = 0;",
    "shifted_load": "x[t] = x[t + n];",
    "shifted_shared": "__shared__ float s[128]; s[t + n] = 0;",
    "misaligned": "struct alignas(16) Four { float at[4]; }; Four f = *(Four *)(x + n); x[0] = f.at[0];",
    "some_wait": "if (t < 64) __syncthreads();",
    "wait_apart": "if (t < 64) __syncthreads(); else { x[t] = 0; __syncthreads(); }",
    "some_shuffle": "if (t % 2) x[t] = __shfl_xor_sync(0xffffffff, x[t], 2);",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    grid = Grid([_SIGNATURE.format(*kernel) for kernel in _BODIES.items()], tmp_path_factory.getbasetemp())

    def run(function, n=0, order="shuffled", blocks=1):
        x = device_buffer(128 * 4).view(np.float32)
        x[:] = np.arange(128)
        grid.launch(function, blocks, 128 // blocks, [x, n], order)
        return x.tolist()

    return run


@pytest.mark.parametrize("order", ORDERS)
def test_blocks_barriers_and_shuffles_work(run, order):
    assert run("reverse", order=order) == list(range(127, -1, -1))
    assert run("swap", 5, order) == [t ^ 5 for t in range(128)]
    assert run("count", order=order, blocks=2) == [2] * 64 + [3] * 64


@pytest.mark.parametrize("order", ORDERS)
def test_a_race_reads_poison(run, order):
    assert np.isnan(run("racy", order=order)).any()


@pytest.mark.parametrize(
    ("function", "n", "fault"),
    [
        ("shifted_store", 1, "outside every buffer"),
        ("shifted_load", -1, "outside every buffer"),
        ("shifted_shared", 2, "outside an array"),
        ("misaligned", 1, "misaligned"),
        ("some_wait", 0, "divergent barrier"),
        ("wait_apart", 0, "divergent barrier"),
        ("some_shuffle", 0, "divergent shuffle"),
        ("swap", 32, "leaves the warp"),
    ],
)
def test_faults_are_caught(run, function, n, fault):
    with pytest.raises(KernelFault, match=fault):
        run(function, n)
    assert run("reverse")[0] == 127
