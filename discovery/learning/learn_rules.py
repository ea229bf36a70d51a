"""A table of labels becomes rules: first for merges and single ops, and then for patterns on top of those.

A pattern is judged against the plan that the merge rules give its group. Where they form the whole group
too, the pattern adds nothing in `apply`, and is there for whoever must port it to a table of fixed patterns.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pandas as pd

from discovery.dataset.decision_kind import DecisionKind
from discovery.dataset.table import decisions
from discovery.learning.classifier import train
from discovery.learning.distill import Distiller, distil
from discovery.learning.pattern_labels import against_plans, baselines, pattern_decision_kinds
from discovery.sampling.label_source import Source
from gpu_profiler.labels.label import Label
from opgraph.fusion.group import Group
from rule_export.language.ast import Rule

MAX_RULES = 40
_ROOM_FOR_PATTERNS = 4
_SHARE_OF_BUDGET_LEFT = 0.25


@dataclass(frozen=True)
class Learned:
    rules: tuple[Rule, ...]
    decision_kinds: Mapping[str, DecisionKind]
    """The patterns that were tried, by structure."""
    planned: Mapping[Group, Label]
    """Their groups against the plans of the merge rules."""
    answers: pd.DataFrame | None = None
    """What the classifiers said of the samples that the rules were fitted to."""


def learn_steps(training: pd.DataFrame, distiller: Distiller, most: int = MAX_RULES) -> list[Rule]:
    """The rules for merges and single-op replacements."""
    return distil(decisions(training), distiller, most, _places(training))


def learn_rules(
    table: pd.DataFrame, training: pd.DataFrame, distiller: Distiller, source: Source, seed: int
) -> Learned:
    """Learns from `training` alone. The rest of `table` only gets its baselines measured, for judging."""
    rules = learn_steps(training, distiller, MAX_RULES - _ROOM_FOR_PATTERNS)
    answers = [distiller.classifier.answered(pd.concat([decisions(training), distiller.unmeasured]))]
    training = training[~training["is_prior"]]
    decision_kinds = pattern_decision_kinds(training)
    wanted = baselines(table, list(decision_kinds), rules, source.info.target)
    labels = source.labels_for(wanted.values(), "measuring patterns", _SHARE_OF_BUDGET_LEFT)
    planned = {group: labels[sample.key] for group, sample in wanted.items() if sample.key in labels}
    if len(wholes := against_plans(training, decision_kinds, planned)):
        # A whole group against a plan is another question than one merge, so it has a classifier of its own.
        of_wholes = replace(distiller, classifier=train(wholes, seed), unmeasured=None)
        rules += distil(wholes, of_wholes, MAX_RULES - len(rules), _places(training))
        answers.append(of_wholes.classifier.answered(wholes))
    return Learned(tuple(rules), decision_kinds, planned, pd.concat(answers))


def _places(training: pd.DataFrame) -> int:
    return int(decisions(training)["frequency"].sum())
