"""The queue as MLflow shows it: saved views of the candidates, best first."""

from __future__ import annotations

import json

from discovery.review.mlflow_store import CANDIDATES, Store
from discovery.review.page.text import DISCOVERY, SAVED_METRIC
from discovery.review.queue import read_queue, set_tags
from discovery.review.ranking import FUSION, KIND_TAG, SINGLE_OP, kind_word
from discovery.review.run_tags import COMPILERS_TAG, GATES_TAG, ID_PARAM, NOTE_TAG, REVIEW_TAG, STATE_TAG

WAITING = "attributes.status != 'FINISHED'"

_COLUMN_WIDTHS = {
    "attributes.`Run Name`": 290,
    "runDateAndNestInfo": 50,
    f"tags.`{STATE_TAG}`": 106,
    f"metrics.`{SAVED_METRIC}`": 90,
    f"tags.`{COMPILERS_TAG}`": 232,
    "metrics.`speedup`": 80,
    "metrics.`worst_case`": 98,
    "metrics.`support`": 76,
    "metrics.`precision`": 86,
    f"tags.`{REVIEW_TAG}`": 84,
    f"tags.`{GATES_TAG}`": 130,
    "params.`pattern`": 180,
    "params.`guard`": 420,
    f"params.`{ID_PARAM}`": 120,
    "metrics.`rank`": 80,
}
"""By the page's own names for columns, in their order."""
_VIEWS = {
    "review": ("Fusions", f"tags.{KIND_TAG} = '{FUSION}'"),
    "single": ("Single ops", f"tags.{KIND_TAG} = '{SINGLE_OP}'"),
    "waiting": ("Waiting", WAITING),
    "all": ("All candidates", ""),
}
_LEGEND = (
    f"Ranked by {SAVED_METRIC}: the estimated saving beyond the library, summed over a run of each mined "
    f"model. {COMPILERS_TAG}: who makes these fusions today, and what share of the gain. A ~ marks our "
    f"imitation of a compiler. A {DISCOVERY} is in none of TVM, XLA, Inductor and ONNX Runtime."
)


def view_path(experiment: str, key: str = "review") -> str:
    return f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={key}"


def queue_path(store: Store) -> str:
    """What follows a server's address to open the queue. Saves its views, and updates each run's state."""
    entries, columns = read_queue(store), list(_COLUMN_WIDTHS)
    for entry in entries:
        set_tags(store, entry.runs, {KIND_TAG: kind_word(entry.rule) if entry.rule else FUSION})
    with store.client() as client:
        experiment = store.experiment(client, CANDIDATES)
        links = " · ".join(
            f"[{name}]({view_path(experiment, key)})" for key, (name, only) in _VIEWS.items() if only
        )
        client.set_experiment_tag(experiment, NOTE_TAG, f"{_LEGEND} {links}")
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
    has_fusions = any(not entry.rule or kind_word(entry.rule) == FUSION for entry in entries)
    return f"/{view_path(experiment, 'review' if has_fusions else 'single')}"
