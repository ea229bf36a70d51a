"""Generated kernels against stock ONNX Runtime's, with the cost of a call on neither side."""

import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import numpy as np
import onnx
import typer

import fusemine
from benchmarks import kernel_cases as cases
from benchmarks.common import command_line, scratch_device, scratch_folder
from gpu_profiler.backends.cpu.device import open_cpu
from gpu_profiler.backends.cuda.listing import LISTED_SMS
from gpu_profiler.backends.cuda.nvrtc import nvrtc_version
from gpu_profiler.measure.measure import Measurement
from gpu_profiler.measure.trial import Trial, trial_of
from gpu_profiler.profile import compare_plans, run_trials, time_groups
from hostutil.cores import usable_cores
from kernelgen.lower.group import can_lower
from opgraph.fusion.families import connected_parts
from opgraph.onnx_io.exporter import to_onnx
from ort_backend.bench.bench import Side
from ort_backend.bench.paired_timing import time_sides
from ort_backend.sessions import open_session, ort, session_options
from tests.gpu_profiler.backends.cuda import zoo_kernels

app = command_line(__doc__)

WORTHWHILE_TAIL = 0.1
SLOW = 1.5
ATTENTION_TITLES = {
    "speed": "12 heads of 64, sequence 512 (target 1.3x)",
    "lengths": "12 heads of 64, short sequences",
    "models": "other shapes",
    "causal": "12 heads of 64, with keys that can be skipped",
    "memory": "peak memory with inputs and output, 12 heads of 64, sequence 2,048 (target 0.25)",
}

Only = Annotated[list[str] | None, typer.Option(help="Only this section; may be repeated.")]


def chosen(sections, only):
    if unknown := set(only or ()) - set(sections):
        raise typer.BadParameter(f"no section {', '.join(sorted(unknown))}; there are {', '.join(sections)}")
    return list(only or sections)


def heading(title):
    print(f"\n{title}\n  speedup  ours, us  theirs, us")


def row(name, speedup, ours_us, theirs_us):
    print(f"  {speedup:6.2f}x {ours_us:9.1f} {theirs_us:11.1f}  {name}", flush=True)


def paired_row(name, timing):
    row(name, timing.speedup.value, 1e3 * timing.other_ms.value, 1e3 * timing.baseline_ms.value)


def time_rows(groups, device):
    """Times groups, given by name, and prints a row for each."""
    timings = [measurement.timing for measurement in time_groups(groups.values(), device)]
    for name, timing in zip(groups, timings, strict=True):
        row(name, timing.speedup, timing.fused_us, timing.unfused_us)
    return timings


def print_mean(timings):
    if len(timings) > 1:
        print(f"  {geometric_mean(t.speedup for t in timings):6.2f}x as a geometric mean of {len(timings)}")


def tail_shares(timings, device):
    """How much of ONNX Runtime's time is not its bare matmul's."""
    bare = time_groups([cases.matmul(*shape) for shape in cases.ACTIVATED.values()], device)
    bare_us = [measurement.timing.unfused_us for measurement in bare] * 2
    return [1 - us / timing.unfused_us for us, timing in zip(bare_us, timings, strict=True)]


@app.command()
def matmul(only: Only = None, threads: int = 1):
    """Matmuls and convolutions. The sections are core, tail, qkv, conv and blocked."""
    sections = cases.matmul_sections(cases.BLOCK)
    keys = chosen(sections, only)
    with scratch_device(threads) as device:
        time_groups([g for key in keys for g in sections[key][1].values()], device, compile_only=True)
        for key in keys:
            title, groups = sections[key]
            heading(title)
            timings = time_rows(groups, device)
            if key == "tail":
                shares = tail_shares(timings, device)
                print("  the tails' shares:", *(f"{share:.0%}" for share in shares))
                timings = [t for t, share in zip(timings, shares, strict=True) if share >= WORTHWHILE_TAIL]
            print_mean(timings)


def causal_feeds(group):
    rng, feeds = np.random.default_rng(0), {}
    for name in group.inputs:
        shape = group.types[name].extents
        if shape[:2] == (1, 1):
            feeds[name] = np.triu(np.full(shape, np.finfo(np.float32).min, np.float32), 1)
        else:
            feeds[name] = rng.standard_normal(shape, np.float32)
    return feeds


