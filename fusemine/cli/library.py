"""The commands of `rules` that change the library, or tell of its changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.cli.app import Command
from fusemine.cli.rules import RuleId, rule_json
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError

if TYPE_CHECKING:
    from discovery.metrics.results import Candidate
    from rule_export.library.versions import Version

Ids = Annotated[list[str], typer.Argument(metavar="ID", help="Rule ids, or their first characters.")]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why, for the library's log.")]


def approve(workspace: Workspace, ids: Ids, reason: Reason = "") -> Iterator[list[dict[str, Any]]]:
    """Approve candidates, run their gates, and put those that pass into the library."""
    from fusemine.approval.rules_in_use import decide

    items = decide(workspace, ids, "approved", console.note, reason)
    passed = [item for item in items if item.status == "approved"]
    for item in passed:
        console.say(f"approved {item.rule.id} {item.rule.name}")
        for result in item.gates[1:]:
            console.say(f"  {result}")
    yield list(map(rule_json, items))
    if not passed:
        raise FusemineError("the approval is recorded, but no rule passed its gates")
    if held := [item.rule.id for item in items if item.status != "approved"]:
        console.say(f"Held back by a gate: {', '.join(held)}.")
    console.say(f"Next: {console.command_line(workspace, 'export')}")


def reject(workspace: Workspace, ids: Ids, reason: Reason = "") -> list[dict[str, Any]]:
    """Turn candidates down, and take them out of the library."""
    from fusemine.approval.rules_in_use import decide

    items = decide(workspace, ids, "rejected", console.note, reason)
    for item in items:
        console.say(f"{item.status} {item.rule.id} {item.rule.name}")
    return list(map(rule_json, items))


def edit(
    workspace: Workspace,
    rule_id: RuleId,
    guard: Annotated[str, typer.Option("--guard", metavar="TEXT", help="The whole new guard, or 'none'.")],
) -> dict[str, Any]:
    """Queue a rule with another guard. The edit has a new id, and needs its own approval."""
    from fusemine.approval.propose import edit_guard
    from fusemine.approval.rules_in_use import find_rules, list_rules

    [item] = find_rules(list_rules(workspace, console.note, gates=False), [rule_id])
    [queued] = _report(workspace, [edit_guard(workspace, item.rule, guard)])
    return queued | {"edited_from": item.rule.id}


def propose(
    workspace: Workspace, file: Annotated[Path, typer.Argument(metavar="FILE", help="A rule file.")]
) -> list[dict[str, Any]]:
    """Score the rules of a file on the labels, and queue them for review."""
    from fusemine.approval.propose import queue_rules
    from rule_export.lint.check import load_rules

    if not (rules := load_rules(file)):
        raise FusemineError(f"{file}: holds no rule")
    return _report(workspace, queue_rules(workspace, rules))


def log(workspace: Workspace) -> list[dict[str, Any]]:
    """List the library's versions, oldest first: who changed what, when, why, and from which run."""
    from fusemine.approval.sync_decisions import try_update
    from rule_export.library.library import Library

    try_update(workspace, console.note)
    versions = Library(workspace.library).versions()
    numbers = [version.number for version in versions]
    for version in versions:
        _print_version(version, version.name if numbers.count(version.number) > 1 else str(version.number))
    if not versions:
        console.say("The library has no versions yet.")
    return list(map(_version_json, versions))


def rollback(
    workspace: Workspace,
    version: Annotated[
        str | None,
        typer.Argument(metavar="VERSION", help="From `rules log`; 0 is empty. None undoes the last change."),
    ] = None,
    reason: Reason = "",
) -> dict[str, Any]:
    """Restore a version of the library, as a new version."""
    from fusemine.approval.sync_decisions import try_update
    from fusemine.workspace.git import user
    from rule_export.library.library import Library

    workspace.require()
    try_update(workspace, console.note)
    library = Library(workspace.library)
    before, after = library.version(), library.rollback(version, who=user(), why=reason)
    try_update(workspace, lambda _: None, gates=False)
    rules = len(library.rules())
    if after == before:
        console.say("The library is the same as that version, so nothing was changed.")
        return {"version": after, "rules": rules, "added": [], "removed": [], "changed": []}
    made = next(each for each in reversed(library.versions()) if each.number == after)
    _print_version(made, str(after))
    console.say(f"The library has {console.count(rules, 'rule')}.")
    return _version_json(made) | {"rules": rules}


COMMANDS: dict[str, Command] = {
    command.__name__: command for command in (approve, reject, edit, propose, log, rollback)
}


def _report(workspace: Workspace, candidates: Sequence[Candidate]) -> list[dict[str, Any]]:
    from fusemine.approval.rules_in_use import find_rules, list_rules

    listed = list_rules(workspace, lambda _: None, gates=False)
    items = {item.rule.id: item for item in find_rules(listed, [c.rule.id for c in candidates])}
    for candidate in candidates:
        item = items[candidate.rule.id]
        console.say(f"{item.status} {item.rule.id} {item.rule.name}")
        if candidate.support:
            console.say(
                f"  On {console.count(candidate.support, 'unseen label')}, {candidate.precision:.0%} won, "
                f"{candidate.loss_share:.0%} lost. Speedup {candidate.speedup:.2f}x, "
                f"and at worst {candidate.worst_speedup:.2f}x."
            )
        else:
            console.say("  It matches none of the labels that judge it.")
    console.say(f"Next: {console.command_line(workspace, 'rules', 'approve', *items)}")
    return [rule_json(item) | {"metrics": item.metrics} for item in items.values()]


def _print_version(version: Version, name: str) -> None:
    lines = {
        "who": version.who or "not known",
        "why": version.why,
        "added": " ".join(version.added),
        "removed": " ".join(version.removed),
        "changed": " ".join(version.changed),
        "rejected": " ".join(version.rejected),
        "run": version.run,
    }
    console.say(f"version {name}, {version.when}")
    for key, value in lines.items():
        if value:
            console.say(f"  {key:<9}{' '.join(value.split())}")


def _version_json(version: Version) -> dict[str, Any]:
    fields = {key: value for key, value in asdict(version).items() if key not in ("number", "text")}
    return {"version": version.number, "name": version.name, **fields}
