"""The labels that a pattern rule learns from: each whole group against the plan that merge rules give it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from discovery.dataset.decision_kind import DecisionKind
from discovery.dataset.table import decisions, label_table
from discovery.sampling.queue import LEADING_PATTERNS, PATTERN_OPS
from featurize.group_class import PLAIN
from gpu_profiler.labels.label import Label
from kernelgen.lower.group import lowers_to_strides
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from rule_export.language.ast import Rule
from rule_export.planner.plan_graph import plan_by_rules


def pattern_decision_kinds(training: pd.DataFrame) -> dict[str, DecisionKind]:
    """By structure, the whole groups on which the training models spend the most time."""
    whole = training.drop(decisions(training).index)
    whole = whole[whole["ops"].isin(PATTERN_OPS) & whole["family"].isin(PLAIN)]
    traffic = (whole["frequency"] * whole["bytes_moved"] ** 0.5).groupby(whole["structure"]).sum()
    leading = Counter(traffic.to_dict()).most_common(LEADING_PATTERNS)
    decision_kinds = dict(zip(whole["structure"], whole["decision_kind"], strict=True))
    return {structure: decision_kinds[structure] for structure, _ in leading}


def baselines(
    table: pd.DataFrame, structures: Sequence[str], rules: Sequence[Rule], target: str
) -> dict[Group, Sample]:
    """For each labelled group of those structures that `rules` leave in pieces: it against those pieces."""
    groups = dict.fromkeys(sample.group for sample in table["sample"][table["structure"].isin(structures)])
    plans = {
        group: plan_by_rules(group, rules, target, buildable=lowers_to_strides).order for group in groups
    }
    return {group: Sample(group, parts) for group, parts in plans.items() if len(parts) > 1}


def against_plans(
    table: pd.DataFrame, decision_kinds: Mapping[str, DecisionKind], planned: Mapping[Group, Label]
) -> pd.DataFrame:
    """One row for each group of `decision_kinds`, with its label in `planned` if it has one.

    Otherwise the merge rules form it too, or its plan was not measured. The last merge on the way to
    it then stands in, and of several the one that gains least.
    """
    rows = table[table["structure"].isin(list(decision_kinds))]
    found = [(planned.get(row.sample.group), row.origins) for row in rows.itertuples()]
    origins = {label.sample.key: each for label, each in found if label}
    measured = label_table({label.sample.key: label for label, _ in found if label}.values(), origins)
    last_merges = rows[rows["launches_saved"] == 1].sort_values("speedup", kind="stable")
    both = (pd.concat([measured, last_merges]) if len(measured) else last_merges).drop_duplicates("group_key")
    return both.assign(decision_kind=[decision_kinds[structure] for structure in both["structure"]])
