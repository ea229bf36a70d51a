"""A workspace's rules: the queue and the library as one list, with MLflow's decisions picked up."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from discovery.review.queue import APPROVED, REJECTED, Entry, read_queue, record_decision
from discovery.review.store import Store
from fusemine import shipped
from fusemine.console import count
from fusemine.workspace import Workspace
from opgraph.errors import FusemineError
from rule_export import check
from rule_export.library import Library
from rule_export.rules import Rule

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Listed:
    rule: Rule
    status: str
    metrics: Mapping[str, float]
    runs: tuple[str, ...]
    """Its MLflow runs. A rule that came with the library's file has none."""
    outdated: str = ""
    """Why the last discovery no longer proposes it."""


@dataclass(frozen=True)
class RulesInUse:
    rules: tuple[Rule, ...]
    starter: tuple[Rule, ...]
    """They decide only where `rules` do not."""
    description: str


def load_rules(
    path: str | os.PathLike[str] | None = None, *, workspace: str | os.PathLike[str] | None = None
) -> list[Rule]:
    """The rules of the file `path`, or else the workspace's approved rules."""
    return check.load_rules(Path(path)) if path is not None else approved_rules(Workspace.at(workspace))


def approved_rules(workspace: Workspace, warn: Warn = warnings.warn) -> list[Rule]:
    update_library(workspace, warn)
    return Library(workspace.library).rules()


def rules_in_use(
    workspace: Workspace, rules_file: Path | None = None, starter: bool = True, warn: Warn = warnings.warn
) -> RulesInUse:
    """A file's rules alone, or else the library's over the starter rules. They may be for any target."""
    if rules_file:
        rules = check.load_rules(rules_file)
        return RulesInUse(tuple(rules), (), f"{count(len(rules), 'rule')} from {rules_file}")
    rules = approved_rules(workspace, warn)
    files = sorted(shipped.RULES.glob("*.rules")) if starter else []
    beneath = tuple(rule for file in files for rule in check.load_rules(file))
    layers = (
        f"{count(len(rules), 'approved rule')} from the library, and {count(len(beneath), 'starter rule')}"
    )
    return RulesInUse(tuple(rules), beneath, layers)


def list_rules(workspace: Workspace, warn: Warn) -> list[Listed]:
    """The queue, best first, and then any rules that only the library has."""
    entries = update_library(workspace, warn)
    library = {rule.id: rule for rule in Library(workspace.library).rules()}
    listed = []
    for entry in entries:
        if entry.id in library:
            listed.append(Listed(library.pop(entry.id), APPROVED, entry.metrics, entry.runs, entry.outdated))
        elif entry.rule:
            listed.append(Listed(entry.rule, entry.status, entry.metrics, entry.runs, entry.outdated))
    return [*listed, *(Listed(rule, APPROVED, {}, ()) for rule in library.values())]


def find_rules(listed: Sequence[Listed], prefixes: Iterable[str]) -> list[Listed]:
    """The rule whose id starts with each prefix. Raises unless every prefix names exactly one."""
    found: dict[str, Listed] = {}
    problems = []
    for given in prefixes:
        prefix = given.strip().lower()
        matches = {item.rule.id: item for item in listed if prefix and item.rule.id.startswith(prefix)}
        if not matches:
            problems.append(f"no rule has the id {given!r}")
        elif len(matches) > 1:
            problems.append(f"{given!r} starts several ids: {', '.join(matches)}")
        found |= matches
    if problems:
        raise FusemineError(f"{'; '.join(problems)}. Nothing was changed; `rules list` gives the ids.")
    return list(found.values())


def decide(workspace: Workspace, prefixes: Iterable[str], status: str, warn: Warn) -> list[Rule]:
    """Approves or rejects all the rules, or none."""
    chosen = find_rules(list_rules(workspace, warn), prefixes)
    # The tags come first: if this is cut short, the next command brings the library into line with them.
    if runs := [run for item in chosen for run in item.runs]:
        record_decision(Store(workspace.mlflow), runs, status)
    rules = [item.rule for item in chosen]
    Library(workspace.library).change(
        add=rules if status == APPROVED else (),
        remove={rule.id for rule in rules if status == REJECTED},
        who=os.environ.get("USER", ""),
        why=f"{status} on the command line",
        run=" ".join(runs),
    )
    return rules


def update_library(workspace: Workspace, warn: Warn) -> list[Entry]:
    """Picks up new decisions from MLflow, and gives the queue."""
    entries = read_queue(Store(workspace.mlflow))
    for entry in entries:
        for problem in entry.problems:
            warn(problem)
    library = Library(workspace.library)
    held = {rule.id for rule in library.rules()} if entries else set()
    approved = [
        entry for entry in entries if entry.status == APPROVED and entry.rule and entry.id not in held
    ]
    rejected = [entry for entry in entries if entry.status == REJECTED and entry.id in held]
    if approved or rejected:
        library.change(
            add=[entry.rule for entry in approved if entry.rule],
            remove={entry.id for entry in rejected},
            who="MLflow",
            why="decided by the tag review",
            run=" ".join(run for entry in (*approved, *rejected) for run in entry.runs),
        )
    return entries
