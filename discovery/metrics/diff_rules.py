"""How a discovery's rules differ from those of the discoveries before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from discovery.dataset.table import decisions
from discovery.learning.veto import Veto
from discovery.metrics.results import Candidate
from rule_export.language.ast import Rule

_REPLACED_SHARE = 0.25
"""A new rule succeeds an earlier one with its pattern if they share this much of each one's labels."""


def with_changes(
    candidates: Sequence[Candidate], earlier: Sequence[Rule], table: pd.DataFrame
) -> tuple[tuple[Candidate, ...], tuple[Rule, ...]]:
    """The candidates, each marked as new, changed or kept, and the earlier rules that now do harm.

    An earlier rule that no label speaks of is neither replaced nor unsupported: nothing is known of it.
    """
    veto = Veto(decisions(table))
    matcher = veto.matcher
    ids, earlier_ids = {c.rule.id for c in candidates}, {rule.id for rule in earlier}
    left = {rule: matcher.rows_of(rule) for rule in earlier if rule.id not in ids}

    def marked(candidate: Candidate) -> Candidate:
        if candidate.rule.id in earlier_ids:
            return replace(candidate, change="kept")
        own = matcher.rows_of(candidate.rule)
        replaces = tuple(
            rule
            for rule, rows in left.items()
            if (rule.pattern.key, rule.rewrite) == (candidate.rule.pattern.key, candidate.rule.rewrite)
            and len(np.intersect1d(rows, own)) >= _REPLACED_SHARE * max(len(rows), len(own))
        )
        return replace(candidate, change="changed" if replaces else "new", replaces=replaces)

    unsupported = tuple(rule for rule, rows in left.items() if veto.loses(rule, rows))
    return tuple(map(marked, candidates)), unsupported
