"""The regression gate: right results on every match, and no model slower beyond noise.

Rules that are approved together are planned together, so each kernel is built once. Only a rule that
comes under suspicion there is judged by itself.
"""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from discovery.gates.changes import Change, Model, Place, Plans, Setting
from discovery.gates.effects import Effect, Timer
from discovery.gates.labelled import Labelled
from discovery.gates.results import REGRESSION, GateResult
from rule_export.rules import Rule

MODEL_NOISE = 0.02
"""Two timings of a whole model differ by about this share."""
CLEAR_LOSS = 0.25
"""By what share all of a rule's matches together must be slower, where no model shows it."""

_LABELLED_MATCHES = 16
_OPS_CHARS = 60


@dataclass(frozen=True)
class Proposal:
    """Approved rules of one target, and the library that they would join."""

    library: frozenset[Rule]
    rules: frozenset[Rule]
    replaces: Mapping[str, Collection[str]]
    """By id, the rules that leave the library as one enters."""

    def library_with(self, rules: Collection[Rule]) -> frozenset[Rule]:
        gone = {old for rule in rules for old in self.replaces.get(rule.id, ())}
        return frozenset(rule for rule in self.library if rule.id not in gone).union(rules)


@dataclass(frozen=True)
class _Harm:
    lost_us: float
    reason: str


class Regression:
    def __init__(self, proposal: Proposal, plans: Plans, timer: Timer, labelled: Labelled) -> None:
        self._proposal, self._plans, self._timer, self._labelled = proposal, plans, timer, labelled
        self.results: dict[Rule, GateResult] = {}
        self.places: dict[Rule, tuple[Setting, Sequence[Place]]] = {}
        """For each rule that changes a plan, where it last did."""

    def run(self) -> None:
        """A rule is judged in the first setting in which it changes a plan, or else on its labels."""
        for setting in self._plans.settings:
            while open_rules := self._proposal.rules.difference(self.results):
                if self._judge(open_rules, setting):
                    break
        for rule in sorted(self._proposal.rules.difference(self.results), key=lambda rule: rule.id):
            self._judge_on_labels(rule)

    def _judge(self, rules: frozenset[Rule], setting: Setting) -> bool:
        """False if one failed, so that the others must be planned again without it."""
        places = self._places(rules, setting)
        effects = self._timer.effects([place.change for place in places])
        own = {rule: [p for p in places if len(rules) == 1 or rule.id in p.rules] for rule in rules}
        self.places |= {rule: (setting, found) for rule, found in own.items() if found}
        # Of the rules that formed a bad kernel, the one with the fewest other matches is blamed first.
        ordered = sorted(rules, key=lambda rule: (len(own[rule]), rule.id))
        for rule in ordered:
            if reason := _wrong(own[rule], effects):
                return self._fail(rule, reason)
        together = self._harm(places, rules)
        suspects = [rule for rule in ordered if own[rule] and self._harm(own[rule], [rule])]
        suspects = suspects or [rule for rule in ordered if own[rule] and together]
        harms = [(harm, rule) for rule in suspects for harm in self._own_harms(rule, rules, setting)]
        if not harms and together:
            reason = f"together with the rules that were approved with it, {together.reason}"
            harms = [(_Harm(-_saved_us(own[rule], effects), reason), rule) for rule in suspects or ordered]
        if harms:
            harm, rule = max(harms, key=lambda each: each[0].lost_us)
            return self._fail(rule, harm.reason)
        for rule in ordered:
            if any(not effects[place.change].unchecked for place in own[rule]):
                models = _count(len({place.model for place in own[rule]}), "model")
                of = f"{models} of {len(self._plans.models) - len(self._plans.unread)}"
                self._pass(rule, own[rule], effects, f"in {of}{setting if self._is_cpu else ''}")
        return True

    @property
    def _is_cpu(self) -> bool:
        return self._plans.target == "cpu"

    def _places(self, rules: Collection[Rule], setting: Setting, over: Collection[Rule] = ()) -> list[Place]:
        base = [*over, *(rule for rule, result in self.results.items() if result.passed)]
        before, after = (self._proposal.library_with(each) for each in (base, [*base, *rules]))
        return list(self._plans.places(before, after, setting))

    def _own_harms(self, rule: Rule, rules: frozenset[Rule], setting: Setting) -> Iterator[_Harm]:
        """Without the other rules, which could hide it, and on top of them, which it may need to match."""
        for over in dict.fromkeys([frozenset[Rule](), rules - {rule}]):
            if harm := self._harm(self._places([rule], setting, over), [rule]):
                yield harm

    def _judge_on_labels(self, rule: Rule) -> None:
        labels = self._labelled.matched(rule).values() if rule.rewrite != "keep" else ()
        commonest = sorted(labels, key=lambda label: -self._labelled.frequency([label]))
        chosen = commonest[:_LABELLED_MATCHES] if self._is_cpu else commonest
        places = [Place(Change.of(label.sample), None, frozenset({rule.id})) for label in chosen]
        effects = self._timer.effects([place.change for place in places])
        if reason := _wrong(places, effects):
            self._fail(rule, reason)
        elif harm := self._harm(places, [rule]):
            self._fail(rule, harm.reason)
        elif any(not effect.unchecked for effect in effects.values()):
            why = "none in the models could be checked" if rule in self.places else "it changes no model"
            self._pass(rule, places, effects, f"among its labels, since {why}")
        elif rule in self.places:
            change = self.places[rule][1][0].change
            why = self._timer.effects([change])[change].unchecked
            self.results[rule] = GateResult(
                REGRESSION, False, f"none of its matches could be checked, such as {_ops(change)}: {why}"
            )
        else:
            self.results[rule] = GateResult(REGRESSION, True, "it changes no model, so nothing was run")

    def _harm(self, places: Sequence[Place], rules: Collection[Rule]) -> _Harm | None:
        """Whatever looks harmful is timed again before it counts."""
        changes = [place.change for place in places]
        if not self._slower(places, rules, self._timer.effects(changes)):
            return None
        return self._slower(places, rules, self._timer.effects(changes, confirmed=True))

    def _slower(
        self, places: Sequence[Place], rules: Collection[Rule], effects: Mapping[Change, Effect]
    ) -> _Harm | None:
        by_model: defaultdict[Model | None, list[Place]] = defaultdict(list)
        for place in places:
            by_model[place.model].append(place)
        harms = []
        for model, found in by_model.items():
            lost_us, changed_us = -_saved_us(found, effects), _before_us(found, effects)
            if model and lost_us > MODEL_NOISE * changed_us:
                share = lost_us / max(self._timer.model_us(model), changed_us)
                if share > MODEL_NOISE:
                    reason = f"{model.name} gets {share:.1%} slower, most of all by {_worst(found, effects)}"
                    harms.append(_Harm(lost_us, reason))
        ids = {rule.id for rule in rules}
        matched = [place for place in places if place.rules & ids]
        lost_us, changed_us = -_saved_us(matched, effects), _before_us(matched, effects)
        if not harms and lost_us > CLEAR_LOSS * changed_us:
            reason = f"its matches get {lost_us / changed_us:.0%} slower in sum, most of all "
            harms.append(_Harm(lost_us, reason + _worst(matched, effects, with_model=True)))
        return max(harms, key=lambda harm: harm.lost_us, default=None)

    def _fail(self, rule: Rule, reason: str) -> bool:
        self.results[rule] = GateResult(REGRESSION, False, f"{reason} ({self._timer.method})")
        return False

    def _pass(
        self, rule: Rule, places: Sequence[Place], effects: Mapping[Change, Effect], where: str
    ) -> None:
        changes = {place.change for place in places}
        unchecked = Counter(effects[change].unchecked for change in changes if effects[change].unchecked)
        checked = len(changes) - unchecked.total()
        matches = f"{checked:,} distinct match{'es' * (checked != 1)}"
        reason = f"right results, and no model slower, on {matches} {where} ({self._timer.method})"
        if unchecked:
            reason += f"; {unchecked.total():,} more went unchecked, such as one because {min(unchecked)}"
        self.results[rule] = GateResult(REGRESSION, True, reason)


