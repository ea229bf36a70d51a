"""Runs generated kernels on the harness, and compares them with the reference."""

import numpy as np

from gpu_profiler.measure.verify import Verifier
from kernelgen.cuda.kernel import cuda_kernel
from kernelgen.cuda.launch_types import FAULT, Gemm
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import DTYPES
from tests.cuda_harness.blas import blas_matrices, blas_multiply
from tests.cuda_harness.grid import ORDERS, Grid, KernelFault, device_buffer

_BARRIER = "__syncthreads();"


def _multiply(gemm, buffers):
    def matrices(x, rows, columns):
        memory, dtype = buffers[x.buffer], DTYPES[x.dtype]
        layout = (x.leading, x.batch_stride, gemm.batch, rows, columns, x.transposed)
        return blas_matrices(memory[x.offset * dtype.itemsize :], dtype, *layout)

    a, b = matrices(gemm.a, gemm.m, gemm.k), matrices(gemm.b, gemm.k, gemm.n)
    assert not gemm.c.transposed
    blas_multiply(gemm.alpha, a, b, gemm.beta, matrices(gemm.c, gemm.m, gemm.n))


def run_variant(grid, variant, group, inputs, order="shuffled", sizes=None):
    """The outputs, which start out poisoned. Raises `IndexError` if the kernel reports a wrong index."""
    sizes = sizes or group.sizes
    static = group.sized(sizes)
    buffers = [device_buffer(static.types[name].nbytes) for name in (*group.inputs, *group.outputs)]
    data = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in inputs]
    for buffer, own in zip(buffers, data, strict=False):
        buffer[:] = own
    named = dict(zip((*group.inputs, *group.outputs), buffers, strict=True)) | dict(sizes)
    named |= {name: device_buffer(size_of(n, sizes)) for name, n in variant.scratch_bytes.items()}
    fault = named.get(FAULT, np.empty(0))
    fault[:] = 0
    for step in (*variant.setup, *variant.steps):
        if isinstance(step, Gemm):
            _multiply(step, named)
        else:
            grid.launch(step.function, step.blocks, step.threads, [named[x] for x in step.arguments], order)
    assert all(map(np.array_equal, buffers, data)), "an input was written to"
    if fault.any():
        raise IndexError
    tensors = (static.types[name] for name in group.outputs)
    return [
        buffer.view(DTYPES[tensor.dtype]).reshape(tensor.extents)
        for buffer, tensor in zip(buffers[len(data) :], tensors, strict=True)
    ]


def problems_in(groups, folder, warp_width=32, orders=ORDERS, sizes=None, feeds=None, cublas=False):
    """What is wrong with each of the named groups, at any launch shape and in any order."""
    kernels = {name: cuda_kernel(group, warp_width, cublas=cublas) for name, group in groups.items()}
    grid = Grid([kernel.source for kernel in kernels.values()], folder, warp_width)
    problems = {}
    for name, group in groups.items():
        own_sizes = sizes and {symbol: sizes[at % len(sizes)] for at, symbol in enumerate(group.symbols)}
        verifier = Verifier(group.sized(own_sizes), feeds=feeds)
        for variant in kernels[name].variants:
            for order in orders:
                try:
                    problem = verifier.mismatch(
                        run_variant(grid, variant, group, verifier.inputs, order, own_sizes)
                    )
                except KernelFault as fault:
                    problem = str(fault)
                if problem:
                    problems[name] = f"{variant.description}; {order}: {problem}"
    return problems


def needless_barriers(group, folder, barriers):
    """Those of `barriers`, numbered through the source, without which the harness finds nothing wrong."""
    kernel, verifier = cuda_kernel(group, tuned=False), Verifier(group)
    pieces = kernel.source.split(_BARRIER)

    def is_right(source):
        grid = Grid([source], folder)
        runs = (run_variant(grid, kernel.variants[0], group, verifier.inputs, order) for order in ORDERS)
        return not any(map(verifier.mismatch, runs))

    assert is_right(kernel.source) and max(barriers) < len(pieces) - 1
    return [x for x in barriers if is_right(_BARRIER.join(pieces[: x + 1]) + _BARRIER.join(pieces[x + 1 :]))]
