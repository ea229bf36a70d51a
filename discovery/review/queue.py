"""The queue: one run for each candidate, whose tag `review` holds a person's decision."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from discovery.review.store import CANDIDATES, Store
from opgraph.errors import FusemineError
from rule_export.check import load_rules
from rule_export.rules import Rule

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PENDING, APPROVED, REJECTED = "pending", "approved", "rejected"
REVIEW_TAG = "review"
ID_PARAM = "rule_id"
"""A param, because MLflow lets tags and run names be edited."""
OUTDATED_TAG = "outdated"
"""Says why a later discovery no longer proposes the rule."""
RULE_FILE = "rule.txt"
"""An artifact, because MLflow cuts long params and tags short."""

_VIEW = "review"
_VIEW_METRICS = ("speedup", "peak_memory", "precision", "support", "coverage", "worst_speedup", "rank")
_VIEW_PARAMS = ("pattern", "guard", ID_PARAM)


@dataclass(frozen=True)
class Entry:
    id: str
    status: str
    rule: Rule | None
    """None if no run holds a text that hashes to `id`."""
    metrics: Mapping[str, float]
    runs: tuple[str, ...]
    """Two discoveries at once may each have queued it."""
    problems: tuple[str, ...]
    outdated: str = ""


def read_queue(store: Store) -> list[Entry]:
    """Best first. Without a store it is empty, and MLflow is not even imported."""
    if not store.exists():
        return []
    with store.client() as client:
        return [_entry(rule_id, runs) for rule_id, runs in runs_by_id(client).items()]


def record_decision(store: Store, runs: Iterable[str], status: str) -> None:
    with store.client() as client:
        for run in runs:
            client.set_tag(run, REVIEW_TAG, status)


def queue_path(store: Store) -> str:
    """What follows a server's address to open the queue. Saves the view that it names."""
    # The page's own names for columns; its `state` is JSON within JSON.
    columns = [
        f"tags.`{REVIEW_TAG}`",
        f"tags.`{OUTDATED_TAG}`",
        *(f"metrics.`{name}`" for name in _VIEW_METRICS),
        *(f"params.`{name}`" for name in _VIEW_PARAMS),
    ]
    state = {
        "selectedColumns": columns,
        "columnOrder": columns,
        "orderByKey": "metrics.`rank`",
        "orderByAsc": True,
    }
    view = {"name": "Review queue", "createdAt": 0, "state": json.dumps(state)}
    with store.client() as client:
        experiment = store.experiment(client, CANDIDATES)
        client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={_VIEW}"


def runs_by_id(client: MlflowClient) -> dict[str, list[Run]]:
    found = defaultdict(list)
    for run in _runs(client):
        if ID_PARAM in run.data.params:
            found[run.data.params[ID_PARAM]].append(run)
    return dict(found)


def rule_file(run: Run) -> Path:
    """Not through the client, which remembers places by run id, and so mixes up a store and its copy."""
    return Path(unquote(urlsplit(run.info.artifact_uri).path, errors="surrogateescape"), RULE_FILE)


def status_of(runs: Sequence[Run]) -> str:
    """Where runs disagree, the rejection stands."""
    decisions = set(map(_decision, runs))
    return next((status for status in (REJECTED, APPROVED) if status in decisions), PENDING)


def _decision(run: Run) -> str:
    return str(run.data.tags.get(REVIEW_TAG, "")).strip().lower()


def _runs(client: MlflowClient) -> Iterator[Run]:
    experiment = client.get_experiment_by_name(CANDIDATES)
    token = None
    while experiment and experiment.lifecycle_stage == "active":
        page = client.search_runs([experiment.experiment_id], order_by=["metrics.rank"], page_token=token)
        yield from page
        if not (token := page.token):
            return


def _entry(rule_id: str, runs: Sequence[Run]) -> Entry:
    rule, problems = None, []
    for run in runs:
        if _decision(run) not in ("", PENDING, APPROVED, REJECTED):
            problems.append(
                f"rule {rule_id}: its MLflow tag {REVIEW_TAG} is {run.data.tags[REVIEW_TAG]!r}, "
                f"which decides nothing; set it to {APPROVED} or {REJECTED}"
            )
        try:
            rule = rule or _checked_rule(run, rule_id)
        except FusemineError as error:
            problems.append(f"rule {rule_id} cannot be approved: {error}")
    run_ids = tuple(run.info.run_id for run in runs)
    outdated = runs[0].data.tags.get(OUTDATED_TAG, "")
    return Entry(rule_id, status_of(runs), rule, runs[0].data.metrics, run_ids, tuple(problems), outdated)


def _checked_rule(run: Run, rule_id: str) -> Rule:
    rules = load_rules(rule_file(run))
    if [rule.id for rule in rules] != [rule_id]:
        raise FusemineError(f"{rule_file(run)}: was changed, and no longer has that id")
    return rules[0]
