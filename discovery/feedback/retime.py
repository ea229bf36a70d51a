"""Times rules again, on the samples where the mined models have the most time at stake in them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

from discovery.dataset.decision_kind import DecisionKind, decision_kind_of
from discovery.feedback.rule_record import RuleRecord
from discovery.mining.mine import Mined, structure_of
from discovery.sampling.label_budget import label_samples
from discovery.sampling.label_cost import MAX_ELEMENTS, elements_in, estimated_us
from discovery.sampling.queue import round_robin
from featurize import features_of
from gpu_profiler.labels.label import Failure, Label
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from hostutil.progress import Progress, silent
from kernelgen.lower.group import lowers_to_strides
from opgraph.fusion.sample import Sample
from rule_export.language.ast import OpPattern, Rule
from rule_export.match.rule_match import Features, fires, matches
from rule_export.planner.plan_graph import plan_by_rules

SAMPLES_A_RULE = 10
_LABELS_TO_JUDGE = 3
"""Of a rule that has so many samples."""
_FIRST_SHARE = 0.8
"""Of the budget. The rest is for timing the losers a second time."""


@dataclass(frozen=True)
class Retimed:
    rule: Rule
    samples: int
    """How many were chosen for it."""
    record: RuleRecord | None
    """None if too few of them were timed."""
    repeat: RuleRecord | None = None
    """From a second timing, if the first lost."""

    @property
    def loses(self) -> bool:
        """A label's noise describes one run, so it takes two."""
        return all(each and each.verdict == "loss" for each in (self.record, self.repeat))


def costliest(rules: Sequence[Rule], mined: Iterable[Mined]) -> dict[str, list[Mined]]:
    """By rule id, a few of the samples that it matches, one of each structure before a second of any.

    Those that `apply` meets stand for all the others, if there are any. A veto has no side to time,
    unless it overrules a compiler.
    """
    by_decision_kind: defaultdict[DecisionKind, list[tuple[Mined, Features]]] = defaultdict(list)
    for each in mined:
        if elements_in(each.sample) <= MAX_ELEMENTS:
            by_decision_kind[decision_kind_of(each.sample)].append((each, features_of(each.sample)))
    chosen, time_us = {}, cache(lambda sample: estimated_us(features_of(sample)))
    for rule in rules:
        matched = _matched(rule, by_decision_kind, rules) if rule.rewrite != "keep" or rule.overrules else []
        matched = [each for each in matched if each.applied] or matched
        matched.sort(key=lambda each: (-each.frequency * time_us(each.sample), each.sample.key))
        seen: Counter[str] = Counter()
        turns: list[tuple[int, int, Mined]] = []
        for each in matched[: 20 * SAMPLES_A_RULE]:
            seen[structure := structure_of(each.sample.group)] += 1
            turns.append((seen[structure], len(turns), each))
        timeable = (
            each for *_, each in sorted(turns) if rule.overrules or lowers_to_strides(each.sample.shipped)
        )
        chosen[rule.id] = list(islice(timeable, SAMPLES_A_RULE))
    return chosen


def retime(
    rules: Sequence[Rule],
    chosen: Mapping[str, Sequence[Mined]],
    device: Device[Any],
    store: LabelStore,
    budget_s: float,
    progress: Progress = silent,
) -> list[Retimed]:
    """Every label is made afresh, and takes the place of the one in `store`."""

    def timed(some: Sequence[Rule], stage: str, seconds: float) -> tuple[dict[str, RuleRecord], float]:
        wanted = round_robin(chosen[rule.id] for rule in some)
        store.add_origins({each.sample.key: each.origins for each in wanted})
        with _EmptyStore(store) as fresh:
            counts = label_samples(stage, (m.sample for m in wanted), device, fresh, seconds, progress)
            labels = {each.sample.key: each for each in fresh.labels(device.info)}
        swapped = {key: label.swapped() for key, label in labels.items()}
        found = {rule.id: _record(chosen[rule.id], swapped if rule.overrules else labels) for rule in some}
        return {rule_id: record for rule_id, record in found.items() if record}, counts.elapsed_s

    first, spent_s = timed(rules, "timing rules", _FIRST_SHARE * budget_s)
    losers = [rule for rule in rules if rule.id in first and first[rule.id].verdict == "loss"]
    second = timed(losers, "timing the losers again", budget_s - spent_s)[0] if losers else {}
    return [Retimed(rule, len(chosen[rule.id]), first.get(rule.id), second.get(rule.id)) for rule in rules]


class _EmptyStore(LabelStore):
    """Starts empty, so that the profiler reuses nothing, and passes each result on as it comes."""

    def __init__(self, lasting: LabelStore) -> None:
        super().__init__()
        self._lasting = lasting

    def add(self, label: Label) -> None:
        super().add(label)
        self._lasting.add(label)

    def add_failure(self, failure: Failure) -> None:
        super().add_failure(failure)
        self._lasting.add_failure(failure)


def _record(chosen: Sequence[Mined], labels: Mapping[str, Label]) -> RuleRecord | None:
    counted = [(labels[each.sample.key], each.frequency) for each in chosen if each.sample.key in labels]
    return RuleRecord.of(counted) if counted and len(counted) >= min(len(chosen), _LABELS_TO_JUDGE) else None


def _matched(
    rule: Rule,
    by_decision_kind: Mapping[DecisionKind, Sequence[tuple[Mined, Features]]],
    rules: Sequence[Rule],
) -> list[Mined]:
    if not (isinstance(rule.pattern, OpPattern) and len(rule.pattern.steps) > 1):
        spoken = (
            each
            for decision_kind, own in by_decision_kind.items()
            if decision_kind.falls_under(rule)
            for each in own
        )
        return [each for each, features in spoken if fires(rule, features)]
    ops, others = len(rule.pattern.steps), [other for other in rules if other != rule]
    sized = (
        each
        for own in by_decision_kind.values()
        for each, _ in own
        if len(each.sample.group.working_nodes) == ops
    )
    by_group = {each.sample.group: each for each in sized if matches(rule, each.sample)}
    return [_against_plan(each, others, rule.target) for each in by_group.values()]


def _against_plan(mined: Mined, others: Sequence[Rule], target: str) -> Mined:
    """A pattern rule's baseline is what the other rules make of its ops, unless that is the same kernel."""
    group = mined.sample.shipped
    parts = plan_by_rules(group, others, target, buildable=lowers_to_strides).order
    return replace(mined, sample=Sample.of(group, parts)) if len(parts) > 1 else mined
