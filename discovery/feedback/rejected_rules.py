"""Keeps rejected and revoked rules out of a discovery's candidates, until there is new evidence for them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from discovery.dataset.table import as_seen_by
from discovery.feedback.rule_record import RuleRecord, in_production
from discovery.metrics.label_regret import fired
from gpu_profiler.labels.production_latency import Latency
from rule_export.language.ast import Rule

NEW_LABELS = 8
"""Fewer are no new evidence."""
_CLEARLY_BETTER, _STANDARD_ERRORS = 1.1, 3
_NEAR_COPY = 0.8
"""The share of each one's labels that two rules have in common."""


@dataclass(frozen=True)
class RejectedRule:
    rule: Rule
    revoked: bool
    """For a measured loss. Otherwise a person rejected it."""
    since: float
    """When the evidence for that was complete, in seconds since 1970."""
    speedup: float | None = None
    """What the reviewer saw."""


@dataclass(frozen=True)
class FilteredRules:
    allowed: tuple[Rule, ...]
    reopened: Mapping[str, str]
    """By id, the new evidence for each turned-down rule that is among the allowed."""
    barred: tuple[Rule, ...]

    @property
    def notes(self) -> list[str]:
        names = ", ".join(rule.name for rule in self.barred)
        left_out = (
            f"These repeat a rejected or revoked rule without new evidence, and were left out: {names}."
        )
        again = [f"{rule_id} is proposed again. {why}" for rule_id, why in self.reopened.items()]
        return [left_out, *again] if names else again


def filter_rejected(
    learned: Sequence[Rule],
    turned_down: Sequence[RejectedRule],
    table: pd.DataFrame,
    latencies: Sequence[Latency],
) -> FilteredRules:
    rules = {rule.id: rule for rule in (*(each.rule for each in turned_down), *learned) if turned_down}
    matched = {rule_id: as_seen_by(rule, table[fired([rule], table)]) for rule_id, rule in rules.items()}
    evidence = {each.rule.id: _new_evidence(each, matched[each.rule.id], latencies) for each in turned_down}

    def repeats(rule: Rule, old: RejectedRule) -> bool:
        """A rule that leaves out most of what a revoked one lost on is a repair, and no copy."""
        own, theirs = matched[rule.id].index, matched[old.rule.id]
        if rule.id in evidence or (rule.pattern.key, rule.rewrite) != (
            old.rule.pattern.key,
            old.rule.rewrite,
        ):
            return rule.id == old.rule.id
        shared = theirs.index.isin(own)
        lost = shared[(theirs["verdict"] == "loss").to_numpy()]
        repairs = old.revoked and 2 * lost.sum() < len(lost)
        return not repairs and shared.sum() >= _NEAR_COPY * max(len(own), len(theirs), 1)

    record = [each for each in turned_down if not evidence[each.rule.id]]
    barred = tuple(rule for rule in learned if any(repeats(rule, old) for old in record))
    allowed = tuple(rule for rule in learned if rule not in barred)
    return FilteredRules(
        allowed, {rule.id: why for rule in allowed if (why := evidence.get(rule.id))}, barred
    )


def _new_evidence(old: RejectedRule, rows: pd.DataFrame, latencies: Sequence[Latency]) -> str:
    """In words, or empty. While the rule loses in production, no other label speaks for it."""
    own = [each for each in latencies if each.rule == old.rule.id]
    if any(record.verdict == "loss" for record in in_production(own).values()):
        return ""
    for (_, device), record in in_production(each for each in own if each.imported_at > old.since).items():
        if record.verdict == "win":
            return f"It has since won in production on {device}: {record}."
    is_new = [label.measured_at > old.since for label in rows["label"]]
    new, before = rows.loc[is_new], rows.loc[[not each for each in is_new]]
    if len(new) < NEW_LABELS or _record(new).verdict != "win":
        return ""
    if old.revoked:
        # The labels that it lost on stay in the sum until they are measured again.
        whole = _record(rows)
        return f"With {len(new)} labels made since it was revoked, it wins: {whole}." * (
            whole.verdict == "win"
        )
    seen = max(old.speedup or 1, statistics.geometric_mean(before["speedup"]) if len(before) else 1)
    gains = list(map(math.log, new["speedup"]))
    mean, error = statistics.fmean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
    if math.exp(mean - _STANDARD_ERRORS * error) <= _CLEARLY_BETTER * seen:
        return ""
    return f"It was rejected at {seen:.2f}x, and {len(new)} labels made since show {math.exp(mean):.2f}x."


def _record(rows: pd.DataFrame) -> RuleRecord:
    """Sweeps count only if no label is at a model's own shapes."""
    own = rows[rows["frequency"] > 0]
    if own.empty:
        return RuleRecord.of((label, 1) for label in rows["label"])
    return RuleRecord.of(zip(own["label"], own["frequency"], strict=True))