def stock_runner(group):
    session = open_session(to_onnx(group).SerializeToString(), session_options())
    return lambda feeds: session.run(None, feeds)[0]


def fused_runner(group, device):
    kernel = device.kernel(group)
    assert not device.compile([kernel], np.inf)
    function = device.cache.function(kernel)

    def run(feeds):
        output = np.empty(group.types[group.outputs[0]].extents, np.float32)
        buffers = np.array([array.ctypes.data for array in (*feeds.values(), output)], np.uintp)
        assert function(buffers.ctypes.data, None, 0, 1) == 0
        return output

    return run


def time_causal(device):
    """Random inputs hide no key, so this draws its own. Each side pays for a call from Python."""
    for keys in (128, 512):
        group = cases.attention("masked", keys)
        feeds, stock, fused = causal_feeds(group), stock_runner(group), fused_runner(group, device)
        np.testing.assert_allclose(fused(feeds), stock(feeds), atol=1e-4)
        sides = {
            name: lambda r=run, f=feeds: lambda: r(f) for name, run in (("stock", stock), ("fused", fused))
        }
        timing = time_sides(sides, seconds=0.8, loads=2)["fused"]
        paired_row(f"masked causally, {keys} keys", timing)


def peak_bytes(is_fused, form, cache_dir):
    """By how much the inputs and one run raise this process's resident memory, as Linux counts it."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    group = cases.attention(form, 2048)
    run = fused_runner(group, open_cpu(1, cache_dir)) if is_fused else stock_runner(group)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = status("VmRSS")
    run({name: np.full(group.types[name].extents, 0.1, np.float32) for name in group.inputs})
    return status("VmHWM") - before


def measure_memory(cache_dir):
    for form in ("bare", "exported"):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
            fused, stock = fresh.map(peak_bytes, (True, False), [form] * 2, [cache_dir] * 2)
        print(f"  {form}: {fused / 2**20:.1f} MiB, {fused / stock:.2f} of stock's {stock / 2**20:.1f} MiB")


@app.command()
def attention(only: Only = None):
    """Fused attention on one thread. The sections are speed, lengths, models, causal and memory."""
    keys, sections = chosen(ATTENTION_TITLES, only), cases.attention_sections()
    with scratch_folder() as cache, scratch_device(cache=cache) as device:
        time_groups([g for key in keys for g in sections.get(key, {}).values()], device, compile_only=True)
        for key in keys:
            if key == "memory":
                print(f"\n{ATTENTION_TITLES[key]}")
                measure_memory(cache)
                continue
            heading(ATTENTION_TITLES[key])
            if key == "causal":
                time_causal(device)
            else:
                time_rows(sections[key], device)


def against_separate_kernels(group, device):
    parts = tuple(tuple(part) for part in connected_parts(group, group.working_nodes))
    [timing] = compare_plans([Trial(group, (group.working_nodes,), parts)], device)
    if not timing:
        raise SystemExit("the separate kernels could not be timed")
    name = f"the same, against {len(parts)} separately fused kernels of our own"
    row(name, timing.speedup, timing.fused_us, timing.unfused_us)


def bound_runner(side):
    """With inputs and outputs bound once, a run converts none of its hundreds of tensors."""
    session = side.session()
    binding = session.io_binding()
    for name, array in side.feeds.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_ortvalue_output(
            output.name, ort.OrtValue.ortvalue_from_shape_and_type(output.shape, np.float32)
        )
    return partial(session.run_with_iobinding, binding)


def as_applied(group, folder, threads):
    """The kernel as `apply` forms and runs it. Nothing is subtracted from either side."""
    source = folder / "updates.onnx"
    onnx.save(to_onnx(group), source)
    applied = fusemine.apply(
        source, folder / "fused.onnx", fuse_all=True, workspace=folder / "workspace", measure=False
    )
    rng = np.random.default_rng(0)
    feeds = {
        name: rng.uniform(0.5, 1.5, group.types[name].extents).astype(np.float32) for name in group.inputs
    }
    sides = {
        "stock": Side(source, None, feeds, threads),
        "applied": Side(applied.model, applied.library, feeds, threads),
    }
    timing = time_sides({name: partial(bound_runner, side) for name, side in sides.items()}, 1.5)["applied"]
    name = f"as a model, call included: {applied.nodes_before} nodes applied as {applied.nodes_after}"
    paired_row(name, timing)


@app.command()
def families(only: Only = None, threads: int = 1):
    """The sections are gather, horizontal, depthwise and window.

    Where ONNX Runtime runs an NCHW op in its blocked layout, its reorders to and from that are not timed.
    """
    keys = chosen(cases.FAMILY_CASES, only)
    with scratch_folder() as folder, scratch_device(threads) as device:
        for family in keys:
            builders = cases.FAMILY_CASES[family].items()
            groups = {name: build() for name, build in builders if cases.BLOCK or "NCHWc" not in name}
            heading(family)
            print_mean(time_rows(groups, device))
            if family == "horizontal":
                against_separate_kernels(*groups.values(), device)
                as_applied(*groups.values(), folder, threads)


def spread(samples, count):
    """The middle one of each of `count` equal stretches."""
    count = min(count, len(samples))
    return [samples[(2 * at + 1) * len(samples) // (2 * count)] for at in range(count)]


def describe(group):
    [node] = group.nodes
    operands = ", ".join(str(group.types[name]) for name in node.inputs if name)
    return f"{node.op}({operands}) {dict(node.attrs) or ''}"


@app.command()
def single_ops(
    ops: Annotated[list[str] | None, typer.Option("--op", help="Only this op; may be repeated.")] = None,
    shapes: Annotated[int, typer.Option(help="For each op.")] = 4,
    verbose: Annotated[bool, typer.Option(help=f"List every kernel, not only those over {SLOW}x.")] = False,
):
    """The zoo's single ops, on one thread."""
    samples = [s for found in cases.zoo_single_ops(ops).values() for s in spread(found, shapes)]
    with scratch_device() as device:
        outcomes = run_trials([trial_of(sample) for sample in samples], device)
    ratios, listed = defaultdict(list), []
    for sample, outcome in zip(samples, outcomes, strict=True):
        if not isinstance(outcome, Measurement):
            print(f"not timed: {describe(sample.group)}: {outcome}")
            continue
        timing = outcome.timing
        ratios[sample.group.nodes[0].op].append(ratio := 1 / timing.speedup)
        if verbose or ratio > SLOW:
            listed.append(
                f"{ratio:6.2f}x {timing.fused_us:9.1f} {timing.unfused_us:9.1f} us  {describe(sample.group)}"
            )
    if not ratios:
        raise SystemExit("no kernel was timed")
    print("our time over ONNX Runtime's: geometric mean, then each shape")
    for op, found in ratios.items():
        print(f"  {op:24} {geometric_mean(found):5.2f}   {' '.join(f'{ratio:.2f}' for ratio in found)}")
    print(
        f"{'every kernel' if verbose else f'over {SLOW}x'} (ours, theirs):",
        *listed or ["none"],
        sep="\n  ",
    )
    every = [ratio for found in ratios.values() for ratio in found]
    print(f"geometric mean of {len(every)} kernels: {geometric_mean(every):.3f} (target 1.1 or less)")


@app.command()
def cuda_compile(
    cache: Annotated[
        Path | None, typer.Option(help="Keeps the cubins, so that a stopped run goes on.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Take every Nth group of each family.")] = 1,
    jobs: int = usable_cores(),
):
    """Compiles the zoo's CUDA kernels, and reports errors and spills. It needs NVRTC and no GPU."""
    started_at = time.monotonic()
    mined = zoo_kernels.every(every, zoo_kernels.zoo_groups())
    groups = list(filter(can_lower, mined))
    print(
        "NVRTC {}.{};".format(*nvrtc_version()),
        f"{len(groups)} of {len(mined)} groups have a kernel:",
        ", ".join(f"{count} {family}" for family, count in Counter(x.family for x in groups).items()),
        flush=True,
    )
    with scratch_folder() as scratch:
        misses = sum(zoo_kernels.report(groups, sm, cache or scratch, jobs) for sm in LISTED_SMS)
    print(f"{time.monotonic() - started_at:.0f} s")
    raise typer.Exit(misses > 0)


if __name__ == "__main__":
    app()
