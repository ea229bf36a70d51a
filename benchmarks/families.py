"""Times gather, horizontal, window and depthwise kernels against stock ONNX Runtime, less its call cost.

Where ONNX Runtime runs an NCHW op in its blocked layout, its reorders to and from that are not timed.
Run from the repository root: python -m benchmarks.families [--only gather,depthwise] [--threads 2]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx

import fusemine
from gpu_profiler.backends.cpu.device import open_cpu
from gpu_profiler.measure.trial import Trial
from gpu_profiler.profile import compare_plans, time_groups
from opgraph.fusion.families import connected_parts
from opgraph.onnx_io.exporter import to_onnx
from ort_backend.bench.bench import Side
from ort_backend.bench.paired_timing import time_sides
from ort_backend.sessions import nchwc_block, ort
from tests.graphs import Builder

BLOCK = nchwc_block()
"""Channels in a block of ONNX Runtime's NCHWc layout, if it has one on this CPU."""


def embedding_sum(b, rows, width, batch, bag):
    looked_up = b.op("Gather", b.weight(rows, width), b.input(batch, bag, dtype="i64"), axis=0)
    return b.op("ReduceSum", looked_up, axes=(1,), keepdims=0)


def embedding_norm(b):
    words, kinds = (
        b.op("Gather", b.weight(n, 768), b.input(1, 128, dtype="i64"), axis=0) for n in (30522, 2)
    )
    summed = b.op("Add", b.op("Add", words, kinds), b.weight(1, 128, 768))
    return b.op("LayerNormalization", summed, b.weight(768), b.weight(768), axes=(2,))


def adamw(b, count, size):
    """The step's three scalars come from outside, as they would from the ops that all the updates share."""
    decay, step, correction = b.input(1), b.input(1), b.input(1)
    results = []
    for _ in range(count):
        weight, gradient, mean, variance = (b.input(size) for _ in range(4))
        mean = b.op("Add", b.op("Mul", mean, 0.9), b.op("Mul", gradient, 0.1))
        square = b.op("Mul", b.op("Mul", gradient, gradient), 0.001)
        variance = b.op("Add", b.op("Mul", variance, 0.999), square)
        spread = b.op("Add", b.op("Div", b.op("Sqrt", variance), correction), 1e-8)
        change = b.op("Mul", step, b.op("Div", mean, spread))
        results += [mean, variance, b.op("Sub", b.op("Mul", weight, decay), change)]
    return results


