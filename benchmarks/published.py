"""Published models with real weights and free sizes, beside stock ONNX Runtime and OpenVINO.

Fetching needs `huggingface_hub`, and for the models that are published as PyTorch's, `torch`,
`transformers` and `onnxscript`.
"""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer

import fusemine
from benchmarks.common import command_line, print_device
from benchmarks.networks import fused_bodies, openvino_runner, print_ops
from benchmarks.published_models import MODELS
from gpu_profiler.measure.timer_lock import timer_lock
from ort_backend.bench.bench import Side, max_error, op_times_ms
from ort_backend.bench.paired_timing import time_sides

app = command_line(__doc__)

Folder = Annotated[Path, typer.Argument(help="Holds the models, and what is made of them.")]
Names = Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(MODELS)}; by default all.")]


def applied_path(folder, name, measure):
    return folder / ("timed" if measure else "untimed") / f"{name}.onnx"


@app.command()
def fetch(folder: Folder, names: Names = None):
    """Downloads or exports the models that FOLDER lacks."""
    folder.mkdir(exist_ok=True)
    for name in names or MODELS:
        if not (folder / f"{name}.onnx").exists():
            MODELS[name].fetch(folder / f"{name}.onnx")


@app.command()
def apply(folder: Folder, names: Names = None, measure: bool = False):
    """Applies the starter rules, with no hint of the sizes."""
    for name in names or MODELS:
        started, path = time.monotonic(), applied_path(folder, name, measure)
        path.parent.mkdir(exist_ok=True)
        applied = fusemine.apply(folder / f"{name}.onnx", path, workspace=folder, measure=measure)
        nodes = f"{applied.nodes_before} nodes became {applied.nodes_after}"
        print(f"{name}: {applied.groups} groups, {nodes}, in {time.monotonic() - started:.0f} s", flush=True)


def runs_in_openvino(side):
    with suppress(ImportError, RuntimeError):
        openvino_runner(side)()
        return True
    return False


@app.command("time")
def time_models(
    folder: Folder,
    names: Names = None,
    measure: Annotated[bool, typer.Option(help="Time what `apply --measure` wrote.")] = False,
    threads: int = 1,
    seconds: Annotated[float, typer.Option(help="Of rounds, for each model and size.")] = 1.5,
    loads: Annotated[int, typer.Option(help="How often each side is loaded anew.")] = 2,
    ops: Annotated[int | None, typer.Option(help="Print the ops' times at this size, from 0 to 2.")] = None,
    openvino: Annotated[bool, typer.Option(help="Time OpenVINO in float32 too, where it runs.")] = True,
):
    """Prints each side's speedup over stock."""
    print_device()
    speedups = {"fusemine": {}, "openvino": {}}
    for name in names or MODELS:
        model, path = MODELS[name], applied_path(folder, name, measure)
        library = next(path.parent.glob(f"{name}.*so"), None)
        has_openvino = openvino and runs_in_openvino(
            Side(folder / f"{name}.onnx", None, model.feeds(*model.sizes[0]))
        )
        for at, size in enumerate(model.sizes):
            stock = Side(folder / f"{name}.onnx", None, model.feeds(*size), threads)
            fused = Side(path, library, stock.feeds, threads)
            sides = {"stock": stock.runner, "fusemine": fused.runner}
            if has_openvino:
                sides["openvino"] = partial(openvino_runner, stock)
            with timer_lock("cpu"):
                timings = time_sides(sides, seconds, loads)
            label, error = f"{name} {'x'.join(map(str, size))}", max_error(stock, fused)
            for side, timing in timings.items():
                speedups[side][label] = timing.speedup.value
            found = ", ".join(f"{side} {timing.speedup.value:.2f}x" for side, timing in timings.items())
            found += "" if error is None else f"; largest error {error:.1g}"
            print(f"{label}: stock {timings['fusemine'].baseline_ms.value:.2f} ms, {found}", flush=True)
            if at == ops:
                print_ops(op_times_ms(stock), op_times_ms(fused), fused_bodies(path))
    beside = {label: speedups["fusemine"][label] for label in speedups["openvino"]}
    for side, found in (speedups | {"fusemine, where OpenVINO ran": beside}).items():
        if found:
            worst = min(found, key=found.get)
            mean = geometric_mean(found.values())
            print(f"{side}: geometric mean {mean:.3f}x of {len(found)}, worst {found[worst]:.3f}x ({worst})")


if __name__ == "__main__":
    app()
