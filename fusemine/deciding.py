"""How decisions reach the library: from MLflow's tags, through the gates, as versions."""

from __future__ import annotations

import fcntl
import getpass
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from discovery.gates.results import APPROVAL, GateResult, Results, all_passed
from discovery.review.queue import (
    APPROVED,
    REJECTED,
    REVIEW_TAG,
    Entry,
    read_queue,
    record_gates,
    set_tags,
)
from discovery.review.store import Store
from fusemine import console
from fusemine.starter import starter_rules
from fusemine.tags import GUARD_TAG, WHO_TAG, WHY_TAG, catching_up, last_changes, replaced_by
from fusemine.workspace import Workspace
from opgraph.errors import FusemineError
from rule_export.history import REVOKE
from rule_export.library import Library
from rule_export.rules import Rule

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Decision:
    rule: Rule
    who: str
    why: str
    runs: tuple[str, ...] = ()
    replaces: frozenset[Rule] = frozenset()


def update_library(workspace: Workspace, warn: Warn, gates: bool = True) -> list[Entry]:
    """Picks up new decisions and edits from MLflow, and gives the queue. Without `gates`, approvals wait."""
    store, library = Store(workspace.mlflow), Library(workspace.library)
    entries = read_queue(store)
    for problem in (problem for entry in entries for problem in entry.problems):
        warn(problem)
    if entries and _has_news(entries, library, gates):
        with _turn(library):
            entries = _caught_up(store, library)
            _queue_edits(workspace, entries, warn)
            _take_rejections(store, library, entries)
            approved = _approvals(entries, library) if gates else []
            admit(workspace, [_decision(entry, entries) for entry in approved], warn)
            entries = read_queue(store)
    held = {rule.id for rule in library.rules()} if entries and gates else set()
    for entry in entries if gates else ():
        if entry.status == APPROVED and entry.id not in held and not all_passed(entry.gates):
            warn(held_back(workspace, entry.id, entry.gates))
    return entries


def admit(workspace: Workspace, approvals: Sequence[Decision], warn: Warn) -> Results:
    """Runs the gates, and adds the rules that pass. An edit waits for the rule that it replaces."""
    if not approvals:
        return {}
    from fusemine.gating import run_gates

    ids = {each.rule.id for each in approvals}
    now = [each for each in approvals if ids.isdisjoint(old.id for old in each.replaces)] or approvals
    store, library = Store(workspace.mlflow), Library(workspace.library)
    before = library.rules()
    console.note(f"Running the gates on {console.count(len(now), 'approved rule')}.")
    replaces = {each.rule.id: each.replaces for each in now}
    results = run_gates(workspace, [each.rule for each in now], before, replaces, warn)
    for each in now:
        results[each.rule.id] = (GateResult(APPROVAL, True, f"by {each.who}"), *results[each.rule.id])
    for (who, why), passed in _by_record([d for d in now if all_passed(results[d.rule.id])]).items():
        gone = {old.id for each in passed for old in each.replaces} & {rule.id for rule in before}
        runs = [run for each in passed for run in each.runs]
        version = library.change(
            add=[each.rule for each in passed], remove=gone, who=who, why=why, run=" ".join(runs)
        )
        instead = f", in place of {', '.join(sorted(gone))}" if gone else ""
        console.note(f"Library version {version} adds {console.count(len(passed), 'rule')}{instead}.")
        _forget_record(store, runs)
    for each in (each for each in now if each.runs):
        record_gates(store, each.runs, results[each.rule.id])
    return results | admit(workspace, [each for each in approvals if each not in now], warn)


def revoke(workspace: Workspace, evidence: Mapping[str, str], warn: Warn) -> int:
    """Takes rules out as one version, whose number is returned. `evidence` is by id, of starter rules too."""
    library = Library(workspace.library)
    entries = try_update(workspace, warn, gates=False)
    version = library.change(
        remove=evidence.keys(),
        revoke_starters=evidence.keys() & {rule.id for rule in starter_rules()},
        who=user(),
        why="; ".join(f"{rule_id}: {why}" for rule_id, why in evidence.items()),
        run=" ".join(run for entry in entries if entry.id in evidence for run in entry.runs),
        kind=REVOKE,
    )
    if entries:
        try_update(workspace, warn, gates=False)
    return version


def try_update(workspace: Workspace, warn: Warn, gates: bool = True) -> list[Entry]:
    """For the commands that must work while MLflow is away or the library is damaged."""
    try:
        return update_library(workspace, warn, gates)
    except FusemineError as error:
        warn(f"MLflow and the library were not brought into line: {str(error).splitlines()[0]}")
        return []


