"""Short guards that say where the classifier would fuse.

Surrogate trees imitate the classifier. Every path in them, with round thresholds and with any of its
conditions left out, is a possible guard. The measured training labels then pick among those.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier

from discovery.causes import Bounds
from discovery.classifier import Classifier
from discovery.dataset import feature_columns
from featurize.registry import FEATURES
from rule_export.rules import COMPARISONS, Condition

MAX_CONDITIONS = 4

_SURROGATES = ((2, 1.0), (4, 1.0), (8, 1.0), (None, 1.0), *[(None, 0.3)] * 6)
"""For each tree: how many of the classifier's leading features it sees, and the share that a split tries."""
_LEAF_LABELS = 2

# A label is worth the logarithm of its speedup, within these bounds. Wins differ less than losses do.
_WIN_WORTH, _LEAST_WORTH = (0.1, 0.2), -1.0
_SWEPT_WEIGHT = 0.5
# What a condition, and a further rule, must earn: a fixed worth, and a share of all that can be won.
_CONDITION_COST, _CONDITION_SHARE = 0.1, 0.015
_RULE_SHARE = 0.05

Guard = tuple[Condition, ...]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Standard:
    """How sure a rule must be."""

    win_speedup: float
    """A smaller win counts as a tie."""
    loss_weight: float
    """How many like wins it takes to make up for a loss."""
    max_loss_share: float
    """Of the labels that a rule matches, how many may be clear losses."""
    min_wins: int
    min_speedup: float
    """The least geometric mean over the labels that a rule matches."""
    clear_loss: float = 0.9

    def for_dense_ops(self) -> Standard:
        """A matmul or conv is most of a model's time, so a few percent of it count, for better or worse."""
        return replace(
            self,
            win_speedup=min(self.win_speedup, 1.04),
            min_speedup=min(self.min_speedup, 1.03),
            clear_loss=0.95,
        )

    def is_met_by(self, speedups: Floats) -> bool:
        return bool(
            len(speedups)
            and np.mean(speedups < self.clear_loss) <= self.max_loss_share
            and np.log(speedups).mean() >= math.log(self.min_speedup)
        )


USUAL = Standard(win_speedup=1.0, loss_weight=3, max_loss_share=0.08, min_wins=3, min_speedup=1.0)
CLEAR_WINS = Standard(win_speedup=1.1, loss_weight=4, max_loss_share=0.05, min_wins=4, min_speedup=1.05)
"""For rules that must hold on devices that they were not measured on."""


@dataclass(frozen=True)
class Search:
    standard: Standard
    bounds: Bounds
    max_conditions: int
    tie_worth: float
    seed: int


def find_guards(rows: pd.DataFrame, classifier: Classifier, search: Search) -> list[Guard]:
    """The guards for the rows of one topic, the most useful first."""
    standard = search.standard
    speedups = rows["speedup"].to_numpy()
    won = (speedups > 1) & (speedups >= standard.win_speedup)
    if won.sum() < standard.min_wins:
        return []
    gains = np.log(speedups)
    worth = np.select(
        [won, speedups < 1],
        [gains.clip(*_WIN_WORTH), gains.clip(_LEAST_WORTH, 0) * standard.loss_weight],
        search.tie_worth,
    ) * np.where(rows["frequency"] > 0, 1, _SWEPT_WEIGHT)
    wanted = worth > 0
    all_wanted = worth[wanted].sum()
    doubts = _doubts(classifier.importance, search.bounds)

    @cache
    def where(condition: Condition) -> Mask:
        return np.asarray(COMPARISONS[condition.comparison](rows[condition.feature], condition.value))

    pool = {}
    would_fuse = (classifier.win_chance(rows) >= 0.5) | (wanted & ~won)
    for guard in _possible_guards(rows, would_fuse, np.abs(worth) + 1e-3, list(doubts), search):
        mask = reduce(operator.and_, map(where, guard), np.ones(len(rows), bool))
        if standard.is_met_by(speedups[mask]):
            price = sum(doubts[c.feature] for c in guard) * (_CONDITION_COST + _CONDITION_SHARE * all_wanted)
            # A reviewer approves rules one by one, so each pays for all the harm that it matches.
            pool[guard] = mask, price - worth[mask & ~wanted].sum()
    chosen: list[Guard] = []
    while pool := {
        guard: entry for guard, entry in pool.items() if (entry[0] & won).sum() >= standard.min_wins
    }:
        earned = {guard: worth[mask & wanted].sum() - cost for guard, (mask, cost) in pool.items()}
        best = max(earned, key=earned.__getitem__)
        if earned[best] <= _RULE_SHARE * all_wanted:
            break
        chosen.append(best)
        won, wanted = (unmatched & ~pool[best][0] for unmatched in (won, wanted))
    return chosen


