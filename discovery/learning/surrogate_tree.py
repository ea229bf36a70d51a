"""Short guards that say where the classifier would fuse.

Surrogate trees imitate the classifier, with round thresholds only. Each path in them is a first guess
at a guard. The measured labels then polish it: a condition is added, moved or dropped while that pays.

Labels are noisy, and a search through hundreds of thresholds always finds one that fits the noise. So a
difference counts only beyond chance: `Standard.uncertainty` times the root of the summed squares of the
labels that make it. At 1.5, two labels never make a difference, however large, and three equal ones just do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from discovery.learning.match_table import Guard, Mask, Matcher, Rows
from discovery.learning.monotone_bounds import MARKS, Bounds
from discovery.sampling.gaussian_process import Floats
from featurize.features import FEATURES
from rule_export.language.ast import COMPARISONS, Condition

MAX_CONDITIONS = 4

_SURROGATE_DEPTH = 3
_LEAF_LABELS = 3
_MOST_LABELS = 4000
_CONDITION_SHARE = 0.01
"""Of all that a scope can win, what a condition must earn beside its fixed price."""

Choice = frozenset[int]
"""Positions among a search's conditions."""


class GuardSearch:
    """Among the guards for some rows of a table. Of very many rows it looks at an even sample."""

    def __init__(
        self,
        matcher: Matcher,
        rows: Rows,
        bounds: Bounds,
        room: int,
        utility: Floats,
        would_fuse: Mask,
        prices: Mapping[str, float],
        uncertainty: float,
    ) -> None:
        """`worth` and `would_fuse` are for the whole table. `prices` are by feature, in typical labels."""
        self._room, self._uncertainty = room, uncertainty
        self._rows = rows[:: 1 + len(rows) // _MOST_LABELS]
        self._scale = len(rows) / len(self._rows)
        self._utility, self._would_fuse = utility[self._rows], would_fuse[self._rows]
        masks = dict(_possible_conditions(matcher, self._rows, bounds)) if room > 0 else {}
        self._conditions = list(masks)
        self._holds = np.array(list(masks.values()), np.float32).reshape(len(masks), len(self._rows))
        self.typical = math.sqrt((self._utility**2).mean())
        share = _CONDITION_SHARE * self._utility.clip(0).sum()
        # Of conditions that match the same labels the first is taken, and it is the tightest.
        order = 1 + 1e-3 * np.arange(len(masks)) / max(len(masks), 1)
        self._prices = np.array([self.typical * prices[c.feature] + share for c in masks]) * order

    def guards(self, open_utility: Floats, aim: Floats | None = None) -> Iterator[tuple[Guard, float]]:
        """Each with its price. `open_utility` is what is left to earn, `aim` what to search by instead."""
        utility, sought = open_utility[self._rows], (open_utility if aim is None else aim)[self._rows]
        for choice in dict.fromkeys(self._polished(guess, sought) for guess in self._guesses):
            noise_threshold = sum(self._parted(choice - {at}, utility)[1][at] for at in choice)
            price = self._scale * (float(self._prices[sorted(choice)].sum()) + noise_threshold)
            yield tightest([self._conditions[at] for at in choice]), price

    @cached_property
    def _guesses(self) -> list[Choice]:
        if not self._conditions or self._would_fuse.all():
            return [frozenset()]
        tree = DecisionTreeClassifier(
            max_depth=min(self._room, _SURROGATE_DEPTH), min_samples_leaf=_LEAF_LABELS, random_state=0
        ).fit(self._holds.T, self._would_fuse, np.abs(self._utility) + 1e-9)
        return list(dict.fromkeys([frozenset(), *self._paths(tree, 0, frozenset())]))

    def _paths(self, tree: DecisionTreeClassifier, node: int, path: Choice) -> Iterator[Choice]:
        """To each leaf that fuses. A step that no condition with a cause can say is left out."""
        nodes = tree.tree_
        if nodes.children_left[node] < 0:
            if tree.classes_[nodes.value[node].argmax()]:
                yield path
            return
        at = int(nodes.feature[node])
        opposite = np.flatnonzero((self._holds != self._holds[at]).all(axis=1))[:1].tolist()
        yield from self._paths(tree, nodes.children_left[node], path.union(opposite))
        yield from self._paths(tree, nodes.children_right[node], path | {at})

    def _polished(self, choice: Choice, utility: Floats) -> Choice:
        """Each condition gives way to the best for its place, or to none, and then one more is tried."""
        seen = set()
        while self._conditions and choice not in seen:
            seen.add(choice)
            for at in sorted(choice):
                choice = self._extended(choice - {at}, utility)
            if len(choice) < self._room:
                choice = self._extended(choice, utility)
        return choice

    def _extended(self, choice: Choice, utility: Floats) -> Choice:
        """With the condition that leaves out most harm, if that is more than its price and than chance."""
        left_out, noise_threshold = self._parted(choice, utility)
        earned = -left_out - noise_threshold - self._prices
        return choice | {int(earned.argmax())} if earned.max() > 0 else choice

    def _parted(self, choice: Choice, utility: Floats) -> tuple[Floats, Floats]:
        """For each further condition, the worth that it leaves out, and how much chance could explain."""
        matched = self._mask(choice) * utility
        moments = np.array([matched, matched**2], np.float32)
        kept = moments @ self._holds.T
        left_out = moments.sum(axis=1, keepdims=True) - kept
        return left_out[0], self._uncertainty * np.sqrt(np.minimum(kept[1], left_out[1]).clip(0))

    def _mask(self, choice: Choice) -> Floats:
        return np.asarray(self._holds[sorted(choice)].prod(axis=0))


def _possible_conditions(matcher: Matcher, rows: Rows, bounds: Bounds) -> Iterator[tuple[Condition, Mask]]:
    """For each way to cut the rows in two, the round threshold nearest to those that are kept."""
    for feature, comparisons in bounds.items():
        values = matcher.column(feature)[rows]
        distinct = np.unique(values).tolist()
        if len(distinct) < 2:
            continue
        marks = (
            distinct if FEATURES[feature].choices else MARKS.get(feature) or _round_marks(feature, distinct)
        )
        for comparison in comparisons:
            counts = {0, len(rows)}
            for mark in marks[:: -1 if comparison == ">=" else 1]:
                mask = np.asarray(COMPARISONS[comparison](values, mark))
                if (count := int(mask.sum())) not in counts or FEATURES[feature].choices:
                    counts.add(count)
                    is_flag = FEATURES[feature].unit == "flag"
                    yield Condition(feature, "==" if is_flag else comparison, mark), mask


def _round_marks(feature: str, values: Sequence[float]) -> list[float]:
    """Values within a twentieth of a doubling of each other are looked at once."""
    spread = {round(20 * math.log2(value)) if value > 0 else None: value for value in values}
    return sorted({mark for value in spread.values() for mark in round_neighbours(feature, value)})


def round_neighbours(feature: str, value: float) -> list[float]:
    """The nearest numbers that a person would write, below and above `value`; only itself if it is one."""
    unit = FEATURES[feature].unit
    if value <= 0 or (unit == "count" and value <= 4):
        return [value]
    if unit == "share":
        marks = [0.01, 0.02, *(step / 20 for step in range(21))]
    elif unit == "ratio":
        marks = [float(f"{digit}e{math.floor(math.log10(value))}") for digit in (0.5, 1, 2, 5, 10)]
    else:
        marks = [2.0 ** (math.floor(math.log2(value)) + up) for up in (0, 1)]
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
