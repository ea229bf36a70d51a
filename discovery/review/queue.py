"""The queue: one run for each candidate, whose tag `review` holds a person's decision."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from discovery.gates.result import GateResult
from discovery.review.mlflow_store import Store
from discovery.review.page.markdown import shortened, visible
from discovery.review.run_tags import (
    APPROVED,
    GATES_TAG,
    GATES_WAITING,
    NEW_EVIDENCE_TAG,
    NOTE_TAG,
    OUTDATED_TAG,
    PENDING,
    REJECTED,
    RESULTS_TAG,
    REVIEW_TAG,
    REVOKED,
    decision_in,
    gates_in,
    retag,
    runs_by_id,
    status_of,
)
from discovery.review.team_sync import hand_over
from hostutil.errors import FusemineError
from rule_export.language.ast import Rule
from rule_export.lint.check import require_valid

if TYPE_CHECKING:
    from mlflow.entities import Run

RULE_FILE = "rule.txt"
"""An artifact, because MLflow cuts long params and tags short."""

_REASON_CHARS = 600
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Entry:
    id: str
    status: str
    rule: Rule | None
    """None if no run holds a text that hashes to `id`."""
    metrics: Mapping[str, float]
    runs: tuple[str, ...]
    """Two discoveries on one server may each have queued it."""
    problems: tuple[str, ...]
    outdated: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    gates: tuple[GateResult, ...] = ()
    queued_at: float = 0
    scored_at: float = 0
    """When its figures were last logged. Both are seconds since 1970."""
    is_finished: bool = False
    """Whether fusemine has taken it out of the queue's view."""
    is_misshown: bool = False
    """Whether its description shows another rule."""

    @property
    def is_mistyped(self) -> bool:
        return self.status == PENDING and decision_in(self.tags) not in ("", PENDING)


def read_queue(store: Store, only_run: str = "") -> list[Entry]:
    """Best first. Without a store it is empty, and MLflow is not even imported."""
    if not store.exists():
        return []
    if store.team:
        hand_over(store)
    with store.client() as client, ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        queued = {
            rule_id: runs
            for rule_id, runs in runs_by_id(client).items()
            if not only_run or any(run.info.run_id == only_run for run in runs)
        }
        runs = [run for runs in queued.values() for run in runs]
        found = (pool.map if store.team else map)(partial(store.read, name=RULE_FILE), runs)
        texts = {run.info.run_id: text for run, text in zip(runs, found, strict=True)}
    return [_entry(rule_id, runs, texts) for rule_id, runs in queued.items()]


def record_decision(store: Store, runs: Iterable[str], status: str) -> None:
    set_tags(store, runs, {REVIEW_TAG: status, NEW_EVIDENCE_TAG: None})


def reopen(store: Store, runs: Iterable[str], why: str) -> None:
    """Puts a rule that was turned down back in the queue. MLflow cannot add a tag in bulk where it exists."""
    set_tags(store, runs, {REVIEW_TAG: None, NEW_EVIDENCE_TAG: why})


def record_gates(store: Store, runs: Iterable[str], results: Sequence[GateResult]) -> None:
    """No results clear the last ones."""
    held = ", ".join(f"{result.name} {result.word}" for result in results if not result.passed)
    kept = [{**asdict(r), "reason": shortened(visible(r.reason), _REASON_CHARS)} for r in results]
    tags = {
        GATES_TAG: (held or "passed") if results else GATES_WAITING,
        RESULTS_TAG: json.dumps(kept, ensure_ascii=False) if results else None,
    }
    set_tags(store, runs, tags)


def set_tags(store: Store, runs: Iterable[str], tags: Mapping[str, str | None]) -> None:
    """None deletes a tag."""
    with store.client() as client:
        for run in runs:
            retag(client, client.get_run(run), tags)


def _entry(rule_id: str, runs: Sequence[Run], texts: Mapping[str, str | None]) -> Entry:
    rule, problems = None, []
    for run in runs:
        if decision_in(run.data.tags) not in ("", PENDING, APPROVED, REJECTED, REVOKED):
            problems.append(
                f"rule {rule_id}: its MLflow tag {REVIEW_TAG} is {run.data.tags[REVIEW_TAG]!r}, "
                f"which decides nothing; set it to {APPROVED} or {REJECTED}"
            )
        try:
            rule = rule or _checked_rule(run, texts[run.info.run_id], rule_id)
        except FusemineError as error:
            problems.append(f"rule {rule_id} cannot be approved: {error}")
    if is_misshown := any(_shows_another_rule(run, rule_id) for run in runs):
        problems.append(
            f"rule {rule_id} cannot be approved: the rule in its description was edited, which changes "
            "nothing that ships. Undo that, or put the new guard in the tag guard."
        )
    tags = {name: value for run in reversed(runs) for name, value in run.data.tags.items()}
    return Entry(
        id=rule_id,
        status=status_of(runs),
        rule=rule,
        metrics=runs[0].data.metrics,
        runs=tuple(run.info.run_id for run in runs),
        problems=tuple(problems),
        outdated=tags.get(OUTDATED_TAG, ""),
        tags=tags,
        gates=gates_in(tags) if all(GATES_TAG in run.data.tags for run in runs) else (),
        queued_at=min(run.info.start_time or 0 for run in runs) / 1000,
        scored_at=max(run.info.end_time or run.info.start_time or 0 for run in runs) / 1000,
        is_finished=all(run.info.status == "FINISHED" for run in runs),
        is_misshown=is_misshown,
    )


def _checked_rule(run: Run, text: str | None, rule_id: str) -> Rule:
    name = f"{run.info.artifact_uri}/{RULE_FILE}"
    if text is None:
        raise FusemineError(f"{name}: is missing")
    rules = require_valid(text, name)
    if [rule.id for rule in rules] != [rule_id]:
        raise FusemineError(f"{name}: was changed, and no longer has that id")
    return rules[0]


def _shows_another_rule(run: Run, rule_id: str) -> bool:
    """A description can be edited in MLflow, and a reviewer takes the rule in it for the one that ships."""
    shown = re.search(r"^    rule .*^    }", run.data.tags.get(NOTE_TAG, ""), re.DOTALL | re.MULTILINE)
    try:
        return shown is not None and [rule.id for rule in require_valid(shown[0], "")] != [rule_id]
    except FusemineError:
        return True
