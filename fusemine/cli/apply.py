"""`apply`, and the choice of rules that it shares with `explain` and `bench`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from opgraph.targets import DEFAULT_TARGET, TARGETS

if TYPE_CHECKING:
    from fusemine.api.apply import Applied, Dropped
    from fusemine.approval.rules_in_use import RulesInUse

_MOST_LISTED = 8

RulesFile = Annotated[
    Path | None, typer.Option("--rules", metavar="FILE", help="Use this file's rules alone.")
]
NoStarter = Annotated[bool, typer.Option("--no-starter", help="Leave out the shipped starter rules.")]
FuseAll = Annotated[bool, typer.Option("--fuse-all", help="Use no rules, and fuse whatever is legal.")]
Raw = Annotated[bool, typer.Option("--raw", help="Skip ONNX Runtime's own optimisations beforehand.")]
Portable = Annotated[
    bool, typer.Option("--portable", help="For any x86-64 machine: holds SSE2, AVX2 and AVX-512 kernels.")
]
InputsFile = Annotated[
    Path | None, typer.Option("--inputs", metavar="FILE.npz", help="Run on these inputs, not on random ones.")
]
_NoMeasure = Annotated[
    bool, typer.Option("--no-measure", help="Time nothing: the rules alone decide, and the bytes repeat.")
]


def apply(
    workspace: Workspace,
    model: options.Model,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="Where to write.")],
    rules: RulesFile = None,
    no_starter: NoStarter = False,
    fuse_all: FuseAll = False,
    raw: Raw = False,
    portable: Portable = False,
    dim: options.Dims = None,
    inputs: InputsFile = None,
    no_measure: _NoMeasure = False,
) -> dict[str, Any]:
    """Fuse a model for ONNX Runtime: writes OUT.onnx, and its kernel library OUT.so."""
    from dataclasses import asdict

    from hostutil.worker import head_start

    dims = parse_dims(dim)
    with head_start("ort_backend.check.checker"):
        from fusemine.api.apply import apply_rules

        chosen, description = choose_rules(workspace, rules, no_starter, fuse_all)
        applied = apply_rules(model, output, chosen, workspace, dims, raw, portable, inputs, not no_measure)
    _report(applied, workspace)
    return asdict(applied) | {"rules": description}


def choose_rules(
    workspace: Workspace, file: Path | None, no_starter: bool, fuse_all: bool, target: str = DEFAULT_TARGET
) -> tuple[RulesInUse | None, str]:
    """Says which rules are used, and gives them with those words. None stands for fusing all."""
    from fusemine.approval.rules_in_use import rules_in_use

    if fuse_all and file:
        raise FusemineError("--fuse-all takes no rules; give either it or --rules")
    chosen = (
        None
        if fuse_all
        else rules_in_use(workspace, file, not no_starter, console.note, TARGETS[target].compiler)
    )
    description = chosen.description if chosen else "none, as --fuse-all fuses whatever is legal"
    if chosen and (others := sum(rule.target != target for rule in (*chosen.rules, *chosen.starter))):
        description += f"; {others} not for the {target}, and so unused"
    console.say(f"Rules: {description}.")
    return chosen, description


def _report(applied: Applied, workspace: Workspace) -> None:
    for note in applied.notes:
        console.note(note)
    _report_dropped(applied.dropped)
    if applied.labels:
        console.say(
            f"Added {console.count(applied.labels, 'label')} to {workspace.root}, for `fusemine discover`."
        )
    if not applied.compared_at or (applied.speedup and not applied.groups):
        why = "Nothing gains" if applied.dropped else "Fused nothing"
        console.say(f"{why}. Wrote {applied.model}, which has the original's ops and needs no library.")
        return
    fused = console.count(applied.groups, "group")
    console.say(f"Fused {fused}: {applied.nodes_before:,} nodes became {applied.nodes_after:,}.")
    sizes = " and at ".join(map(console.format_sizes, applied.compared_at)) or "its fixed sizes"
    console.say(f"Compared with the original at {sizes}: the largest error is {applied.max_error or 0:.2g}.")
    if applied.speedup:
        _report_timings(applied)
    if not applied.library:
        console.say(f"Wrote {applied.model}, which needs no kernel library. `fusemine explain` says why.")
        return
    if (module := applied.library.with_suffix(".py")).exists():
        console.note(
            f"Python will import {applied.library} in place of {module}. Rename or move one of them."
        )
    console.say(
        f"Wrote {applied.model} and {applied.library.name}. Load them with:\n\n"
        "import onnxruntime\n"
        "options = onnxruntime.SessionOptions()\n"
        f"options.register_custom_ops_library({str(applied.library)!r})\n"
        f"session = onnxruntime.InferenceSession({str(applied.model)!r}, options)\n\n"
        "Without the library the model runs unfused. Set FUSEMINE_TRACE=1 to see each kernel as it loads."
    )


def _report_dropped(dropped: Sequence[Dropped]) -> None:
    """Equal groups lose together, and share a line."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for each in dropped:
        where = f" at {console.format_sizes(each.sizes)}" if each.sizes else ""
        threads = f" on {each.threads} threads" if each.threads > 1 else ""
        figure = f" ({each.speedup:.2f}x{where}{threads})" if each.speedup else ""
        alike[each.reason + figure].append(each.group)
    if dropped:
        console.say(f"Dropped {console.count(len(dropped), 'group')} after timing:")
    for reason, (first, *others) in islice(alike.items(), _MOST_LISTED):
        console.say(f"  {first}{f', and {len(others):,} more' if others else ''}: {reason}")
    if len(alike) > _MOST_LISTED:
        console.say("  --json lists the rest.")


def _report_timings(applied: Applied) -> None:
    console.say(f"Timed against stock ONNX Runtime on {applied.device}:")
    console.table(
        ["sizes", ">threads", ">stock, ms", ">speedup", ">interval"],
        [
            (
                console.format_sizes(each.sizes) or "fixed",
                each.threads,
                f"{each.baseline_ms:.3g}",
                f"{each.speedup:.2f}x",
                "{:.2f} to {:.2f}".format(*each.speedup_interval),
            )
            for each in applied.timings
        ],
    )
    alone = [each for each in applied.timings if each.threads == 1]
    low, high = (geometric_mean(each.speedup_interval[end] for each in alone) for end in (0, 1))
    verdict = ": no gain beyond the noise" if low <= 1 <= high else ": slower than stock" if high < 1 else ""
    mean = ", as the geometric mean of the sizes" if len(alone) > 1 else ""
    console.say(f"Speedup on one thread{mean}: {applied.speedup:.2f}x{verdict}.")
