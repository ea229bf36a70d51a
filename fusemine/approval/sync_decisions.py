"""How decisions reach the library: from MLflow's tags, through the gates, as versions."""

from __future__ import annotations

import fcntl
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from discovery.gates.result import APPROVAL, GateResult, Results, all_passed
from discovery.review.mlflow_store import Store
from discovery.review.queue import Entry, read_queue, record_gates, set_tags
from discovery.review.run_tags import APPROVED, PENDING
from fusemine.approval.inbox import Inbox, opened_inbox
from fusemine.approval.tags import EDITED_AS_TAG, GUARD_TAG, replaced_by
from fusemine.terminal import console
from fusemine.workspace.git import branch_of, user
from fusemine.workspace.starter_rules import starter_rules
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from rule_export.language.ast import Rule
from rule_export.library.library import Library
from rule_export.library.versions import REVOKE

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Decision:
    rule: Rule
    who: str
    why: str
    runs: tuple[str, ...] = ()
    replaces: frozenset[Rule] = frozenset()


def update_library(
    workspace: Workspace, warn: Warn, gates: bool = True, asked: Collection[str] = ()
) -> list[Entry]:
    """Picks up new decisions and edits from MLflow, and gives the queue. Without `gates`, approvals wait.

    The tags of the rules whose ids are `asked` count as new decisions, even if they have not changed.
    """
    store = Store(workspace.mlflow)
    if not store.exists():
        return []
    is_read_only = workspace.root.exists() and not os.access(workspace.root, os.W_OK)
    if is_read_only or not workspace.root.exists():
        entries = read_queue(store)
        if is_read_only or all(entry.status == PENDING for entry in entries):
            return entries
    with _settled(workspace, asked) as inbox:
        entries, has_work = inbox.entries, gates and bool(_approvals(inbox))
    if has_work or any(GUARD_TAG in entry.tags for entry in entries):
        with _turn(Library(workspace.library)):
            _queue_edits(workspace, warn)
            with _settled(workspace) as inbox:
                approvals = _approvals(inbox) if gates else []
            admit(workspace, approvals, warn)
            with _settled(workspace) as inbox:
                entries = inbox.entries
    for entry in entries:
        for problem in entry.problems:
            warn(problem)
        if gates and entry.status == APPROVED and entry.id not in inbox.held and not all_passed(entry.gates):
            warn(held_back(workspace, entry.id, entry.gates))
        for branch, waiting in inbox.waiting_elsewhere(entry).items() if gates else ():
            warn(f"Rule {entry.id} was {waiting.status} on the branch {branch}, and waits for that library.")
    return entries


def notice_decision(workspace: Workspace, run: str) -> None:
    """Binds a decision to the library as it is made. Its name and reason may still follow."""
    with opened_inbox(workspace, run) as inbox:
        inbox.notice({entry.id for entry in inbox.entries})


def settle_decisions(workspace: Workspace) -> bool:
    """Takes rejections to the library at once. Gives whether any approval waits for the gates."""
    with _settled(workspace) as inbox:
        return any(_is_approved(inbox, entry) for entry in inbox.entries)


def admit(workspace: Workspace, approvals: Sequence[Decision], warn: Warn) -> Results:
    """Runs the gates, and adds the rules that pass. An edit waits for the rule that it replaces."""
    if not approvals:
        return {}
    from fusemine.approval.run_gates import run_gates

    ids = {each.rule.id for each in approvals}
    now = [each for each in approvals if ids.isdisjoint(old.id for old in each.replaces)] or approvals
    store, library = Store(workspace.mlflow), Library(workspace.library)
    before, branch = library.rules(), branch_of(workspace)
    console.note(f"Running the gates on {console.count(len(now), 'approved rule')}.")
    replaces = {each.rule.id: each.replaces for each in now}
    results = run_gates(workspace, [each.rule for each in now], before, replaces, warn)
    for each in now:
        results[each.rule.id] = (GateResult(APPROVAL, True, f"by {each.who}"), *results[each.rule.id])
    with _settled(workspace) as inbox:
        if inbox.branch != branch:
            raise FusemineError(
                f"{workspace.root}: the branch changed while the gates ran; run this again there"
            )
        # Someone may have decided otherwise meanwhile.
        waiting = {each.rule.id for each in _approvals(inbox)}
        standing = [each for each in now if each.rule.id in waiting or not each.runs]
        for (who, why), passed in _by_record([d for d in standing if all_passed(results[d.rule.id])]).items():
            gone = {old.id for each in passed for old in each.replaces} & {rule.id for rule in before}
            runs = [run for each in passed for run in each.runs]
            version = library.change(
                add=[each.rule for each in passed], remove=gone, who=who, why=why, run=" ".join(runs)
            )
            instead = f", in place of {', '.join(sorted(gone))}" if gone else ""
            console.note(f"Library version {version} adds {console.count(len(passed), 'rule')}{instead}.")
        for each in (each for each in standing if each.runs):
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


@contextmanager
def _settled(workspace: Workspace, asked: Collection[str] = ()) -> Iterator[Inbox]:
    with opened_inbox(workspace) as inbox:
        inbox.notice(asked)
        inbox.settle()
        yield inbox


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


def _queue_edits(workspace: Workspace, warn: Warn) -> None:
    """An approval that was given while the page showed an edited guard is that of the edit."""
    store = Store(workspace.mlflow)
    for entry in read_queue(store):
        if GUARD_TAG not in entry.tags or not entry.rule:
            continue
        from fusemine.approval.propose import edit_guard, edited_rule

        try:
            if edited_rule(entry.rule, entry.tags[GUARD_TAG]).id == entry.id:
                set_tags(store, entry.runs, {GUARD_TAG: None})
                continue
            edit_id = edit_guard(workspace, entry.rule, entry.tags[GUARD_TAG]).rule.id
        except FusemineError as error:
            warn(f"The MLflow tag {GUARD_TAG} changed nothing, and no approval counts beside it: {error}")
            continue
        with _settled(workspace) as inbox:
            original, edit = (next(e for e in inbox.entries if e.id == key) for key in (entry.id, edit_id))
            if is_approved := _is_approved(inbox, original):
                inbox.pass_on(original, edit)
            set_tags(store, entry.runs, {GUARD_TAG: None, EDITED_AS_TAG: edit_id})
        state = "takes its approval" if is_approved else "needs its own approval"
        console.note(f"The edit of rule {entry.id} is queued as {edit_id}, and {state}.")


def _approvals(inbox: Inbox) -> list[Decision]:
    return [
        Decision(entry.rule, *inbox.record(entry), entry.runs, replaced_by(entry, inbox.entries))
        for entry in inbox.entries
        if entry.rule and entry.id not in inbox.held and _is_approved(inbox, entry)
        if GUARD_TAG not in entry.tags and not entry.is_misshown
    ]


def _is_approved(inbox: Inbox, entry: Entry) -> bool:
    """A failure stands until someone asks again, or a rule could slip in as the library changes."""
    waiting = inbox.waiting(entry)
    return bool(waiting and waiting.status == entry.status == APPROVED and not _has_failed(entry.gates))


def _has_failed(results: Collection[GateResult]) -> bool:
    return any(result.passed is False for result in results)


def _by_record(decisions: Sequence[Decision]) -> dict[tuple[str, str], list[Decision]]:
    found = defaultdict(list)
    for each in decisions:
        found[each.who, each.why].append(each)
    return dict(sorted(found.items()))
