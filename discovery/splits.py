"""Which labels are learned from, and which are kept unseen to judge the result. No verdict has a say."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd
from sklearn.model_selection import GroupShuffleSplit

HELD_OUT_SHARE = 0.25
MIN_ARCHITECTURES = 3
SHAPES_PER_RESERVED, FIRST_RESERVED = 5, 3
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
    """A label with any origin on the held-out side is held out, so a key on both sides leaves training."""
    by_architecture = len(frozenset().union(*table["architectures"])) >= MIN_ARCHITECTURES
    owners = table["architectures"] if by_architecture else table["structure"].map(lambda s: frozenset({s}))
    chosen = _draw(table, owners, seed)
    held = ~owners.map(chosen.isdisjoint)
    rest = table[~held]
    shape_number = rest.groupby("structure")["group_key"].rank(method="dense")
    reserved = shape_number % SHAPES_PER_RESERVED == FIRST_RESERVED
    sides = rest[~reserved], table[held], rest[reserved]
    return (
        Split("architecture", tuple(sorted(chosen)), *sides)
        if by_architecture
        else Split("structure", (), *sides)
    )


def _draw(table: pd.DataFrame, owners: pd.Series, seed: int) -> frozenset[str]:
    """Of a few seeded draws, the one that leaves training the most topics and is nearest the wanted size."""
    names = sorted(frozenset().union(*owners))
    if len(names) < 2:
        return frozenset()

    def flaws(chosen: frozenset[str]) -> float:
        kept = owners.map(chosen.isdisjoint)
        lost_topics = 1 - table["topic"][kept].nunique() / table["topic"].nunique()
        return float(4 * lost_topics + abs(1 - kept.mean() - HELD_OUT_SHARE))

    splitter = GroupShuffleSplit(_DRAWS, test_size=HELD_OUT_SHARE, random_state=seed % 2**32)
    return min(
        (frozenset(names[at] for at in test) for _, test in splitter.split(names, groups=names)), key=flaws
    )
