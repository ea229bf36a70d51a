"""`explain`: where a model's time goes, what `apply` would fuse of it, and why not the rest."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.cli.apply import FuseAll, NoStarter, Raw, RulesFile, choose_rules
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from opgraph.targets import DEFAULT_TARGET, TARGETS

if TYPE_CHECKING:
    import onnx_ir as ir

    from rule_export.language.ast import Rule

_ROWS = 8

_All = Annotated[bool, typer.Option("--all", help=f"Show more than {_ROWS} rows of a table.")]
_Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write the plan as one page.")
]
_OURS = [name for name, target in TARGETS.items() if not target.compiler]
_Target = Annotated[str, typer.Option("--target", metavar="|".join(_OURS), help="Whose rules plan.")]
_NoMeasure = Annotated[bool, typer.Option("--no-measure", help="Run nothing, and estimate the times.")]


def explain(
    workspace: Workspace,
    model: options.Model,
    rules: RulesFile = None,
    no_starter: NoStarter = False,
    fuse_all: FuseAll = False,
    raw: Raw = False,
    dim: options.Dims = None,
    every_row: _All = False,
    target: _Target = DEFAULT_TARGET,
    html: _Html = None,
    no_measure: _NoMeasure = False,
) -> dict[str, Any]:
    """Say where the time goes, what would be fused, and why not the rest. Needs no weights and no GPU."""
    from fusemine.api.plan import plan_for
    from fusemine.explain.as_json import as_json
    from fusemine.explain.explanation import Explanation
    from fusemine.explain.node_times import estimated_times, measured_times
    from fusemine.explain.reasons import BENCH, DISCOVER, FUSE_ALL, MODEL, Reasons, Step
    from fusemine.explain.terminal import report_lines
    from gpu_profiler.backends.registry import backend_of, pick_target
    from opgraph.onnx_io.importer import import_decomposed
    from ort_backend.sessions import nchwc_block
    from rule_export.planner.facts import Facts

    dims, target = parse_dims(dim), pick_target(target.lower(), console.note)
    if compiler := TARGETS[target].compiler:
        raise FusemineError(
            f"{compiler} makes its own plan for {target}; `fusemine bench --compiler` times it"
        )
    if html:
        _require_writable(html)
    chosen, description = choose_rules(workspace, rules, no_starter, fuse_all, target)
    is_applied = backend_of(target).follows_runtime
    source, is_optimised = _read(model, workspace, optimise=is_applied and not raw)
    imported = import_decomposed(source, dims, symbolic=True, nchwc_block=nchwc_block())
    for note in console.size_notes(dims, imported.dims, imported.defaulted):
        _note(note)
    graph = imported.graph
    plan, facts = plan_for(graph, chosen, target=target), Facts(graph, TARGETS[target].limits)
    times = estimated_times(facts, target)
    if is_optimised and not no_measure:
        try:
            with workspace.cache() as cache_dir:
                times = measured_times(model, imported, times, cache_dir)
        except FusemineError as error:
            _note(f"{error}\nSo the times are estimated.")

    sized = [model, *(f"--dim={given}" for given in dim or ())]
    flags = {"--raw": raw, "--no-starter": no_starter, "--fuse-all": fuse_all, f"--rules={rules}": rules}
    aimed = [f"--target={target}"]
    more = {DISCOVER: aimed, BENCH: [flag for flag, is_given in flags.items() if is_given], FUSE_ALL: aimed}

    @cache
    def command(step: Step) -> str:
        words = [each for word in step.words for each in (sized if word is MODEL else [word])]
        return console.command_line(workspace, *words, *more.get(step, ()))

    library, pending = (chosen.rules, _pending(workspace, target)) if chosen and not rules else ((), [])
    reasons = Reasons(facts, plan.refusals, library, pending)
    explanation = Explanation(graph, plan, times, reasons, target, command)
    last = [BENCH] * is_applied if plan.groups else [FUSE_ALL] * bool(chosen)
    if html:  # First, since a reader such as `head` may leave early.
        from fusemine.explain.html_page import html_page
        from hostutil.atomic_files import write_atomically

        write_atomically(html, html_page(explanation, f"{model.name} on {target}", description), [model])
    console.say("\n".join(report_lines(explanation, last, None if every_row else _ROWS)))
    if html:
        console.say(f"\nWrote {html}.")
    return {"rules": description, **as_json(explanation, plan)}


def _read(model: Path, workspace: Workspace, optimise: bool) -> tuple[ir.Model, bool]:
    """As written if ONNX Runtime cannot load it, as with a custom op: what could fuse is still of use."""
    from opgraph.files.read_model import read_model
    from ort_backend.load.optimize_cache import optimised_structure

    if not optimise:
        return read_model(model), False
    with workspace.cache() as cache_dir:
        try:
            return read_model(optimised_structure(model, cache_dir)), True
        except FusemineError as error:
            written = read_model(model)
            _note(f"{error}\nSo `apply` refuses this model, and it is explained as written, as by --raw.")
            return written, False


def _pending(workspace: Workspace, target: str) -> list[Rule]:
    from discovery.review.mlflow_store import Store
    from discovery.review.queue import read_queue
    from discovery.review.run_tags import PENDING

    entries = (entry for entry in read_queue(Store(workspace.mlflow)) if entry.status == PENDING)
    return [entry.rule for entry in entries if entry.rule and entry.rule.target == target]


def _require_writable(page: Path) -> None:
    """A slip of the shell must not put the page in a model's place."""
    if page.is_dir() or not page.parent.is_dir():
        raise FusemineError(f"{page}: give --html a file in a folder that exists")
    if page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        raise FusemineError(f"{page}: exists and is no .html file, so it is left as it is; give another name")


def _note(text: str) -> None:
    from fusemine.explain.terminal import wrapped

    console.note("\n".join(line for paragraph in text.splitlines() for line in wrapped(paragraph)))
