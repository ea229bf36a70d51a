"""Labels as one pandas table: the features of each sample, what was measured, and where it came from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from discovery.dataset.decision_kind import DECISION_KIND_FEATURES, decision_kind_of
from discovery.mining.mine import Mined, structure_of
from featurize.table import feature_table
from gpu_profiler.labels.label import TIE_MARGIN, VENDOR_KERNEL, Label, Origin
from opgraph.fusion.sample import Sample, library_parts
from rule_export.language.ast import Rule

_LONG_US, _NOISY_TIE = 50, 0.1
"""A long sample gets few rounds, so a real gain often ties. Many such ratios together still show it."""


def sample_table(samples: Sequence[Sample]) -> pd.DataFrame:
    """What is known without measuring: a row of features for each sample, by its key."""
    features = feature_table(samples)
    told = features[list(DECISION_KIND_FEATURES)].to_dict("records")
    decision_kinds = list(map(decision_kind_of, samples, told))
    shared = {decision_kind: decision_kind for decision_kind in decision_kinds}
    table = features.assign(decision_kind=[shared[decision_kind] for decision_kind in decision_kinds])
    return table.set_axis([sample.key for sample in samples])


def mined_table(mined: Sequence[Mined]) -> pd.DataFrame:
    table = sample_table([each.sample for each in mined])
    return table.assign(**_where_found([each.origins for each in mined]))


def _where_found(found: Sequence[Sequence[Origin]]) -> dict[str, list[Any]]:
    return {
        "architectures": [frozenset(origin.architecture for origin in each) - {""} for each in found],
        "frequency": [sum(origin.count for origin in each if origin.own_shapes) for each in found],
    }


def label_table(labels: Iterable[Label], origins: Mapping[str, Sequence[Origin]]) -> pd.DataFrame:
    """A row for each label, by sample key. One without origins could be on neither side of a split."""
    known = sorted((label for label in labels if origins.get(label.sample.key)), key=lambda x: x.sample.key)
    found = [origins[label.sample.key] for label in known]
    single_ops = {label.sample.key: label for label in known if label.sample.is_single_op}
    rivals = [_winning_rivals(label, single_ops) for label in known]
    return sample_table([label.sample for label in known]).assign(
        label=known,
        sample=[label.sample for label in known],
        device=[str(label.device) for label in known],
        group_key=[label.sample.group.key for label in known],
        structure=[structure_of(label.sample.group) for label in known],
        verdict=[label.verdict for label in known],
        # A tie's ratio is noise, and on a tiny sample it can be any number.
        speedup=[1.0 if label.verdict == "tie" else label.speedup for label in known],
        saved_us=[0.0 if label.verdict == "tie" else label.unfused_us - label.fused_us for label in known],
        unfused_us=[label.unfused_us for label in known],
        gain=list(map(_gain, known, rivals)),
        is_prior=False,
        trust=1.0,
        fused_peak_bytes=[label.fused_peak_bytes or 0 for label in known],
        unfused_peak_bytes=[label.unfused_peak_bytes or 0 for label in known],
        without_tensor_cores=list(map(_forfeits_tensor_cores, known)),
        without_cudnn=list(map(_lacks_cudnn, known)),
        origins=found,
        **_where_found(found),
    )


def _forfeits_tensor_cores(label: Label) -> bool:
    fused, *unfused = (x.resources.get("tensor_cores") for x in (label.fused_kernel, *label.unfused_kernels))
    return fused == 0 and 1 in unfused


def _lacks_cudnn(label: Label) -> bool:
    return label.sample.group.family == "conv" and "no cuDNN" in label.versions.get("baseline", "")


def _winning_rivals(label: Label, single_ops: Mapping[str, Label]) -> list[Label]:
    """The single-op replacements that beat library kernels which the label's unfused side ran."""
    if all(kernel.hash != VENDOR_KERNEL.hash for kernel in label.unfused_kernels):
        return []
    lone = (sample for at, sample in library_parts(label.sample).items() if at not in label.replaced)
    return [rival for sample in lone if (rival := single_ops.get(sample.key)) and rival.verdict == "win"]


def _gain(label: Label, rivals: Sequence[Label]) -> float:
    """The share of time that fusing saves, over the best that the parts could do apart."""
    apart_us = label.unfused_us - sum(rival.unfused_us - rival.fused_us for rival in rivals)
    if label.verdict == "tie" and apart_us == label.unfused_us:
        bound = _NOISY_TIE if label.unfused_us >= _LONG_US else TIE_MARGIN
        return min(max(1 - 1 / label.speedup, -bound), bound)
    # A difference of two labels can come out near nothing by noise alone.
    return 1 - label.fused_us / (max(apart_us, label.fused_us / 2) if rivals else apart_us)


def decisions(table: pd.DataFrame) -> pd.DataFrame:
    """The merges and single-op replacements. The other rows, whole patterns, are never trained on."""
    return table.loc[[decision_kind.rule_kind != "pattern" for decision_kind in table["decision_kind"]]]


def as_seen_by(rule: Rule, table: pd.DataFrame) -> pd.DataFrame:
    """With the sides swapped if the rule overrules a compiler, so that a win is always the rule's."""
    if not rule.overrules:
        return table
    labels = [label.swapped() for label in table["label"]]
    return table.assign(
        label=labels,
        verdict=[label.verdict for label in labels],
        speedup=1 / table["speedup"],
        saved_us=-table["saved_us"],
        unfused_us=[label.unfused_us for label in labels],
        gain=1 - 1 / (1 - table["gain"]),
        fused_peak_bytes=table["unfused_peak_bytes"],
        unfused_peak_bytes=table["fused_peak_bytes"],
    )


def without(table: pd.DataFrame, architectures: Collection[str]) -> pd.DataFrame:
    """A row that they share with other architectures goes too."""
    return table.loc[[names.isdisjoint(architectures) for names in table["architectures"]]]


def typical_row(rows: pd.DataFrame, feature: str) -> pd.Series:
    """The row with the median value of the feature."""
    return rows.sort_values(feature, kind="stable").iloc[len(rows) // 2]
