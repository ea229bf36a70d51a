"""`export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusemine import console
from fusemine.workspace import Workspace
from opgraph.errors import FusemineError


def export(
    workspace: Workspace,
    format_name: Annotated[str, typer.Option("--format", metavar="rules|json", help="The format.")] = "rules",
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Without it, standard output.")
    ] = None,
) -> dict[str, Any]:
    """Write the approved rules."""
    from fusemine.rulebook import approved_rules
    from rule_export import exporters

    if format_name not in exporters.EXPORTERS:
        raise FusemineError(f"--format {format_name}: unknown; use {' or '.join(exporters.EXPORTERS)}")
    rules = approved_rules(workspace, console.note)
    if not rules:
        console.note(
            f"No rule is approved; `{console.command_line(workspace, 'rules', 'list')}` shows the queue."
        )
    if output:
        workspace.refuse_as_output(output)
        exporters.export(rules, format_name, output)
        console.say(f"Wrote {console.count(len(rules), 'approved rule')} to {output}.")
    else:
        console.say(exporters.EXPORTERS[format_name](rules).rstrip("\n"))
    return {"rules": len(rules)}
