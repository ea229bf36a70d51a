"""Whose labels a discovery learns from, and the measuring that its later stages may still do."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from discovery.dataset.decision_kind import decision_kind_of
from discovery.dataset.table import decisions, label_table
from discovery.sampling.label_budget import label_samples
from gpu_profiler.labels.label import DeviceInfo, Label
from gpu_profiler.labels.parquet import import_labels
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from gpu_profiler.measure.failures import whole_failure
from hostutil.errors import FusemineError
from hostutil.progress import Progress, silent
from opgraph.fusion.sample import Sample

MIN_LABELS = 12
HOW_TO_GET_LABELS = (
    "Measure more with a larger --budget or more models, or bring some in with `fusemine labels import FILE`."
)


@dataclass
class Source:
    """The labels of one device, which can grow while there is a device and budget left."""

    store: LabelStore
    info: DeviceInfo
    device: Device[Any] | None = None
    left_s: float = 0.0
    progress: Progress = silent
    shipped: bool = False
    notes: tuple[str, ...] = ()

    def labels_for(self, samples: Iterable[Sample], stage: str, share: float) -> dict[str, Label]:
        """By key. It spends at most `share` of the budget that is left on the samples without a label."""
        wanted = {sample.key: sample for sample in samples}
        if self.device and wanted and self.left_s > 0:
            counts = label_samples(
                stage, wanted.values(), self.device, self.store, share * self.left_s, self.progress
            )
            self.left_s -= counts.elapsed_s
        return {key: label for key in wanted if (label := self.store.label(self.info, key))}

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Takes the time of other measuring out of the budget."""
        started_at = time.monotonic()
        yield
        self.left_s -= time.monotonic() - started_at

    def table(self) -> pd.DataFrame:
        table = label_table(self.store.labels(self.info), self.store.origins())
        if (found := len(decisions(table))) < MIN_LABELS:
            advice = HOW_TO_GET_LABELS
            if len(failures := self.store.failures(self.info)) > found:
                advice = (
                    f"{len(failures):,} failed, such as this:\n\n{whole_failure(failures[0], self.device)}"
                )
            raise FusemineError(
                f"too few labels to learn from: {self.info} has {found}, and it takes {MIN_LABELS}. {advice}"
            )
        return table


def stored_source(store: LabelStore, target: str, shipped_files: Sequence[Path]) -> Source:
    """The workspace's device with the most labels for `target`, or if too few, the best shipped one."""
    own, shipped = list(store.devices(target)), False
    if not (own and has_enough(store, own[0])):
        came_with = LabelStore()
        for path in shipped_files:
            import_labels(came_with, path)
        if came_with.devices(target):
            store, shipped = came_with, True
    if not (devices := store.devices(target)):
        raise FusemineError(f"there are no {target} labels to learn from. {HOW_TO_GET_LABELS}")
    info, *others = devices
    lack = f"fewer than the {MIN_LABELS} labels that learning takes" if own else "no labels"
    whose = (
        f"The workspace has {lack}, so these came with fusemine"
        if shipped
        else "These are the workspace's labels"
    )
    notes = [f"Nothing was measured. {whose}; they describe {info}."]
    notes += [
        f"The {devices[other]:,} labels of {other} were left out: devices are never mixed."
        for other in others
        if not shipped
    ]
    return Source(store, info, shipped=shipped, notes=tuple(notes))


def has_enough(store: LabelStore, info: DeviceInfo) -> bool:
    """Counts as `Source.table` does, without reading every label."""
    labels = (store.label(info, key) for key in store.origins())
    learnable = (label for label in labels if label and decision_kind_of(label.sample).rule_kind != "pattern")
    return len(list(islice(learnable, MIN_LABELS))) == MIN_LABELS
