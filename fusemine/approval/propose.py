"""Queues the rules that people write: an edited guard, or the rules of a file."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from discovery.gates.score_rule import Original, scored, with_guard
from discovery.metrics.results import Candidate
from discovery.mining.mine import Mining, mine
from discovery.review.attachments import LABELS_FILE, judging_keys
from discovery.review.log_runs import queue_candidate
from discovery.review.mlflow_store import Store
from discovery.review.queue import read_queue
from discovery.review.run_tags import PENDING
from discovery.review.sites import Sites
from fusemine.approval.run_gates import labels_for
from fusemine.approval.tags import EDITED_FROM_TAG
from fusemine.workspace.mined_models import last_mined
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from rule_export.language.ast import Rule
from rule_export.library.library import Library

_SUFFIX = "_edited"


def edited_rule(rule: Rule, guard: str) -> Rule:
    try:
        return replace(with_guard(rule, guard), name=rule.name.removesuffix(_SUFFIX) + _SUFFIX)
    except FusemineError as error:
        raise FusemineError(f"the new guard of rule {rule.id}: {error}") from error


def edit_guard(workspace: Workspace, rule: Rule, guard: str) -> Candidate:
    """The edit is a candidate with an id of its own. Once it passes its gates, it replaces `rule`."""
    edited = edited_rule(rule, guard)
    if edited.id == rule.id:
        raise FusemineError(f"the new guard of rule {rule.id} is the one that it has; change a condition")
    return queue_rules(workspace, [edited], _original(Store(workspace.mlflow), rule))[0]


def queue_rules(
    workspace: Workspace, rules: Sequence[Rule], original: Original | None = None
) -> list[Candidate]:
    """Scores them on the labels and the last discovery's models. One that is queued keeps its page."""
    workspace.create()
    targets = {rule.target for rule in rules}
    labelled = {target: labels_for(workspace, target) for target in targets}
    mining = {target: _last_mining(workspace, target) for target in targets}
    candidates = [scored(rule, labelled[rule.target], mining[rule.target], original) for rule in rules]
    tags = {EDITED_FROM_TAG: original.rule.id} if original else {}
    store, library = Store(workspace.mlflow), Library(workspace.library).rules()
    others = [entry.rule for entry in read_queue(store) if entry.rule and entry.status == PENDING]
    # An edit takes its original's place.
    library, others = (
        [r for r in some if not original or r.id != original.rule.id] for some in (library, others)
    )
    proposed = [*others, *(candidate.rule for candidate in candidates)]
    sites = {target: Sites(mined, library, proposed) for target, mined in mining.items() if mined}
    for candidate in candidates:
        target = candidate.rule.target
        queue_candidate(store, candidate, labelled[target].device, tags, sites.get(target), library)
    return candidates


def _original(store: Store, rule: Rule) -> Original:
    if not (entry := next((entry for entry in read_queue(store) if entry.id == rule.id), None)):
        return Original(rule, None, None)
    with store.client() as client:
        labels = store.read(client.get_run(entry.runs[0]), LABELS_FILE)
    return Original(rule, entry.metrics.get("coverage"), judging_keys(labels) if labels else None)


def _last_mining(workspace: Workspace, target: str) -> Mining | None:
    if not (models := last_mined(workspace)):
        return None
    with workspace.cache() as cache, suppress(FusemineError):
        return mine([model.path for model in models], models[0].dims, target=target, cache_dir=cache)
    return None
