"""Active learning: given a classifier and the rules drafted from it, which samples to measure next."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

import pandas as pd

from discovery.dataset.decision_kind import decision_kind_of
from discovery.mining.mine import Mined, Mining, Model, structure_of
from discovery.sampling.label_cost import Cost, label_cost
from discovery.sampling.queue import (
    Stream,
    distinct,
    in_order,
    weighted_merge,
    with_other_sizes,
)
from featurize.table import feature_table
from gpu_profiler.labels.label import Origin
from opgraph.targets import TARGETS
from rule_export.language.ast import Rule
from rule_export.planner.facts import Facts
from rule_export.planner.merge_loop import Draft
from rule_export.planner.merge_order import run_phases
from rule_export.planner.plan import Parts, nodes_of
from rule_export.planner.policy import Policy
from rule_export.planner.rule_policy import RulePolicy

Risk = Callable[[pd.DataFrame], Iterable[float]]
"""For each row of features, what the classifier's being wrong about it is expected to cost."""

_SHARES = {"in_order": 15, "unsure": 20, "met": 45, "missed": 20}
"""Of the time. The first goes by no label, so a wrong belief cannot hide a whole kind of sample."""
_OFFERS, _TAKEN = 300, 50
"""Of so many samples in the queue, so many are the most in doubt."""
_TAKEN_A_MODEL = 8
"""Before the next model has its turn."""
_FREQUENCY_POWER = 0.3
"""A low root, since a label speaks for other models' samples too."""
_NOT_APPLIED_WEIGHT = 0.3


def most_useful(
    mining: Mining,
    risk: Risk,
    rules: Sequence[Rule],
    labelled: Collection[str],
    missed: Iterable[Mined] = (),
    seed: int = 0,
) -> Stream:
    """Samples whose keys are not `labelled`, each once. `missed` are those where a timed plan beat the rules.

    It plans a model and weighs a sample only as it comes to them, so a short budget pays for few.
    """

    def new(samples: Iterable[Mined]) -> Stream:
        return (mined for mined in samples if mined.sample.key not in labelled)

    cost = label_cost(mining.target)
    streams = {
        "in_order": new(in_order(mining, seed, other_sizes=False)),
        "unsure": _unsure(new(in_order(mining, seed + 1, other_sizes=False)), risk, cost),
        "met": _met(mining, rules, lambda samples: _riskiest(list(new(samples)), risk, cost), seed),
        "missed": new(missed),
    }
    chosen = weighted_merge(((_SHARES[name], stream) for name, stream in streams.items()), cost)
    return new(with_other_sizes(distinct(chosen)))


def decisions_met(facts: Facts, policy: Policy) -> dict[Parts, bool]:
    """The legal merges that the planner puts to the policy, and whether each was made."""
    draft = Draft(facts, policy)
    run_phases(draft)
    made = {parts for group in draft.planned_groups() for parts in group.decisions}
    legal = (
        parts for parts in draft.verdicts if facts.pattern(parts) and not facts.why_illegal(nodes_of(parts))
    )
    return {parts: parts in made for parts in legal}


def mined_at(places: Iterable[Parts], facts: Facts, model: Model, count: int = 1) -> list[Mined]:
    """Equal samples once. `count` is how often the graph of `facts` occurs in the model."""
    counts = Counter(filter(None, map(facts.sample, places)))
    return [
        Mined(sample, (Origin(model.name, model.architecture, count * times, own_shapes=True),))
        for sample, times in counts.items()
    ]


def _unsure(offers: Stream, risk: Risk, cost: Cost) -> Stream:
    while drawn := list(islice(offers, _OFFERS)):
        yield from _riskiest(drawn, risk, cost)[:_TAKEN]


def _met(
    mining: Mining, rules: Sequence[Rule], ranked: Callable[[Iterable[Mined]], list[Mined]], seed: int
) -> Stream:
    """The models take turns."""
    mined_by_key = {mined.sample.key: mined for mined in mining.merges}

    def in_model(model: Model) -> Stream:
        facts = Facts(model.optimised or model.graph, TARGETS[mining.target].limits)
        met = mined_at(decisions_met(facts, RulePolicy(rules, mining.target)), facts, model)
        del facts
        yield from ranked(mined_by_key.get(mined.sample.key, mined) for mined in met)

    streams = list(map(in_model, random.Random(seed).sample(mining.models, len(mining.models))))
    while streams:
        stream = streams.pop(0)
        if taken := list(islice(stream, _TAKEN_A_MODEL)):
            streams.append(stream)
            yield from taken


def _riskiest(samples: Sequence[Mined], risk: Risk, cost: Cost) -> list[Mined]:
    """For the time that its label takes. Each further sample of one structure counts for less.

    No rule is learned from a whole pattern's label, so doubt about one is worth nothing.
    """
    samples = [mined for mined in samples if decision_kind_of(mined.sample).rule_kind != "pattern"]
    risks = risk(feature_table(mined.sample for mined in samples)) if samples else ()
    worth = {
        mined.sample.key: own * _weight(mined) / cost(mined)
        for mined, own in zip(samples, risks, strict=True)
    }
    seen: Counter[str] = Counter()
    for mined in sorted(samples, key=lambda mined: -worth[mined.sample.key]):
        seen[structure := structure_of(mined.sample.group)] += 1
        worth[mined.sample.key] /= seen[structure]
    return sorted(samples, key=lambda mined: -worth[mined.sample.key])


def _weight(mined: Mined) -> float:
    return float(mined.frequency**_FREQUENCY_POWER) * (1 if mined.applied else _NOT_APPLIED_WEIGHT)
