"""A table of labels becomes rules: first for merges and takeovers, and then for patterns on top of those."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from discovery.classifier import Classifier
from discovery.dataset import decisions
from discovery.distillation import Distiller, distil
from discovery.guards import Standard
from discovery.patterns import against_plans, baselines, pattern_topics
from discovery.sources import Source
from discovery.topics import Topic
from gpu_profiler.labels import Label
from opgraph.group import Group
from rule_export.rules import Rule

_SHARE_OF_BUDGET_LEFT = 0.25


@dataclass(frozen=True)
class Learned:
    rules: tuple[Rule, ...]
    topics: Mapping[str, Topic]
    """The patterns that were tried, by structure."""
    planned: Mapping[Group, Label]
    """Their groups against the plans of the merge rules."""


def learn_rules(
    table: pd.DataFrame,
    training: pd.DataFrame,
    classifier: Classifier,
    source: Source,
    standard: Standard,
    seed: int,
) -> Learned:
    """Learns from `training` alone. The rest of `table` only gets its baselines measured, for judging."""
    mined_merges = int(decisions(training).query("launches_saved > 0")["frequency"].sum())
    distiller = Distiller(classifier, source.info, standard, seed, mined_merges)
    rules = distil(decisions(training), distiller)

    topics = pattern_topics(training)
    wanted = baselines(table, list(topics), rules, source.info.target)
    labels = source.labels_for(wanted.values(), "measuring patterns", _SHARE_OF_BUDGET_LEFT)
    planned = {group: labels[sample.key] for group, sample in wanted.items() if sample.key in labels}
    rules += distil(against_plans(training, topics, planned), distiller)
    return Learned(tuple(rules), topics, planned)
