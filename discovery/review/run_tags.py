"""The tags of a candidate's run, and what follows from them: its status, and the state on its page."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from discovery.gates.result import APPROVAL, GateResult, all_passed
from discovery.review.mlflow_store import CANDIDATES
from discovery.review.page.markdown import paragraphs, span

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PENDING, APPROVED, REJECTED, REVOKED = "pending", "approved", "rejected", "revoked"
REVIEW_TAG = "review"
ID_PARAM = "rule_id"
"""A param, because MLflow lets tags and run names be edited."""
OUTDATED_TAG = "outdated"
"""Says why a later discovery no longer proposes the rule."""
NEW_EVIDENCE_TAG = "new_evidence"
"""Says why a rule that was turned down is back."""
GATES_TAG = "gates"
GATES_WAITING = "after approval"
NOTE_TAG = "mlflow.note.content"
MAX_NOTE_CHARS = 8000
"""What MLflow keeps of a tag."""
RESULTS_TAG = "mlflow.fusemine.gates"
"""MLflow's pages hide the tags that start with its name."""
DECIDED_TAG = "decided"
"""The last decision on the rule, from the library's log."""
VERSION_TAG = "mlflow.fusemine.version"
"""The rule's status in the library, and the number of the version that gave it that."""
STATE_TAG, COMPILERS_TAG = "state", "already_in"

_AT_THE_GATES, _HELD_BACK = "at the gates", "held back"
LOOKS = {
    PENDING: ("○", "#b7791f"),
    _AT_THE_GATES: ("◔", "#2272b4"),
    _HELD_BACK: ("⚠", "#d9590b"),
    APPROVED: ("✔", "#1a7f4b"),
    REJECTED: ("✖", "#d0342c"),
    REVOKED: ("↺", "#8a4fbf"),
}
"""Each state's sign and colour."""
_IN_THE_LIBRARY = {
    APPROVED: "In the library since",
    REJECTED: "Logged in library",
    REVOKED: "Taken out in library",
}


def retag(client: MlflowClient, run: Run, changes: Mapping[str, str | None]) -> None:
    """Changes tags, and brings the top of the run's page and its place in the queue into line with them."""
    from mlflow.entities import RunTag

    old = run.data.tags
    new = {name: value for name, value in {**old, **changes}.items() if value is not None}
    new |= shown_tags(new)
    changed = [RunTag(name, value[:MAX_NOTE_CHARS]) for name, value in new.items() if old.get(name) != value]
    if changed:
        client.log_batch(run.info.run_id, tags=changed)
    for name in old.keys() - new.keys():
        client.delete_tag(run.info.run_id, name)
    if run.info.status != run_status(new):
        client.update_run(run.info.run_id, run_status(new))


def run_status(tags: Mapping[str, str]) -> str:
    """The queue shows the runs that are not finished. No filter on a tag could spare a mistyped one."""
    if decision_in(tags) not in (APPROVED, REJECTED, REVOKED):
        return "SCHEDULED"
    return "FAILED" if decision_in(tags) == APPROVED and not all_passed(gates_in(tags)) else "FINISHED"


def shown_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Those that follow from the others: the state, its colour, and the quote above the note."""
    state = _state_of(tags)
    sign, colour = LOOKS[state]
    body = tags.get(NOTE_TAG, "")
    while body.startswith("> **"):
        body = body.partition("\n\n")[2]
    gates = (gate for gate in gates_in(tags) if gate.name != APPROVAL and state in (APPROVED, _HELD_BACK))
    alerts = [
        *((f"The {g.name} gate: {g.word}.", g.reason) for g in sorted(gates, key=lambda g: bool(g.passed))),
        ("Outdated:", tags.get(OUTDATED_TAG)),
        ("New evidence:", tags.get(NEW_EVIDENCE_TAG)),
    ]
    lines = [f"**{sign} {state.capitalize()}.** {_outcome(state, tags)}".strip()]
    lines += [f"**{what}** {span(why)}" for what, why in alerts if why]
    note = paragraphs("\n".join(f"> {line}" for line in lines), body)[:MAX_NOTE_CHARS]
    return {NOTE_TAG: note, STATE_TAG: f"{sign} {state}", "mlflow.runColor": colour}


def _state_of(tags: Mapping[str, str]) -> str:
    decision = decision_in(tags)
    if decision != APPROVED:
        return decision if decision in (REJECTED, REVOKED) else PENDING
    if not all_passed(gates := gates_in(tags)):
        return _HELD_BACK
    return APPROVED if gates or tags.get(VERSION_TAG, "").startswith(APPROVED) else _AT_THE_GATES


def _outcome(state: str, tags: Mapping[str, str]) -> str:
    if state == _AT_THE_GATES:
        return "It is approved, and enters the library once it has passed them."
    if state == _HELD_BACK:
        return "It is approved, but not in the library. Approve it again to retry."
    status, _, version = tags.get(VERSION_TAG, "").partition(" ")
    if status != state or state not in _IN_THE_LIBRARY or not version.isdecimal():
        return ""
    record = f", {span(tags[DECIDED_TAG])}" if tags.get(DECIDED_TAG, "").startswith(state) else ""
    return f"{_IN_THE_LIBRARY[state]} version {version}{record}."


def page_address(run: Run) -> str:
    return f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"


def runs_by_id(client: MlflowClient) -> dict[str, list[Run]]:
    found = defaultdict(list)
    for run in runs_of(client, CANDIDATES):
        if ID_PARAM in run.data.params:
            found[run.data.params[ID_PARAM]].append(run)
    return dict(found)


def runs_of(client: MlflowClient, name: str, only: str = "") -> Iterator[Run]:
    """Those of an experiment, by rank. `only` is a filter in MLflow's language."""
    experiment = client.get_experiment_by_name(name)
    token = None
    while experiment and experiment.lifecycle_stage == "active":
        page = client.search_runs(
            [experiment.experiment_id], only, order_by=["metrics.rank"], page_token=token
        )
        yield from page
        if not (token := page.token):
            return


def status_of(runs: Sequence[Run]) -> str:
    """Where runs disagree, the rejection stands."""
    decisions = {decision_in(run.data.tags) for run in runs}
    return next((status for status in (REJECTED, APPROVED, REVOKED) if status in decisions), PENDING)


def decision_in(tags: Mapping[str, str]) -> str:
    return str(tags.get(REVIEW_TAG, "")).strip().lower()


def gates_in(tags: Mapping[str, str]) -> tuple[GateResult, ...]:
    """Deleting the visible tag clears them, so that the gates run again."""
    try:
        found = json.loads(tags[RESULTS_TAG]) if tags.get(GATES_TAG, GATES_WAITING) != GATES_WAITING else ()
        return tuple(GateResult(str(g["name"]), g["passed"], str(g["reason"])) for g in found)
    except (LookupError, TypeError, ValueError):
        return ()
