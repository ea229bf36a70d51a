"""The one say that measured labels have in which rules are kept."""

from __future__ import annotations

import numpy as np
import pandas as pd

from discovery.learning.match_table import Matcher, Rows
from discovery.learning.sample_weights import pays, worth
from rule_export.language.ast import Rule

LABELS_TO_TELL = 3
"""Fewer labels than this show neither that a rule wins nor that it loses."""


class Veto:
    def __init__(self, table: pd.DataFrame) -> None:
        self.matcher, self._worth = Matcher(table), worth(table)
        self._won = pays(table) & (table["verdict"] == "win").to_numpy()
        self._lost = ~pays(table) & (table["verdict"] == "loss").to_numpy()
        self._devices = np.where(table["is_prior"], -1, pd.factorize(table["device"])[0])

    def allows(self, rule: Rule) -> bool:
        rows = self.matcher.rows_of(rule)
        wins = self._lost if rule.overrules else self._won
        return wins[rows].sum() >= LABELS_TO_TELL and not self.loses(rule, rows)

    def loses(self, rule: Rule, rows: Rows) -> bool:
        """In sum, or on any one device: wins elsewhere are no excuse. The prior counts only in the sum."""
        devices, sign = self._devices[rows], -1 if rule.overrules else 1
        sets = [rows, *(rows[devices == device] for device in np.unique(devices) if device >= 0)]
        return any(len(some) >= LABELS_TO_TELL and sign * self._worth[some].sum() <= 0 for some in sets)
