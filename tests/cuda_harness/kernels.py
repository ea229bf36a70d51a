"""Runs generated kernels on the harness, and compares them with the reference."""

import numpy as np

from gpu_profiler.measure.verify import Verifier
from kernelgen.cuda.kernel import PLAIN, cuda_kernel
from kernelgen.cuda.launch_types import FAULT, Abilities, Convolution, Gemm
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import DTYPES
from tests.cuda_harness.blas import blas_matrices, blas_multiply, convolve
from tests.cuda_harness.grid import ORDERS, Grid, KernelFault, device_buffer


def _multiply(gemm, buffers):
    def matrices(x, rows, columns):
        memory, dtype = buffers[x.buffer], DTYPES[x.dtype]
        layout = (x.leading, x.batch_stride, gemm.batch, rows, columns, x.transposed)
        return blas_matrices(memory[x.offset * dtype.itemsize :], dtype, *layout)

    a, b = matrices(gemm.a, gemm.m, gemm.k), matrices(gemm.b, gemm.k, gemm.n)
    assert not gemm.c.transposed
    bias = buffers[gemm.bias].view(DTYPES[gemm.c.dtype]) if gemm.bias else None
    c = matrices(gemm.c, gemm.m, gemm.n)
    blas_multiply(gemm.alpha, a, b, gemm.beta, c, bias, gemm.activation, gemm.tf32)


def _convolve(conv, buffers):
    operands = (conv.image, conv.weights, conv.result)
    arrays = (buffers[x.buffer].view(DTYPES[conv.dtype]).reshape(x.extents) for x in operands)
    convolve(*arrays, conv.pads, conv.strides, conv.dilations, conv.groups, conv.transposed, conv.tf32)


def is_inexact(variant):
    calls = (isinstance(x, Convolution) or (isinstance(x, Gemm) and x.tf32) for x in variant.steps)
    return variant.mma_dtype == "f32" or any(calls)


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
        elif isinstance(step, Convolution):
            _convolve(step, named)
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


def problems_in(groups, folder, warp_width=32, orders=ORDERS, sizes=None, feeds=None, **abilities):
    """What is wrong with each of the named groups, at any launch shape and in any order."""
    kernels = {name: cuda_kernel(group, Abilities(warp_width, **abilities)) for name, group in groups.items()}
    grid = Grid([kernel.source for kernel in kernels.values()], folder, warp_width)
    problems = {}
    for name, group in groups.items():
        own_sizes = sizes and {symbol: sizes[at % len(sizes)] for at, symbol in enumerate(group.symbols)}
        verifier = Verifier(group.sized(own_sizes), feeds=feeds)
        for variant in kernels[name].variants:
            for order in orders:
                try:
                    outputs = run_variant(grid, variant, group, verifier.inputs, order, own_sizes)
                    problem = verifier.mismatch(outputs, is_inexact(variant))
                except KernelFault as fault:
                    problem = str(fault)
                if problem:
                    problems[name] = f"{variant.description}; {order}: {problem}"
    return problems


def needless_barriers(group, folder, barriers, gpu=PLAIN, text="__syncthreads();"):
    """Those of `barriers`, numbered through the source, without which the harness finds nothing wrong."""
    kernel, verifier = cuda_kernel(group, gpu, tuned=False), Verifier(group)
    pieces = kernel.source.split(text)

    def is_right(source):
        grid = Grid([source], folder)
        runs = (run_variant(grid, kernel.variants[0], group, verifier.inputs, order) for order in ORDERS)
        return not any(map(verifier.mismatch, runs))

    assert is_right(kernel.source) and max(barriers) < len(pieces) - 1
    return [x for x in barriers if is_right(text.join(pieces[: x + 1]) + text.join(pieces[x + 1 :]))]
