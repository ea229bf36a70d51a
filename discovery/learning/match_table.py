"""The patterns that a rule may have: a decision kind's own, and wider ones that cover several kinds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from discovery.dataset.decision_kind import DecisionKind, class_pattern
from featurize.group_class import PLAIN
from rule_export.language.ast import COMPARISONS, Condition, MergePattern, OpPattern, Pattern, Rule

Guard = tuple[Condition, ...]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]

_LABELS_TO_WIDEN = 3
"""A decision kind's condition may be left out only if so many labels lie on its other side."""
_DEPTHWISE = Condition("depthwise", "==", 1)
"""Its other side is several decision kinds, the kinds of dense conv, so a scope widens from those."""
_WORDS_OF_CONDITIONS = {
    "vendor_parts": ("fused_",),
    "depthwise": ("dense_",),
    "blocked": ("blocked_", "planar_"),
    "window_overlap": ("sliding_", "stepping_"),
}
"""The features that a scope may leave out, and the words that stand for them in a decision kind's name."""


@dataclass(frozen=True, eq=False)
class CandidatePattern:
    name: str
    pattern: Pattern
    rewrite: str
    given: Guard
    """What every guard in this scope starts with."""
    rows: Rows
    """The positions of its labels in the table."""
    decision_kinds: tuple[DecisionKind, ...]


class Matcher:
    """Which rows of a table a rule speaks for, its measured ranges apart."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.decision_kind_codes, decision_kinds = pd.factorize(table["decision_kind"])
        self.decision_kinds: list[DecisionKind] = list(decision_kinds)
        self._columns: dict[str, np.ndarray] = {}

    @cached_property
    def device_codes(self) -> Rows:
        return np.asarray(pd.factorize(self.table["device"])[0])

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


def candidate_patterns(matcher: Matcher, shared: Guard) -> list[CandidatePattern]:
    """Narrow ones first. `shared` joins the guard of every merge of a streaming producer and consumer."""
    found: dict[tuple[str, str, bytes], CandidatePattern] = {}
    decision_kinds = sorted(
        matcher.decision_kinds,
        key=lambda decision_kind: (decision_kind.rule_kind, decision_kind.name, decision_kind.pattern.key),
    )
    own = [
        (decision_kind, decision_kind.name, decision_kind.pattern, decision_kind.given)
        for decision_kind in decision_kinds
    ]
    wider = [
        (decision_kind, *form) for decision_kind in decision_kinds for form in _wider_forms(decision_kind)
    ]
    for decision_kind, name, pattern, given in dict.fromkeys([*own, *wider]):
        every = matcher.rows_of(Rule(name, "", pattern, (), decision_kind.rewrite))
        for kept in _loosened(given, every, matcher):
            guard = (*kept, *shared) if decision_kind.is_streaming_edge else kept
            rows = matcher.where(guard, every)
            members = tuple(
                matcher.decision_kinds[code] for code in np.unique(matcher.decision_kind_codes[rows])
            )
            # A wider pattern with no further labels would only speak for what was never measured.
            if len(rows) and (pattern == decision_kind.pattern or len(members) > 1):
                candidate = CandidatePattern(
                    _name(name, given, kept), pattern, decision_kind.rewrite, guard, rows, members
                )
                found.setdefault((decision_kind.rule_kind, decision_kind.rewrite, rows.tobytes()), candidate)
    return list(found.values())


def _wider_forms(decision_kind: DecisionKind) -> Iterator[tuple[str, Pattern, Guard]]:
    pattern = decision_kind.pattern
    if isinstance(pattern, OpPattern):
        if decision_kind.rule_kind == "takeover" and decision_kind.op_class in PLAIN:
            [dtype] = decision_kind.given
            suffix = f"_{dtype.value}" * (dtype.value != "f32")
            yield (
                f"take_over_{decision_kind.op_class}{suffix}",
                class_pattern(decision_kind.op_class),
                decision_kind.given,
            )
    elif isinstance(pattern, MergePattern) and decision_kind.rewrite == "fuse":
        first, second = pattern.first, pattern.second
        if pattern.siblings:
            yield "siblings_in_one_launch", MergePattern("any", "any", siblings=True), ()
        elif not decision_kind.classes:
            family = max(first, second, key=PLAIN.index)
            yield f"merge_with_{family}", MergePattern("any", "any"), (Condition("family", "==", family),)
        elif second in PLAIN:
            yield (
                decision_kind.name.replace(f"into_{second}", "takes_epilogue"),
                MergePattern(first, "any"),
                decision_kind.given,
            )
        elif first in PLAIN:
            name = decision_kind.name.replace(f"{first}_into_", "") + "_takes_prologue"
            yield name, MergePattern("any", second), decision_kind.given
        if "attention" in decision_kind.classes:
            yield "around_attention", MergePattern("any", "any"), (Condition("family", "==", "attention"),)


def _loosened(given: Guard, rows: Rows, matcher: Matcher) -> Iterator[Guard]:
    """`given`, and each part of it that leaves out only conditions whose other side has labels too."""

    def is_optional(condition: Condition) -> bool:
        rest = matcher.where([other for other in given if other != condition], rows)
        beyond = len(rest) - len(matcher.where([condition], rest))
        return (
            condition.feature in _WORDS_OF_CONDITIONS
            and condition != _DEPTHWISE
            and beyond >= _LABELS_TO_WIDEN
        )

    optional = list(filter(is_optional, given))
    for count in range(len(optional) + 1):
        for dropped in combinations(optional, count):
            yield tuple(condition for condition in given if condition not in dropped)


def _name(name: str, given: Guard, kept: Guard) -> str:
    """Without the words for the conditions that were left out."""
    for feature in {condition.feature for condition in given if condition not in kept}:
        for word in _WORDS_OF_CONDITIONS[feature]:
            name = name.replace(word, "")
    return name
