"""`export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError


def export(
    workspace: Workspace,
    format_name: Annotated[
        str, typer.Option("--format", metavar="rules|json|onnxscript|tvm", help="The format.")
    ] = "rules",
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Without it, standard output.")
    ] = None,
) -> dict[str, Any]:
    """Write the approved rules, as text, as JSON, or as a module for onnxscript or TVM."""
    from fusemine.approval.rules_in_use import approved_rules
    from rule_export.exporters import registry

    registry.require_format(format_name)
    if output:
        workspace.refuse_as_output(output)
    rules = approved_rules(workspace, console.note)
    if not rules:
        _allow_empty(workspace, output, is_module=format_name in registry.COMPILERS)
    if output:
        exported = registry.export(rules, format_name, output, _models(workspace), [workspace.library])
        console.say(f"Wrote {console.count(len(rules), 'approved rule')} to {output}.")
    else:
        exported = registry.EXPORTERS[format_name](rules, _models(workspace))
        console.say(exported.text.rstrip("\n"))
    for note in exported.notes:
        console.note(note)
    if exported.formed is None:
        return {"rules": len(rules)}
    return {
        "rules": len(rules),
        "patterns": sum(len(formed.patterns) for formed in exported.formed.values()),
        "estimated_gain_kept": {target: formed.gain_kept for target, formed in exported.formed.items()},
        "notes": list(exported.notes),
    }


def _allow_empty(workspace: Workspace, output: Path | None, is_module: bool) -> None:
    """No rule may mean the wrong workspace. Only a library that was emptied on purpose empties a file."""
    if output or is_module or not workspace.is_default:
        workspace.require()
    none = f"no rule is approved; `{console.command_line(workspace, 'rules', 'list')}` shows the queue"
    if is_module or (
        output and output.is_file() and output.stat().st_size and not workspace.library.exists()
    ):
        raise FusemineError(f"{workspace.root}: {none}. Nothing was written.")
    console.note(f"{workspace.root}: {none}.")


def _models(workspace: Workspace) -> Iterator[tuple[Path, Mapping[str, int]]]:
    """The record is read only if the format asks for a model."""
    from fusemine.workspace.mined_models import mined_models

    for model in mined_models(workspace, console.note):
        yield model.path, model.dims
