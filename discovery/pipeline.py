"""The whole discovery, from mined models to judged candidates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from discovery import regions
from discovery.classifier import train, training_report
from discovery.dataset import decisions, label_table
from discovery.guards import USUAL
from discovery.judging import judge
from discovery.labelling import label
from discovery.learning import learn_rules
from discovery.miner import Mining
from discovery.progress import Progress, silent
from discovery.results import Discovery, RegionSpeedup
from discovery.sources import HOW_TO_GET_LABELS, Source, stored_source
from discovery.splits import Split, split_table
from gpu_profiler.device import Device
from gpu_profiler.profiling import Counts
from gpu_profiler.store import LabelStore
from opgraph.errors import FusemineError
from rule_export.rules import Rule

MIN_LABELS = 12

# The budget goes to the mined samples, then to the patterns' baselines, and then to the held-out regions.
_MINED_SHARE, _BASELINE_SHARE_OF_REST, _REGION_SHARE_OF_REST = 0.85, 0.25, 0.75


def discover(
    mining: Mining,
    store: LabelStore,
    device: Device[Any] | None,
    *,
    budget_s: float,
    seed: int = 0,
    shipped_labels: Sequence[Path] = (),
    progress: Progress = silent,
) -> Discovery:
    """Without a device nothing is measured: the labels are the store's, or else the shipped ones."""
    if device:
        counts = label(mining, device, store, _MINED_SHARE * budget_s, progress)
        source = Source(store, device.info, device, budget_s - counts.elapsed_s)
    else:
        source = stored_source(store, mining.target, shipped_labels)
        counts = Counts(
            reused=source.store.devices()[source.info], failures=len(source.store.failures(source.info))
        )

    progress("learning", 0, 1, "")
    table = label_table(source.store.labels(source.info), source.store.origins())
    _require_enough(table, source)
    split = split_table(table, seed)
    training, held_out = decisions(split.training), decisions(split.held_out)
    classifier = train(training, seed, training=training, held_out=held_out)
    labeller = partial(
        source.labels_for, stage="measuring patterns", share=_BASELINE_SHARE_OF_REST, progress=progress
    )
    learned = learn_rules(
        table, split.training, classifier, labeller, device=source.info, standard=USUAL, seed=seed
    )

    region_speedup = _region_speedup(mining, split, learned.rules, source, progress)
    progress("judging", 0, 1, "")
    judgement = judge(learned, split, mining)
    verdicts = Counter(table["verdict"])
    return Discovery(
        target=mining.target,
        device=source.info,
        shipped_labels=source.shipped,
        seed=seed,
        budget_s=budget_s,
        mining=mining,
        counts=counts,
        wins=verdicts["win"],
        ties=verdicts["tie"],
        losses=verdicts["loss"],
        training=training_report(classifier, split),
        candidates=judgement.candidates,
        coverage=judgement.coverage,
        precision=judgement.precision,
        loss_share=judgement.loss_share,
        regions=region_speedup,
        notes=(*source.notes, *_caveats(split, learned.rules, region_speedup)),
    )


def _require_enough(table: pd.DataFrame, source: Source) -> None:
    if (found := len(decisions(table))) < MIN_LABELS:
        raise FusemineError(
            f"too few labels to learn from: {source.info} has {found}, and it takes {MIN_LABELS}. {HOW_TO_GET_LABELS}"
        )


def _region_speedup(
    mining: Mining, split: Split, rules: Sequence[Rule], source: Source, progress: Progress
) -> RegionSpeedup | None:
    """None unless most of the regions were measured: the rest would be the costly ones."""
    trained_on = frozenset().union(*split.training["architectures"])
    held_out = [model for model in mining.models if model.architecture not in trained_on]
    models = held_out or mining.models
    found = [region for model in models for region in regions.regions_of(model, rules, mining.target)]
    labels = source.labels_for(
        regions.samples_to_measure(found), "measuring regions", _REGION_SHARE_OF_REST, progress
    )
    measured = regions.measured(found, labels)
    if 2 * len(measured) <= len(found):
        return None
    return RegionSpeedup(
        speedup=regions.speedup(measured, labels),
        models=tuple(model.name for model in models),
        held_out=bool(held_out),
        regions=len(found),
        measured_regions=len(measured),
        time_share=None,
    )


def _caveats(split: Split, rules: Sequence[Rule], region_speedup: RegionSpeedup | None) -> list[str]:
    trained, judged = (set(decisions(side)["verdict"]) for side in (split.training, split.held_out))
    caveats = {
        "With fewer than three architectures, the labels were split by structure. "
        "The figures may flatter the rules on other models.": split.by == "structure",
        f"No training label lost, so no guard has met a loss. {HOW_TO_GET_LABELS}": "loss" not in trained,
        f"No rule has enough wins behind it. {HOW_TO_GET_LABELS}": not rules,
        "There is no AUC: it takes held-out labels that won and others that did not.": (
            "win" not in judged or len(judged) < 2
        ),
        "There is no region speedup: most of the regions have no label under these rules. "
        "A larger --budget measures them.": not region_speedup,
        "No model was held out, so the region speedup is that of the models that were trained on.": (
            region_speedup and not region_speedup.held_out
        ),
    }
    return [sentence for sentence, applies in caveats.items() if applies]
