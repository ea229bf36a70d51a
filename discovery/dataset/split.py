"""Which labels are learned from, and which are kept unseen to judge the result. No verdict has a say.

The split comes after active learning, so held-out labels do sway which samples are measured.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupShuffleSplit

HELD_OUT_SHARE = 0.25
MIN_ARCHITECTURES = 3
MIN_TRAINING_SHARE = 0.2
SHAPES_PER_RESERVED, FIRST_RESERVED = 5, 3
FOLDS = 10
_DRAWS = 64


@dataclass(frozen=True)
class Split:
    by: str
    """`architecture` or `structure`."""
    architectures: tuple[str, ...]
    """Those held out."""
    training: pd.DataFrame
    held_out: pd.DataFrame
    reserved: pd.DataFrame
    """Other shapes of the training structures. They judge rules for ops that `held_out` lacks."""


def split_table(table: pd.DataFrame, seed: int) -> Split:
    """By architecture, unless there are too few, or they share so many labels that few would be left."""
    if len(frozenset().union(*table["architectures"])) >= MIN_ARCHITECTURES:
        chosen = _draw(table, table["architectures"], seed)
        training, held_out, reserved = _sides(table, table["architectures"], chosen)
        if len(training) >= MIN_TRAINING_SHARE * len(table):
            return Split("architecture", tuple(sorted(chosen)), training, held_out, reserved)
    # A hard case has no architecture. It gets no owner here either, and so is never held out.
    structures = table["structure"].map(lambda structure: frozenset({structure}))
    structures = structures.where(table["architectures"].map(bool), table["architectures"])
    return Split("structure", (), *_sides(table, structures, _draw(table, structures, seed)))


def folds_of(architectures: Collection[str]) -> list[list[str]]:
    return [sorted(architectures)[first::FOLDS] for first in range(min(FOLDS, len(architectures)))]


def _sides(
    table: pd.DataFrame, owners: pd.Series, chosen: frozenset[str]
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """A label with any chosen owner is held out, so a key on both sides leaves training."""
    kept = owners.map(chosen.isdisjoint)
    rest = table[kept]
    shape_number = rest.groupby("structure")["group_key"].rank(method="dense")
    reserved = shape_number % SHAPES_PER_RESERVED == FIRST_RESERVED
    return rest[~reserved], table[~kept], rest[reserved]


def _draw(table: pd.DataFrame, owners: pd.Series, seed: int) -> frozenset[str]:
    """Of a few seeded draws, the one that trains on most decision kinds and is nearest the wanted size."""
    names = sorted(frozenset().union(*owners))
    if len(names) < 2:
        return frozenset()

    (owner_codes, sets), (decision_kind_codes, decision_kinds) = (
        pd.factorize(owners),
        pd.factorize(table["decision_kind"]),
    )

    def flaws(chosen: frozenset[str]) -> float:
        kept = np.array([chosen.isdisjoint(each) for each in sets])[owner_codes]
        lost_decision_kinds = 1 - np.count_nonzero(np.bincount(decision_kind_codes[kept])) / len(
            decision_kinds
        )
        return float(4 * lost_decision_kinds + abs(1 - kept.mean() - HELD_OUT_SHARE))

    splitter = GroupShuffleSplit(_DRAWS, test_size=HELD_OUT_SHARE, random_state=seed % 2**32)
    return min(
        (frozenset(names[at] for at in test) for _, test in splitter.split(names, groups=names)), key=flaws
    )
