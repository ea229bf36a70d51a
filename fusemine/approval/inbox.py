"""Keeps the queue's tags and the library in line, so that each decision acts once, on one library.

All branches of a repository share one queue, and each has its own library. A changed tag is a decision on
the library that is checked out. It waits in the ledger until that library has it. A changed library
changes the tags, unless they are a team's, which speak for many libraries.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy

from discovery.gates.result import all_passed
from discovery.review.mlflow_store import Store
from discovery.review.queue import Entry, read_queue, record_gates, set_tags
from discovery.review.ranking import rank_queue
from discovery.review.run_tags import (
    APPROVED,
    DECIDED_TAG,
    NEW_EVIDENCE_TAG,
    PENDING,
    REJECTED,
    REVIEW_TAG,
    REVOKED,
    VERSION_TAG,
)
from fusemine.approval.ledger import Track, Waiting, read_ledger, write_ledger
from fusemine.approval.tags import GUARD_TAG, WHO_TAG, WHY_TAG, catching_up, last_changes
from fusemine.terminal import console
from fusemine.workspace.git import NO_BRANCH, branch_of, user
from fusemine.workspace.workspace import Workspace
from rule_export.library.library import Library
from rule_export.library.versions import REJECT


@contextmanager
def opened_inbox(workspace: Workspace, run: str = "") -> Iterator[Inbox]:
    """For one process at a time. It holds the whole queue, or only the rule of `run`."""
    store, path = Store(workspace.mlflow), workspace.mlflow / "decisions.json"
    workspace.create()
    with store.locked("decisions"):
        tracks = read_ledger(path)
        before = deepcopy(tracks)
        try:
            yield Inbox(workspace, tracks, run)
        finally:
            if tracks != before:
                write_ledger(path, tracks)


class Inbox:
    def __init__(self, workspace: Workspace, tracks: dict[str, Track], run: str) -> None:
        self._store, self._library = Store(workspace.mlflow), Library(workspace.library)
        self._tracks, self._run = tracks, run
        self.branch = branch_of(workspace)
        self._read_library()
        self._entries: list[Entry] | None = None

    @property
    def entries(self) -> list[Entry]:
        if self._entries is None:
            self._entries = read_queue(self._store, self._run)
        return self._entries

    def waiting(self, entry: Entry) -> Waiting | None:
        """The decision that waits for this library."""
        waiting = self._tracks[entry.id].waiting if entry.id in self._tracks else {}
        return waiting.get(self.branch) or waiting.get(NO_BRANCH)

    def waiting_elsewhere(self, entry: Entry) -> Mapping[str, Waiting]:
        waiting = self._tracks[entry.id].waiting
        return {branch: each for branch, each in waiting.items() if branch not in (self.branch, NO_BRANCH)}

    def record(self, entry: Entry) -> tuple[str, str]:
        """Who made the waiting decision, and why. MLflow does not know who set a tag."""
        waiting = self.waiting(entry)
        assert waiting
        return waiting.who or f"MLflow, picked up by {user()}", waiting.why or f"{waiting.status} in MLflow"

    def notice(self, asked: Collection[str] = ()) -> None:
        """Reads new decisions. The tags of the rules that are `asked` are decisions even if unchanged."""
        for entry in self.entries:
            self._catch_up(entry, entry.id in asked)
        for entry in self.entries:
            self._notice(entry, entry.id in asked)
        self._show()

    def settle(self) -> None:
        """Takes the waiting rejections to the library, and closes the approvals that it holds."""
        for entry in self.entries:
            if waiting := self.waiting(entry):
                waiting.who = entry.tags.get(WHO_TAG, waiting.who)
                waiting.why = entry.tags.get(WHY_TAG, waiting.why)
        self._reject([entry for entry in self.entries if self._waits_for(entry, REJECTED)])
        for entry in self.entries:
            if self._waits_for(entry, APPROVED) and entry.id in self.held and GUARD_TAG not in entry.tags:
                self._close(entry)
        self._show()
        if rank_queue(self._store, self.entries, self.held):
            self._entries = None

    def pass_on(self, original: Entry, edit: Entry) -> None:
        """The approval that waits for `original` was given to its edit."""
        waiting = self.waiting(original)
        assert waiting
        self._close(original)
        self._tracks[edit.id].waiting[self.branch] = waiting
        self._tag(edit, APPROVED)
        record_gates(self._store, edit.runs, ())
        if original.id not in self.held:
            self._tag(original, PENDING)

    def _read_library(self) -> None:
        self.held = {rule.id for rule in self._library.rules()}
        self._changes = last_changes(self._library.versions())

    def _waits_for(self, entry: Entry, status: str) -> bool:
        return (waiting := self.waiting(entry)) is not None and waiting.status == status

    def _in_library(self, entry: Entry) -> str:
        """The status by the library alone."""
        if entry.id in self.held:
            return APPROVED
        change = self._changes.get(entry.id)
        if change is None or entry.id in change.added:
            return PENDING
        return REJECTED if change.kind == REJECT else REVOKED

    def _catch_up(self, entry: Entry, is_asked: bool) -> None:
        track = self._tracks.get(entry.id) or self._first_sight(entry)
        self._tracks[entry.id] = track
        if track.branch != self.branch:
            self._switch(entry, track, is_asked)
        tags = catching_up(entry, self._changes.get(entry.id))
        # The decision goes first: a run that had seen the change, yet kept its old tag, would undo it.
        if (status := tags.pop(REVIEW_TAG, None)) and not is_asked:
            if status != APPROVED:
                self._close(entry)
            self._tag(entry, status)
        self._set(entry, tags)

    def _first_sight(self, entry: Entry) -> Track:
        """A decision counts as new unless the run shows that a library has had it."""
        standing, change = self._in_library(entry), self._changes.get(entry.id)
        if entry.status == REJECTED and entry.id not in self.held and entry.is_finished:
            if record := ": ".join(filter(None, map(entry.tags.get, (WHO_TAG, WHY_TAG)))):
                self._set(entry, {DECIDED_TAG: f"{REJECTED} by {record}", WHO_TAG: None, WHY_TAG: None})
            return Track(REJECTED, standing, self.branch)
        has_passed = entry.gates and all_passed(entry.gates) and not change and not self._store.team
        if entry.status == APPROVED and (entry.id in self.held or has_passed):
            return Track(APPROVED, APPROVED, self.branch)
        return Track(PENDING, standing, self.branch)

    def _switch(self, entry: Entry, track: Track, is_asked: bool) -> None:
        """Puts aside what the tags say of the last branch."""
        left, track.branch = track.branch, self.branch
        if NO_BRANCH in (left, self.branch) or self._store.team:
            return
        if (waiting := track.waiting.get(left)) and not is_asked and entry.status == track.tag:
            waiting.who, waiting.why = (
                entry.tags.get(WHO_TAG, waiting.who),
                entry.tags.get(WHY_TAG, waiting.why),
            )
        self._forget_record(entry, waiting)
        if entry.gates:
            track.gates[left] = list(entry.gates)
        gates = track.gates.pop(self.branch, entry.gates if entry.id in self.held else ())
        if tuple(gates) != entry.gates:
            record_gates(self._store, entry.runs, gates)
            self._entries = None

    def _notice(self, entry: Entry, is_asked: bool) -> None:
        track = self._tracks[entry.id]
        if entry.is_mistyped:
            return
        is_news = entry.status != self._in_library(entry) or GUARD_TAG in entry.tags
        if entry.status != track.tag or (is_asked and is_news and not self._waits_for(entry, entry.status)):
            tags = dict(entry.tags)
            if earlier := self.waiting(entry):
                earlier.who, earlier.why = (
                    earlier.who or tags.get(WHO_TAG, ""),
                    earlier.why or tags.get(WHY_TAG, ""),
                )
                tags = {
                    name: value for name, value in tags.items() if value not in (earlier.who, earlier.why)
                }
                self._reject([entry] if earlier.status == REJECTED else [])
                self._close(entry)
            if entry.status in (APPROVED, REJECTED):
                track.waiting[self.branch] = Waiting(
                    entry.status, tags.get(WHO_TAG, ""), tags.get(WHY_TAG, "")
                )
            was_deleted = (track.tag, entry.status) == (
                APPROVED,
                PENDING,
            ) and NEW_EVIDENCE_TAG not in entry.tags
            track.tag = entry.status
            if was_deleted and entry.id in self.held:
                self._tag(entry, APPROVED)
        if entry.status != APPROVED and not all_passed(entry.gates):
            record_gates(self._store, entry.runs, ())  # So that a new approval runs them.
            self._entries = None

    def _reject(self, entries: Sequence[Entry]) -> None:
        by_record: defaultdict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in entries:
            if not self._store.team or self._in_library(entry) != REJECTED:  # Or else a colleague logged it.
                by_record[self.record(entry)].append(entry)
        for (who, why), alike in by_record.items():
            ids = {entry.id for entry in alike}
            runs = " ".join(run for entry in alike for run in entry.runs)
            version = self._library.change(reject=ids, who=who, why=why, run=runs)
            if dropped := sorted(ids & self.held):
                console.note(f"Library version {version} drops what was rejected: {', '.join(dropped)}.")
        if by_record:
            self._read_library()
        for entry in entries:
            self._close(entry)

    def _close(self, entry: Entry) -> None:
        waiting = self._tracks[entry.id].waiting
        for branch in (self.branch, NO_BRANCH):
            self._forget_record(entry, waiting.pop(branch, None))

    def _forget_record(self, entry: Entry, waiting: Waiting | None) -> None:
        """A name or a reason that stayed would be taken for that of the next decision."""
        record = {WHO_TAG: waiting.who, WHY_TAG: waiting.why} if waiting else {}
        self._set(entry, {name: None for name, value in record.items() if entry.tags.get(name) == value})

    def _show(self) -> None:
        for entry in self.entries:
            track, waiting = self._tracks[entry.id], self.waiting(entry)
            standing = waiting.status if waiting else self._in_library(entry)
            if entry.is_mistyped:
                continue
            has_changed, track.standing = standing != track.standing, standing
            if not self._store.team and (has_changed or standing == APPROVED) and entry.status != standing:
                self._tag(entry, standing)
            change = self._changes.get(entry.id)
            if not waiting and change and track.tag == standing:
                record = {DECIDED_TAG: f"{standing} by {change.who}: {change.why}"} if change.who else {}
                self._set(entry, {VERSION_TAG: f"{standing} {change.number}", **record})
            elif has_changed and not self._store.team:
                self._set(entry, {DECIDED_TAG: None, VERSION_TAG: None})

    def _tag(self, entry: Entry, status: str) -> None:
        set_tags(self._store, entry.runs, {REVIEW_TAG: None if status == PENDING else status})
        self._tracks[entry.id].tag, self._entries = status, None

    def _set(self, entry: Entry, tags: Mapping[str, str | None]) -> None:
        if any(entry.tags.get(name) != value for name, value in tags.items()):
            set_tags(self._store, entry.runs, tags)
            self._entries = None
