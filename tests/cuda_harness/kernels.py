"""Runs generated kernels on the harness, and compares them with the reference."""

import numpy as np

from gpu_profiler.verification import Verifier
from kernelgen.cuda_kernel import cuda_kernel
from opgraph.dims import size_of
from opgraph.tensors import DTYPES
from tests.cuda_harness.grid import ORDERS, Grid, KernelFault, device_buffer


def run_variant(grid, variant, group, inputs, order="shuffled", sizes=None):
    """The outputs, which start out poisoned."""
    sizes = sizes or group.sizes
    static = group.sized(sizes)
    buffers = [device_buffer(static.types[name].nbytes) for name in (*group.inputs, *group.outputs)]
    data = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in inputs]
    for buffer, own in zip(buffers, data, strict=False):
        buffer[:] = own
    scratch = [device_buffer(size_of(nbytes, sizes)) for nbytes in variant.scratch_bytes]
    for launch in variant.launches:
        arguments = [*buffers, *scratch, *(sizes[name] for name in group.symbols)]
        grid.launch(launch.function, launch.blocks, launch.threads, arguments, order)
    assert all(map(np.array_equal, buffers, data)), "an input was written to"
    tensors = (static.types[name] for name in group.outputs)
    return [
        buffer.view(DTYPES[tensor.dtype]).reshape(tensor.extents)
        for buffer, tensor in zip(buffers[len(data) :], tensors, strict=True)
    ]


def problems_in(groups, folder, warp_width=32, orders=ORDERS, sizes=None, feeds=None):
    """What is wrong with each of the named groups, at any launch shape and in any order."""
    kernels = {name: cuda_kernel(group, warp_width) for name, group in groups.items()}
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
