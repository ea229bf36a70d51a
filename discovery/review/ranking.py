"""The order of the queue: fusions and then single ops, each by the time that a rule adds to the library's."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from discovery.review.mlflow_store import Store
from discovery.review.page.model import Saving
from discovery.review.page.text import SAVED_METRIC
from discovery.review.queue import Entry, set_tags
from discovery.review.run_description import with_gain
from discovery.review.run_tags import APPROVED, MAX_NOTE_CHARS, NOTE_TAG, PENDING, run_status
from rule_export.language.ast import OpPattern, Rule

KIND_TAG, FUSION, SINGLE_OP = "kind", "fusion", "single op"
SHARED_TAG = "mlflow.fusemine.shared_us"
"""A page's `Saving.shared_us`, so that a new library needs neither the models nor the page."""


def kind_word(rule: Rule) -> str:
    return SINGLE_OP if isinstance(rule.pattern, OpPattern) and len(rule.pattern.steps) == 1 else FUSION


def shared_text(saving: Saving) -> str:
    """While it is too long for a tag, the smallest share is counted as the rule's alone."""
    shares = {ids: round(time_us, 3) for ids, time_us in saving.shared_us.items()}
    while len(text := json.dumps(shares)) > MAX_NOTE_CHARS:
        least = min(filter(None, shares), key=lambda ids: abs(shares[ids]))
        shares[""] = round(shares.get("", 0) + shares.pop(least), 3)
    return text


def saved_ms(shared_us: Mapping[str, float], library: Collection[str]) -> float:
    """To three digits. `library` holds ids."""
    time_us = sum(us for ids, us in shared_us.items() if not any(each in library for each in ids.split()))
    return float(f"{time_us / 1000:.3g}")


def approved_in(entries: Sequence[Entry]) -> list[Rule]:
    return [e.rule for e in entries if e.rule and e.status == APPROVED and run_status(e.tags) == "FINISHED"]


def rank_queue(store: Store, entries: Sequence[Entry], library: Collection[str]) -> bool:
    """A decided rule keeps the figure that it was decided on. Gives whether anything changed."""
    if not any(SHARED_TAG in entry.tags for entry in entries):
        return False
    # A team's queue speaks for many libraries.
    library = {*library, *(rule.id for rule in approved_in([e for e in entries if e.gates]))}
    saved = {entry.id: entry.metrics[SAVED_METRIC] for entry in entries if SAVED_METRIC in entry.metrics}
    for entry in (entry for entry in entries if entry.status == PENDING):
        with suppress(LookupError, ValueError, TypeError, AttributeError):
            saved[entry.id] = saved_ms(json.loads(entry.tags[SHARED_TAG]), library)

    def place(entry: Entry) -> tuple[bool, bool, float]:
        is_single_op = not entry.rule or kind_word(entry.rule) == SINGLE_OP
        return is_single_op, bool(entry.outdated), -saved.get(entry.id, -math.inf)

    has_changed = False
    for rank, entry in enumerate(sorted(entries, key=place), start=1):
        figures = {"rank": rank, SAVED_METRIC: saved.get(entry.id)}
        if changes := {name: value for name, value in figures.items() if entry.metrics.get(name) != value}:
            _log(store, entry, changes)
            has_changed = True
    return has_changed


def _log(store: Store, entry: Entry, metrics: Mapping[str, float | None]) -> None:
    with store.client() as client:
        for run in entry.runs:
            for name, value in metrics.items():
                client.log_metric(run, name, float(value or 0))
            if (gain_ms := metrics.get(SAVED_METRIC)) is not None:
                note = client.get_run(run).data.tags.get(NOTE_TAG, "")
                set_tags(store, [run], {NOTE_TAG: with_gain(note, gain_ms)})
