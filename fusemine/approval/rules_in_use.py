"""A workspace's rules: the queue and the library as one list, with MLflow's decisions picked up."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from discovery.gates.result import GateResult, all_passed
from discovery.review.mlflow_store import Store
from discovery.review.queue import Entry, record_decision, record_gates, set_tags
from discovery.review.run_tags import APPROVED, COMPILERS_TAG, PENDING, REJECTED, REVOKED
from fusemine.approval.sync_decisions import Decision, Warn, admit, held_back, revoke, update_library
from fusemine.approval.tags import WHO_TAG, WHY_TAG, last_changes
from fusemine.terminal.console import count
from fusemine.workspace.git import user
from fusemine.workspace.starter_rules import starter_rules
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from opgraph.targets import TARGETS
from rule_export.language.ast import Rule
from rule_export.library.library import Library
from rule_export.library.versions import REVOKE, ROLLBACK
from rule_export.lint import check

__all__ = [
    "Listed",
    "RulesInUse",
    "Warn",
    "approved_rules",
    "decide",
    "find_rules",
    "list_rules",
    "load_rules",
    "revoke",
    "rules_in_use",
    "update_library",
]


@dataclass(frozen=True)
class Listed:
    rule: Rule
    status: str
    """`approved` only once it is in the library. While a gate holds it back, it is `pending`."""
    metrics: Mapping[str, float]
    runs: tuple[str, ...]
    """Its MLflow runs. A rule that came with the library's file has none."""
    outdated: str = ""
    """Why the last discovery no longer proposes it."""
    gates: tuple[GateResult, ...] = ()
    revoked_at: float = 0
    """Seconds since 1970."""
    already_in: str = ""
    """The other compilers that make its fusions."""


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
    workspace: Workspace,
    rules_file: Path | None = None,
    starter: bool = True,
    warn: Warn = warnings.warn,
    compiler: str = "",
) -> RulesInUse:
    """A file's rules alone, or else the library's over the starter rules. They may be for any target.

    The starter rules are those for the kernels of `compiler`, or without one for ours.
    """
    if rules_file:
        rules = check.load_rules(rules_file)
        return RulesInUse(tuple(rules), (), f"{count(len(rules), 'rule')} from {rules_file}")
    rules = approved_rules(workspace, warn)
    revoked = Library(workspace.library).revoked_starters()
    own = (rule for rule in (starter_rules() if starter else ()) if TARGETS[rule.target].compiler == compiler)
    beneath = tuple(rule for rule in own if rule.id not in revoked)
    layers = (
        f"{count(len(rules), 'approved rule')} from the library, and {count(len(beneath), 'starter rule')}"
    )
    return RulesInUse(tuple(rules), beneath, layers)


def list_rules(workspace: Workspace, warn: Warn, gates: bool = True) -> list[Listed]:
    """The queue, best first, and then any rules that only the library or its history has."""
    entries = update_library(workspace, warn, gates)
    library = Library(workspace.library)
    held = {rule.id: rule for rule in library.rules()}
    revoked = {item.rule.id: item for item in _revoked(library) if item.rule.id not in held}
    listed = []
    for entry in entries:
        revoked_at = revoked.pop(entry.id).revoked_at if entry.id in revoked else 0
        if entry.id in held:
            listed.append(_listed(entry, held.pop(entry.id), APPROVED))
        elif entry.rule:
            status = PENDING if entry.status == APPROVED else entry.status
            listed.append(_listed(entry, entry.rule, status, revoked_at * (status == REVOKED)))
    return [*listed, *(Listed(rule, APPROVED, {}, ()) for rule in held.values()), *revoked.values()]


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


def decide(
    workspace: Workspace, prefixes: Iterable[str], status: str, warn: Warn, reason: str = ""
) -> list[Listed]:
    """Records the decision for all the rules, or for none. Gives them as they stand after the gates."""
    chosen = find_rules(list_rules(workspace, lambda _: None, gates=False), prefixes)
    store, library = Store(workspace.mlflow), Library(workspace.library)
    who, why = user(), reason or f"{status} on the command line"
    changing = [item for item in chosen if item.status != status]
    # The tags come first: if this is cut short, the next command brings the library into line with them.
    if runs := [run for item in changing for run in item.runs]:
        if status == APPROVED:
            record_gates(store, runs, ())
        set_tags(store, runs, {WHO_TAG: who, WHY_TAG: why})
        record_decision(store, runs, status)
        update_library(workspace, lambda _: None, gates=False, asked={item.rule.id for item in changing})
    results = {}
    if status == REJECTED:
        library.change(reject={item.rule.id for item in changing if not item.runs}, who=who, why=why)
    else:
        unqueued = (item for item in chosen if not item.runs and item.status != APPROVED)
        results = admit(workspace, [Decision(item.rule, who, why) for item in unqueued], warn)
    for rule_id, gates in results.items():
        if not all_passed(gates):
            warn(held_back(workspace, rule_id, gates))
    now = {item.rule.id: item for item in list_rules(workspace, warn)}
    after = (now.get(item.rule.id, replace(item, status=status)) for item in chosen)
    return [replace(item, gates=results.get(item.rule.id, item.gates)) for item in after]


def _listed(entry: Entry, rule: Rule, status: str, revoked_at: float = 0) -> Listed:
    compilers = entry.tags.get(COMPILERS_TAG, "")
    return Listed(rule, status, entry.metrics, entry.runs, entry.outdated, entry.gates, revoked_at, compilers)


def _revoked(library: Library) -> Iterator[Listed]:
    """The rules that a revocation or a rollback took out, as they entered."""
    versions = library.versions()
    changes, starters = last_changes(versions), library.revoked_starters()
    out = {key for key, last in changes.items() if key in last.removed and last.kind in (REVOKE, ROLLBACK)}
    rules = {rule.id: rule for rule in (starter_rules() if starters else ()) if rule.id in starters}
    for version in versions:
        if not out.isdisjoint(version.added):
            with suppress(FusemineError):
                rules |= {rule.id: rule for rule in version.rules() if rule.id in out}
    for key, rule in rules.items():
        yield Listed(rule, REVOKED, {}, (), revoked_at=changes[key].seconds if key in changes else 0)
