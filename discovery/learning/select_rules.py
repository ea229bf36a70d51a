"""Picks the rule set as a whole: a win counts once, however many rules match it.

A reviewer approves rules one by one, so each rule pays for all the harm that it matches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from discovery.learning.match_table import CandidatePattern, Guard, Mask, Matcher, Rows, candidate_patterns
from discovery.learning.monotone_bounds import RECOMPUTING, Bounds, causes_for
from discovery.learning.sample_weights import Standard, gains_clearly
from discovery.learning.surrogate_tree import MAX_CONDITIONS, GuardSearch, tightest
from discovery.sampling.gaussian_process import Floats
from rule_export.language.ast import Condition, MergePattern, Rule

LABELS_TO_TELL = 3
"""Fewer labels than this do not show that something loses."""

_RULE_SHARE = 0.001
"""Of all that can be won, what a rule must earn beside one typical label of its scope."""
_LOYALTY = 0.1
"""By what share of its worth others must beat an earlier rule to replace it."""
_LOSING_GAIN, _LOSING_DENSE_GAIN = -0.03, -0.01
_BARRED = 100
"""How many times its harm counts, of a label that a guard must leave out."""
_NOT_FOLDABLE = Condition("foldable", "==", 0)


@dataclass(frozen=True, eq=False)
class Pick:
    rule: Rule
    """So far without evidence or priority."""
    rows: Rows
    price: float
    candidate: CandidatePattern | None
    """None for an earlier rule, which is kept as it is."""


def supports(matcher: Matcher, utility: Floats, rows: Rows) -> bool:
    """Whether a rule for those rows pays. Wins never excuse a steady loss on another kind or device."""
    return bool(utility[rows].sum() > 0) and not len(_losing(matcher, rows))


def _losing(matcher: Matcher, rows: Rows) -> Rows:
    """Those of the rows that lose on average: all of one device, or all its rows of one decision kind."""
    gains, decision_kinds = matcher.column("gain")[rows].clip(-1), matcher.decision_kind_codes[rows]
    devices = matcher.device_codes[rows]

    def at_best(codes: Rows) -> Floats:
        """For each row, the mean gain of those with its code, plus a standard error."""
        counts = np.bincount(codes)[codes]
        means = np.bincount(codes, gains)[codes] / counts
        errors = np.sqrt(np.bincount(codes, (gains - means) ** 2)[codes]) / counts
        return np.where(counts >= LABELS_TO_TELL, means + errors, 0)

    least = np.array(
        [
            _LOSING_DENSE_GAIN if decision_kind.replaces_dense else _LOSING_GAIN
            for decision_kind in matcher.decision_kinds
        ]
    )
    loses = (at_best(devices) < 0) | (at_best(devices * len(least) + decision_kinds) < least[decision_kinds])
    return rows[np.flatnonzero(loses)]


class Selection:
    def __init__(
        self,
        matcher: Matcher,
        utility: Floats,
        would_fuse: Mask,
        importance: Mapping[str, float],
        standard: Standard,
    ) -> None:
        self._matcher, self._utility, self._standard = matcher, utility, standard
        self._importance = importance
        self._won = gains_clearly(matcher.table) & (utility > 0)
        # The classifier takes a tie for no win, but a rule may have a reason to cover it.
        self._would_fuse = would_fuse | ((utility > 0) & ~self._won)
        self._rule_price = _RULE_SHARE * utility.clip(0).sum()
        self._folds = any(decision_kind.rewrite == "fold" for decision_kind in matcher.decision_kinds)
        candidates = candidate_patterns(matcher, self._shared_guard())
        self._searches = {
            candidate: self._search(
                candidate.rows,
                causes_for(candidate.decision_kinds),
                MAX_CONDITIONS - len(candidate.given),
                utility,
            )
            for candidate in candidates
            if self._won[candidate.rows].sum() >= standard.min_wins
        }
        self._proposals: dict[tuple[CandidatePattern, bytes], list[Pick]] = {}

    def pick(self, most: int, earlier: Iterable[Rule] = ()) -> list[Pick]:
        """Greedily, from the earlier rules on. Then others are tried in place of each, and of several."""
        known = [Pick(rule, self._matcher.rows_of(rule), 0, None) for rule in earlier]
        supported = [pick for pick in known if supports(self._matcher, self._utility, pick.rows)]
        picks = self._pruned(self._filled(self._filled([], most, supported), most))
        for pick in list(picks):
            for banned in dict.fromkeys([None, pick.candidate]):
                others = [other for other in picks if other is not pick]
                picks = self._better(picks, self._filled(others, most, without=banned))
        for candidate in (candidate for candidate in self._searches if len(candidate.decision_kinds) > 1):
            outside = [pick for pick in picks if not np.isin(pick.rows, candidate.rows).all()]
            if len(picks) - len(outside) > 1 and (whole := self._proposed(candidate, self._covered(outside))):
                picks = self._better(picks, self._filled([*outside, *whole], most), wider=True)
        return picks

    def _better(self, picks: list[Pick], rivals: list[Pick], wider: bool = False) -> list[Pick]:
        """What chance could explain neither earns a further rule, nor keeps a wider one out."""
        rivals = self._pruned(rivals)
        before, after = self._covered(picks), self._covered(rivals)
        noise_threshold = self._noise_threshold(self._utility[before != after])
        if given_up := [pick for pick in picks if not pick.candidate and pick not in rivals]:
            # An earlier rule has paid its price, so one that takes its place is not charged either.
            successors = [pick for pick in rivals if pick not in picks][: len(given_up)]
            margin = noise_threshold + sum(_LOYALTY * self._utility[pick.rows].sum() for pick in given_up)
            margin -= sum(pick.price for pick in successors)
        elif len(rivals) > len(picks):
            margin = noise_threshold
        else:
            margin = (
                -self._noise_threshold(self._utility[after & ~before])
                if wider and len(rivals) < len(picks)
                else 0
            )
        return rivals if self._total(rivals) > self._total(picks) + margin + 1e-9 else picks

    def _noise_threshold(self, utility: Floats) -> float:
        return self._standard.uncertainty * float(np.linalg.norm(utility))

    def _filled(
        self,
        picks: Sequence[Pick],
        most: int,
        among: Sequence[Pick] | None = None,
        without: CandidatePattern | None = None,
    ) -> list[Pick]:
        picks = list(picks)
        # A new rule pays for going over an earlier one's ground, or each discovery would add near copies.
        toll = _LOYALTY * self._utility.clip(0) * self._covered(pick for pick in picks if not pick.candidate)
        while len(picks) < most:
            covered = self._covered(picks)
            candidates = (candidate for candidate in self._searches if candidate is not without)
            offers = (
                among if among is not None else [p for s in candidates for p in self._proposed(s, covered)]
            )
            left = self._left(covered) - toll
            best = max(offers, key=lambda pick: left[pick.rows].sum() - pick.price, default=None)
            if best is None or left[best.rows].sum() <= best.price:
                break
            picks.append(best)
        return picks

    def _pruned(self, picks: list[Pick]) -> list[Pick]:
        """Without the rules that later ones have made idle."""
        for pick in list(picks):
            others = [other for other in picks if other is not pick]
            if self._left(self._covered(others))[pick.rows].sum() <= pick.price:
                picks = others
        return picks

    def _proposed(self, candidate: CandidatePattern, covered: Mask) -> list[Pick]:
        """The scope's best rule for the wins that are left, if it has one."""
        if (key := (candidate, np.packbits(covered[candidate.rows]).tobytes())) not in self._proposals:
            left = self._left(covered)
            picks = self._possible(candidate, left, self._won & ~covered)
            self._proposals[key] = sorted(picks, key=lambda pick: pick.price - left[pick.rows].sum())[:1]
        return self._proposals[key]

    def _possible(self, candidate: CandidatePattern, left: Floats, open_wins: Mask) -> Iterator[Pick]:
        search, enough = self._searches[candidate], self._standard.min_wins
        if open_wins[candidate.rows].sum() < enough:
            return
        for learned, price in self._guards(candidate, left):
            rows = self._matcher.where(learned, candidate.rows)
            guard = self._refined(candidate, tightest([*candidate.given, *learned]))
            if (
                open_wins[rows].sum() >= enough
                and guard is not None
                and supports(self._matcher, self._utility, rows)
            ):
                rule = Rule(candidate.name, "", candidate.pattern, guard, candidate.rewrite)
                yield Pick(rule, rows, price + self._rule_price + search.typical, candidate)

    def _guards(self, candidate: CandidatePattern, left: Floats) -> Iterator[tuple[Guard, float]]:
        """Where a guard lets in a kind or a device that loses, one is also sought that leaves it out."""
        search = self._searches[candidate]
        found = list(search.guards(left))
        yield from found
        losing = [_losing(self._matcher, self._matcher.where(guard, candidate.rows)) for guard, _ in found]
        if any(map(len, losing)):
            wary, barred = left.copy(), np.concatenate(losing)
            wary[barred] = np.where(left[barred] < 0, _BARRED * left[barred], left[barred])
            yield from search.guards(left, wary)

    def _refined(self, candidate: CandidatePattern, guard: Guard) -> Guard | None:
        """A rule that fuses into a conv leaves alone what folds, or the two rewrites would conflict.

        None if that takes a fifth condition, unless no label that folds meets the guard anyway.
        """
        after_conv = isinstance(candidate.pattern, MergePattern) and candidate.pattern.first == "conv"
        if not (self._folds and after_conv and candidate.rewrite == "fuse"):
            return guard
        if len(guard) < MAX_CONDITIONS:
            return tightest([*guard, _NOT_FOLDABLE])
        folding = np.flatnonzero(self._matcher.column("foldable"))
        return None if len(self._matcher.where(guard, folding)) else guard

    def _covered(self, picks: Iterable[Pick]) -> Mask:
        covered = np.zeros(len(self._utility), bool)
        for pick in picks:
            covered[pick.rows] = True
        return covered

    def _left(self, covered: Mask) -> Floats:
        return np.where(covered, self._utility.clip(None, 0), self._utility)

    def _total(self, picks: Sequence[Pick]) -> float:
        harm = self._utility.clip(None, 0)
        paid = sum(pick.price - harm[pick.rows].sum() for pick in picks)
        return float(self._utility[self._covered(picks)].clip(0).sum() - paid)

    def _search(self, rows: Rows, bounds: Bounds, room: int, utility: Floats) -> GuardSearch:
        """What matters to the classifier in no decision kind may fit this one by accident, so costs more."""
        most = max(self._importance.get(feature, 0) for feature in bounds) or 1
        prices = {
            feature: self._standard.condition_price
            * (1.5 - math.sqrt(self._importance.get(feature, 0) / most))
            for feature in bounds
        }
        uncertainty = self._standard.uncertainty
        return GuardSearch(self._matcher, rows, bounds, room, utility, self._would_fuse, prices, uncertainty)

    def _shared_guard(self) -> Guard:
        """The bound on recomputing, if any, that most helps all streaming merges together.

        Recomputing ruins a merge of any class, but one class may have too few labels to show it.
        """
        matcher = self._matcher
        streams = np.array(
            [decision_kind.is_streaming_edge for decision_kind in matcher.decision_kinds], bool
        )[matcher.decision_kind_codes]
        # No such bound can prevent the other losses, and they must not make every bound look worthless.
        rows = np.flatnonzero(streams & ((matcher.column("recompute") > 1) | (self._utility >= 0)))
        if not len(rows):
            return ()
        wary = np.where(self._utility < 0, 2, 1) * self._utility
        best: Guard = ()
        for feature, comparisons in RECOMPUTING.items():
            for guard, _ in self._search(rows, {feature: comparisons}, 1, wary).guards(wary):
                held, rival = matcher.where(best, rows), matcher.where(guard, rows)
                noise_threshold = self._noise_threshold(wary[np.setxor1d(held, rival)])
                best = guard if wary[rival].sum() - wary[held].sum() > noise_threshold else best
        return best
