"""Samples on both sides of each guard's thresholds, where a label tells most about the rule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest

from discovery.dataset.decision_kind import decision_kind_of
from discovery.mining.mine import Mined, Mining, structure_of
from discovery.sampling.family_sweeps import Reach
from discovery.sampling.queue import MAX_ELEMENTS, at_other_shapes, elements_in
from discovery.sampling.shape_sweeps import swept
from featurize import features_of
from featurize.features import FEATURES
from opgraph.targets import TARGETS, Limits
from rule_export.language.ast import Condition, Rule
from rule_export.match.rule_match import Features

_STEPS = (0.7, 1.5, 0.35, 3)
"""Times the threshold. A sweep comes within a factor of 1.3, so each stays on its side."""
_STRUCTURES = 8
"""On each side of a threshold."""
_SCALED_UNITS = ("bytes", "elements")


def around_thresholds(rules: Sequence[Rule], mining: Mining) -> Iterator[Mined]:
    """The thresholds take turns. A sample meets the rest of its rule's guard, so that this one decides."""
    known = [
        (m, decision_kind_of(m.sample), features_of(m.sample)) for m in (*mining.merges, *mining.single_ops)
    ]
    streams = []
    for rule in rules:
        spoken = {
            decision_kind
            for decision_kind in {decision_kind for _, decision_kind, _ in known}
            if decision_kind.falls_under(rule)
        }
        for bound in filter(_is_threshold, rule.guard):
            rest = [condition for condition in rule.guard if condition != bound]
            open_to_it = [
                (m, f)
                for m, decision_kind, f in known
                if decision_kind in spoken and all(c.holds(f) for c in rest)
            ]
            streams.append(_around(bound, rest, open_to_it, TARGETS[mining.target].limits))
    given = (mined for turn in zip_longest(*streams) for mined in turn if mined)
    return (mined for mined in given if elements_in(mined.sample) <= MAX_ELEMENTS)


def _is_threshold(condition: Condition) -> bool:
    return condition.comparison not in ("==", "!=") and FEATURES[condition.feature].unit != "flag"


def _around(
    bound: Condition, rest: Sequence[Condition], samples: Sequence[tuple[Mined, Features]], limits: Limits
) -> Iterator[Mined]:
    """Sizes are swept. Other features follow from the ops, so the nearest mined samples stand in."""

    def distance(entry: tuple[Mined, Features]) -> tuple[bool, float]:
        mined, features = entry
        return not mined.applied, abs(math.log((float(features[bound.feature]) + 0.1) / (threshold + 0.1)))

    threshold = float(bound.value)
    nearest = sorted(samples, key=distance)
    sides = [
        _one_of_each_structure([mined for mined, features in nearest if bound.holds(features) == inside])
        for inside in (True, False)
    ]
    for mined in (mined for pair in zip_longest(*sides) for mined in pair if mined):
        yield mined
        for step in _STEPS if FEATURES[bound.feature].unit in _SCALED_UNITS else ():
            sample = swept(mined.sample, Reach({bound.feature: max(round(step * threshold), 1)}), limits)
            if sample and all(condition.holds(features_of(sample)) for condition in rest):
                yield replace(at_other_shapes(mined), sample=sample)


def _one_of_each_structure(samples: Sequence[Mined]) -> list[Mined]:
    firsts: dict[str, Mined] = {}
    for mined in islice(samples, 25 * _STRUCTURES):
        firsts.setdefault(structure_of(mined.sample.group), mined)
    return list(firsts.values())[:_STRUCTURES]
