"""The coverage gate: a rule adds something to the library, and shadows no better rule.

The starter rules are no part of the library, and never count against a rule.
"""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping, Sequence

from discovery.gates.harm import loss_of
from discovery.gates.matched_labels import Labelled
from discovery.gates.plan_diff import Place, Plans, Setting
from discovery.gates.regression import Proposal
from discovery.gates.result import COVERAGE, GateResult
from discovery.gates.timer import Timer
from gpu_profiler.labels.label import Label
from rule_export.language.ast import OpPattern, Rule

_LABELS_TO_TELL = 3
_LOSING_SPEEDUP = 0.9
_BETTER_BY = 0.1
"""The share by which a shadowed rule's places must get slower."""
_NAMED = 3


class Coverage:
    def __init__(
        self,
        proposal: Proposal,
        plans: Plans,
        timer: Timer,
        labelled: Labelled,
        places: Mapping[Rule, tuple[Setting, Sequence[Place]]],
    ) -> None:
        """`places` are those that the regression gate found."""
        self._proposal, self._plans, self._timer = proposal, plans, timer
        self._labelled, self._matched, self._places = labelled, labelled.matched, places

    def run(self, sound: Collection[Rule]) -> dict[Rule, GateResult]:
        """`sound` passed the regression gate. Of those that repeat each other, the widest stays."""
        record, results = set(sound), {}
        narrowest_first = sorted(self._proposal.rules, key=self._width)
        for rule in reversed(narrowest_first):
            if reason := self._displaced(rule, record) or self._adds_losses(rule, record):
                results[rule] = GateResult(COVERAGE, False, reason)
                record.discard(rule)
        for rule in (rule for rule in narrowest_first if rule not in results):
            others = self._proposal.library_with({*record, rule}) - {rule}
            results[rule] = GateResult(COVERAGE, *self._adds_something(rule, others))
            if not results[rule].passed:
                record.discard(rule)
        return results

    def _width(self, rule: Rule) -> tuple[int, int, str]:
        return len(self._matched(rule)), -len(rule.guard), rule.id

    def _adds_losses(self, rule: Rule, record: Collection[Rule]) -> str:
        """A rule that it would replace counts here, since an edit must not make a rule worse."""
        others = self._proposal.library.union(record, self._proposal.replaces.get(rule.id, ()))
        added, shared = self._split(rule, [other for other in others if other.id != rule.id])
        if not (losses := _losses(added)):
            return ""
        if better := [other for other, count in shared.items() if 2 * count > len(self._labels_of(other))]:
            return f"it shadows {_names(better)}, which is better: in what this rule adds, {losses}"
        return f"it adds only losses: {losses}"

    def _adds_something(self, rule: Rule, others: frozenset[Rule]) -> tuple[bool, str]:
        added, shared = self._split(rule, others)
        if added:
            wins = sum(label.verdict == "win" for label in added)
            own = len(self._labels_of(rule))
            return (
                True,
                f"{len(added):,} of its {own:,} labels match no other rule, and {wins:,} of those won",
            )
        if place := self._first_difference(rule, others):
            return True, f"it changes the plan of {place.model.name if place.model else 'a model'}"
        if rivals := list(shared) or self._same_pattern(rule, others):
            return False, f"it adds nothing: all that it matches is decided already, by {_names(rivals)}"
        if rule.rewrite != "keep" and self._matched(rule):
            return False, "it adds nothing: wherever it matches, the other rules decide those ops already"
        return False, "it adds nothing: it changes no model's plan, and adds no label to the library's"

    def _split(self, rule: Rule, others: Collection[Rule]) -> tuple[list[Label], dict[Rule, int]]:
        """The labels that only this rule matches, and how many it shares with each other, the most first."""
        own = self._labels_of(rule)
        shared = {o: own.keys() & self._labels_of(o).keys() for o in others if o.rewrite == rule.rewrite}
        covered = set[str]().union(*shared.values())
        rivals = sorted((o for o in shared if shared[o]), key=lambda o: (-len(shared[o]), o.id))
        return [label for key, label in own.items() if key not in covered], {
            o: len(shared[o]) for o in rivals
        }

    def _labels_of(self, rule: Rule) -> Mapping[str, Label]:
        """Only a plan shows whether a veto stops anything, or the merge rules form a pattern anyway."""
        is_pattern = isinstance(rule.pattern, OpPattern) and len(rule.pattern.steps) > 1
        return {} if rule.rewrite == "keep" else self._unplanned(rule) if is_pattern else self._matched(rule)

    def _unplanned(self, rule: Rule) -> Mapping[str, Label]:
        """Its labels from models that are not at hand."""
        at_hand, origins = {model.name for model in self._plans.models}, self._labelled.origins
        return {
            key: label
            for key, label in self._matched(rule).items()
            if not any(origin.model in at_hand for origin in origins.get(key, ()))
        }

    def _first_difference(self, rule: Rule, others: frozenset[Rule]) -> Place | None:
        places = (self._plans.places(others, others | {rule}, setting) for setting in self._plans.settings)
        return next((place for found in places for place in found), None)

    def _same_pattern(self, rule: Rule, others: Collection[Rule]) -> list[Rule]:
        same = (o for o in others if (o.pattern.key, o.rewrite) == (rule.pattern.key, rule.rewrite))
        return sorted(same, key=lambda other: other.id)

    def _displaced(self, rule: Rule, record: Collection[Rule]) -> str:
        """Why a rule of the library that would no longer decide anywhere is the better one, or ""."""
        if rule not in self._places:
            return ""
        setting, places = self._places[rule]
        after = self._proposal.library_with({*record, rule})
        touched = {earlier for place in places for earlier in place.earlier - place.rules}
        for old in sorted(after & self._proposal.library, key=lambda each: each.id):
            if old.id in touched and old.id not in self._plans.firing(after, setting):
                lost = [place for place in places if old.id in place.earlier]
                effects = self._timer.effects([place.change for place in lost], confirmed=True)
                lost_us, before_us = loss_of(lost, effects)
                if lost_us > _BETTER_BY * before_us:
                    return (
                        f"it shadows {_names([old])}, which is better: that would no longer decide "
                        f"anywhere, and its matches would get {lost_us / before_us:.0%} slower"
                    )
        return ""


def _losses(labels: Sequence[Label]) -> str:
    """In words, how they lose, if they clearly do."""
    wins, losses = (sum(label.verdict == verdict for label in labels) for verdict in ("win", "loss"))
    if losses < max(_LABELS_TO_TELL, wins + 1):
        return ""
    speedup = statistics.geometric_mean(1 if label.verdict == "tie" else label.speedup for label in labels)
    if speedup >= _LOSING_SPEEDUP:
        return ""
    return f"{losses:,} of {len(labels):,} labels lost and {wins:,} won, for a speedup of {speedup:.2f}x"


def _names(rules: Sequence[Rule]) -> str:
    return " and ".join(f"{rule.name} ({rule.id})" for rule in rules[:_NAMED])