def _doubts(importance: Mapping[str, float], bounds: Bounds) -> dict[str, float]:
    """From 0.5 to 2, the least first. What matters in no other topic may fit this one by accident."""
    causes = {name: importance.get(name, 0) for name in bounds}
    most = max(causes.values()) or 1
    return {
        name: 2 - 1.5 * math.sqrt(causes[name] / most) for name in sorted(causes, key=lambda n: -causes[n])
    }


def _possible_guards(
    rows: pd.DataFrame, would_fuse: Mask, weights: Floats, ranked: Sequence[str], search: Search
) -> list[Guard]:
    every_column = feature_columns(rows, ranked)
    found: dict[Guard, None] = {(): None}
    for at, (leading, tried_share) in enumerate(_SURROGATES):
        columns = every_column[[name for name in every_column if name.partition("=")[0] in ranked[:leading]]]
        values = columns.to_numpy()
        tree = DecisionTreeClassifier(
            max_depth=search.max_conditions,
            min_samples_leaf=_LEAF_LABELS,
            max_features=tried_share,
            random_state=(search.seed + at) % 2**32,
        ).fit(values, would_fuse, sample_weight=weights)
        for path in _paths(tree, list(columns), values, search.bounds):
            for picked in product(*([None, *choices] for choices in path)):
                found[tightest([condition for condition in picked if condition])] = None
    return list(found)


def _paths(
    tree: DecisionTreeClassifier,
    names: Sequence[str],
    values: Floats,
    bounds: Bounds,
    node: int = 0,
    path: tuple[Guard, ...] = (),
) -> Iterator[tuple[Guard, ...]]:
    """For each leaf that fuses, the ways to write each step towards it. `values` are the node's rows."""
    nodes = tree.tree_
    if nodes.children_left[node] < 0:
        if tree.classes_[nodes.value[node].argmax()]:
            yield path
        return
    at = nodes.feature[node]
    below = values[:, at].astype(np.float32) <= nodes.threshold[node]
    for child, side, comparison in ((nodes.children_left, below, "<="), (nodes.children_right, ~below, ">=")):
        step = _conditions(names[at], values[side, at], comparison, bounds)
        yield from _paths(tree, names, values[side], bounds, child[node], (*path, step))


def _conditions(column: str, kept: Floats, comparison: str, bounds: Bounds) -> Guard:
    """The round thresholds on either side of the last value that was measured: no further is known."""
    feature, _, choice = column.partition("=")
    if choice:
        return (Condition(feature, "==" if comparison == ">=" else "!=", choice),)
    if comparison not in bounds[feature]:
        return ()
    edge = float(kept.max() if comparison == "<=" else kept.min())
    return tuple(Condition(feature, comparison, value) for value in round_neighbours(feature, edge))


def round_neighbours(feature: str, value: float) -> list[float]:
    """The nearest numbers that a person would write, below and above `value`; only itself if it is one."""
    unit = FEATURES[feature].unit
    if value <= 0 or (unit == "count" and value <= 16):
        return [value]
    if unit == "share":
        marks = [step / 20 for step in range(21)]
    elif unit in ("bytes", "elements"):
        marks = [2.0 ** (math.floor(math.log2(value)) + up) for up in (0, 1)]
    else:
        marks = [float(f"{digit}e{math.floor(math.log10(value))}") for digit in (0.5, 1, 2, 5, 10)]
    return sorted({max(m for m in marks if m <= value), min(m for m in marks if m >= value)})


def tightest(conditions: Sequence[Condition]) -> Guard:
    """One bound on each side of a feature, in the order of the feature table."""
    kept: dict[tuple[int, str, str], Condition] = {}
    for condition in conditions:
        choice = condition.value if isinstance(condition.value, str) else ""
        slot = (list(FEATURES).index(condition.feature), condition.comparison, choice)
        if slot not in kept or kept[slot].holds({condition.feature: condition.value}):
            kept[slot] = condition
    return tuple(kept[slot] for slot in sorted(kept))
