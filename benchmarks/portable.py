"""`apply --portable` against the native result and stock ONNX Runtime, in one run."""

import os
import resource
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated
from unittest.mock import patch

import typer

import fusemine
from benchmarks.common import command_line, print_device
from benchmarks.published_models import MODELS
from fusemine.workspace import shipped
from gpu_profiler.measure.timer_lock import timer_lock
from ort_backend.bench.bench import Side, max_error, seeded_feeds, with_weights
from ort_backend.bench.paired_timing import time_sides

app = command_line(__doc__)

FIXED = ("bert", "vit", "mobilenet_v2", "efficientnet")
FREE = ("minilm", "ocr_detector", "ocr_classifier", "resnet50")
BUILDS = ("native", "portable")

Folder = Annotated[Path, typer.Argument(help="Holds the published models, and what is made of them.")]
Names = Annotated[
    list[str] | None, typer.Argument(help="Those of `benchmarks.published`, or else of the zoo.")
]


def source_of(folder, name):
    """A model of the zoo gets drawn weights."""
    if name in MODELS:
        if not (path := folder / f"{name}.onnx").exists():
            MODELS[name].fetch(path)
        return path
    if not (path := folder / name / "source.onnx").exists():
        with_weights(shipped.ZOO / f"{name}.onnx", path.parent, seed=0)
    return path


def cpu_s():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


@app.command()
def apply(folder: Folder, names: Names = None):
    """Applies the starter rules both ways, untimed, and prints what that costs with a cold cache."""
    for name in names or (*FIXED, *FREE):
        (folder / name).mkdir(parents=True, exist_ok=True)
        source = source_of(folder, name)
        for build in BUILDS:
            started, path = cpu_s(), folder / name / f"{build}.onnx"
            applied = fusemine.apply(
                source, path, portable=build == "portable", workspace=path.parent, measure=False
            )
            model_mb, library_mb = (file.stat().st_size / 1e6 for file in (path, applied.library))
            print(
                f"{name}, {build}: {applied.groups} groups in {cpu_s() - started:.0f} CPU-seconds; "
                f"model {model_mb:.1f} MB, library {library_mb:.1f} MB",
                flush=True,
            )


def capped(side, isa):
    with patch.dict(os.environ, FUSEMINE_MAX_ISA=isa):
        return side.runner()


@app.command("time")
def time_models(
    folder: Folder,
    names: Names = None,
    threads: int = 1,
    seconds: Annotated[float, typer.Option(help="Of rounds, for each model and size.")] = 2,
    loads: Annotated[int, typer.Option(help="How often each side is loaded anew.")] = 4,
    cap: Annotated[str, typer.Option(help="FUSEMINE_MAX_ISA for the portable side.")] = "",
):
    """Prints each build's speedup over stock, and the portable one's share of the native speed."""
    print_device()
    shares = {}
    for name in names or (*FIXED, *FREE):
        source, model = source_of(folder, name), MODELS.get(name)
        sizes = (
            {f"{name} {'x'.join(map(str, size))}": model.feeds(*size) for size in model.sizes}
            if model
            else {}
        )
        for label, feeds in (sizes or {name: seeded_feeds(source, {})}).items():
            stock = Side(source, None, feeds, threads)
            native, portable = (
                Side(folder / name / f"{build}.onnx", folder / name / f"{build}.so", feeds, threads)
                for build in BUILDS
            )
            sides = {
                "native": native.runner,
                "portable": partial(capped, portable, cap),
                "stock": stock.runner,
            }
            with timer_lock("cpu"):
                timings = time_sides(sides, seconds, loads)
            share, speedup = timings["portable"].speedup, 1 / timings["stock"].speedup.value
            shares[label] = share.value
            print(
                f"{label}: stock {timings['stock'].other_ms.value:.2f} ms, native {speedup:.2f}x, "
                f"portable {speedup * share.value:.2f}x: {share.value:.1%} "
                f"({share.low:.1%} to {share.high:.1%}); largest error {max_error(stock, portable):.1g}",
                flush=True,
            )
    worst = min(shares, key=shares.get)
    print(
        f"geometric mean {geometric_mean(shares.values()):.1%} of native, worst {shares[worst]:.1%} ({worst})"
    )


if __name__ == "__main__":
    app()