def _wrong(places: Sequence[Place], effects: Mapping[Change, Effect]) -> str:
    for place in places:
        if why := effects[place.change].wrong:
            return f"wrong results on {_ops(place.change)}{_in(place)}: {why}"
    return ""


def _saved_us(places: Sequence[Place], effects: Mapping[Change, Effect]) -> float:
    return sum(effects[place.change].saved_us for place in places)


def _before_us(places: Sequence[Place], effects: Mapping[Change, Effect]) -> float:
    return sum(effects[place.change].before_us for place in places)


def _worst(places: Sequence[Place], effects: Mapping[Change, Effect], with_model: bool = False) -> str:
    counts = Counter(place.change for place in places)
    place = min(places, key=lambda each: counts[each.change] * effects[each.change].saved_us)
    effect = effects[place.change]
    times = f"{effect.before_us:,.1f} us to {effect.before_us - effect.saved_us:,.1f} us"
    return f"{_ops(place.change)}{_in(place) * with_model}, which goes from {times}"


def _ops(change: Change) -> str:
    group = change.group
    ops = textwrap.shorten(" ".join(group.nodes[at].op for at in group.working_nodes), _OPS_CHARS)
    return f"{ops} of shape {list(group.types[group.outputs[-1]].shape)}"


def _in(place: Place) -> str:
    return f" in {place.model.name}" if place.model else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
