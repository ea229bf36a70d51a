"""`bench`: stock ONNX Runtime against the applied model, or a compiler with and without the rules."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.cli.apply import FuseAll, InputsFile, NoStarter, Portable, Raw, RulesFile, choose_rules
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder

if TYPE_CHECKING:
    from fusemine.approval.rules_in_use import RulesInUse
    from ort_backend.bench.bench import Side
    from ort_backend.bench.paired_timing import Timing

_Seconds = Annotated[
    float, typer.Option("--seconds", metavar="N", min=0, max=86400, help="Time for the rounds.")
]
_Compiler = Annotated[
    str | None,
    typer.Option("--compiler", metavar="tvm|inductor", help="Time this compiler with the exported rules."),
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
    compiler: _Compiler = None,
) -> dict[str, Any]:
    """Time stock ONNX Runtime, with all its optimisations, against the applied model."""
    if compiler == "inductor":
        given = {"--fuse-all": fuse_all, "--raw": raw, "--portable": portable}
        if unfit := [name for name, is_given in given.items() if is_given]:
            raise FusemineError(f"--compiler inductor: {unfit[0]} does not apply to it; leave that out")
        return _bench_in_inductor(
            workspace, model, rules, no_starter, parse_dims(dim), inputs, threads, seconds, seed
        )
    from fusemine.api.apply import apply_rules
    from gpu_profiler.backends.registry import open_device
    from ort_backend.bench.bench import Side, max_error, seeded_feeds, with_weights
    from ort_backend.sessions import RuntimeRefusal

    dims = parse_dims(dim)
    if compiler not in (None, "tvm"):
        raise FusemineError(f"--compiler {compiler}: unknown; use tvm or inductor")
    if compiler and (portable or threads > 1):
        why = "--portable is for ONNX Runtime" if portable else "TVM's untuned kernels use one thread"
        raise FusemineError(f"--compiler tvm: {why}; leave out {'--portable' if portable else '--threads'}")
    chosen, description = choose_rules(workspace, rules, no_starter, fuse_all)
    if compiler:
        return _bench_in_tvm(model, chosen, dims, inputs, seconds, seed) | {"rules": description}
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


def _bench_in_inductor(
    workspace: Workspace,
    model: Path,
    rules: Path | None,
    no_starter: bool,
    dims: dict[str, int],
    inputs: Path | None,
    threads: int,
    seconds: float,
    seed: int,
) -> dict[str, Any]:
    from fusemine.api.inductor import bench_in_inductor
    from fusemine.cli.inductor import report_bench
    from inductor_backend.workload import Workload

    chosen, description = choose_rules(workspace, rules, no_starter, False, "inductor_cpu")
    assert chosen
    workload = Workload(model, dims, threads=threads, seed=seed)
    device, found = bench_in_inductor(workload, chosen, inputs, seconds, console.note)
    for note in console.size_notes(dims, found.built["default"].sizes, {}):
        console.note(note)
    return report_bench(device, threads, found) | {"rules": description}


def _bench_in_tvm(
    model: Path,
    chosen: RulesInUse | None,
    dims: dict[str, int],
    inputs: Path | None,
    seconds: float,
    seed: int,
) -> dict[str, Any]:
    from fusemine.api.bench_tvm import bench_in_tvm

    found = bench_in_tvm(model, chosen, dims, inputs, seconds, seed, console.note)
    result = {"compiler": "tvm", "version": found.version, "device": found.device, "threads": 1}
    result |= {"sizes": found.sizes, "groups": found.groups, "noisy": found.is_noisy}
    result |= {f"{side}_kernels": count for side, count in found.kernels.items()}
    result |= _estimates(found.timing) | {"max_error": found.max_error}
    _report_setting(result)
    labels = {"baseline": "TVM's own fusion", "fused": "the rules, then TVM's"}
    rows = [(*_latency(result, side, label), found.kernels[side]) for side, label in labels.items()]
    console.table(["", ">latency, ms", ">95% interval", ">kernels"], rows)
    console.say(
        f"\nBoth run TVM {found.version}'s untuned kernels. Unfused, it has {found.kernels['unfused']:,}."
    )
    _report_speedup(result)
    return result


def _estimates(timing: Timing) -> dict[str, Any]:
    result: dict[str, Any] = {"rounds": timing.rounds}
    estimates = {"baseline_ms": timing.baseline_ms, "fused_ms": timing.other_ms, "speedup": timing.speedup}
    for key, estimate in estimates.items():
        result |= {key: estimate.value, f"{key}_interval": [estimate.low, estimate.high]}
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
    result = _estimates(timing) | {"noisy": is_noisy}
    for name, times_ms in profiles.items():
        result[f"{name}_peak_bytes"] = peak_memory_bytes(sides[name])
        result[f"{name}_outside_share"] = outside_ms(times_ms, profiles["baseline"]) / (
            sum(times_ms.values()) or 1
        )
    return result


def _report_setting(result: dict[str, Any]) -> None:
    threads, groups = console.count(result["threads"], "thread"), console.count(result["groups"], "group")
    sizes = f" at {console.format_sizes(result['sizes'])}" if result["sizes"] else ""
    console.say(
        f"{result['device']}, {threads}, {result['rounds']} alternating rounds{sizes}, {groups} fused.\n"
    )


def _latency(result: dict[str, Any], side: str, label: str) -> tuple[str, str, str]:
    return label, f"{result[f'{side}_ms']:.4g}", "{:.4g} to {:.4g}".format(*result[f"{side}_ms_interval"])


def _report(result: dict[str, Any]) -> None:
    _report_setting(result)
    console.table(
        ["", ">latency, ms", ">95% interval", ">peak memory", ">outside matmul and convolution"],
        [
            (
                *_latency(result, side, label),
                f"{result[f'{side}_peak_bytes'] / 2**20:,.0f} MiB",
                f"{result[f'{side}_outside_share']:.1%}",
            )
            for side, label in (("baseline", "stock"), ("fused", "applied"))
        ],
    )
    _report_speedup(result)


def _report_speedup(result: dict[str, Any]) -> None:
    low, high = result["speedup_interval"]
    doubt = ", which is within the noise" if low <= 1 <= high else ""
    console.say(f"\nModel speedup: {result['speedup']:.3f}x (95% interval {low:.3f} to {high:.3f}){doubt}.")
    if result["noisy"]:
        console.say("Other work took the cores meanwhile, so time it again on a quiet machine.")
    elif high < 1 and result["groups"] and "compiler" not in result:
        console.say("That is by the rules alone: `fusemine apply` leaves out the groups that lose.")
    error = (
        "unknown, since every output is random"
        if result["max_error"] is None
        else f"{result['max_error']:.2g}"
    )
    console.say(f"Largest error: {error}.")
