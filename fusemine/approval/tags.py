"""Keeps a run's tags from undoing what has since happened to the library.

A tag has no date. So each run notes the versions that its tag has been brought into line with, and a
decision counts only once the run has seen the last change to its rule.
"""

from __future__ import annotations

from collections.abc import Sequence

from discovery.review.queue import Entry
from discovery.review.run_tags import APPROVED, PENDING, REJECTED, REVIEW_TAG, REVOKED
from rule_export.language.ast import Rule
from rule_export.library.versions import APPROVE, REJECT, ROLLBACK, Version

GUARD_TAG = "guard"
"""Where a reviewer types a new guard."""
EDITED_FROM_TAG, EDITED_AS_TAG = "edited_from", "edited_as"
WHO_TAG, WHY_TAG = "reviewer", "reason"

_SEEN_TAG = "mlflow.fusemine.seen"
"""MLflow's pages hide the tags that start with its name."""
_MOST_SEEN = 100


def last_changes(versions: Sequence[Version]) -> dict[str, Version]:
    """By rule id, the last version that added, removed or rejected it."""
    return {rule_id: v for v in versions for rule_id in (*v.added, *v.removed, *v.rejected)}


def catching_up(entry: Entry, change: Version | None) -> dict[str, str]:
    """The tags to set, if the rule's last change is news to its runs."""
    seen = entry.tags.get(_SEEN_TAG, "").split()
    # A version's time is cut to the second.
    if change is None or change.name in seen or entry.queued_at > change.seconds + 1:
        return {}
    if change.kind in (APPROVE, REJECT, "") and not set(entry.runs).isdisjoint(change.run.split()):
        return {}
    tags = {_SEEN_TAG: " ".join([*seen[-_MOST_SEEN:], change.name])}
    if entry.id in change.added:
        # Only a rollback overrules a rejection, and a mistyped tag stays to be reported.
        is_due = change.kind == ROLLBACK or (entry.status in (PENDING, REVOKED) and not entry.problems)
        return tags | ({REVIEW_TAG: APPROVED} if is_due else {})
    if entry.status == REJECTED:
        return tags
    return tags | {REVIEW_TAG: REJECTED if change.kind in (REJECT, "") else REVOKED}


def replaced_by(entry: Entry, entries: Sequence[Entry]) -> frozenset[Rule]:
    """The rules that leave the library as this rule enters: what it is an edit of, or succeeds."""
    by_id = {each.id: each for each in entries}
    found = {each.id for each in entries if each.outdated == f"replaced by {entry.id}"}
    edit: Entry | None = entry
    while edit and (original := edit.tags.get(EDITED_FROM_TAG)) and original not in found:
        found.add(original)
        edit = by_id.get(original)
    return frozenset(each.rule for each in entries if each.rule and each.id in found - {entry.id})
