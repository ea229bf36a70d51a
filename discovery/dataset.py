"""Labels as one pandas table: the features of each sample, what was measured, and where it came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from discovery.miner import structure_of
from discovery.topics import topic_of
from featurize.registry import FEATURES
from featurize.table import feature_table
from gpu_profiler.labels import Label, Origin


def label_table(labels: Iterable[Label], origins: Mapping[str, Sequence[Origin]]) -> pd.DataFrame:
    """A row for each label, by sample key. One without origins could be on neither side of a split."""
    known = sorted((label for label in labels if origins.get(label.sample.key)), key=lambda x: x.sample.key)
    found = [origins[label.sample.key] for label in known]
    table = feature_table(label.sample for label in known).assign(
        sample=[label.sample for label in known],
        group_key=[label.sample.group.key for label in known],
        structure=[structure_of(label.sample.group) for label in known],
        topic=[topic_of(label.sample) for label in known],
        verdict=[label.verdict for label in known],
        # A tie's ratio is noise, and on a tiny sample it can be any number.
        speedup=[1.0 if label.verdict == "tie" else label.speedup for label in known],
        saved_us=[0.0 if label.verdict == "tie" else label.unfused_us - label.fused_us for label in known],
        fused_peak_bytes=[label.fused_peak_bytes or 0 for label in known],
        unfused_peak_bytes=[label.unfused_peak_bytes or 0 for label in known],
        without_tensor_cores=[label.fused_kernel.resources.get("tensor_cores") == 0 for label in known],
        origins=found,
        architectures=[frozenset(origin.architecture for origin in each) - {""} for each in found],
        frequency=[sum(origin.count for origin in each if origin.own_shapes) for each in found],
    )
    return table.set_axis([label.sample.key for label in known])


def decisions(table: pd.DataFrame) -> pd.DataFrame:
    """The merges and takeovers. The other rows are whole patterns op by op, which are never trained on."""
    return table.loc[[topic.kind != "pattern" for topic in table["topic"]]]


def typical_row(rows: pd.DataFrame, feature: str) -> pd.Series:
    """The row with the median value of the feature."""
    return rows.sort_values(feature, kind="stable").iloc[len(rows) // 2]


def feature_columns(table: pd.DataFrame, features: Iterable[str] = FEATURES) -> pd.DataFrame:
    """The features as numbers. A category becomes a flag for each choice, named as in `dtype=f16`."""
    return pd.get_dummies(table[list(features)], prefix_sep="=", dtype=float)
