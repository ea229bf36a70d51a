"""Times fused attention against stock ONNX Runtime on one thread, and measures both sides' peak memory.

python benchmarks/attention.py [--only speed,lengths,models,causal,memory] [--cache DIR]
"""

import argparse
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import onnx_ir

from gpu_profiler.backends.cpu.device import open_cpu
from gpu_profiler.profile import time_groups
from opgraph.fusion.group import cut
from opgraph.onnx_io.exporter import to_onnx
from opgraph.onnx_io.importer import import_model
from ort_backend.bench.paired_timing import time_sides
from ort_backend.sessions import open_session, session_options

FORMS = {
    "bare": "scale, softmax and the two products",
    "masked": "and an added mask",
    "exported": "and PyTorch's head transposes and guard against NaN",
}
LENGTHS = (1, 7, 16, 49, 128, 197, 256)
MODELS = {
    "Swin, 64 windows": {"form": "masked", "batch": 64, "heads": 3, "keys": 49, "depth": 32},
    "Whisper": {"form": "bare", "heads": 6, "keys": 1500},
    "heads of 128": {"form": "masked", "heads": 8, "keys": 512, "depth": 128},
    "decode": {"form": "masked", "queries": 1, "keys": 512},
    "decode, grouped heads": {"form": "masked", "heads": 4, "queries": 8, "keys": 512},
}


def attention(form, keys, queries=None, batch=1, heads=12, depth=64):
    queries, is_exported = queries or keys, form == "exported"

    def tensor(name, length):
        shape = (batch, length, heads, depth) if is_exported else (batch, heads, length, depth)
        return f"float[{','.join(map(str, shape))}] {name}"

    def heads_moved(to, source):
        return f"{to} = {'Transpose<perm=[0,2,1,3]>' if is_exported else 'Identity'}({source})"

    mask = "" if form == "bare" else f", float[1,1,{queries},{keys}] mask"
    text = f"""<ir_version: 9, opset_import: ["" : 18]>
    g ({tensor("Q", queries)}, {tensor("K", keys)}, {tensor("V", keys)}{mask}) => ({tensor("Y", queries)})
    <float scale = {{{depth**-0.5}}}, float zero = {{0}}> {{
        {heads_moved("q", "Q")}
        {heads_moved("v", "V")}
        k = Transpose<perm={[0, 2, 3, 1] if is_exported else [0, 1, 3, 2]}>(K)
        dots = MatMul(q, k)
        scaled = Mul(dots, scale)
        {"scores = Add(scaled, mask)" if mask else "scores = Identity(scaled)"}
        p = Softmax<axis=-1>(scores)
        {"void = IsNaN(p) weights = Where(void, zero, p)" if is_exported else "weights = Identity(p)"}
        y = MatMul(weights, v)
        {heads_moved("Y", "y")}
    }}"""
    graph = import_model(onnx_ir.from_proto(onnx.parser.parse_model(text))).graph
    return cut(graph, graph.working_nodes).group


def tables():
    return {
        "speed": {f"{form}: {FORMS[form]}": attention(form, 512) for form in FORMS},
        "lengths": {
            f"{form}, {n} keys": attention(form, n) for form in ("bare", "exported") for n in LENGTHS
        },
        "models": {name: attention(**shape) for name, shape in MODELS.items()},
    }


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
        group = attention("masked", keys)
        feeds, stock, fused = causal_feeds(group), stock_runner(group), fused_runner(group, device)
        np.testing.assert_allclose(fused(feeds), stock(feeds), atol=1e-4)
        sides = {
            name: lambda r=run, f=feeds: lambda: r(f) for name, run in (("stock", stock), ("fused", fused))
        }
        timing = time_sides(sides, seconds=0.8, loads=2)["fused"]
        show(f"masked causally, {keys} keys", 1e3 * timing.other_ms.value, 1e3 * timing.baseline_ms.value)


def peak_bytes(is_fused, form, cache_dir):
    """By how much the inputs and one run raise this process's resident memory, as Linux counts it."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    group = attention(form, 2048)
    run = fused_runner(group, open_cpu(1, cache_dir)) if is_fused else stock_runner(group)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = status("VmRSS")
    run({name: np.full(group.types[name].extents, 0.1, np.float32) for name in group.inputs})
    return status("VmHWM") - before


def measure_memory(cache_dir):
    for form in ("bare", "exported"):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
            fused, stock = fresh.map(peak_bytes, (True, False), [form] * 2, [cache_dir] * 2)
        print(f"  {form:64} {fused / 2**20:9.1f} {stock / 2**20:9.1f} MiB {fused / stock:5.2f}")


def show(name, fused_us, stock_us):
    print(f"  {name:64} {fused_us:9.1f} {stock_us:9.1f} us {stock_us / fused_us:6.2f}x")


TITLES = {
    "speed": "12 heads of 64, sequence 512 (target 1.3x)",
    "lengths": "12 heads of 64, short sequences",
    "models": "other shapes",
    "causal": "12 heads of 64, with keys that can be skipped",
    "memory": "peak memory with inputs and output, 12 heads of 64, sequence 2,048 (target 0.25)",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=lambda names: names.split(","), default=TITLES, help="these parts")
    parser.add_argument("--cache", type=Path, help="keep compiled kernels here")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache, and time nothing")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        device, timed = open_cpu(1, cache_dir := options.cache or Path(scratch)), tables()
        print(f"{device.info}; {device.versions['compiler']}; {device.versions['runtime']}")
        groups = [group for part in options.only for group in timed.get(part, {}).values()]
        time_groups(groups, device, compile_only=True)
        for part in () if options.compile_only else options.only:
            print(f"{TITLES[part]}: fused, stock")
            if part == "causal":
                time_causal(device)
            elif part == "memory":
                measure_memory(cache_dir)
            else:
                for name, found in zip(timed[part], time_groups(timed[part].values(), device), strict=True):
                    show(name, found.timing.fused_us, found.timing.unfused_us)


if __name__ == "__main__":
    main()
