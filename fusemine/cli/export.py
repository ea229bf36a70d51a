"""`export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from opgraph.targets import TARGETS


def export(
    workspace: Workspace,
    format_name: Annotated[
        str, typer.Option("--format", metavar="rules|json|onnxscript|tvm|inductor", help="The format.")
    ] = "rules",
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Without it, standard output.")
    ] = None,
    starter: Annotated[
        bool, typer.Option("--starter", help="Add the shipped starter rules, marked as unreviewed.")
    ] = False,
) -> dict[str, Any]:
    """Write the approved rules, as text, as JSON, or as a module for onnxscript, TVM or Inductor."""
    from fusemine.approval.rules_in_use import rules_in_use
    from rule_export.exporters import registry
    from rule_export.exporters.module.compilers import COMPILERS

    registry.require_format(format_name)
    if output:
        workspace.refuse_as_output(output)
    compiler = COMPILERS[format_name].measured_in if format_name in COMPILERS else ""
    in_use = rules_in_use(workspace, None, starter, console.note, compiler)
    rules = [rule for rule in in_use.rules if not compiler or TARGETS[rule.target].compiler == compiler]
    added = registry.unapproved(rules, in_use.starter)
    if not rules and not added:
        _allow_empty(workspace, output, format_name in COMPILERS, compiler)
    if output:
        exported = registry.export(rules, format_name, output, added, [workspace.library] if rules else [])
        more = f" and {console.count(len(added), 'unreviewed starter rule')}" if starter else ""
        console.say(f"Wrote {console.count(len(rules), 'approved rule')}{more} to {output}.")
    else:
        exported = registry.EXPORTERS[format_name](rules, added)
        console.say(exported.text.rstrip("\n"))
    for note in exported.notes:
        console.note(note)
    total = len(rules) + len(added)
    result: dict[str, Any] = {"rules": total} | ({"starter_rules": len(added)} if starter else {})
    if format_name in COMPILERS:
        result |= {"patterns": total - exported.left_out, "notes": list(exported.notes)}
    return result


def _allow_empty(workspace: Workspace, output: Path | None, is_module: bool, compiler: str) -> None:
    """No rule may mean the wrong workspace. Only a library that was emptied on purpose empties a file."""
    if not workspace.is_default or (output and not is_module):
        workspace.require()
    whose = f" for {compiler}" if compiler else ""
    none = f"no rule{whose} is approved; `{console.command_line(workspace, 'rules', 'list')}` shows the queue"
    none += ", and --starter adds the starter rules"
    if is_module or (
        output and output.is_file() and output.stat().st_size and not workspace.library.exists()
    ):
        raise FusemineError(f"{workspace.root}: {none}. Nothing was written.")
    console.note(f"{workspace.root}: {none}.")
