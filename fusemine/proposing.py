"""Queues the rules that people write: an edited guard, or the rules of a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from discovery.gates.rescoring import scored, with_guard
from discovery.results import Candidate
from discovery.review.runs import queue_candidate
from discovery.review.store import Store
from fusemine.gating import labels_for
from fusemine.tags import EDITED_FROM_TAG
from fusemine.workspace import Workspace
from opgraph.errors import FusemineError
from rule_export.rules import Rule

_SUFFIX = "_edited"


def edit_guard(workspace: Workspace, rule: Rule, guard: str) -> Candidate:
    """The edit is a candidate with an id of its own. Once it passes its gates, it replaces `rule`."""
    try:
        edited = replace(with_guard(rule, guard), name=rule.name.removesuffix(_SUFFIX) + _SUFFIX)
    except FusemineError as error:
        raise FusemineError(f"the new guard of rule {rule.id}: {error}") from error
    if edited.id == rule.id:
        raise FusemineError(f"the new guard of rule {rule.id} is the one that it has; change a condition")
    return propose(workspace, [edited], {EDITED_FROM_TAG: rule.id})[0]


def propose(workspace: Workspace, rules: Sequence[Rule], tags: Mapping[str, str]) -> list[Candidate]:
    """Scores them on the labels. One that is queued already stays as it is."""
    workspace.create()
    labelled = {target: labels_for(workspace, target) for target in {rule.target for rule in rules}}
    candidates = [scored(rule, labelled[rule.target]) for rule in rules]
    for candidate in candidates:
        queue_candidate(Store(workspace.mlflow), candidate, labelled[candidate.rule.target].device, tags)
    return candidates
