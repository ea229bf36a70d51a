"""The regression gate: right results on every match, and no model slower beyond noise.

Rules that are approved together are planned together, so each kernel is built once. Only a rule that
comes under suspicion there is judged by itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from discovery.gates.harm import Effects, Harm, harm_of, loss_of, ops_of, wrong_results
from discovery.gates.matched_labels import Labelled
from discovery.gates.plan_diff import Change, Place, Plans, Setting
from discovery.gates.result import REGRESSION, GateResult
from discovery.gates.timer import Timer
from rule_export.language.ast import Rule

_LABELLED_MATCHES = 16


@dataclass(frozen=True)
class Proposal:
    """Approved rules of one target, and the library that they would join."""

    library: frozenset[Rule]
    rules: frozenset[Rule]
    replaces: Mapping[str, Collection[Rule]]
    """By id, the rules that one is an edit or a successor of. They leave the library as it enters."""

    def library_with(self, rules: Collection[Rule]) -> frozenset[Rule]:
        gone = {old.id for rule in rules for old in self.replaces.get(rule.id, ())}
        return frozenset(rule for rule in self.library if rule.id not in gone).union(rules)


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
        idle = sorted(self._proposal.rules.difference(self.results), key=lambda rule: rule.id)
        labelled = {rule: self._labelled_places(rule) for rule in idle}
        self._timer.effects([place.change for places in labelled.values() for place in places])
        for rule, places in labelled.items():
            self._judge_on_labels(rule, places)

    def _judge(self, rules: frozenset[Rule], setting: Setting) -> bool:
        """False if one failed, so that the others must be planned again without it."""
        own = _by_rule(self._places(rules, setting), rules)
        self.places |= {rule: (setting, found) for rule, found in own.items() if found}
        if not self._are_sound(rules, setting, over_starter=False):
            return False
        if not (setting.over_starter or self._are_sound(rules, setting, over_starter=True)):
            return False
        for rule, places in own.items():
            effects = self._timer.effects([place.change for place in places])
            if any(not effect.unchecked for effect in effects.values()):
                models = len(self._plans.models) - len(self._plans.unread)
                where = f"in {len({place.model for place in places})} of {models} models{setting}"
                self._pass(rule, places, effects, where)
        return True

    def _are_sound(self, rules: frozenset[Rule], setting: Setting, over_starter: bool) -> bool:
        """If not, the worst of them fails."""

        def harm(places: Sequence[Place], of: Collection[Rule]) -> Harm | None:
            return harm_of(places, of, self._timer, over_starter)

        def own_harms(rule: Rule) -> Iterator[Harm | None]:
            """Without the others, which could hide it, and on top of them, which it may need to match."""
            for over in dict.fromkeys([frozenset[Rule](), rules - {rule}]):
                yield harm(self._places([rule], setting, over, over_starter), [rule])

        places = self._places(rules, setting, (), over_starter)
        effects, own = self._timer.effects([place.change for place in places]), _by_rule(places, rules)
        # Of the rules that formed a bad kernel, the one with the fewest other matches is blamed first.
        ordered = sorted(rules, key=lambda rule: (len(own[rule]), rule.id))
        for rule in ordered:
            if reason := wrong_results(own[rule], effects):
                return self._fail(rule, reason)
        together = harm(places, rules)
        suspects = [rule for rule in ordered if harm(own[rule], [rule])]
        suspects = suspects or [rule for rule in ordered if own[rule] and together]
        harms = [(found, rule) for rule in suspects for found in own_harms(rule) if found]
        if not harms and together:
            reason = f"together with the rules that were approved with it, {together.reason}"
            harms = [(Harm(loss_of(own[rule], effects)[0], reason), rule) for rule in suspects or ordered]
        if harms:
            worst, rule = max(harms, key=lambda each: each[0].lost_us)
            return self._fail(rule, worst.reason)
        return True

    def _places(
        self,
        rules: Collection[Rule],
        setting: Setting,
        over: Collection[Rule] = (),
        over_starter: bool = False,
    ) -> list[Place]:
        """Where `rules` change the plans of the library, the rules that have passed, and `over`."""
        base = [*over, *(rule for rule, result in self.results.items() if result.passed)]
        before, after = (self._proposal.library_with(each) for each in (base, [*base, *rules]))
        places = self._plans.places(before, after, setting)
        return list(self._plans.over_starter(places, before, after) if over_starter else places)

    def _labelled_places(self, rule: Rule) -> list[Place]:
        labels = self._labelled.matched(rule).values() if rule.rewrite != "keep" else ()
        commonest = sorted(labels, key=lambda label: -self._labelled.frequency([label]))
        chosen = commonest[:_LABELLED_MATCHES] if self._plans.backend.runs_on_host else commonest
        return [Place(Change.of(label.sample), None, frozenset({rule.id})) for label in chosen]

    def _judge_on_labels(self, rule: Rule, places: Sequence[Place]) -> None:
        effects = self._timer.effects([place.change for place in places])
        if reason := wrong_results(places, effects):
            self._fail(rule, reason)
        elif harm := harm_of(places, [rule], self._timer):
            self._fail(rule, harm.reason)
        elif any(not effect.unchecked for effect in effects.values()):
            idle = "it changes no model's plan beside the other rules"
            why = "none in the models could be checked" if rule in self.places else idle
            self._pass(rule, places, effects, f"among its labels, since {why}")
        elif rule in self.places:
            change = self.places[rule][1][0].change
            why = self._timer.effects([change])[change].unchecked
            self.results[rule] = GateResult(
                REGRESSION, False, f"none of its matches could be checked, such as {ops_of(change)}: {why}"
            )
        else:
            self.results[rule] = GateResult(REGRESSION, True, "it changes no model, so nothing was run")

    def _fail(self, rule: Rule, reason: str) -> bool:
        self.results[rule] = GateResult(REGRESSION, False, f"{reason} ({self._timer.method})")
        return False

    def _pass(self, rule: Rule, places: Sequence[Place], effects: Effects, where: str) -> None:
        changes = {place.change for place in places}
        unchecked = Counter(effects[change].unchecked for change in changes if effects[change].unchecked)
        checked = len(changes) - unchecked.total()
        matches = f"{checked:,} distinct match{'es' * (checked != 1)}"
        reason = f"right results, and no model slower, on {matches} {where} ({self._timer.method})"
        if unchecked:
            reason += f"; {unchecked.total():,} more went unchecked, such as one because {min(unchecked)}"
        self.results[rule] = GateResult(REGRESSION, True, reason)


def _by_rule(places: Sequence[Place], rules: Collection[Rule]) -> dict[Rule, list[Place]]:
    return {rule: [place for place in places if len(rules) == 1 or rule.id in place.rules] for rule in rules}
