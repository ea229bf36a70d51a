"""Whose labels a discovery learns from, and the measuring that its later stages may still do."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from discovery.labelling import label_samples
from discovery.progress import Progress
from gpu_profiler.device import Device
from gpu_profiler.labels import DeviceInfo, Label
from gpu_profiler.parquet import import_labels
from gpu_profiler.store import LabelStore
from opgraph.errors import FusemineError
from opgraph.sample import Sample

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
    shipped: bool = False
    notes: list[str] = field(default_factory=list)

    def labels_for(
        self, samples: Iterable[Sample], stage: str, share: float, progress: Progress
    ) -> dict[str, Label]:
        """Spends at most `share` of the budget that is left on those that have no label yet."""
        wanted = {sample.key: sample for sample in samples}
        if self.device and wanted and self.left_s > 0:
            started = time.monotonic()
            label_samples(stage, wanted.values(), self.device, self.store, share * self.left_s, progress)
            self.left_s -= time.monotonic() - started
        return {key: label for key in wanted if (label := self.store.label(self.info, key))}


def stored_source(store: LabelStore, target: str, shipped_files: Sequence[Path]) -> Source:
    """The workspace's device with the most labels for `target`, or else the best shipped one."""
    shipped = not store.devices(target)
    if shipped:
        store = LabelStore()
        for path in shipped_files:
            import_labels(store, path)
    if not (devices := store.devices(target)):
        raise FusemineError(f"there are no {target} labels to learn from. {HOW_TO_GET_LABELS}")
    info, *others = devices
    whose = (
        "The workspace has no labels, so these came with fusemine"
        if shipped
        else "These are the workspace's labels"
    )
    notes = [f"Nothing was measured. {whose}; they describe {info}."]
    notes += [
        f"The {devices[other]:,} labels of {other} were left out: devices are never mixed."
        for other in others
    ]
    return Source(store, info, shipped=shipped, notes=notes)