def held_back(workspace: Workspace, rule_id: str, results: Collection[GateResult]) -> str:
    lines = [f"Rule {rule_id} is approved, but not in the library:"]
    lines += [f"  {result}" for result in results if not result.passed]
    if _has_failed(results):
        lines.append(f"  To try again: {console.command_line(workspace, 'rules', 'approve', rule_id)}")
    else:
        lines.append("  The approval is kept, and the next command runs the gates again.")
    return "\n".join(lines)


def user() -> str:
    """As git knows them, or else the system."""
    if name := os.environ.get("GIT_AUTHOR_NAME"):
        return name
    with suppress(OSError):
        asked = subprocess.run(
            ["git", "config", "user.name"], capture_output=True, text=True, errors="replace"
        )
        if name := asked.stdout.strip():
            return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


@contextmanager
def _turn(library: Library) -> Iterator[None]:
    """Two commands at once would both run the gates, each against a library that the other changes."""
    library.history.mkdir(parents=True, exist_ok=True)
    with (library.history / "gates.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            console.note("Waiting for another command, which is running the gates.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _has_news(entries: Sequence[Entry], library: Library, gates: bool) -> bool:
    changes, held = last_changes(library.versions()), {rule.id for rule in library.rules()}
    return (gates and bool(_approvals(entries, library))) or any(
        catching_up(entry, changes.get(entry.id))
        or GUARD_TAG in entry.tags
        or (entry.status == REJECTED and entry.id in held)
        or _is_withdrawn(entry)
        for entry in entries
    )


def _caught_up(store: Store, library: Library) -> list[Entry]:
    entries, changes = read_queue(store), last_changes(library.versions())
    news = [(entry, catching_up(entry, changes.get(entry.id))) for entry in entries]
    for entry, tags in news:
        # The decision goes first: a run that had seen the change, yet kept its old tag, would undo it.
        if REVIEW_TAG in tags:
            set_tags(store, entry.runs, {REVIEW_TAG: tags[REVIEW_TAG]})
        if tags:
            set_tags(store, entry.runs, tags)
        if _is_withdrawn(entry):
            record_gates(store, entry.runs, ())
    return read_queue(store) if any(tags for _, tags in news) else entries


def _queue_edits(workspace: Workspace, entries: Sequence[Entry], warn: Warn) -> None:
    for entry in entries:
        if GUARD_TAG in entry.tags and entry.rule:
            from fusemine.proposing import edit_guard

            try:
                edited = edit_guard(workspace, entry.rule, entry.tags[GUARD_TAG]).rule
            except FusemineError as error:
                warn(f"The MLflow tag {GUARD_TAG} changed nothing: {error}")
            else:
                set_tags(Store(workspace.mlflow), entry.runs, {GUARD_TAG: None})
                console.note(
                    f"The edit of rule {entry.id} is queued as {edited.id}, and needs its own approval."
                )


def _take_rejections(store: Store, library: Library, entries: Sequence[Entry]) -> None:
    held = {rule.id for rule in library.rules()}
    rejected = [entry for entry in entries if entry.status == REJECTED and entry.id in held]
    for entry in rejected:
        who, why = _record(entry)
        version = library.change(remove={entry.id}, who=who, why=why, run=" ".join(entry.runs))
        console.note(f"Library version {version} drops rule {entry.id}, which was rejected.")
        _forget_record(store, entry.runs)


def _approvals(entries: Sequence[Entry], library: Library) -> list[Entry]:
    """A failure stands until someone asks again, or a rule could slip in as the library changes."""
    held = {rule.id for rule in library.rules()}
    waiting = (entry for entry in entries if entry.status == APPROVED and entry.id not in held)
    return [entry for entry in waiting if entry.rule and not _has_failed(entry.gates)]


def _has_failed(results: Collection[GateResult]) -> bool:
    return any(result.passed is False for result in results)


def _is_withdrawn(entry: Entry) -> bool:
    """Its failure is then forgotten, so that a new approval runs the gates."""
    return entry.status != APPROVED and not all_passed(entry.gates)


def _decision(entry: Entry, entries: Sequence[Entry]) -> Decision:
    assert entry.rule
    return Decision(entry.rule, *_record(entry), entry.runs, replaced_by(entry, entries))


def _record(entry: Entry) -> tuple[str, str]:
    """MLflow does not know who set a tag."""
    who = entry.tags.get(WHO_TAG) or f"MLflow, picked up by {user()}"
    return who, entry.tags.get(WHY_TAG) or f"{entry.status} in MLflow"


def _forget_record(store: Store, runs: Sequence[str]) -> None:
    """It is in the library's log now, and must not be taken for that of the next decision."""
    if runs:
        set_tags(store, runs, {WHO_TAG: None, WHY_TAG: None})


def _by_record(decisions: Sequence[Decision]) -> dict[tuple[str, str], list[Decision]]:
    found = defaultdict(list)
    for each in decisions:
        found[each.who, each.why].append(each)
    return dict(sorted(found.items()))
