"""Scores decisions on stored labels, one sample at a time. `evaluate` times whole plans."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from discovery.learning.match_table import Mask, Matcher
from discovery.learning.sample_weights import sample_weights
from rule_export.language.ast import Condition, Rule
from rule_export.match.rule_match import abstains, measured_types


@dataclass(frozen=True)
class Score:
    """Every sample counts as often as it occurs at the models' own shapes. A tie costs nothing."""

    regret: float
    """The time of the sides that were chosen over that of the faster sides, less 1."""
    harmful: float
    win_coverage: float


def fired(rules: Iterable[Rule], table: pd.DataFrame) -> Mask:
    """For each row, whether some rule would fuse it."""
    matcher, fused = Matcher(table), np.zeros(len(table), bool)
    for rule in rules:
        rows = matcher.rows_of(rule)
        if types := measured_types(rule):
            rows = rows[np.isin(matcher.column("dtype")[rows], types)]
        ranges = rule.evidence.ranges if rule.evidence else ()
        bounds = [Condition(r.feature, *end) for r in ranges for end in ((">=", r.low), ("<=", r.high))]
        fused[matcher.where(bounds, rows)] = True
        names = ("dtype", *(r.feature for r in ranges))
        for at in rows[~fused[rows]]:
            fused[at] = not abstains(rule, {name: matcher.column(name)[at] for name in names})
    return fused


def score(table: pd.DataFrame, fused: Mask) -> Score:
    frequency = table["frequency"].to_numpy(float)
    saved_us, unfused_us = (frequency * table[name].to_numpy() for name in ("saved_us", "unfused_us"))
    best_us, got_us = saved_us.clip(0).sum(), saved_us[fused].sum()
    return Score(
        regret=(best_us - got_us) / max(unfused_us.sum() - best_us, 1e-9),
        harmful=frequency[fused & (saved_us < 0)].sum() / max(frequency[fused].sum(), 1),
        win_coverage=got_us / best_us if best_us else 1,
    )


def agreement(table: pd.DataFrame, first: Mask, second: Mask) -> float:
    """The share of the labels that two policies decide alike, by what a wrong decision would cost."""
    return float(np.average(first == second, weights=sample_weights(table)))