def depthwise(b, channels, side, taps, stride, setting):
    """In the setting that ONNX Runtime leaves it in, in each network."""
    x = b.input(1, side, side, channels) if setting == "ConvNeXt" else b.input(1, channels, side, side)
    weights = b.weight(channels, 1, taps, taps), b.weight(channels)
    attrs = {"group": channels, "strides": (stride,) * 2, "pads": (taps // 2,) * 4}
    if setting == "planes":
        return b.op("Relu", b.op("Conv", x, *weights, **attrs))
    conv = partial(b.op, "NchwcConv", block=BLOCK, **attrs)
    if setting == "MobileNet":
        return conv(x, *weights, activation="Clip", activation_alpha=0.0, activation_beta=6.0)
    if setting == "ConvNeXt":
        y = conv(b.op("ReorderInput", x, block=BLOCK, channels_last=1), *weights)
    else:
        y = b.op("QuickGelu", conv(b.op("QuickGelu", x, alpha=1.0), *weights), alpha=1.0)
    return b.op("ReorderOutput", y, block=BLOCK, channels_last=int(setting == "ConvNeXt"))


def pool(b, op, channels, side, taps, stride, producer=""):
    x = b.input(1, channels, side, side)
    attrs = {"kernel_shape": (taps,) * 2, "strides": (stride,) * 2, "pads": ((taps - 1) // 2,) * 4}
    attrs |= {"block": BLOCK} if op.startswith("Nchwc") else {}
    return b.op(op, b.op(producer, x) if producer else x, **attrs)


def resize_add(b, op, channels, side, mode, up=2, down=1):
    attrs = {"up": (1, 1, up, up), "down": (1, 1, down, down), "mode": mode}
    attrs |= {"block": BLOCK} if op.startswith("Nchwc") else {}
    attrs |= {"coordinates": "asymmetric", "rounding": "floor"} if mode == "nearest" else {}
    y = b.op(op, b.input(1, channels, side, side), **attrs)
    return b.op("Add", y, b.input(*b.types[y].shape))


def case(build, *args):
    def group():
        outputs = build(b := Builder(), *args)
        return b.group(*(outputs if isinstance(outputs, list) else [outputs]))

    return group


CASES = {
    "gather": {
        "sum of 512 of 100,000 rows of 64, batch 64 (target 1.8x)": case(embedding_sum, 100_000, 64, 64, 512),
        "sum of 20 of 100,000 rows of 64, batch 128": case(embedding_sum, 100_000, 64, 128, 20),
        "BERT's embeddings, add and norm": case(embedding_norm),
    },
    "horizontal": {"64 AdamW updates of 1,024 (target 3x)": case(adamw, 64, 1024)},
    "depthwise": {
        "NCHWc 3x3, 32x112x112, ReLU6": case(depthwise, 32, 112, 3, 1, "MobileNet"),
        "NCHWc 3x3 stride 2, 96x112x112, ReLU6": case(depthwise, 96, 112, 3, 2, "MobileNet"),
        "NCHWc 3x3, 384x14x14, ReLU6": case(depthwise, 384, 14, 3, 1, "MobileNet"),
        "NCHWc 3x3, 960x7x7, ReLU6": case(depthwise, 960, 7, 3, 1, "MobileNet"),
        "NCHWc 3x3, 144x56x56, SiLU on both sides, into planes": case(
            depthwise, 144, 56, 3, 1, "EfficientNet"
        ),
        "NCHWc 5x5 stride 2, 144x56x56, SiLU on both sides, into planes": case(
            depthwise, 144, 56, 5, 2, "EfficientNet"
        ),
        "NCHWc 5x5, 672x14x14, SiLU on both sides, into planes": case(
            depthwise, 672, 14, 5, 1, "EfficientNet"
        ),
        "NCHWc 7x7, 96x56x56, from and to channels last": case(depthwise, 96, 56, 7, 1, "ConvNeXt"),
        "NCHWc 7x7, 768x7x7, from and to channels last": case(depthwise, 768, 7, 7, 1, "ConvNeXt"),
        "NCHW 3x3, 144x56x56, ReLU": case(depthwise, 144, 56, 3, 1, "planes"),
        "NCHW 3x3 stride 2, 144x56x56, ReLU": case(depthwise, 144, 56, 3, 2, "planes"),
        "NCHW 7x7, 384x14x14, ReLU": case(depthwise, 384, 14, 7, 1, "planes"),
    },
    "window": {
        "NCHWc max 3x3 stride 2, 64x112x112": case(pool, "NchwcMaxPool", 64, 112, 3, 2),
        "NCHWc ReLU, max 2x2 stride 2, 64x112x112": case(pool, "NchwcMaxPool", 64, 112, 2, 2, "Relu"),
        "NCHWc Tanh, average 3x3, 192x28x28": case(pool, "NchwcAveragePool", 192, 28, 3, 1, "Tanh"),
        "NCHWc nearest 2x, add, 256x28x28": case(resize_add, "NchwcUpsample", 256, 28, "nearest"),
        "NCHWc linear 2x, add, 256x28x28": case(resize_add, "NchwcUpsample", 256, 28, "linear"),
        "NCHW ReLU, max 3x3 stride 2, 30x112x112": case(pool, "MaxPool", 30, 112, 3, 2, "Relu"),
        "NCHW Tanh, average 3x3, 30x56x56": case(pool, "AveragePool", 30, 56, 3, 1, "Tanh"),
        "NCHW nearest 2x, add, 30x56x56": case(resize_add, "Resize", 30, 56, "nearest"),
        "NCHW linear 2x, add, 30x56x56": case(resize_add, "Resize", 30, 56, "linear"),
        "NCHW linear 2/3, add, 3x336x336": case(resize_add, "Resize", 3, 336, "linear", 2, 3),
    },
}


def report(name, speedup, ours_us, theirs_us):
    print(f"  {speedup:5.2f}x {ours_us:8.1f} {theirs_us:8.1f}  {name}")


def against_separate_kernels(group, device):
    parts = tuple(tuple(part) for part in connected_parts(group, group.working_nodes))
    [timing] = compare_plans([Trial(group, (group.working_nodes,), parts)], device)
    if not timing:
        raise SystemExit("the separate kernels could not be timed")
    name = f"the same, against {len(parts)} separately fused kernels of our own"
    report(name, timing.speedup, timing.fused_us, timing.unfused_us)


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
    applied = fusemine.apply(source, folder / "fused.onnx", fuse_all=True, workspace=folder / "workspace")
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
    report(name, timing.speedup.value, 1e3 * timing.other_ms.value, 1e3 * timing.baseline_ms.value)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=lambda names: names.split(","), default=CASES, help=",".join(CASES))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.only) - set(CASES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        device = open_cpu(options.threads, Path(folder))
        print(f"{device.info}; {device.versions['compiler']}; {device.versions['runtime']}")
        for family in options.only:
            groups = {name: build() for name, build in CASES[family].items() if BLOCK or "NCHWc" not in name}
            timings = [measured.timing for measured in time_groups(groups.values(), device)]
            print(f"{family}: speedup, then our microseconds and theirs")
            for name, timing in zip(groups, timings, strict=True):
                report(name, timing.speedup, timing.fused_us, timing.unfused_us)
            if family == "horizontal":
                against_separate_kernels(*groups.values(), device)
                as_applied(*groups.values(), Path(folder), options.threads)
            else:
                print(f"  {geometric_mean(timing.speedup for timing in timings):5.2f}x as a geometric mean")


if __name__ == "__main__":
    main()
