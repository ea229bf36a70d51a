"""For each feature of a guard, the labels and the classifier's answers on both sides of its condition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from discovery.learning.match_table import Floats, Matcher
from discovery.review.page.model import Plot, Point
from featurize.features import FEATURES
from rule_export.language.ast import Condition, Rule

_MOST_POINTS = 400
_BINS_A_SIDE = 5
_SIZE = "bytes_moved"


def plots_of(rule: Rule, labels: pd.DataFrame, answers: pd.DataFrame | None) -> list[Plot]:
    """Thresholds go before categories, and of those first the one that turns the most labels away.

    `labels` are all that the rule's pattern speaks for. A rule without a guard gets a plot against its size.
    """
    if answers is not None:
        is_veto = rule.rewrite == "keep"
        asked = replace(rule, guard=(), rewrite="fuse" if is_veto else rule.rewrite)
        answers = answers.iloc[Matcher(answers).rows_of(asked)]
        answers = answers.assign(answer=-answers["answer"]) if is_veto else answers
    features = list(dict.fromkeys(condition.feature for condition in rule.guard)) or [_SIZE]
    features.sort(key=lambda name: (not FEATURES[name].has_thresholds, -len(_but_for(name, rule, labels))))
    plots = (_plot(name, rule, labels, answers) for name in features)
    return [plot for plot in plots if plot.points or plot.answers]


def _but_for(feature: str, rule: Rule, table: pd.DataFrame) -> pd.DataFrame:
    """The rows that meet the guard's other conditions."""
    if table.empty:
        return table
    others = [condition for condition in rule.guard if condition.feature != feature]
    return table.iloc[Matcher(table).where(others, np.arange(len(table)))]


def _plot(feature: str, rule: Rule, labels: pd.DataFrame, answers: pd.DataFrame | None) -> Plot:
    conditions = [condition for condition in rule.guard if condition.feature == feature]
    rows, answered = _but_for(feature, rule, labels), _but_for(feature, rule, pd.DataFrame(answers))
    values, asked = (list(table[feature]) if len(table) else [] for table in (rows, answered))
    categories: list[str] = []
    if FEATURES[feature].choices:
        seen = {*values, *asked, *(condition.value for condition in conditions)}
        categories = [name for name in FEATURES[feature].choices if name in seen]
        values, asked = (list(map(categories.index, each)) for each in (values, asked))
    points = [
        Point(float(value), round(row.label.speedup, 4), row.label.verdict, bool(row.matched))
        for value, row in zip(values, rows.itertuples(), strict=True)
    ]
    # Thinned evenly by speedup, from the worst match on, so that the picture stays true.
    points.sort(key=lambda point: (not point.matched, point.verdict != "loss", point.speedup))
    curve = []
    if asked:
        along, worth = np.array(asked, float), answered["answer"].to_numpy()
        for at in _bins(along, conditions if FEATURES[feature].has_thresholds else None):
            share = worth[at].clip(0).sum() / (np.abs(worth[at]).sum() or 1)
            curve.append((float(np.median(along[at])), round(float(share), 3)))
    thinned = points[:: 1 + len(points) // _MOST_POINTS]
    return Plot(feature, tuple(thinned), tuple(sorted(curve)), tuple(categories))


def _bins(values: Floats, conditions: Sequence[Condition] | None) -> Iterator[np.ndarray]:
    """Of about equal sizes, and none across a threshold. For None, one for each value."""
    if conditions is None:
        yield from (np.flatnonzero(values == value) for value in np.unique(values))
        return
    sides = np.zeros(len(values))
    for at, condition in enumerate(conditions):
        sides += 2**at * np.array([condition.holds({condition.feature: value}) for value in values])
    for side in np.unique(sides):
        rows = np.flatnonzero(sides == side)
        edges = np.quantile(values[rows], np.linspace(0, 1, _BINS_A_SIDE + 1)[1:-1])
        numbers = np.searchsorted(edges, values[rows])
        yield from (rows[numbers == number] for number in np.unique(numbers))
