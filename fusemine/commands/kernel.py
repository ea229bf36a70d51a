"""`time` and `kernel`, which take one small graph as one group."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine import console, options
from fusemine.targets import pick_target
from fusemine.workspace import Workspace
from opgraph.errors import FusemineError

if TYPE_CHECKING:
    from opgraph.group import Group

GraphFile = Annotated[
    Path, typer.Argument(metavar="GRAPH", help="An .onnx or .onnxtxt file whose ops are one group.")
]
_AVX2_LANES = 8


def time(
    workspace: Workspace,
    graph: GraphFile,
    target: options.Target = options.TargetChoice.auto,
    dim: options.Dims = None,
    threads: options.Threads = 1,
    device: options.Device = 0,
) -> dict[str, Any]:
    """Time one small graph as one kernel, and op by op."""
    from gpu_profiler.device import open_device
    from gpu_profiler.measurement import Measurement, Refusal
    from gpu_profiler.profiling import run_trials
    from gpu_profiler.trial import Trial
    from opgraph.sample import op_by_op

    picked = pick_target(target, console.note)
    group = _group_in(graph, options.parse_dims(dim), picked)
    parts = op_by_op(group).parts
    if len(parts) == 1:
        console.note(f"{graph} has one op, so both sides run the same kernel.")
    with workspace.cache() as cache:
        opened = open_device(picked, threads, device, cache)
        [outcome] = run_trials([Trial(group, (group.working_nodes,), parts)], opened)
    if not isinstance(outcome, Measurement):
        reason = outcome.reason if isinstance(outcome, Refusal) else outcome
        raise FusemineError(f"{graph}: cannot be timed on {opened.info}: {reason}")
    timing = outcome.timing
    console.say(f"device   {opened.info}")
    console.say(f"fused    {timing.fused_us:,.3f} us, as 1 kernel")
    console.say(f"unfused  {timing.unfused_us:,.3f} us, as {console.count(len(parts), 'kernel')}")
    console.say(f"verdict  {timing.verdict}: {timing.speedup:.2f}x, with {timing.noise:.1%} noise")
    return {
        "fused_us": timing.fused_us,
        "unfused_us": timing.unfused_us,
        "verdict": timing.verdict,
        "noise": timing.noise,
        "target": picked,
        "device": str(opened.info),
    }


def kernel(
    workspace: Workspace,
    graph: GraphFile,
    target: options.Target = options.TargetChoice.auto,
    dim: options.Dims = None,
) -> dict[str, Any]:
    """Print the source of one small graph as one kernel. It needs no device."""
    from kernelgen.nest import Unsupported

    picked = pick_target(target, console.note)
    group = _group_in(graph, options.parse_dims(dim), picked)
    try:
        result = _cuda_kernel(group, workspace) if picked == "cuda" else _c_kernel(group)
    except Unsupported as error:
        raise FusemineError(f"{graph}: no kernel can be generated: {error}") from error
    console.say(result["source"].rstrip("\n"))
    return {**result, "target": picked}


def _c_kernel(group: Group) -> dict[str, Any]:
    from gpu_profiler.c_compiler import find_compiler
    from kernelgen.c_kernel import c_kernel, c_source

    try:
        lanes = find_compiler().lanes
    except FusemineError:
        console.note("No C compiler can say how wide this CPU's vectors are, so the kernel is for AVX2.")
        lanes = _AVX2_LANES
    return {"source": c_source([c_kernel(group, lanes)], lanes)}


def _cuda_kernel(group: Group, workspace: Workspace) -> dict[str, Any]:
    from gpu_profiler.cuda_listing import cuda_listing

    with workspace.cache() as cache:
        listing = cuda_listing(group, cache)
    for architecture, resources in listing.resources.items():
        console.note(f"{architecture}: {resources}")
    if not listing.resources:
        console.note("With NVRTC (the extra `nvrtc`), this would also show registers, spills and occupancy.")
    return {"source": listing.source, "resources": {name: asdict(r) for name, r in listing.resources.items()}}


def _group_in(path: Path, dims: dict[str, int], target: str) -> Group:
    from opgraph.group import cut
    from opgraph.legality import LIMITS, why_illegal
    from opgraph.onnx_in import load
    from opgraph.plan import Planner

    imported = load(path, dims)
    for remark in console.size_notes(dims, imported.dims, imported.defaulted):
        console.note(remark)
    graph = imported.graph
    if not graph.working_nodes:
        raise FusemineError(f"{path}: needs no kernel: it has only views and constants")
    if reason := why_illegal(Planner(graph), graph.working_nodes, LIMITS[target]):
        raise FusemineError(
            f"{path}: is not one legal group: {reason}. `explain` shows the groups of a whole model."
        )
    return cut(graph, graph.working_nodes).group
