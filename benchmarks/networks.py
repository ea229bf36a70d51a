"""Whole models: stock ONNX Runtime against the applied model."""

import importlib.util
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import onnx
import typer

import fusemine
from benchmarks.common import command_line, print_device, scratch_folder
from fusemine.workspace import shipped
from gpu_profiler.measure.timer_lock import timer_lock
from opgraph.files.find_models import find_models
from opgraph.files.read_model import read_model
from ort_backend.bench.bench import Side, op_times_ms, outside_ms, seeded_feeds, with_weights
from ort_backend.bench.paired_timing import Runner, Timing, time_sides

app = command_line(__doc__)

sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its stub, which sends nothing.


@dataclass(frozen=True)
class Result:
    name: str
    timings: dict[int, dict[str, Timing]]
    """By thread count, and then by side."""
    outside_before_ms: float
    outside_after_ms: float


def openvino_runner(side: Side) -> Runner:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": side.threads,
        "ENABLE_HYPER_THREADING": True,  # Or two threads may become one.
        "ENABLE_CPU_PINNING": False,  # Or it pins this thread, which runs the other sides too.
    }
    request = openvino.Core().compile_model(side.model, "CPU", settings).create_infer_request()
    return partial(request.infer, dict(side.feeds), share_inputs=True, share_outputs=True)


def time_network(path, rules, thread_counts, seconds, loads, ops, openvino) -> Result:
    with scratch_folder() as folder:
        source, _ = with_weights(path, folder, seed=0)
        applied = fusemine.apply(
            source, folder / "fast.onnx", rules=rules, fuse_all=rules is None, workspace=folder, measure=False
        )
        bodies = fused_bodies(applied.model)
        stock = Side(source, None, seeded_feeds(source, {}))
        fused = replace(stock, model=applied.model, library=applied.library)
        timings = {}
        with timer_lock("cpu"):
            for threads in thread_counts:
                baseline = replace(stock, threads=threads)
                sides = {"stock": baseline.runner, "fusemine": replace(fused, threads=threads).runner}
                if openvino and importlib.util.find_spec("openvino"):
                    sides["openvino"] = partial(openvino_runner, baseline)
                timings[threads] = time_sides(sides, seconds, loads)
            before, after = op_times_ms(stock), op_times_ms(fused)
    result = Result(path.stem, timings, outside_ms(before), outside_ms(after, before))
    print(
        f"{path.stem}: {applied.groups} groups, largest error {applied.max_error:.1g}; outside matmul and "
        f"convolution {outside_ms(before):.2f} ms ({outside_ms(before) / sum(before.values()):.0%}) "
        f"to {result.outside_after_ms:.2f} ms"
    )
    for threads, sides in timings.items():
        speedups = (
            f"{side} {t.speedup.value:.3f}x ({t.speedup.low:.3f} to {t.speedup.high:.3f})"
            for side, t in sides.items()
        )
        print(
            f"  threads {threads}: stock {sides['fusemine'].baseline_ms.value:.2f} ms, {', '.join(speedups)}",
            flush=True,
        )
    if ops:
        print_ops(before, after, bodies)
    return result


def print_ops(before: dict[str, float], after: dict[str, float], bodies: dict[str, str]) -> None:
    for op in before | after:
        print(f"  {before.get(op, 0):9.3f} {after.get(op, 0):9.3f} ms  {bodies.get(op, op)}")


def fused_bodies(model: Path) -> dict[str, str]:
    """Each fused op, as the ops that it holds."""
    functions = onnx.load(model, load_external_data=False).functions
    return {f.name: f"[{' '.join(n.op_type for n in f.node if n.op_type != 'Constant')}]" for f in functions}


def summarise(title: str, results: list[Result]) -> None:
    print(f"\n{title}, {len(results)} models:")
    left = geometric_mean(r.outside_after_ms / r.outside_before_ms for r in results)
    in_all = sum(r.outside_after_ms for r in results) / sum(r.outside_before_ms for r in results)
    print(
        f"  time outside matmul and convolution, one thread: {left:.2f} of stock's as a geometric mean, "
        f"and {in_all:.2f} in sum"
    )
    for threads, sides in results[0].timings.items():
        for side in sides:
            speedups = {r.name: r.timings[threads][side].speedup.value for r in results}
            worst = min(speedups, key=speedups.get)
            print(
                f"  threads {threads}, {side}: geometric mean {geometric_mean(speedups.values()):.3f}x, "
                f"worst {speedups[worst]:.3f}x ({worst})"
            )


@app.command()
def main(
    rules: Annotated[str, typer.Argument(help="A folder of <architecture>.rules, or `fuse-all`.")],
    models: Annotated[
        list[str] | None, typer.Argument(help="Names or patterns in the zoo; by default its core.")
    ] = None,
    threads: list[int] = (1, 2),
    seconds: Annotated[float, typer.Option(help="Of rounds, for each model and thread count.")] = 2.5,
    loads: Annotated[int, typer.Option(help="How often each side is loaded anew.")] = 2,
    ops: Annotated[bool, typer.Option(help="Print each op type's time before and after.")] = False,
    openvino: Annotated[bool, typer.Option(help="Time OpenVINO in float32 too, if it is installed.")] = True,
):
    """Times each zoo model with the rules that `learning held-out-rules` learned without its architecture."""
    started = time.monotonic()
    print_device()
    results: dict[str, list[Result]] = {}
    named = [
        sorted(shipped.ZOO.glob(f"{name}.onnx")) or [shipped.ZOO / f"{name}.onnx"] for name in models or ()
    ]
    for path in find_models([path for paths in named for path in paths] or shipped.ZOO_CORE):
        metadata = read_model(path).metadata_props
        file = Path(rules, f"{metadata['fusemine.architecture']}.rules")
        own = None if rules == "fuse-all" else fusemine.load_rules(file)
        title = "The small graphs" if metadata["fusemine.kind"] == "small" else "The networks"
        results.setdefault(title, []).append(time_network(path, own, threads, seconds, loads, ops, openvino))
    for title in sorted(results):
        summarise(title, results[title])
    print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    app()
