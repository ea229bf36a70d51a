"""Short guards that say where the classifier would fuse.

Surrogate trees imitate the classifier. Every path in them, with round thresholds and with any of its
conditions left out, is a possible guard. The measured training labels then pick among those.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier

from discovery.classifier import Classifier
from discovery.dataset import feature_columns
from featurize.registry import FEATURES
from rule_export.rules import COMPARISONS, Condition

MAX_CONDITIONS = 4
_SURROGATES = (
    (1, 1.0),
    (2, 1.0),
    (4, 1.0),
    (8, 1.0),
    (16, 1.0),
    (None, 1.0),
    (16, 0.3),
    (None, 0.3),
    (None, 0.3),
)
"""For each tree: how many of the classifier's leading features it sees, and the share that a split tries."""
_LEAF_LABELS = 2

# A label is worth the logarithm of its speedup, within these bounds: no one label may buy a condition.
_LEAST_WORTH, _MOST_WORTH = -0.5, 0.2
# What a condition, and a further rule, must earn: a fixed worth, and a share of all that can be won.
_CONDITION_COST, _CONDITION_SHARE = 0.2, 0.01
_RULE_SHARE = 0.03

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
    min_wins: int


USUAL = Standard(win_speedup=1.0, loss_weight=4, max_loss_share=0.08, min_wins=3)
CLEAR_WINS = Standard(win_speedup=1.1, loss_weight=6, max_loss_share=0.04, min_wins=5)
"""For rules that must hold on devices that they were not measured on."""


def find_guards(
    rows: pd.DataFrame, classifier: Classifier, standard: Standard, *, room: int, tie_worth: float, seed: int
) -> list[Guard]:
    """Guards of at most `room` conditions for the rows of one topic, the most useful first."""
    lost = (rows["verdict"] == "loss").to_numpy()
    won = ((rows["verdict"] == "win") & (rows["speedup"] >= standard.win_speedup)).to_numpy()
    gain = np.log(rows["speedup"].to_numpy()).clip(_LEAST_WORTH, _MOST_WORTH)
    worth = np.select([won, lost], [gain, gain * standard.loss_weight], tie_worth)
    all_wins = worth[won].sum()
    doubts = _doubts(classifier.importance)

    @cache
    def where(condition: Condition) -> Mask:
        return np.asarray(COMPARISONS[condition.comparison](rows[condition.feature], condition.value))

    pool = {}
    for guard in _possible_guards(rows, classifier, np.abs(worth) + 1e-3, room, seed):
        mask = reduce(operator.and_, map(where, guard), np.ones(len(rows), bool))
        if lost[mask].sum() <= standard.max_loss_share * mask.sum():
            length = sum(doubts[condition.feature] for condition in guard)
            # A reviewer approves rules one by one, so each pays for all the harm that it matches.
            pool[guard] = (
                mask,
                length * (_CONDITION_COST + _CONDITION_SHARE * all_wins) - worth[mask & ~won].sum(),
            )
    chosen: list[Guard] = []
    while pool:
        earned = {guard: worth[mask & won].sum() - cost for guard, (mask, cost) in pool.items()}
        best = max(earned, key=earned.__getitem__)
        mask, _ = pool.pop(best)
        if earned[best] <= _RULE_SHARE * all_wins or (mask & won).sum() < standard.min_wins:
            break
        chosen.append(best)
        won = won & ~mask
    return chosen


def _doubts(importance: Mapping[str, float]) -> dict[str, float]:
    """From 0.5 to 2. A feature that matters in no other topic is likely to fit this one by accident."""
    most = max(importance.values(), default=1)
    return {name: 2 - 1.5 * math.sqrt(importance.get(name, 0) / most) for name in FEATURES}


def _possible_guards(
    rows: pd.DataFrame, classifier: Classifier, weights: Floats, room: int, seed: int
) -> list[Guard]:
    would_fuse = classifier.win_chance(rows) >= 0.5
    ranked = list(classifier.importance)
    found: dict[Guard, None] = {(): None}
    for at, (leading, tried_share) in enumerate(_SURROGATES if ranked else ()):
        columns = feature_columns(rows, ranked[:leading])
        tree = DecisionTreeClassifier(
            max_depth=room,
            min_samples_leaf=_LEAF_LABELS,
            max_features=tried_share,
            random_state=(seed + at) % 2**32,
        ).fit(columns.to_numpy(), would_fuse, sample_weight=weights)
        for path in _paths(tree, columns, 0, ()):
            for picked in product(*([None, *choices] for choices in path)):
                found[_tightest([condition for condition in picked if condition])] = None
    return list(found)


def _paths(
    tree: DecisionTreeClassifier, columns: pd.DataFrame, node: int, path: tuple[Guard, ...]
) -> Iterator[tuple[Guard, ...]]:
    """For each leaf that fuses, the ways to write each step towards it."""
    nodes = tree.tree_
    if nodes.children_left[node] < 0:
        if tree.classes_[nodes.value[node].argmax()]:
            yield path
        return
    column = columns.iloc[:, nodes.feature[node]]
    below = column.astype(np.float32) <= nodes.threshold[node]
    for child, side, comparison in ((nodes.children_left, below, "<="), (nodes.children_right, ~below, ">=")):
        yield from _paths(tree, columns[side], child[node], (*path, _conditions(column[side], comparison)))


def _conditions(kept: pd.Series, comparison: str) -> Guard:
    """The round thresholds on either side of the last value that was measured: no further is known."""
    feature, _, choice = str(kept.name).partition("=")
    if choice:
        return (Condition(feature, "==" if comparison == ">=" else "!=", choice),)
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


def _tightest(conditions: Sequence[Condition]) -> Guard:
    """One bound on each side of a feature, in the order of the feature table."""
    kept: dict[tuple[int, str, str], Condition] = {}
    for condition in conditions:
        choice = condition.value if isinstance(condition.value, str) else ""
        slot = (list(FEATURES).index(condition.feature), condition.comparison, choice)
        if slot not in kept or kept[slot].holds({condition.feature: condition.value}):
            kept[slot] = condition
    return tuple(kept[slot] for slot in sorted(kept))
