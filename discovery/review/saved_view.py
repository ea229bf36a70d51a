"""The queue as MLflow shows it: a saved view of the runs that wait for a person, best first."""

from __future__ import annotations

import json

from discovery.review.mlflow_store import CANDIDATES, Store
from discovery.review.run_tags import GATES_TAG, ID_PARAM, REVIEW_TAG, retag, runs_by_id

WAITING = "attributes.status != 'FINISHED'"

_COLUMN_WIDTHS = {
    "attributes.`Run Name`": 235,
    "runDateAndNestInfo": 50,
    "metrics.`speedup`": 80,
    "metrics.`gain_us`": 76,
    "metrics.`coverage`": 84,
    "metrics.`coverage_added`": 126,
    "metrics.`support`": 76,
    "metrics.`precision`": 86,
    "metrics.`worst_case`": 98,
    f"tags.`{GATES_TAG}`": 120,
    f"tags.`{REVIEW_TAG}`": 84,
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
                "selectedColumns": columns[2:],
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
