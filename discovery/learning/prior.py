"""Labels of other devices as a prior, and what to know of labels before trusting rules from them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from pathlib import Path

import pandas as pd

from discovery.dataset.split import Split
from discovery.dataset.table import decisions, label_table, without
from discovery.learning.sample_weights import sample_weights
from discovery.sampling.label_source import HOW_TO_GET_LABELS, MIN_LABELS, Source
from gpu_profiler.labels.parquet import read_labels

_TRUST = 0.5
"""What a label of the prior counts for, in the device's own."""
_HALVING_LABELS = 20
"""So many of the device's own labels of a decision kind halve that again, and more go on shrinking it."""
_DISAGREEING_SHARE = 0.2
"""Of the samples that two devices both decide. Noise alone reverses a few percent."""


def shipped_prior(source: Source, files: Sequence[Path]) -> pd.DataFrame | None:
    """The shipped labels for the source's target, but for those that are the source itself."""
    tables = [
        table
        for file in files
        for device, table in _tables_in(file, file.stat().st_mtime_ns, source.info.target).items()
        if not (source.shipped and device == str(source.info))
    ]
    return pd.concat(tables).assign(is_prior=True) if tables else None


@cache
def _tables_in(file: Path, _modified_at: int, target: str) -> dict[str, pd.DataFrame]:
    labels, origins = read_labels(file)
    devices = dict.fromkeys(label.device for label in labels if label.device.target == target)
    return {str(d): decisions(label_table((x for x in labels if x.device == d), origins)) for d in devices}


def with_prior(own: pd.DataFrame, prior: pd.DataFrame | None) -> pd.DataFrame:
    """A sample that the device has measured has its own label alone."""
    if prior is None or (prior := prior[~prior.index.isin(own.index)]).empty:
        return own
    counts = own["decision_kind"].value_counts().to_dict()
    trust = [_TRUST / (1 + counts.get(kind, 0) / _HALVING_LABELS) for kind in prior["decision_kind"]]
    return pd.concat([own, prior.assign(trust=trust)])


def unseen_by(split: Split, table: pd.DataFrame) -> pd.DataFrame:
    """Those rows of another table that give away nothing of what the split holds out."""
    table = without(table, split.architectures)
    table = table[~table.index.isin([*split.held_out.index, *split.reserved.index])]
    if split.by == "structure" and "structure" in table:
        return table[~table["structure"].isin(split.held_out["structure"])]
    return table


def prior_share(training: pd.DataFrame) -> float:
    weights = sample_weights(training)
    return float(weights[training["is_prior"].to_numpy()].sum() / weights.sum())


def doubts(table: pd.DataFrame) -> list[str]:
    """In sentences. The table may hold several devices' labels of one sample."""
    own = table[~table["is_prior"]]
    notes = [
        f"No label of {own['device'].iloc[0]} {word}, so they cannot show where fusing {stops} paying. "
        + HOW_TO_GET_LABELS
        for verdict, word, stops in (("loss", "lost", "stops"), ("win", "won", "starts"))
        if verdict not in set(own["verdict"])
    ]
    decided = table[table["verdict"] != "tie"]
    sides = [
        (f"the shipped labels of {device}" if is_prior else str(device), rows["verdict"], is_prior)
        for (is_prior, device), rows in decided.groupby(["is_prior", "device"])
    ]
    for (first, ours, first_is_prior), (second, theirs, _) in combinations(sides, 2):
        both = ours.index.intersection(theirs.index)
        opposite = int((ours[both] != theirs[both]).sum())
        if not first_is_prior and len(both) >= MIN_LABELS and opposite > _DISAGREEING_SHARE * len(both):
            notes.append(
                f"{first} and {second} disagree: {opposite:,} of the {len(both):,} samples that both decide "
                "win on one and lose on the other. No rule is offered that loses on a device that it is for."
            )
    return notes
