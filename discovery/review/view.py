"""The queue as MLflow shows it: a saved view of the runs that wait for a person, best first."""

from __future__ import annotations

import json

from discovery.review.queue import GATES_TAG, ID_PARAM, REVIEW_TAG, retag, runs_by_id
from discovery.review.store import CANDIDATES, Store

WAITING = "attributes.status != 'FINISHED'"

_COLUMN_WIDTHS = {
    "attributes.`Run Name`": 290,
    "metrics.`speedup`": 88,
    "metrics.`gain_us`": 84,
    "metrics.`coverage`": 92,
    "metrics.`coverage_added`": 130,
    "metrics.`support`": 84,
    "metrics.`precision`": 90,
    "metrics.`worst_case`": 102,
    f"tags.`{GATES_TAG}`": 130,
    f"tags.`{REVIEW_TAG}`": 90,
    "params.`pattern`": 180,
    "params.`guard`": 420,
    f"params.`{ID_PARAM}`": 120,
    "metrics.`rank`": 80,
}
"""By the page's own names for columns, in their order."""
_VIEWS = {"review": ("Review queue", WAITING), "all": ("All candidates", "")}


def queue_path(store: Store) -> str:
    """What follows a server's address to open the queue. Saves its views, and takes decided runs out."""
    columns = list(_COLUMN_WIDTHS)
    with store.client() as client:
        experiment = store.experiment(client, CANDIDATES)
        for key, (name, only) in _VIEWS.items():
            state = {
                "selectedColumns": columns[1:],
                "columnOrder": columns,
                "columnWidths": _COLUMN_WIDTHS,
                "searchFilter": only,
                "orderByKey": "metrics.`rank`",
                "orderByAsc": True,
            }
            # Its `state` is JSON within JSON.
            view = {"name": name, "createdAt": 0, "state": json.dumps(state)}
            client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
        for runs in runs_by_id(client).values():
            for run in runs:
                retag(client, run, {})
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey=review"
