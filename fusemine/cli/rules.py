"""`rules list`, `show` and `check`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.cli import options
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from opgraph.targets import AUTO

if TYPE_CHECKING:
    from fusemine.approval.rules_in_use import Listed
    from rule_export.language.ast import Rule

_SUMMARY_CHARS = 90
_PROBLEM_KEYS = ("severity", "line", "column", "message")

RuleId = Annotated[str, typer.Argument(metavar="ID", help="A rule's id, or its first characters.")]


def list_(workspace: Workspace) -> list[dict[str, Any]]:
    """List the candidates, best first, and the library's rules."""
    from fusemine.approval.rules_in_use import list_rules

    listed = list_rules(workspace, console.note)
    if listed:
        print_table(listed)
        for item in listed:
            if item.outdated:
                console.say(f"{item.rule.id} is outdated: {item.outdated}.")
            for gate in (gate for gate in item.gates if not gate.passed and item.status == "pending"):
                console.say(f"{item.rule.id} is held back: {gate}")
    else:
        console.say(
            f"{workspace.root} has no rules; `{console.command_line(workspace, 'discover')}` finds some."
        )
    return [rule_json(item) for item in listed]


def show(workspace: Workspace, rule_id: RuleId) -> dict[str, Any]:
    """Print a rule's page: what it does, how it measured, where it matches, and its gates."""
    from discovery.review.mlflow_store import Store
    from discovery.review.page.model import read_page
    from discovery.review.page.terminal import page_lines
    from fusemine.approval.rules_in_use import find_rules, list_rules

    [item] = find_rules(list_rules(workspace, console.note), [rule_id])
    page = None
    try:
        page = read_page(Store(workspace.mlflow), item.runs[0]) if item.runs else None
    except FusemineError as error:
        console.note(str(error))
    console.say(f"{item.rule.id}, {item.status}" + f"; outdated: {item.outdated}" * bool(item.outdated))
    console.say("\n".join(page_lines(item.rule, item.metrics, page, item.gates)))
    return {**rule_json(item), "metrics": item.metrics, "page": page and asdict(page)}


def check(
    workspace: Workspace,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A rule file. None means the library.")
    ] = None,
    measure: Annotated[
        bool,
        typer.Option(
            "--measure",
            help="Time the rules again on this device, and revoke those of the library that lose.",
        ),
    ] = False,
    target: options.Target = AUTO,
    budget: options.Budget = None,
    threads: options.Threads = 1,
    device: options.Device = 0,
) -> Iterator[dict[str, Any]]:
    """Report a rule file's errors, and rules that overlap or shadow each other."""
    from fusemine.approval.rules_in_use import update_library
    from rule_export.lint.check import check_file

    def measured(rules: Sequence[Rule]) -> dict[str, Any]:
        if not measure:
            return {}
        from fusemine.cli.feedback import measure_rules

        return measure_rules(
            workspace,
            rules,
            revoking=file is None,
            target=target,
            threads=threads,
            gpu=device,
            budget_s=budget,
        )

    if file is None:
        try:
            update_library(workspace, console.note)
        except FusemineError as error:  # Perhaps the very error that the check is about to place.
            console.note(f"New decisions were not picked up: {str(error).splitlines()[0]}")
        if not workspace.library.exists():
            console.say("The library is empty.")
            yield {"rules": 0, "errors": 0, "problems": [], **measured([])}
            return
    path = file or workspace.library
    report = check_file(path)
    for problem in report.problems:
        console.note(str(problem))
    errors = len(report.errors)
    yield {
        "rules": len(report.rules),
        "errors": errors,
        "problems": [{key: getattr(p, key) for key in _PROBLEM_KEYS} for p in report.problems],
        **({} if errors else measured(report.rules)),
    }
    if errors:
        raise FusemineError(f"{path}: has {console.count(errors, 'error')}")
    warnings = console.count(len(report.problems), "warning")
    console.say(f"{path}: {console.count(len(report.rules), 'rule')}, no errors, {warnings}.")


def print_table(listed: Sequence[Listed]) -> None:
    from discovery.review.page.text import SAVED_METRIC, milliseconds, times
    from discovery.review.ranking import FUSION, SINGLE_OP, kind_word
    from discovery.review.run_description import summary

    for kind, title in ((FUSION, "fusion"), (SINGLE_OP, "replacement of a single op")):
        rows = [
            [
                item.rule.id,
                item.status,
                item.rule.target,
                milliseconds(item.metrics.get(SAVED_METRIC)),
                times(item.metrics.get("speedup")),
                times(item.metrics.get("worst_case")),
                f"{item.metrics['support']:,.0f}" if "support" in item.metrics else "n/a",
                item.already_in or "-",
                textwrap.shorten(summary(item.rule), _SUMMARY_CHARS, placeholder=" ..."),
            ]
            for item in listed
            if kind_word(item.rule) == kind
        ]
        if rows:
            headings = [
                "id",
                "status",
                "target",
                ">saves",
                ">speedup",
                ">worst",
                ">labels",
                "already in",
                title,
            ]
            console.table(headings, rows)
            console.say()
    console.say("saves: an estimate for one run of each mined model, beyond the library. ~: our imitation.")


def rule_json(item: Listed) -> dict[str, Any]:
    from rule_export.language.printer import format_rule

    gates = list(map(asdict, item.gates))
    return {"id": item.rule.id, "status": item.status, "text": format_rule(item.rule), "gates": gates}
