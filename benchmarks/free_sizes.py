"""Kernels whose sizes are known only at run time, against their twins of fixed size."""

import ctypes
import math
import time
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated

import numpy as np
import typer

from benchmarks.common import command_line, scratch_device
from benchmarks.free_size_cases import CASES
from gpu_profiler.backends.cpu.calls import CCall, on_own_pages
from gpu_profiler.measure.flop_estimate import WORK_A_CYCLE, work_of
from gpu_profiler.measure.timer_lock import timer_lock
from opgraph.onnx_io.exporter import to_onnx
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import DTYPES
from ort_backend.sessions import open_session, ort, session_options
from tests.graphs import Builder

app = command_line(__doc__)

TARGET = 1.1
ROUNDS = 7
TURN_US = 1500
SHARED_CYCLES = 32000


def group_at(build, sizes):
    outputs = build(b := Builder())
    named = {name: int(size) for name, size in (pair.split("=") for pair in sizes.split())}
    return b.group(*(outputs if isinstance(outputs, list) else [outputs]), **named)


def drawn(tensor, random):
    if tensor.dtype == "i64":
        return random.integers(1000, size=tensor.extents)
    return random.standard_normal(tensor.extents, np.float32) + np.float32(0.5)


def aligned(array):
    return on_own_pages(array).view(array.dtype).reshape(array.shape)


def kernel_timer(group, inputs, outputs, device, threads):
    """Gives a function from a number of calls to the microseconds of one."""
    kernel = device.kernel(group)
    packings = kernel.code.packings
    arrays = [aligned(packings[x].pack(a)) if x in packings else a for x, a in inputs.items()] + outputs
    sizes = np.array([group.sizes[name] for name in group.symbols], np.int64)
    function = ctypes.cast(device.cache.function(kernel), ctypes.c_void_p).value
    words = np.array([a.ctypes.data for a in arrays], np.uintp)
    parts = threads if size_of(work_of(group), group.sizes) >= SHARED_CYCLES * WORK_A_CYCLE else 1
    call = CCall(function, words.ctypes.data, sizes.ctypes.data, parts)
    return lambda count, _=(arrays, sizes, words): device.timer(ctypes.byref(call), 1, count, threads)


def stock_timer(group, inputs, outputs, threads):
    options = session_options(threads=threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    weights = {x: inputs[x] for x in group.constants}
    session = open_session(to_onnx(group, weights).SerializeToString(), options)
    binding = session.io_binding()
    for name in inputs.keys() - weights.keys():
        binding.bind_cpu_input(name, inputs[name])
    for name, array in zip(group.outputs, outputs, strict=True):
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))

    def time_us(count):
        started = time.perf_counter()
        for _ in range(count):
            session.run_with_iobinding(binding)
        return 1e6 * (time.perf_counter() - started) / count

    return time_us


def time_case(free, device, threads):
    """The microseconds of the free kernel, and its time over its twin's and over stock's."""
    fixed, random = free.sized(), np.random.default_rng(0)
    inputs = {x: aligned(drawn(fixed.types[x], random)) for x in fixed.inputs}
    outputs = [aligned(np.zeros(fixed.types[v].extents, DTYPES[fixed.types[v].dtype])) for v in fixed.outputs]
    sides = [kernel_timer(group, inputs, outputs, device, threads) for group in (free, fixed)]
    sides.append(stock_timer(fixed, inputs, outputs, threads))
    results = []
    for side in sides:
        outputs[0].fill(np.nan)
        side(1)
        results.append(outputs[0].copy())
    for result in results[:2]:
        assert np.abs(result - results[2]).max() <= 1e-4 * np.abs(results[2]).max()
    counts = [math.ceil(TURN_US / side(1)) for side in sides]
    rounds = [[side(count) for side, count in zip(sides, counts, strict=True)] for _ in range(ROUNDS)]
    return (
        median(r[0] for r in rounds),
        median(r[0] / r[1] for r in rounds),
        median(r[0] / r[2] for r in rounds),
    )


@app.command()
def main(
    only: Annotated[
        list[str] | None, typer.Argument(help="Families, or words in the names of cases.")
    ] = None,
    threads: int = 1,
    cache: Annotated[Path | None, typer.Option(help="Keep the compiled kernels here.")] = None,
    compile_only: bool = False,
):
    """Prints each free kernel's time over its twin's. Stock ONNX Runtime's time includes its call."""
    cases = {
        (family, name, sizes): group_at(build, sizes)
        for family, members in CASES.items()
        for name, (build, all_sizes) in members.items()
        if not only or any(word == family or (word not in CASES and word in name) for word in only)
        for sizes in all_sizes
    }
    with scratch_device(threads, cache=cache) as device:
        kernels = [device.kernel(group) for free in cases.values() for group in (free, free.sized())]
        assert not (errors := device.compile(kernels, math.inf)), errors
        if compile_only:
            return
        print("over twin  over stock        us")
        ratios = {}
        with timer_lock("cpu"):
            for (family, name, sizes), free in cases.items():
                us, over_twin, over_stock = time_case(free, device, threads)
                ratios.setdefault(family, []).append(over_twin)
                print(f"{over_twin:9.2f} {over_stock:11.2f} {us:9.1f}  {name}: {sizes}", flush=True)
    ratios["all"] = [ratio for found in ratios.values() for ratio in found]
    for family, found in ratios.items():
        within = sum(ratio <= TARGET for ratio in found)
        print(
            f"{family}: {geometric_mean(found):.2f} as a geometric mean, at worst {max(found):.2f}; "
            f"{within} of {len(found)} within {TARGET}"
        )


if __name__ == "__main__":
    app()
