"""Tells a discovery which rules were turned down, and queues again those that it has new evidence for."""

from __future__ import annotations

from collections.abc import Mapping

from discovery.feedback.rejected_rules import RejectedRule
from discovery.review import queue
from discovery.review.mlflow_store import Store
from discovery.review.run_tags import REJECTED, REVOKED
from fusemine.approval.rules_in_use import list_rules
from fusemine.workspace.workspace import Workspace
from rule_export.library.library import Library
from rule_export.library.versions import REVOKE


def turned_down(workspace: Workspace) -> list[RejectedRule]:
    """A rule that a rollback took out counts as rejected: a person chose that, and no measurement."""
    listed = list_rules(workspace, lambda _: None, gates=False)
    if not (out := [item for item in listed if item.status in (REJECTED, REVOKED)]):
        return []
    scored_at = {entry.id: entry.scored_at for entry in queue.read_queue(Store(workspace.mlflow))}
    removals = {key: v for v in Library(workspace.library).versions() for key in (*v.removed, *v.rejected)}
    found = []
    for item in out:
        removal = removals.get(item.rule.id)
        lost = item.status == REVOKED and removal is not None and removal.kind == REVOKE
        # A version's date is rounded down to the second.
        since = max(scored_at.get(item.rule.id, 0), removal.seconds + 1 if removal else 0)
        found.append(RejectedRule(item.rule, lost, since, item.metrics.get("speedup")))
    return found


def reopen(workspace: Workspace, evidence: Mapping[str, str]) -> None:
    """`evidence` is by rule id."""
    store = Store(workspace.mlflow)
    for entry in queue.read_queue(store) if evidence else ():
        if entry.id in evidence:
            queue.reopen(store, entry.runs, evidence[entry.id])
