"""Spends a budget on labels, and stores with each where its sample was mined."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from discovery.miner import Mining
from discovery.ordering import in_order
from discovery.progress import Progress, silent
from gpu_profiler.device import Device
from gpu_profiler.profiling import Counts, profile
from gpu_profiler.store import LabelStore
from kernelgen.lowering import lowers_to_strides
from opgraph.sample import Sample

DEFAULT_BUDGET_S = 330.0


def label(
    mining: Mining, device: Device[Any], store: LabelStore, budget_s: float, progress: Progress = silent
) -> Counts:
    """Measures the mined samples and their sweeps, the most useful first. A rerun goes on from there."""

    def samples() -> Iterator[Sample]:
        # Origins go in first, so that no interrupt can leave a label without them.
        for mined in in_order(mining):
            if lowers_to_strides(mined.sample.group):
                store.add_origins({mined.sample.key: mined.origins})
                yield mined.sample

    return label_samples("labelling", samples(), device, store, budget_s, progress)


def label_samples(
    stage: str,
    samples: Iterable[Sample],
    device: Device[Any],
    store: LabelStore,
    budget_s: float,
    progress: Progress,
) -> Counts:
    def report(counts: Counts) -> None:
        remark = f"{counts.measured:,} measured, {counts.reused:,} reused, {counts.failures:,} failed"
        progress(stage, min(counts.elapsed_s, budget_s), budget_s, remark)

    report(Counts())
    return profile(samples, device, store, budget_s, report)
