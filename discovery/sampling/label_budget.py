"""Spends a budget on labels, and stores with each where its sample was mined."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from discovery.mining.mine import Mined, Mining
from discovery.sampling.queue import at_other_shapes, in_order
from discovery.sampling.synthetic_cases import ORIGIN
from gpu_profiler.backends.registry import compiler_backend
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from gpu_profiler.profile import Counts, profile
from hostutil.progress import Progress, silent
from kernelgen.lower.group import lowers_to_strides
from opgraph.fusion.sample import Sample, library_parts

DEFAULT_BUDGET_S = 330.0


def label(
    mining: Mining,
    device: Device[Any],
    store: LabelStore,
    budget_s: float,
    progress: Progress = silent,
    seed: int = 0,
) -> Counts:
    """Measures the mined samples and their sweeps, in the queue's order. A rerun goes on from there."""
    stored = store.labels(device.info)
    origins, models = store.origins(), {ORIGIN.model, *(model.name for model in mining.models)}
    # The profiler passes over those of these that are fresh, and measures the stale ones again.
    earlier = [
        each.sample for each in stored if any(o.model in models for o in origins.get(each.sample.key, ()))
    ]
    samples = chain(earlier, to_measure(in_order(mining, seed), mining, store))
    return label_samples("labelling", samples, device, store, budget_s, progress)


def to_measure(chosen: Iterable[Mined], mining: Mining, store: LabelStore) -> Iterator[Sample]:
    """Origins go in first, so that no interrupt can leave a label without them."""
    for mined in with_rivals(chosen, mining):
        store.add_origins({mined.sample.key: mined.origins})
        yield mined.sample


def with_rivals(chosen: Iterable[Mined], mining: Mining) -> Iterator[Mined]:
    """Those that a rule may form, each after the single-op replacements that it has to beat."""
    mined_single_ops = {mined.sample.key: mined for mined in mining.single_ops}
    compiler = compiler_backend(mining.target)
    may_form = compiler.can_build if compiler else lowers_to_strides
    for mined in chosen:
        if may_form(mined.sample.shipped):
            for sample in library_parts(mined.sample).values() if mined_single_ops else ():
                yield mined_single_ops.get(sample.key) or replace(at_other_shapes(mined), sample=sample)
            yield mined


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
