"""Which rows of a table a rule speaks for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from discovery.dataset.decision_kind import DecisionKind
from rule_export.language.ast import COMPARISONS, Condition, Rule

Guard = tuple[Condition, ...]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]


class Matcher:
    """Which rows of a table a rule speaks for, its measured ranges apart."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.decision_kind_codes, decision_kinds = pd.factorize(table["decision_kind"])
        self.decision_kinds: list[DecisionKind] = list(decision_kinds)
        self._columns: dict[str, np.ndarray] = {}

    def column(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = self.table[name].to_numpy()
        return self._columns[name]

    def where(self, guard: Sequence[Condition], rows: Rows) -> Rows:
        for condition in guard:
            rows = rows[
                COMPARISONS[condition.comparison](self.column(condition.feature)[rows], condition.value)
            ]
        return rows

    def rows_of(self, rule: Rule) -> Rows:
        spoken = np.array([decision_kind.falls_under(rule) for decision_kind in self.decision_kinds], bool)
        return self.where(rule.guard, np.flatnonzero(spoken[self.decision_kind_codes]))
