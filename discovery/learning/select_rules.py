"""Covers what the classifier would fuse with few rules.

Each scope's tree is fitted to the answers that no rule covers yet, and the best node of all becomes a rule.
A reviewer approves rules one by one, so each pays for all the harm that it matches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from discovery.learning.match_table import Floats, Guard, Mask, Matcher, Rows
from discovery.learning.scopes import scopes_of
from discovery.learning.surrogate_tree import SurrogateTrees, tightest
from discovery.learning.veto import Veto
from featurize.features import FEATURES
from rule_export.language.ast import Condition, Rule

MAX_CONDITIONS = 4

_RULE_PRICE = 0.0005
"""What a rule must add, as a share of all that there is to win."""
_LABELS_PER_TERM = 1
"""A rule, and each of its conditions, must be worth so many typical labels of its scope."""
_LOYALTY = 0.1
"""The share of a chosen rule's worth that it may do in harm, or miss, and still stay as it is."""


@dataclass(frozen=True, eq=False)
class Pick:
    rule: Rule
    """So far without evidence or priority."""
    rows: Rows
    scope: Rule | None
    """None for an earlier rule, which is kept as it is."""
    price: float = 0


class Selection:
    def __init__(
        self, matcher: Matcher, answers: Floats, features: Sequence[str], veto: Veto, vetoes_for: str = ""
    ) -> None:
        """`answers` are the classifier's for the matcher's table, and `features` those that it used.

        With `vetoes_for`, as `scopes_of` takes it, the rules cover what it would not fuse.
        """
        self._sign = -1 if vetoes_for else 1
        answers = self._sign * answers
        self._matcher, self._answers, self._veto = matcher, answers, veto
        self._trees = SurrogateTrees(matcher, features)
        self._scopes = {
            scope: matcher.rows_of(scope) for scope in scopes_of(matcher.decision_kinds, vetoes_for)
        }
        self._rule_price = _RULE_PRICE * answers.clip(0).sum()
        self._toll = np.zeros(len(answers))
        self._offered: dict[tuple[str, bytes], list[Pick]] = {}

    def pick(self, most: int, earlier: Iterable[Rule] = ()) -> list[Pick]:
        earlier = (rule for rule in earlier if rule.overrules == (self._sign < 0))
        known = (Pick(rule, self._matcher.rows_of(rule), None) for rule in earlier if self._veto.allows(rule))
        kept = [p for p in known if self._harm(p.rows) <= _LOYALTY * self._answers[p.rows].clip(0).sum()]
        picks = self._filled([], most, kept)
        # A new rule pays for going over an earlier one's ground, or each discovery would add near copies.
        self._toll = _LOYALTY * self._answers.clip(0) * self._covered(picks)
        picks = self._filled(picks, most)
        # An early rule was chosen without knowing the later ones, so each is chosen once more.
        for pick in list(picks):
            others = [other for other in picks if other is not pick]
            if pick.scope:
                picks = self._filled(others, most, also=pick)
                # Several narrower rules may together beat a wide one, although none of them does alone.
                purer = self._filled(others, most, most_harm=self._harm(pick.rows) / 2)
                picks = max(picks, purer, key=self._total)
            elif self._left(others)[pick.rows].clip(0).sum() == 0:
                picks = others
        return picks

    def _filled(
        self,
        picks: list[Pick],
        most: int,
        among: Sequence[Pick] | None = None,
        also: Pick | None = None,
        most_harm: float = math.inf,
    ) -> list[Pick]:
        picks = list(picks)
        while len(picks) < most:
            left = self._left(picks)
            offers = [*filter(None, [also]), *self._offers(left)] if among is None else among
            offers = [pick for pick in offers if self._harm(pick.rows) <= most_harm]
            gains = [
                (left - self._toll)[p.rows].sum() - p.price if p.scope else left[p.rows].sum() for p in offers
            ]
            if max(gains, default=0) <= 0:
                break
            picks.append(offers[int(np.argmax(gains))])
        return picks

    def _offers(self, left: Floats) -> Iterator[Pick]:
        for scope, rows in self._scopes.items():
            if (key := (scope.id, np.packbits(left[rows] != 0).tobytes())) not in self._offered:
                self._offered[key] = list(self._offers_in(scope, left))
            yield from self._offered[key]

    def _offers_in(self, scope: Rule, left: Floats) -> Iterator[Pick]:
        rows = self._scopes[scope]
        share = _LABELS_PER_TERM / max(len(self._veto.matcher.rows_of(scope)), 1)
        price = share * np.abs(self._answers[rows]).sum()
        if left[rows].clip(0).sum() <= self._rule_price + price:
            return
        paths = self._trees.guards(rows, left, MAX_CONDITIONS - len(scope.guard))
        for guard in dict.fromkeys(self._pruned(path, rows, price) for path in paths):
            if self._veto.allows(rule := replace(scope, guard=tightest([*scope.guard, *guard]))):
                yield Pick(
                    rule, self._matcher.where(guard, rows), scope, self._rule_price + price * (1 + len(guard))
                )

    def _pruned(self, path: Guard, rows: Rows, price: float) -> Guard:
        """A path also holds conditions that only part it from other nodes that fuse."""
        guard = tuple(condition for condition in path if not _is_backwards(condition, self._sign))
        while guard:
            shorter = [tuple(c for c in guard if c != dropped) for dropped in guard]
            harms = [self._harm(self._matcher.where(each, rows)) for each in shorter]
            if min(harms) - self._harm(self._matcher.where(guard, rows)) > price:
                break
            guard = shorter[int(np.argmin(harms))]
        return guard

    def _total(self, picks: Sequence[Pick]) -> float:
        paid = sum(pick.price + self._harm(pick.rows) for pick in picks)
        return float(self._answers[self._covered(picks)].clip(0).sum() - paid)

    def _harm(self, rows: Rows) -> float:
        return -float(self._answers[rows].clip(None, 0).sum())

    def _covered(self, picks: Iterable[Pick]) -> Mask:
        covered = np.zeros(len(self._answers), bool)
        for pick in picks:
            covered[pick.rows] = True
        return covered

    def _left(self, picks: Iterable[Pick]) -> Floats:
        return np.where(self._covered(picks), self._answers.clip(None, 0), self._answers)


def _is_backwards(condition: Condition, sign: int) -> bool:
    """Whether it asks for what can only make fusing pay less, or with a sign of -1, more."""
    side = {">": 1, "<": -1}.get(condition.comparison[0], 0)
    return sign * side * FEATURES[condition.feature].direction < 0
