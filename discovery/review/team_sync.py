"""Brings a workspace's own queue to a team's MLflow, and keeps the decisions in the two alike."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from discovery.review.mlflow_store import CANDIDATES, DISCOVERIES, Store
from discovery.review.run_tags import (
    NOTE_TAG,
    PENDING,
    REJECTED,
    REVIEW_TAG,
    page_address,
    retag,
    run_status,
    runs_by_id,
    runs_of,
    status_of,
)
from hostutil.scratch import scratch_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_AGREED = "mlflow.fusemine.agreed."
"""With a hash of a server's address, a tag of the workspace's run: the last status that both had."""
_METRICS_AT_ONCE = 500


def hand_over(store: Store) -> None:
    """Copies the candidates that the team lacks, and each decision that only one side has."""
    if not store.own.exists():
        return
    agreed_tag = _AGREED + hashlib.sha256(store.tracking_uri.encode()).hexdigest()[:12]
    with store.locked("logging"):
        with store.own.client() as own:
            queued, discoveries = runs_by_id(own), list(runs_of(own, DISCOVERIES))
        with store.client() as team:
            shared = runs_by_id(team)
            missing = [runs for rule_id, runs in queued.items() if rule_id not in shared]
            _copy_candidates(store, own, team, missing, discoveries)
            settled = {}
            for rule_id, runs in queued.items():
                theirs = shared.get(rule_id, runs)
                agreed = runs[0].data.tags.get(agreed_tag, PENDING)
                settled[rule_id] = _merged_status(agreed, status_of(runs), status_of(theirs))
                if status_of(theirs) != settled[rule_id]:
                    for run in theirs:
                        retag(team, run, _tag_for(settled[rule_id]))
        with store.own.client() as own:
            for rule_id, runs in queued.items():
                decision = _tag_for(settled[rule_id]) if status_of(runs) != settled[rule_id] else {}
                for run in runs:
                    retag(own, run, {agreed_tag: settled[rule_id], **decision})


def _tag_for(status: str) -> dict[str, str | None]:
    return {REVIEW_TAG: None if status == PENDING else status}


def _merged_status(agreed: str, ours: str, theirs: str) -> str:
    """The side that changed has its way. If both did, a rejection stands, or else the team's word."""
    if ours == agreed:
        return theirs
    return ours if theirs in (agreed, PENDING) or ours == REJECTED else theirs


def _copy_candidates(
    store: Store,
    own: MlflowClient,
    team: MlflowClient,
    missing: Sequence[Sequence[Run]],
    discoveries: Iterable[Run],
) -> None:
    """With the discoveries that their pages link to."""
    chosen = [next((r for r in runs if status_of([r]) == status_of(runs)), runs[0]) for runs in missing]
    notes = "".join(run.data.tags.get(NOTE_TAG, "") for run in chosen)
    moved: dict[str, str] = {}
    for run in (run for run in discoveries if run.info.run_id in notes):
        queues = chosen[0].info.experiment_id, store.experiment(team, CANDIDATES)
        old, new = (f"#/experiments/{experiment}/runs?" for experiment in queues)
        copy = _copy(store, own, team, run, DISCOVERIES, {old: new})
        moved[page_address(run)] = page_address(copy)
    for run in chosen:
        _copy(store, own, team, run, CANDIDATES, moved)


def _copy(
    store: Store, own: MlflowClient, team: MlflowClient, run: Run, experiment: str, moved: dict[str, str]
) -> Run:
    from mlflow.entities import Metric, Param, RunTag

    copy = team.create_run(store.experiment(team, experiment), run_name=run.info.run_name)
    with scratch_folder() as scratch:
        if store.own.repository(run).list_artifacts():
            store.repository(copy).log_artifacts(
                store.own.repository(run).download_artifacts("", str(scratch))
            )
    tags = {name: value for name, value in run.data.tags.items() if not name.startswith(_AGREED)}
    for old, new in {**moved, run.info.run_id: copy.info.run_id}.items():
        tags[NOTE_TAG] = tags.get(NOTE_TAG, "").replace(old, new)
    if experiment == DISCOVERIES:
        metrics = [m for name in run.data.metrics for m in own.get_metric_history(run.info.run_id, name)]
    else:
        metrics = [Metric(name, x, run.info.start_time, 0) for name, x in run.data.metrics.items()]
    for at in range(0, len(metrics), _METRICS_AT_ONCE):
        team.log_batch(copy.info.run_id, metrics[at : at + _METRICS_AT_ONCE])
    # The params make it a candidate, so they come last.
    team.log_batch(copy.info.run_id, tags=[RunTag(*item) for item in tags.items()])
    team.log_batch(copy.info.run_id, params=[Param(*item) for item in run.data.params.items()])
    status = run_status(tags) if experiment == CANDIDATES else "FINISHED"
    team.set_terminated(copy.info.run_id, status, run.info.end_time)
    return copy
