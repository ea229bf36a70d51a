"""`bench`: stock ONNX Runtime against the applied model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.cli.apply import FuseAll, InputsFile, NoStarter, Portable, Raw, RulesFile, choose_rules
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.scratch import scratch_folder

if TYPE_CHECKING:
    from ort_backend.bench.bench import Side

_Seconds = Annotated[
    float, typer.Option("--seconds", metavar="N", min=0, max=86400, help="Time for the rounds.")
]


def bench(
    workspace: Workspace,
    model: options.Model,
    rules: RulesFile = None,
    no_starter: NoStarter = False,
    fuse_all: FuseAll = False,
    raw: Raw = False,
    portable: Portable = False,
    dim: options.Dims = None,
    inputs: InputsFile = None,
    threads: options.Threads = 1,
    seconds: _Seconds = 4,
    seed: options.Seed = 0,
) -> dict[str, Any]:
    """Time stock ONNX Runtime, with all its optimisations, against the applied model."""
    from fusemine.api.apply import apply_rules
    from gpu_profiler.backends.registry import open_device
    from hostutil.errors import FusemineError
    from ort_backend.bench.bench import Side, max_error, seeded_feeds, with_weights
    from ort_backend.sessions import RuntimeRefusal

    dims = parse_dims(dim)
    chosen, description = choose_rules(workspace, rules, no_starter, fuse_all)
    with scratch_folder() as folder:
        source, is_drawn = with_weights(model, folder, seed)
        if is_drawn:
            console.say(f"{model} has no weights, so both sides get the same seeded ones.")
        try:
            output = folder / f"{source.stem}.fused.onnx"
            applied = apply_rules(
                source, output, chosen, workspace, dims, raw, portable, inputs, measure=False
            )
        except FusemineError as error:
            raise FusemineError(str(error).replace(str(source), str(model))) from error
        for note in applied.notes:
            console.note(note)
        if not applied.compared_at:
            raise FusemineError(f"{model}: cannot be timed, since it could not be run")
        feeds = seeded_feeds(source, applied.compared_at[0], inputs, seed)
        baseline, fused = (
            Side(source, None, feeds, threads),
            Side(applied.model, applied.library, feeds, threads),
        )
        try:
            error_found = max_error(baseline, fused)
        except RuntimeRefusal as error:
            advice = "" if inputs else ". Give real inputs with --inputs"
            raise FusemineError(f"{model}: ONNX Runtime cannot run it: {error}{advice}") from error
        device = open_device("cpu", threads, 0, folder).info.name
        result = {"rules": description, "groups": applied.groups, "sizes": applied.compared_at[0]}
        result |= {"device": device, "threads": threads}
        result |= _measured(baseline, fused, seconds) | {"max_error": error_found}
    _report(result)
    return result


def _measured(baseline: Side, fused: Side, seconds: float) -> dict[str, Any]:
    from gpu_profiler.labels.label import NOISY
    from gpu_profiler.measure.noise import CoreWatch
    from gpu_profiler.measure.timer_lock import timer_lock
    from ort_backend.bench.bench import op_times_ms, outside_ms, peak_memory_bytes
    from ort_backend.bench.paired_timing import clock_for, time_sides

    sides = {"baseline": baseline, "fused": fused}
    with timer_lock("cpu"):
        runners, watch = {name: side.runner for name, side in sides.items()}, CoreWatch()
        timing = time_sides(runners, seconds, clock=clock_for(baseline.threads))["fused"]
        is_noisy = watch.disturbance() > NOISY
        profiles = {name: op_times_ms(side) for name, side in sides.items()}
    result: dict[str, Any] = {"rounds": timing.rounds, "noisy": is_noisy}
    estimates = {"baseline_ms": timing.baseline_ms, "fused_ms": timing.other_ms, "speedup": timing.speedup}
    for key, estimate in estimates.items():
        result |= {key: estimate.value, f"{key}_interval": [estimate.low, estimate.high]}
    for name, times_ms in profiles.items():
        result[f"{name}_peak_bytes"] = peak_memory_bytes(sides[name])
        result[f"{name}_outside_share"] = outside_ms(times_ms, profiles["baseline"]) / (
            sum(times_ms.values()) or 1
        )
    return result


def _report(result: dict[str, Any]) -> None:
    threads, groups = console.count(result["threads"], "thread"), console.count(result["groups"], "group")
    sizes = f" at {console.format_sizes(result['sizes'])}" if result["sizes"] else ""
    console.say(
        f"{result['device']}, {threads}, {result['rounds']} alternating rounds{sizes}, {groups} fused.\n"
    )
    console.table(
        ["", ">latency, ms", ">95% interval", ">peak memory", ">outside matmul and convolution"],
        [
            (
                label,
                f"{result[f'{side}_ms']:.4g}",
                "{:.4g} to {:.4g}".format(*result[f"{side}_ms_interval"]),
                f"{result[f'{side}_peak_bytes'] / 2**20:,.0f} MiB",
                f"{result[f'{side}_outside_share']:.1%}",
            )
            for side, label in (("baseline", "stock"), ("fused", "applied"))
        ],
    )
    low, high = result["speedup_interval"]
    doubt = ", which is within the noise" if low <= 1 <= high else ""
    console.say(f"\nModel speedup: {result['speedup']:.3f}x (95% interval {low:.3f} to {high:.3f}){doubt}.")
    if result["noisy"]:
        console.say("Other work took the cores meanwhile, so time it again on a quiet machine.")
    elif high < 1 and result["groups"]:
        console.say("That is by the rules alone: `fusemine apply` leaves out the groups that lose.")
    error = (
        "unknown, since every output is random"
        if result["max_error"] is None
        else f"{result['max_error']:.2g}"
    )
    console.say(f"Largest error: {error}.")
